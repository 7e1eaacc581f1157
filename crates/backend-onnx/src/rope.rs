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
/// How far behind the newest write the oldest unfinished one is taken to be.
const LAG: usize = 16 * BATCH;

#[derive(Default)]
pub(crate) struct Rope {
    bytes: Vec<u8>,
    /// Each tensor, and the position in `bytes` before which it stands.
    tensors: Vec<(usize, Tensor)>,
    tensor_len: usize,
}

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

    pub fn raw(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// Appends a field whose contents are `inner`.
    pub fn nest(&mut self, field: u32, mut inner: Rope) {
        self.header(field, inner.len());
        let base = self.bytes.len();
        if inner.bytes.len() > base.max(BATCH) {
            // A graph with much metadata is not held twice.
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

    pub fn tensor(&mut self, tensor: &Tensor) {
        if tensor.byte_len() < SMALL {
            self.raw(&tensor.bytes());
            return tensor.release(0..tensor.len());
        }
        self.tensors.push((self.bytes.len(), tensor.clone()));
        self.tensor_len += tensor.byte_len();
    }

    pub fn align(&mut self, alignment: usize) {
        let padding = self.len().next_multiple_of(alignment) - self.len();
        self.bytes.resize(self.bytes.len() + padding, 0);
    }

    fn pieces(&self) -> Vec<Piece<'_>> {
        let (mut pieces, mut done) = (Vec::new(), 0);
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
        match self.len() {
            // Not worth starting threads for.
            ..=BATCH => parts.into_iter().for_each(|(piece, part)| piece.copy_to(part)),
            _ => parts.into_par_iter().for_each(|(piece, part)| piece.copy_to(part)),
        }
    }

    /// Reads and converts batches in parallel, while the file takes them nearly in order.
    pub fn write_to(&self, file: &mut File) -> io::Result<()> {
        let pieces = self.pieces();
        let (mut rest, mut offset) = (pieces.as_slice(), 0);
        let mut written = VecDeque::<(usize, &Tensor)>::new();
        let batches = std::iter::from_fn(|| {
            let start = offset;
            let mut count = 0;
            while let Some(piece) =
                rest.get(count).filter(|piece| count == 0 || offset - start + piece.len() <= BATCH)
            {
                (offset, count) = (offset + piece.len(), count + 1);
                written.extend(piece.ends_recipe().map(|tensor| (offset, tensor)));
            }
            // A slower thread may have mapped a recipe's source again after its last chunk let go of it.
            while let Some((_, tensor)) = written.pop_front_if(|(end, _)| *end + LAG < offset) {
                tensor.release(0..tensor.len());
            }
            rest.split_off(..count).filter(|batch| !batch.is_empty()).map(|batch| (start, batch))
        });
        let file = Mutex::new(file);
        let write = |buffer: &mut Vec<u8>, (start, batch): (usize, &[Piece<'_>])| {
            let len = batch.iter().map(Piece::len).sum();
            buffer.resize(buffer.len().max(len), 0);
            let mut rest = &mut buffer[..len];
            batch.iter().for_each(|piece| {
                piece.copy_to(rest.split_off_mut(..piece.len()).unwrap_or_default())
            });
            let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
            file.seek(SeekFrom::Start(start as u64))?;
            file.write_all(&buffer[..len])
        };
        if self.len() <= BATCH {
            // Not worth starting threads for.
            return batches.into_iter().try_for_each(|batch| write(&mut Vec::new(), batch));
        }
        batches.par_bridge().try_for_each_init(Vec::new, write)
    }
}

impl<'a> Piece<'a> {
    /// The tensor, if this is the last chunk of one that is computed as it is read.
    fn ends_recipe(&self) -> Option<&'a Tensor> {
        let Piece::Elements(tensor, range) = self else { return None };
        (range.end == tensor.len() && tensor.as_bytes().is_none()).then_some(tensor)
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
