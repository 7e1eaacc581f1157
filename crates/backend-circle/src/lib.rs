//! Writes a model as Circle: TFLite's flatbuffer, with the identifier `CIR0`.
//!
//! The model must be legal already, which means that all its nodes are of the [`DOMAIN`] dialect
//! and all its shapes are fixed. The flatbuffer holds only the graph. Weights are streamed behind
//! it, so they are never in memory together.

mod builtins;
pub mod passes;
mod tables;

use std::io::{self, Write};

use graphlathe_ir::{Model, Tensor};

/// The dialect whose operators this crate writes. They have the names of Circle's opcodes.
pub const DOMAIN: &str = "circle";

/// The most bytes that a flatbuffer's own offsets reach.
const FLATBUFFER_LIMIT: usize = i32::MAX as usize;
/// In a larger file, weights up to this size stay in the flatbuffer, where loaders look for shapes.
const SMALL: usize = 1024;
/// Kernels read weights in place, with vector instructions.
const ALIGNMENT: usize = 64;

/// A part of the model that Circle cannot hold.
#[derive(Debug, thiserror::Error)]
#[error("{subject} cannot be written as Circle: {reason}")]
pub struct Error {
    subject: String,
    reason: String,
}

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

    fn with_vectors_up_to(model: &Model, limit: usize) -> Result<Layout, Error> {
        let (mut flatbuffer, mut buffers) = tables::build(&model.graph, limit)?;
        buffers.sort_by_key(|buffer| !buffer.is_vector);
        let mut end = flatbuffer.len();
        let place = |tables::Buffer { tensor, field, is_vector }| {
            // Small constants are many, and are not worth a cache line each.
            let alignment = if tensor.byte_len() > SMALL { ALIGNMENT } else { 16 };
            let start = (end + size_of::<u32>()).next_multiple_of(alignment);
            end = start + tensor.byte_len();
            if is_vector {
                let distance = (start - size_of::<u32>() - field) as u32;
                flatbuffer[field..][..4].copy_from_slice(&distance.to_le_bytes());
            } else {
                flatbuffer[field..][..8].copy_from_slice(&(start as u64).to_le_bytes());
            }
            Placed { tensor, start, is_vector }
        };
        let weights = buffers.into_iter().map(place).collect();
        Ok(Layout { flatbuffer, weights })
    }

    /// The size of the file.
    pub fn byte_len(&self) -> usize {
        let end = |last: &Placed| last.start + last.tensor.byte_len();
        self.weights.last().map_or(self.flatbuffer.len(), end)
    }

    /// Writes the file, and lets go of each weight's pages once it is written.
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        out.write_all(&self.flatbuffer)?;
        let mut written = self.flatbuffer.len();
        for Placed { tensor, start, is_vector } in &self.weights {
            let length = if *is_vector { tensor.byte_len() as u32 } else { 0 };
            out.write_all(&[0; ALIGNMENT][..start - size_of::<u32>() - written])?;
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
