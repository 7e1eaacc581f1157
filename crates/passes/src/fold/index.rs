//! Kernels that select or overwrite elements by index. An index out of range is left to the runtime.

use graphlathe_ir::{Op, Tensor};
use itertools::Itertools;
use ndarray::{ArrayD, Axis, Dimension};

use super::call::{Call, Kernel, Results, from_front, on_floats_or_integers};
use super::number::Number;

/// The coordinates of an element.
type Point = Vec<usize>;

pub fn kernel(op: Op) -> Option<Kernel> {
    Some(match op {
        Op::Gather => gather,
        Op::GatherElements => gather_elements,
        Op::GatherND => gather_nd,
        Op::ScatterElements | Op::ScatterND => {
            on_floats_or_integers!(scatter)
        }
        Op::Compress => compress,
        Op::NonZero => non_zero,
        _ => return None,
    })
}

fn gather(call: &Call<'_>) -> Results {
    let positions = call.positions(0)?;
    let indices = call.array::<i64>(1)?;
    let axis = call.own_axis()?;
    call.pick_each(|at| {
        let (inside, after) = at[axis..].split_at(indices.ndim());
        let picked = from_front(*indices.get(inside)?, positions.shape()[axis])?;
        positions.get([&at[..axis], &[picked], after].concat().as_slice()).copied()
    })
}

/// The coordinates in data of `shape` that GatherElements and ScatterElements use for `at`: the
/// same, but for that on `axis`, which comes from `indices`.
fn element_at(at: &[usize], indices: &ArrayD<i64>, axis: usize, shape: &[usize]) -> Option<Point> {
    let mut target = at.to_vec();
    *target.get_mut(axis)? = from_front(*indices.get(at)?, shape[axis])?;
    Some(target)
}

/// The coordinates in data of `shape` that GatherND and ScatterND use for `at`: those on its `batch`
/// leading axes, then one row of `indices`, then the rest of `at`.
fn slice_at(at: &[usize], indices: &ArrayD<i64>, batch: usize, shape: &[usize]) -> Option<Point> {
    let (row, inner) = at.split_at_checked(indices.ndim().checked_sub(1)?)?;
    let coordinate = |column: usize| {
        from_front(*indices.get([row, &[column]].concat().as_slice())?, *shape.get(batch + column)?)
    };
    let picked: Point = (0..*indices.shape().last()?).map(coordinate).collect::<Option<_>>()?;
    Some([row.get(..batch)?, &picked, inner].concat())
}

fn gather_elements(call: &Call<'_>) -> Results {
    let positions = call.positions(0)?;
    let indices = call.array::<i64>(1)?;
    let axis = call.own_axis()?;
    call.pick_each(|at| {
        positions.get(element_at(at, &indices, axis, positions.shape())?.as_slice()).copied()
    })
}

fn gather_nd(call: &Call<'_>) -> Results {
    let positions = call.positions(0)?;
    let indices = call.array::<i64>(1)?;
    let batch = usize::try_from(call.node.int("batch_dims")?).ok()?;
    call.pick_each(|at| {
        positions.get(slice_at(at, &indices, batch, positions.shape())?.as_slice()).copied()
    })
}

fn scatter<T: Number>(call: &Call<'_>) -> Results {
    let mut data = call.array::<T>(0)?;
    let indices = call.array::<i64>(1)?;
    let shape = call.shape(0)?;
    for (at, &update) in call.array::<T>(2)?.indexed_iter() {
        let target = match call.node.kind() {
            Op::ScatterND => slice_at(at.slice(), &indices, 0, &shape)?,
            _ => element_at(at.slice(), &indices, call.own_axis()?, &shape)?,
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

fn compress(call: &Call<'_>) -> Results {
    let mut positions = call.positions(0)?;
    let axis = match call.node.int("axis") {
        Some(axis) => call.axis(axis)?,
        None => {
            positions = positions.into_flat().into_dyn();
            0
        }
    };
    let condition = call.ints(1)?.into_iter().take(positions.shape()[axis]);
    let kept = condition.positions(|keep| keep != 0).collect_vec();
    let picked = positions.select(Axis(axis), &kept);
    Some(vec![call.pick(picked.shape(), picked.iter().copied())?])
}

fn non_zero(call: &Call<'_>) -> Results {
    let x = call.array::<f64>(0)?;
    if x.ndim() == 0 {
        return None;
    }
    let found: Vec<_> =
        x.indexed_iter().filter(|(_, value)| **value != 0.0).map(|(at, _)| at).collect();
    let coordinates = (0..x.ndim()).flat_map(|axis| found.iter().map(move |at| at[axis] as i64));
    Some(vec![Tensor::new(&[x.ndim(), found.len()], coordinates)])
}
