//! How the elements of a deferred tensor are computed from those of its source.

use std::borrow::Cow;
use std::ops::Range;

use super::convert;
use crate::DType;

/// Columns that are gathered together, so that a transposed read uses all of each cache line.
const TILE: usize = 16;
/// With this many rows it reads several cache lines in a row, which the processor fetches ahead.
const TILE_ROWS: usize = 256;

/// What a recipe reads. The methods are those of [`Tensor`](super::Tensor).
pub(super) trait Source {
    fn dtype(&self) -> DType;
    fn count(&self) -> usize;
    fn read(&self, elements: Range<usize>) -> Cow<'_, [u8]>;
    fn read_into(&self, elements: Range<usize>, out: &mut [u8]);
    fn release(&self, elements: Range<usize>);
}

#[derive(Clone)]
pub(super) enum Recipe<S> {
    /// The source's elements in another float type.
    Converted,
    /// The source's element `offset + coordinates · strides`, over `shape`.
    Strided { shape: Box<[usize]>, offset: usize, strides: Box<[isize]> },
    /// Each run of `run` elements times the next of `factors`, which repeat.
    Scaled { factors: Box<[f32]>, run: usize },
    /// Each row of the source, which is the first of these, followed by the same row of the others.
    Joined(Box<[(S, usize)]>),
}

impl<S: Source> Recipe<S> {
    pub fn read_into(&self, source: &S, dtype: DType, elements: Range<usize>, out: &mut [u8]) {
        match self {
            Recipe::Converted => {
                convert::floats(&source.read(elements), source.dtype(), dtype, out)
            }
            Recipe::Strided { shape, offset, strides } => {
                // The source of a view is never a recipe, so this borrows its bytes.
                let bytes = &source.read(0..source.count());
                let view = View { bytes, shape, offset: *offset, strides };
                match dtype.bits() {
                    8 => view.gather::<1>(elements, out),
                    16 => view.gather::<2>(elements, out),
                    32 => view.gather::<4>(elements, out),
                    _ => view.gather::<8>(elements, out),
                }
            }
            Recipe::Joined(parts) => read_joined(parts, dtype.bits() / 8, elements, out),
            Recipe::Scaled { factors, run } => {
                source.read_into(elements.clone(), out);
                scale(out.as_chunks_mut().0, elements.start, factors, *run);
            }
        }
    }

    pub fn release(&self, source: &S, elements: Range<usize>) {
        match self {
            // Any part of it may read from all over the source.
            Recipe::Strided { shape, .. } if elements.end < shape.iter().product() => {}
            Recipe::Strided { .. } => source.release(0..source.count()),
            Recipe::Converted | Recipe::Scaled { .. } => source.release(elements),
            Recipe::Joined(parts) => {
                let (rows, _) = whole_rows(parts, &elements);
                for (part, width) in parts {
                    part.release(rows.start * width..rows.end * width);
                }
            }
        }
    }
}

/// `size` is that of an element, in bytes.
fn read_joined(
    parts: &[(impl Source, usize)],
    size: usize,
    elements: Range<usize>,
    out: &mut [u8],
) {
    let (rows, width) = whole_rows(parts, &elements);
    let blocks: Vec<_> = parts
        .iter()
        .map(|(part, own)| (part.read(rows.start * own..rows.end * own), own * size))
        .collect();
    let mut joined = Vec::with_capacity(rows.len() * width * size);
    for row in 0..rows.len() {
        for (block, row_bytes) in &blocks {
            joined.extend_from_slice(&block[row * row_bytes..][..*row_bytes]);
        }
    }
    let skipped = (elements.start - rows.start * width) * size;
    out.copy_from_slice(&joined[skipped..][..out.len()]);
}

/// Multiplies f32 `words`, of which the first is element `start` of the tensor.
fn scale(words: &mut [[u8; 4]], start: usize, factors: &[f32], run: usize) {
    let multiply = |word: &mut [u8; 4], factor: f32| {
        *word = (f32::from_le_bytes(*word) * factor).to_le_bytes();
    };
    let factors = factors.iter().cycle().skip(start / run % factors.len());
    if run == 1 {
        for (word, &factor) in words.iter_mut().zip(factors) {
            multiply(word, factor);
        }
        return;
    }
    let (head, rest) = words.split_at_mut((run - start % run).min(words.len()));
    for (words, &factor) in std::iter::once(head).chain(rest.chunks_mut(run)).zip(factors) {
        for word in words {
            multiply(word, factor);
        }
    }
}

/// The rows of joined tensors that hold `elements`, and their width.
fn whole_rows<S>(parts: &[(S, usize)], elements: &Range<usize>) -> (Range<usize>, usize) {
    let width: usize = parts.iter().map(|(_, width)| width).sum();
    (elements.start / width..elements.end.div_ceil(width), width)
}

struct View<'a> {
    bytes: &'a [u8],
    shape: &'a [usize],
    offset: usize,
    strides: &'a [isize],
}

impl View<'_> {
    /// Where element `flat` lies in the source.
    fn position(&self, mut flat: usize) -> usize {
        self.shape.iter().zip(self.strides).rev().fold(self.offset, |position, (&size, &stride)| {
            let coordinate = flat % size;
            flat /= size;
            position.wrapping_add_signed(coordinate as isize * stride)
        })
    }

    fn gather<const WIDTH: usize>(&self, elements: Range<usize>, out: &mut [u8]) {
        let (source, out) = (self.bytes.as_chunks::<WIDTH>().0, out.as_chunks_mut::<WIDTH>().0);
        let (length, stride) =
            (self.shape[self.shape.len() - 1], self.strides[self.shape.len() - 1]);
        let mut done = 0;
        while done < out.len() {
            let (first, left) = (elements.start + done, out.len() - done);
            let columns = (length - first % length).min(left);
            let rows = if columns == length { TILE_ROWS.min(left / length) } else { 1 };
            let mut starts = [0; TILE_ROWS];
            for (row, start) in starts[..rows].iter_mut().enumerate() {
                *start = self.position(first + row * length);
            }
            for tile in (0..columns).step_by(TILE) {
                for (row, start) in starts[..rows].iter().enumerate() {
                    let targets = &mut out[done + row * length..][tile..columns.min(tile + TILE)];
                    for (column, target) in (tile..).zip(targets) {
                        *target = source[start.wrapping_add_signed(column as isize * stride)];
                    }
                }
            }
            done += rows * columns;
        }
    }
}
