//! Bytes in which large tensors stand as references, so that every length is known before any
//! tensor is read.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use graphlathe_ir::Tensor;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};
use rayon::prelude::*;

/// Smaller tensors are copied into the rope: a write of their own would cost more.
const SMALL: usize = 256;
/// About how much one write carries.
const BATCH: usize = 1 << 20;
/// A write that is this many bytes behind the newest one is taken to have finished.
const LAG: usize = 16 * BATCH;

/// An encoded message, or the contents of a data file.
#[derive(Default)]
pub(crate) struct Rope {
    bytes: Vec<u8>,
    /// Each tensor, and the position in `bytes` before which it stands.
    tensors: Vec<(usize, Tensor)>,
    /// The bytes of all those tensors together.
    tensor_len: usize,
}

/// A stretch of the rope that is copied in one step.
enum Piece<'a> {
    Bytes(&'a [u8]),
    Elements(&'a Tensor, Range<usize>),
}

impl Rope {
    pub fn len(&self) -> usize {
        self.bytes.len() + self.tensor_len
    }

    /// Appends the fields of a message. Protobuf lets a message's fields come in any order.
    pub fn fields(&mut self, message: &impl Message) {
        message.encode_raw(&mut self.bytes);
    }

    /// Appends bytes that are encoded already.
    pub fn raw(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Appends a field whose contents are `inner`.
    pub fn nest(&mut self, field: u32, mut inner: Rope) {
        self.header(field, inner.len());
        let base = self.bytes.len();
        if inner.bytes.len() > base.max(BATCH) {
            // Reuse the larger buffer, so that a graph with much metadata is not held twice.
            inner.bytes.splice(0..0, std::mem::take(&mut self.bytes));
            self.bytes = inner.bytes;
        } else {
            self.raw(&inner.bytes);
        }
        self.tensors.extend(inner.tensors.into_iter().map(|(at, tensor)| (base + at, tensor)));
        self.tensor_len += inner.tensor_len;
    }

    /// Starts a field whose `len` bytes follow.
    pub fn header(&mut self, field: u32, len: usize) {
        encode_key(field, WireType::LengthDelimited, &mut self.bytes);
        encode_varint(len as u64, &mut self.bytes);
    }

    /// Appends a tensor's raw data.
    pub fn tensor(&mut self, tensor: &Tensor) {
        if tensor.byte_len() < SMALL {
            self.raw(&tensor.bytes());
            tensor.release(0..tensor.len());
            return;
        }
        self.tensors.push((self.bytes.len(), tensor.clone()));
        self.tensor_len += tensor.byte_len();
    }

    /// Pads with zeros up to a multiple of `alignment`.
    pub fn align(&mut self, alignment: usize) {
        let padding = self.len().next_multiple_of(alignment) - self.len();
        self.bytes.resize(self.bytes.len() + padding, 0);
    }

    fn pieces(&self) -> Vec<Piece<'_>> {
        let mut pieces = Vec::new();
        let mut done = 0;
        for (at, tensor) in &self.tensors {
            pieces.push(Piece::Bytes(&self.bytes[done..*at]));
            pieces.extend(tensor.chunks().map(|chunk| Piece::Elements(tensor, chunk)));
            done = *at;
        }
        pieces.push(Piece::Bytes(&self.bytes[done..]));
        pieces
    }

    /// `buffer` must be as long as the rope.
    pub fn fill(&self, mut buffer: &mut [u8]) {
        let pieces = self.pieces();
        let parts: Vec<_> = pieces
            .iter()
            .filter_map(|piece| Some((piece, buffer.split_off_mut(..piece.len())?)))
            .collect();
        if self.is_worth_threads() {
            parts.into_par_iter().for_each(|(piece, part)| piece.copy_to(part));
        } else {
            for (piece, part) in parts {
                piece.copy_to(part);
            }
        }
    }

    /// Reads and converts batches in parallel, while the file takes them nearly in order.
    pub fn write_to(&self, file: &mut File) -> io::Result<()> {
        let pieces = self.pieces();
        let batches = Batches { rest: &pieces, offset: 0, computed: VecDeque::new() };
        let file = Mutex::new(file);
        if self.is_worth_threads() {
            return batches
                .par_bridge()
                .try_for_each_init(Vec::new, |buffer, batch| batch.write(buffer, &file));
        }
        for batch in batches {
            batch.write(&mut Vec::new(), &file)?;
        }
        Ok(())
    }

    fn is_worth_threads(&self) -> bool {
        self.len() > BATCH
    }
}

/// The pieces that go into one write.
struct Batch<'a> {
    /// Where in the file they start.
    offset: usize,
    pieces: &'a [Piece<'a>],
}

impl Batch<'_> {
    /// Gathers the pieces in `buffer`, and holds the lock only to write that.
    fn write(&self, buffer: &mut Vec<u8>, file: &Mutex<&mut File>) -> io::Result<()> {
        let len = self.pieces.iter().map(Piece::len).sum();
        buffer.resize(buffer.len().max(len), 0);
        let mut start = 0;
        for piece in self.pieces {
            let end = start + piece.len();
            piece.copy_to(&mut buffer[start..end]);
            start = end;
        }
        let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(self.offset as u64))?;
        file.write_all(&buffer[..len])
    }
}

/// Hands out pieces in batches of at most [`BATCH`] bytes. A longer piece is a batch by itself.
struct Batches<'a> {
    rest: &'a [Piece<'a>],
    /// Where in the file `rest` starts.
    offset: usize,
    /// The computed tensors that have been handed out, each after the offset at which it ends.
    computed: VecDeque<(usize, &'a Tensor)>,
}

impl Batches<'_> {
    /// Releases the sources of computed tensors once more, when all their writes must have ended.
    /// A slower thread may have mapped a source again after the last chunk released it.
    fn release_finished(&mut self) {
        let offset = self.offset;
        while let Some((_, tensor)) = self.computed.pop_front_if(|(end, _)| *end + LAG < offset) {
            tensor.release(0..tensor.len());
        }
    }
}

impl<'a> Iterator for Batches<'a> {
    type Item = Batch<'a>;

    fn next(&mut self) -> Option<Batch<'a>> {
        let start = self.offset;
        let mut count = 0;
        for piece in self.rest {
            let end = self.offset + piece.len();
            if count > 0 && end - start > BATCH {
                break;
            }
            self.offset = end;
            count += 1;
            if let Some(tensor) = piece.ends_computed_tensor() {
                self.computed.push_back((end, tensor));
            }
        }
        self.release_finished();
        if count == 0 {
            return None;
        }
        Some(Batch { offset: start, pieces: self.rest.split_off(..count)? })
    }
}

impl<'a> Piece<'a> {
    /// The tensor, if this is the last chunk of one that is computed as it is read.
    fn ends_computed_tensor(&self) -> Option<&'a Tensor> {
        match self {
            Piece::Elements(tensor, range)
                if range.end == tensor.len() && tensor.as_bytes().is_none() =>
            {
                Some(tensor)
            }
            _ => None,
        }
    }

    fn len(&self) -> usize {
        match self {
            Piece::Bytes(bytes) => bytes.len(),
            Piece::Elements(tensor, range) => (range.len() * tensor.dtype().bits()).div_ceil(8),
        }
    }

    fn copy_to(&self, buffer: &mut [u8]) {
        match self {
            Piece::Bytes(bytes) => buffer.copy_from_slice(bytes),
            Piece::Elements(tensor, range) => {
                tensor.read_into(range.clone(), buffer);
                tensor.release(range.clone());
            }
        }
    }
}
