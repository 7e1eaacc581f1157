//! Decoding from a mapped file without keeping it resident.
//!
//! The decoder reads only the few bytes between weights, but each such read can map megabytes.

use bytes::{Buf, Bytes};
use graphlathe_files::Mapping;
use graphlathe_ir::Storage;

/// Shorter fields are copied: they are read often, and each read would map a page again.
const SMALL: usize = 256;
/// How many bytes the decoder moves before the pages behind it are released.
const RELEASE_INTERVAL: usize = 8 << 20;

/// Input for the decoder that releases the mapped pages which it has passed.
pub(crate) struct ReleasingBuf<'a> {
    pub rest: Bytes,
    /// The file that `rest` may be a part of.
    pub mapping: Option<&'a Mapping>,
    /// Where in the file pages were last released. It outlasts one message.
    pub released: &'a mut usize,
}

impl Buf for ReleasingBuf<'_> {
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
        let Some(mapping) = self.mapping else { return self.rest.split_to(len) };
        let Some(range) = mapping.range_of(&self.rest[..len]) else {
            return self.rest.split_to(len);
        };
        // Nodes are decoded after the graph around them, so the decoder also goes back.
        if range.end.abs_diff(*self.released) > RELEASE_INTERVAL {
            let last = std::mem::replace(self.released, range.end);
            mapping.release(last.min(range.end)..last.max(range.end));
        }
        let field = self.rest.split_to(len);
        if len < SMALL { Bytes::copy_from_slice(&field) } else { field }
    }
}
