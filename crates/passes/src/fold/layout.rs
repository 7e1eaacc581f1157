//! Kernels that rearrange, repeat, join or cut whole tensors.

use graphlathe_ir::Op;
use itertools::izip;
use ndarray::{ArrayView, Axis, Dimension};

use super::call::{Call, Kernel, Results};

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

/// A result that reads the first input at `offset + coordinates · strides`.
pub struct View {
    pub shape: Vec<usize>,
    pub offset: usize,
    pub strides: Vec<isize>,
}

impl View {
    fn position(&self, at: &[usize]) -> usize {
        let steps = at.iter().zip(&self.strides).map(|(&index, stride)| index as isize * stride);
        steps.fold(self.offset, usize::wrapping_add_signed)
    }
}

/// The results of a Transpose, a Slice or a Split. `None` for any other operator.
pub fn strided_views(call: &Call<'_>) -> Option<Vec<View>> {
    let shape = call.input(0)?.shape();
    let strides = (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() as isize);
    match call.node.kind() {
        Op::Transpose => Some(vec![transposed_view(call, strides.collect())?]),
        Op::Slice => Some(vec![sliced_view(call, strides.collect())?]),
        Op::Split => split_views(call, strides.collect()),
        _ => None,
    }
}

fn transposed_view(call: &Call<'_>, strides: Vec<isize>) -> Option<View> {
    let strides = match call.node.ints("perm") {
        Some(order) => {
            order.iter().map(|&axis| Some(strides[call.axis(axis)?])).collect::<Option<_>>()?
        }
        None => strides.into_iter().rev().collect(),
    };
    Some(View { shape: call.shape(0)?, offset: 0, strides })
}

/// The ends are not read, since inference has applied them to the shape.
fn sliced_view(call: &Call<'_>, strides: Vec<isize>) -> Option<View> {
    let source = call.input(0)?.shape();
    let starts = call.ints(1)?;
    let axes = call.ints(3).unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = call.ints(4).unwrap_or_else(|| vec![1; starts.len()]);
    let mut view = View { shape: call.shape(0)?, offset: 0, strides: strides.clone() };
    for (index, start) in starts.into_iter().enumerate() {
        let axis = call.axis(*axes.get(index)?)?;
        let size = source[axis] as i64;
        let start = if start < 0 { start + size } else { start };
        let first = start.min(size - 1).max(0);
        let step = (*steps.get(index)?).clamp(-size, size);
        view.offset += first as usize * strides[axis] as usize;
        view.strides[axis] = strides[axis] * step as isize;
    }
    Some(view)
}

fn split_views(call: &Call<'_>, strides: Vec<isize>) -> Option<Vec<View>> {
    let axis = call.own_axis()?;
    let mut views = Vec::new();
    let mut offset = 0;
    for result in 0..call.node.outputs().len() {
        let view = View { shape: call.shape(result)?, offset, strides: strides.clone() };
        offset += view.shape[axis] * strides[axis] as usize;
        views.push(view);
    }
    Some(views)
}

fn strided(call: &Call<'_>) -> Results {
    let pick = |view: &View| {
        let coordinates = ndarray::indices(view.shape.as_slice()).into_iter();
        call.pick(&view.shape, coordinates.map(|at| view.position(at.slice())))
    };
    strided_views(call)?.iter().map(pick).collect()
}

/// Expand and Tile both start an axis again where it ends.
fn repeat(call: &Call<'_>) -> Results {
    let positions = call.positions(0)?;
    call.pick_each(|at| {
        let own = at[at.len() - positions.ndim()..].iter().zip(positions.shape());
        let own: Option<Vec<usize>> = own.map(|(at, &size)| at.checked_rem(size)).collect();
        positions.get(own?.as_slice()).copied()
    })
}

fn concat(call: &Call<'_>) -> Results {
    let parts: Vec<_> =
        (0..call.inputs.len()).map(|input| call.positions(input)).collect::<Option<_>>()?;
    let views: Vec<_> = parts.iter().map(ArrayView::from).collect();
    let joined = ndarray::concatenate(Axis(call.own_axis()?), &views).ok()?;
    Some(vec![call.pick(joined.shape(), joined.iter().copied())?])
}

fn pad(call: &Call<'_>) -> Results {
    let positions = call.positions(0)?;
    let pads = call.ints(1)?;
    let mode = call.node.string("mode")?;
    // Runtimes differ on whether the other modes see what negative pads cut off.
    if mode != "constant" && pads.iter().any(|&pad| pad < 0) {
        return None;
    }
    let axes = call.ints(3).unwrap_or_else(|| (0..positions.ndim() as i64).collect());
    let mut before = vec![0; positions.ndim()];
    for (&axis, &pad) in axes.iter().zip(&pads) {
        before[call.axis(axis)?] = pad;
    }
    // Without a filler, a position past all inputs gives zero.
    let filler = call.positions(2).and_then(|value| value.first().copied()).unwrap_or(usize::MAX);
    call.pick_each(|at| {
        let mut source = Vec::with_capacity(at.len());
        for (&at, before, &size) in izip!(at, &before, positions.shape()) {
            let index = at as i64 - before;
            let size = size as i64;
            let last = size - 1;
            let inside = match mode {
                _ if (0..size).contains(&index) => index,
                "edge" => index.min(last).max(0),
                "wrap" => index.checked_rem_euclid(size)?,
                "reflect" => last - (index.checked_rem_euclid(2 * last)? - last).abs(),
                _ => return Some(filler),
            };
            source.push(inside as usize);
        }
        positions.get(source.as_slice()).copied()
    })
}

fn depth_to_space(call: &Call<'_>) -> Results {
    let positions = call.positions(0)?;
    let block = usize::try_from(call.node.int("blocksize")?).ok()?;
    let depth = call.shape(0)?[1];
    let is_depth_first = call.node.string("mode")? == "DCR";
    call.pick_each(|at| {
        let &[batch, channel, row, column] = at else { return None };
        let cell = row % block * block + column % block;
        let source_channel =
            if is_depth_first { cell * depth + channel } else { channel * block * block + cell };
        positions.get([batch, source_channel, row / block, column / block].as_slice()).copied()
    })
}
