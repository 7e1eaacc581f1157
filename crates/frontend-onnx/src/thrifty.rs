//! Decoding from a mapped file without keeping it resident.
//!
//! The decoder reads only the few bytes between weights, but each such read can map megabytes.

use bytes::{Buf, Bytes};
use graphlathe_files::Mapping;
use graphlathe_ir::Storage;

/// Shorter fields are copied: they are read often, and each read would map a page again.
const SMALL: usize = 256;
/// How far the decoder gets before the pages behind it are let go.
const STRIDE: usize = 8 << 20;

pub(crate) struct Thrifty<'a> {
    rest: Bytes,
    mapping: Option<&'a Mapping>,
    released: usize,
}

impl<'a> Thrifty<'a> {
    /// `bytes` are all of `mapping`, if there is one.
    pub fn new(bytes: Bytes, mapping: Option<&'a Mapping>) -> Thrifty<'a> {
        Thrifty { rest: bytes, mapping, released: 0 }
    }
}

impl Buf for Thrifty<'_> {
    fn remaining(&self) -> usize {
        self.rest.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.rest
    }

    fn advance(&mut self, count: usize) {
        self.rest.advance(count);
    }

    fn copy_to_bytes(&mut self, len: usize) -> Bytes {
        let field = self.rest.split_to(len);
        let Some(mapping) = self.mapping else { return field };
        if len < SMALL {
            return Bytes::copy_from_slice(&field);
        }
        let position = mapping.bytes().len() - self.rest.len();
        if position - self.released > STRIDE {
            mapping.release(std::mem::replace(&mut self.released, position)..position);
        }
        field
    }
}
