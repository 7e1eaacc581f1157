//! Kernels that rearrange, repeat, join or cut whole tensors.

use graphlathe_ir::{Op, Tensor};
use ndarray::{ArrayView, Axis};

use super::array::{Call, Kernel};

pub fn kernel(op: Op) -> Option<Kernel> {
    Some(match op {
        Op::Slice | Op::Split | Op::Transpose => strided,
        Op::Expand | Op::Tile => repeat,
        Op::Concat => concat,
        Op::Pad => pad,
        Op::DepthToSpace => depth_to_space,
        _ => return None,
    })
}

/// A result whose element at given coordinates is the first input's `offset + coordinates · strides`.
pub struct View {
    pub shape: Vec<usize>,
    pub offset: usize,
    pub strides: Vec<isize>,
}

pub fn strided_views(call: &Call<'_>) -> Option<Vec<View>> {
    let source = call.input(0)?.shape();
    let strides: Vec<isize> = (0..source.len())
        .map(|axis| source[axis + 1..].iter().product::<usize>() as isize)
        .collect();
    let mut view = View { shape: call.shape(0)?, offset: 0, strides: strides.clone() };
    match call.node.kind() {
        Op::Transpose => match call.node.ints("perm") {
            Some(order) => {
                view.strides = order
                    .iter()
                    .map(|&axis| Some(strides[call.axis(axis)?]))
                    .collect::<Option<_>>()?
            }
            None => view.strides.reverse(),
        },
        Op::Slice => {
            let (axes, steps) = (call.ints(3), call.ints(4));
            for (index, start) in call.ints(1)?.into_iter().enumerate() {
                let axis = call.axis(
                    axes.as_ref().map_or(Some(index as i64), |axes| axes.get(index).copied())?,
                )?;
                let (size, step) = (
                    source[axis] as i64,
                    steps.as_ref().map_or(Some(1), |steps| steps.get(index).copied())?,
                );
                let first = (if start < 0 { start + size } else { start }).min(size - 1).max(0);
                view.offset += first as usize * strides[axis] as usize;
                view.strides[axis] = strides[axis] * step.clamp(-size, size) as isize;
            }
        }
        Op::Split => {
            let (axis, mut offset) = (call.own_axis()?, 0);
            let part = |index: usize| {
                let view = View { shape: call.shape(index)?, offset, strides: strides.clone() };
                offset += view.shape[axis] * strides[axis] as usize;
                Some(view)
            };
            return (0..call.node.outputs().len()).map(part).collect();
        }
        _ => return None,
    }
    Some(vec![view])
}

fn strided(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let pick = |View { shape, offset, strides }: View| {
        let position = |at: ndarray::IxDyn| {
            (0..shape.len()).fold(offset, |sum, axis| {
                sum.wrapping_add_signed(at[axis] as isize * strides[axis])
            })
        };
        call.pick(&shape, ndarray::indices(shape.as_slice()).into_iter().map(position))
    };
    strided_views(call)?.into_iter().map(pick).collect()
}

fn repeat(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let positions = call.positions(0)?;
    call.pick_each(|at| {
        let own = at[at.len() - positions.ndim()..].iter().zip(positions.shape());
        let own: Option<Vec<usize>> = own.map(|(at, &size)| at.checked_rem(size)).collect();
        positions.get(own?.as_slice()).copied()
    })
}

fn concat(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let parts: Vec<_> =
        (0..call.inputs.len()).map(|input| call.positions(input)).collect::<Option<_>>()?;
    let views: Vec<_> = parts.iter().map(ArrayView::from).collect();
    let joined = ndarray::concatenate(Axis(call.own_axis()?), &views).ok()?;
    Some(vec![call.pick(joined.shape(), joined.iter().copied())?])
}

fn pad(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let (positions, pads, mode) = (call.positions(0)?, call.ints(1)?, call.node.string("mode")?);
    let axes = call.ints(3).unwrap_or_else(|| (0..positions.ndim() as i64).collect());
    let mut before = vec![0; positions.ndim()];
    axes.iter()
        .zip(&pads)
        .try_for_each(|(&axis, &pad)| call.axis(axis).map(|axis| before[axis] = pad))?;
    // Whether such a mode sees what negative pads cut off differs between runtimes.
    if mode != "constant" && pads.iter().any(|&pad| pad < 0) {
        return None;
    }
    let filler = call.positions(2).and_then(|value| value.first().copied()).unwrap_or(usize::MAX);
    call.pick_each(|at| {
        let mut source = Vec::with_capacity(at.len());
        for ((&at, before), &size) in at.iter().zip(&before).zip(positions.shape()) {
            let (index, size) = (at as i64 - before, size as i64);
            source.push(match mode {
                _ if (0..size).contains(&index) => index,
                "edge" => index.min(size - 1).max(0),
                "wrap" => index.checked_rem_euclid(size)?,
                "reflect" => {
                    (size - 1) - (index.checked_rem_euclid(2 * (size - 1))? - (size - 1)).abs()
                }
                _ => return Some(filler),
            } as usize);
        }
        positions.get(source.as_slice()).copied()
    })
}

fn depth_to_space(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let (positions, block, depth) =
        (call.positions(0)?, usize::try_from(call.node.int("blocksize")?).ok()?, call.shape(0)?[1]);
    let depth_first = call.node.string("mode")? == "DCR";
    call.pick_each(|at| {
        let cell = at[2] % block * block + at[3] % block;
        let channel = if depth_first { cell * depth + at[1] } else { at[1] * block * block + cell };
        positions.get([at[0], channel, at[2] / block, at[3] / block].as_slice()).copied()
    })
}
