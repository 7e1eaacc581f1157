//! Makes tensors that are computed from others as they are read, so that large weights are never held.

use itertools::Itertools;

use super::recipe::Recipe;
use super::{Data, Tensor};
use crate::DType;

impl Tensor {
    fn derived(&self, dtype: DType, shape: &[usize], recipe: Recipe<Tensor>) -> Tensor {
        Tensor::unchecked(dtype, shape, Data::Derived(self.clone(), recipe))
    }

    /// Defers a conversion between f32 and f16 or bf16. It rounds to nearest and does not clamp.
    pub fn converted(&self, dtype: DType) -> Option<Tensor> {
        let is_pair = |wide: DType, narrow: DType| wide == DType::F32 && narrow.is_half();
        if !is_pair(self.dtype(), dtype) && !is_pair(dtype, self.dtype()) {
            return None;
        }
        Some(self.derived(dtype, self.shape(), Recipe::Converted))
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
        if ordered { self.reshaped(shape) } else { None }
    }

    /// Defers multiplying an f32 tensor by `factors`, each for `run` elements in turn.
    pub fn scaled(&self, factors: &[f32], run: usize) -> Option<Tensor> {
        if self.dtype() != DType::F32 || factors.is_empty() || run == 0 {
            return None;
        }
        Some(self.derived(
            DType::F32,
            self.shape(),
            Recipe::Scaled { factors: factors.into(), run },
        ))
    }

    /// Defers concatenating float tensors along their last axis.
    pub fn side_by_side(parts: &[Tensor]) -> Option<Tensor> {
        let first = parts.first()?;
        let (_, lead) = first.shape().split_last()?;
        let mut with_widths = Vec::new();
        for part in parts {
            let (&width, own_lead) = part.shape().split_last()?;
            if own_lead != lead || part.dtype() != first.dtype() {
                return None;
            }
            with_widths.push((part.clone(), width));
        }
        let width: usize = with_widths.iter().map(|(_, width)| width).sum();
        if width == 0 || !first.dtype().is_float() || first.dtype().bits() < 8 {
            return None;
        }
        let shape = [lead, &[width]].concat();
        Some(first.derived(first.dtype(), &shape, Recipe::Joined(with_widths.into())))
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
    let stays_inside = (0..grid.len()).all(|axis| start[axis] + reach(axis) < grid[axis]);
    if stays_inside { Some((start, steps)) } else { None }
}
