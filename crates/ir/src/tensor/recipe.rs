//! Tensors that are computed from others as they are read, so that large weights are never held.

use std::ops::Range;

use itertools::Itertools;

use super::{Data, Tensor, convert};
use crate::DType;

/// Columns that are gathered together, so that a transposed read uses all of each cache line.
const TILE: usize = 16;
/// With this many rows it reads several cache lines in a row, which the processor fetches ahead.
const TILE_ROWS: usize = 256;

#[derive(Clone)]
pub(super) enum Recipe {
    /// The source's elements in another float type.
    Converted,
    /// The source's element `offset + coordinates · strides`, over `shape`.
    Strided { shape: Box<[usize]>, offset: usize, strides: Box<[isize]> },
    /// Each run of `run` elements times the next of `factors`, which repeat.
    Scaled { factors: Box<[f32]>, run: usize },
    /// Each row of the source, which is the first of these, followed by the same row of the others.
    Joined(Box<[(Tensor, usize)]>),
}

impl Tensor {
    fn derived(&self, dtype: DType, shape: &[usize], recipe: Recipe) -> Tensor {
        Tensor::unchecked(dtype, shape, Data::Derived(self.clone(), recipe))
    }

    /// Defers a conversion between f32 and f16 or bf16. It rounds to nearest and does not clamp.
    pub fn converted(&self, dtype: DType) -> Option<Tensor> {
        let is_pair = |wide: DType, narrow: DType| wide == DType::F32 && narrow.is_half();
        (is_pair(self.dtype(), dtype) || is_pair(dtype, self.dtype()))
            .then(|| self.derived(dtype, self.shape(), Recipe::Converted))
    }

    /// Defers a transpose or a slice: `strides` and `offset` count elements of this tensor.
    /// `None` if they lead outside it, or if it is a recipe whose axes they cut across.
    pub fn strided(&self, shape: &[usize], offset: usize, strides: &[isize]) -> Option<Tensor> {
        let ends =
            shape.iter().zip(strides).map(|(&size, &stride)| (size as i128 - 1) * stride as i128);
        let (first, last) = ends.fold((offset as i128, offset as i128), |(first, last), end| {
            (first + end.min(0), last + end.max(0))
        });
        let inside = shape.len() == strides.len()
            && !shape.is_empty()
            && !shape.contains(&0)
            && first >= 0
            && last < self.len() as i128;
        if !inside || !matches!(self.dtype().bits(), 8 | 16 | 32 | 64) {
            return None;
        }
        let Data::Derived(source, recipe) = &self.0.data else {
            let recipe = Recipe::Strided { shape: shape.into(), offset, strides: strides.into() };
            return Some(self.derived(self.dtype(), shape, recipe));
        };
        // A view reads from all over its source, so it goes below any other recipe.
        match recipe {
            Recipe::Converted => source.strided(shape, offset, strides)?.converted(self.dtype()),
            Recipe::Scaled { factors, run } => {
                let rounds = self.len().div_ceil(factors.len() * run);
                let (start, steps) = walk(&[rounds, factors.len(), *run], shape, offset, strides)?;
                let view = source.strided(shape, offset, strides)?;
                let moving = (0..shape.len()).filter(|&axis| steps[axis][1] != 0);
                let Some(axis) = moving.at_most_one().ok()? else {
                    return view.scaled(&[factors[start[1]]], view.len());
                };
                let met = factors[start[1]..].iter().step_by(steps[axis][1]).take(shape[axis]);
                view.scaled(&met.copied().collect_vec(), shape[axis + 1..].iter().product())
            }
            Recipe::Strided { shape: own, offset: base, strides: own_strides } => {
                let (start, steps) = walk(own, shape, offset, strides)?;
                let distance = |at: &[usize]| -> isize {
                    at.iter().zip(own_strides).map(|(&at, stride)| at as isize * stride).sum()
                };
                let strides = steps.iter().map(|step| distance(step)).collect_vec();
                let offset = base.wrapping_add_signed(distance(&start));
                source.in_order(shape, &strides).or_else(|| source.strided(shape, offset, &strides))
            }
            Recipe::Joined(_) => None,
        }
    }

    /// This tensor in `shape`, if `strides` visit all of its elements in their own order.
    fn in_order(&self, shape: &[usize], strides: &[isize]) -> Option<Tensor> {
        let dense = |axis: usize| shape[axis + 1..].iter().product::<usize>() as isize;
        let ordered = (0..shape.len()).all(|axis| shape[axis] == 1 || strides[axis] == dense(axis));
        ordered.then(|| self.reshaped(shape))?
    }

    /// Defers multiplying an f32 tensor by `factors`, each for `run` elements in turn.
    pub fn scaled(&self, factors: &[f32], run: usize) -> Option<Tensor> {
        let recipe = Recipe::Scaled { factors: factors.into(), run };
        (self.dtype() == DType::F32 && !factors.is_empty() && run > 0)
            .then(|| self.derived(DType::F32, self.shape(), recipe))
    }

    /// Defers concatenating float tensors along their last axis.
    pub fn side_by_side(parts: &[Tensor]) -> Option<Tensor> {
        let (first, (_, lead)) = (parts.first()?, parts.first()?.shape().split_last()?);
        let with_width = |part: &Tensor| {
            let (&width, own) = part.shape().split_last()?;
            (own == lead && part.dtype() == first.dtype()).then(|| (part.clone(), width))
        };
        let parts: Box<[_]> = parts.iter().map(with_width).collect::<Option<_>>()?;
        let width: usize = parts.iter().map(|(_, width)| width).sum();
        (width > 0 && first.dtype().is_float() && first.dtype().bits() >= 8).then(|| {
            first.derived(first.dtype(), &[lead, &[width]].concat(), Recipe::Joined(parts))
        })
    }
}

impl Recipe {
    pub fn read_into(&self, source: &Tensor, dtype: DType, elements: Range<usize>, out: &mut [u8]) {
        match self {
            Recipe::Converted => {
                convert::floats(&source.read(elements), source.dtype(), dtype, out)
            }
            Recipe::Strided { shape, offset, strides } => {
                let view = View {
                    bytes: source.as_bytes().unwrap_or_default(),
                    shape,
                    offset: *offset,
                    strides,
                };
                match dtype.bits() {
                    8 => view.gather::<1>(elements, out),
                    16 => view.gather::<2>(elements, out),
                    32 => view.gather::<4>(elements, out),
                    _ => view.gather::<8>(elements, out),
                }
            }
            Recipe::Joined(parts) => {
                let (size, (rows, width)) = (dtype.bits() / 8, whole_rows(parts, &elements));
                let blocks: Vec<_> = parts
                    .iter()
                    .map(|(part, own)| (part.read(rows.start * own..rows.end * own), own * size))
                    .collect();
                let mut joined = Vec::with_capacity(rows.len() * width * size);
                for row in 0..rows.len() {
                    blocks.iter().for_each(|(block, own)| {
                        joined.extend_from_slice(&block[row * own..][..*own])
                    });
                }
                out.copy_from_slice(
                    &joined[(elements.start - rows.start * width) * size..][..out.len()],
                );
            }
            Recipe::Scaled { factors, run } => {
                source.read_into(elements.clone(), out);
                let scale = |word: &mut [u8; 4], factor: f32| {
                    *word = (f32::from_le_bytes(*word) * factor).to_le_bytes()
                };
                let words = out.as_chunks_mut().0;
                let factors = factors.iter().cycle().skip(elements.start / run % factors.len());
                if *run == 1 {
                    return words
                        .iter_mut()
                        .zip(factors)
                        .for_each(|(word, &factor)| scale(word, factor));
                }
                let (head, rest) =
                    words.split_at_mut((run - elements.start % run).min(elements.len()));
                for (words, &factor) in
                    std::iter::once(head).chain(rest.chunks_mut(*run)).zip(factors)
                {
                    words.iter_mut().for_each(|word| scale(word, factor));
                }
            }
        }
    }

    pub fn release(&self, source: &Tensor, elements: Range<usize>) {
        match self {
            // Any part of it may read from all over the source.
            Recipe::Strided { shape, .. } if elements.end < shape.iter().product() => {}
            Recipe::Strided { .. } => source.release(0..source.len()),
            Recipe::Converted | Recipe::Scaled { .. } => source.release(elements),
            Recipe::Joined(parts) => {
                let (rows, _) = whole_rows(parts, &elements);
                parts.iter().for_each(|(part, own)| part.release(rows.start * own..rows.end * own));
            }
        }
    }
}

/// A view in the coordinates of `grid`: those of its first element, and those of a step along
/// each of its axes. `None` if it goes backwards, or runs over the end of one of the grid's axes.
fn walk(
    grid: &[usize],
    shape: &[usize],
    offset: usize,
    strides: &[isize],
) -> Option<(Vec<usize>, Vec<Vec<usize>>)> {
    let coordinates = |flat: usize| {
        let at = |axis: usize| flat / grid[axis + 1..].iter().product::<usize>() % grid[axis];
        (0..grid.len()).map(at).collect_vec()
    };
    let step = |(&size, &stride): (&usize, &isize)| {
        Some(coordinates(if size == 1 { 0 } else { stride.try_into().ok()? }))
    };
    let start = coordinates(offset);
    let steps: Vec<_> = shape.iter().zip(strides).map(step).collect::<Option<_>>()?;
    let reach = |axis: usize| -> usize {
        steps.iter().zip(shape).map(|(step, size)| step[axis] * (size - 1)).sum()
    };
    (0..grid.len()).all(|axis| start[axis] + reach(axis) < grid[axis]).then_some((start, steps))
}

/// The rows of joined tensors that hold `elements`, and their width.
fn whole_rows(parts: &[(Tensor, usize)], elements: &Range<usize>) -> (Range<usize>, usize) {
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
            (0..rows).for_each(|row| starts[row] = self.position(first + row * length));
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
