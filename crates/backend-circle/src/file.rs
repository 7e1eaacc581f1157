//! Where the weights lie in a file, behind its flatbuffer.

use std::io::{self, Write};

use graphlathe_ir::{Model, Tensor};

use crate::error::Error;
use crate::tables;

/// The most bytes that a flatbuffer's own offsets reach.
const FLATBUFFER_LIMIT: usize = i32::MAX as usize;
/// In a larger file, weights up to this size stay in the flatbuffer, where loaders look for shapes.
const SMALL: usize = 1024;
/// Kernels read weights in place, with vector instructions.
const ALIGNMENT: usize = 64;
/// Small constants are many, and are not worth a cache line each.
const SMALL_ALIGNMENT: usize = 16;
/// The size of the length that precedes a vector's elements.
const LENGTH_BYTES: usize = size_of::<u32>();

/// A Circle file of which every length is known, though no weight has been read.
pub struct Layout {
    flatbuffer: Vec<u8>,
    weights: Vec<Placed>,
}

/// A weight behind the flatbuffer.
struct Placed {
    tensor: Tensor,
    /// Where its first element lies in the file.
    start: usize,
    /// Whether it is a vector of the flatbuffer, which its length precedes.
    is_vector: bool,
}

impl Layout {
    /// Lays out a model. One of over 2 GB refers to its weights by their offsets in the file.
    pub fn new(model: &Model) -> Result<Layout, Error> {
        let layout = Layout::with_vectors_up_to(model, usize::MAX)?;
        if layout.is_large() { Layout::with_vectors_up_to(model, SMALL) } else { Ok(layout) }
    }

    /// Whether the file is longer than a flatbuffer can be.
    pub fn is_large(&self) -> bool {
        self.byte_len() > FLATBUFFER_LIMIT
    }

    /// Weights of up to `limit` bytes are vectors of the flatbuffer, and come before the others.
    fn with_vectors_up_to(model: &Model, limit: usize) -> Result<Layout, Error> {
        let tables::Flatbuffer { mut bytes, mut buffers } = tables::build(&model.graph, limit)?;
        buffers.sort_by_key(|buffer| !buffer.is_vector);
        let mut weights = Vec::with_capacity(buffers.len());
        let mut end = bytes.len();
        for tables::Buffer { tensor, field, is_vector } in buffers {
            let alignment = if tensor.byte_len() > SMALL { ALIGNMENT } else { SMALL_ALIGNMENT };
            let start = (end + LENGTH_BYTES).next_multiple_of(alignment);
            end = start + tensor.byte_len();
            if is_vector {
                let distance = (start - LENGTH_BYTES - field) as u32;
                bytes[field..][..4].copy_from_slice(&distance.to_le_bytes());
            } else {
                bytes[field..][..8].copy_from_slice(&(start as u64).to_le_bytes());
            }
            weights.push(Placed { tensor, start, is_vector });
        }
        Ok(Layout { flatbuffer: bytes, weights })
    }

    /// The size of the file.
    pub fn byte_len(&self) -> usize {
        match self.weights.last() {
            Some(last) => last.start + last.tensor.byte_len(),
            None => self.flatbuffer.len(),
        }
    }

    /// Writes the file, and lets go of each weight's pages once it is written.
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        out.write_all(&self.flatbuffer)?;
        let mut written = self.flatbuffer.len();
        for Placed { tensor, start, is_vector } in &self.weights {
            let length = if *is_vector { tensor.byte_len() as u32 } else { 0 };
            let padding = start - LENGTH_BYTES - written;
            out.write_all(&[0; ALIGNMENT][..padding])?;
            out.write_all(&length.to_le_bytes())?;
            for chunk in tensor.chunks() {
                out.write_all(&tensor.read(chunk.clone()))?;
                tensor.release(chunk);
            }
            written = start + tensor.byte_len();
        }
        Ok(())
    }
}
