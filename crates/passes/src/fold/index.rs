//! Kernels that select or overwrite elements by index. An index out of range is left to the runtime.

use graphlathe_ir::{Op, Tensor};
use ndarray::{ArrayD, Axis, Dimension};

use super::array::{Call, Kernel, Number, wrapped};

pub fn kernel(op: Op) -> Option<Kernel> {
    Some(match op {
        Op::Gather => gather,
        Op::GatherElements => gather_elements,
        Op::GatherND => gather_nd,
        Op::ScatterElements | Op::ScatterND => {
            |call| if call.is_float(0) { scatter::<f64>(call) } else { scatter::<i64>(call) }
        }
        Op::Compress => compress,
        Op::NonZero => non_zero,
        _ => return None,
    })
}

fn gather(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let (positions, indices, axis) = (call.positions(0)?, call.array::<i64>(1)?, call.own_axis()?);
    call.pick_each(|at| {
        let (inside, after) = at[axis..].split_at(indices.ndim());
        let picked = wrapped(*indices.get(inside)?, positions.shape()[axis])?;
        positions.get([&at[..axis], &[picked], after].concat().as_slice()).copied()
    })
}

/// `at` with its coordinate on `axis` taken from `indices`.
fn redirected(
    at: &[usize],
    indices: &ArrayD<i64>,
    axis: usize,
    shape: &[usize],
) -> Option<Vec<usize>> {
    let mut target = at.to_vec();
    *target.get_mut(axis)? = wrapped(*indices.get(at)?, shape[axis])?;
    Some(target)
}

/// The coordinates in `shape` that the rows of `indices` give for `at`, after `batch` shared axes.
fn addressed(
    at: &[usize],
    indices: &ArrayD<i64>,
    batch: usize,
    shape: &[usize],
) -> Option<Vec<usize>> {
    let (row, inner) = at.split_at_checked(indices.ndim().checked_sub(1)?)?;
    let coordinate = |column: usize| {
        wrapped(*indices.get([row, &[column]].concat().as_slice())?, *shape.get(batch + column)?)
    };
    let picked: Vec<usize> =
        (0..*indices.shape().last()?).map(coordinate).collect::<Option<_>>()?;
    Some([row.get(..batch)?, &picked, inner].concat())
}

fn gather_elements(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let (positions, indices, axis) = (call.positions(0)?, call.array::<i64>(1)?, call.own_axis()?);
    call.pick_each(|at| {
        positions.get(redirected(at, &indices, axis, positions.shape())?.as_slice()).copied()
    })
}

fn gather_nd(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let (positions, indices) = (call.positions(0)?, call.array::<i64>(1)?);
    let batch = usize::try_from(call.node.int("batch_dims")?).ok()?;
    call.pick_each(|at| {
        positions.get(addressed(at, &indices, batch, positions.shape())?.as_slice()).copied()
    })
}

fn scatter<T: Number>(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let (mut data, indices, shape) = (call.array::<T>(0)?, call.array::<i64>(1)?, call.shape(0)?);
    for (at, &update) in call.array::<T>(2)?.indexed_iter() {
        let target = match call.node.kind() {
            Op::ScatterND => addressed(at.slice(), &indices, 0, &shape)?,
            _ => redirected(at.slice(), &indices, call.own_axis()?, &shape)?,
        };
        let element = data.get_mut(target.as_slice())?;
        *element = match call.node.string("reduction")? {
            "add" => element.plus(update),
            "mul" => element.times(update),
            "max" => element.larger(update)?,
            "min" => element.smaller(update)?,
            "none" => update,
            _ => return None,
        };
    }
    call.only_result(data)
}

fn compress(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let (mut positions, mut axis) = (call.positions(0)?, 0);
    match call.node.int("axis") {
        Some(given) => axis = call.axis(given)?,
        None => positions = positions.into_flat().into_dyn(),
    }
    let kept: Vec<usize> = call
        .ints(1)?
        .into_iter()
        .take(positions.shape()[axis])
        .enumerate()
        .filter(|(_, keep)| *keep != 0)
        .map(|(at, _)| at)
        .collect();
    let picked = positions.select(Axis(axis), &kept);
    Some(vec![call.pick(picked.shape(), picked.iter().copied())?])
}

fn non_zero(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let x = call.array::<f64>(0).filter(|x| x.ndim() > 0)?;
    let found: Vec<_> =
        x.indexed_iter().filter(|(_, value)| **value != 0.0).map(|(at, _)| at).collect();
    let coordinates = (0..x.ndim()).flat_map(|axis| found.iter().map(move |at| at[axis] as i64));
    Some(vec![Tensor::new(&[x.ndim(), found.len()], coordinates)])
}
