//! Kernels that make a tensor from sizes.

use graphlathe_ir::{Op, Tensor};

use super::call::{Call, Kernel, Results, from_front, on_floats_or_integers};
use super::number::Number;

pub fn kernel(op: Op) -> Option<Kernel> {
    Some(match op {
        Op::ConstantOfShape => constant_of_shape,
        Op::Range => on_floats_or_integers!(range),
        Op::Shape => shape,
        Op::Size => |call| call.only_result([call.input(0)?.len() as i64]),
        Op::EyeLike => eye_like,
        Op::OneHot => one_hot,
        _ => return None,
    })
}

fn constant_of_shape(call: &Call<'_>) -> Results {
    let shape = call.shape(0)?;
    let filler = call.node.tensor("value").cloned().unwrap_or_else(|| Tensor::scalar(0f32));
    if filler.dtype().bits() < 8 {
        return None;
    }
    let bytes = filler.bytes().repeat(shape.iter().product());
    Some(vec![Tensor::from_bytes(filler.dtype(), &shape, bytes.into()).ok()?])
}

/// Runtimes add the step again and again, and round each time.
fn range<T: Number>(call: &Call<'_>) -> Results {
    let dtype = call.dtype(0)?;
    if dtype.is_half() {
        return None;
    }
    let start = call.input(0).and_then(T::read_first);
    let step = T::read_first(call.input(2)?)?;
    let rounded = |value: T| T::read_first(&T::write(dtype, &[], vec![value])?);
    let values = std::iter::successors(start, |value| rounded(value.plus(step)));
    call.only_result(values.take(call.shape(0)?[0]))
}

fn shape(call: &Call<'_>) -> Results {
    let sizes = call.input(0)?.shape();
    let start = call.node.int("start")?;
    let start = if start < 0 { (start + sizes.len() as i64).max(0) } else { start };
    // Inference has applied the attribute `end`.
    let count = call.shape(0)?[0];
    call.only_result(sizes.iter().skip(start as usize).take(count).map(|&size| size as i64))
}

fn eye_like(call: &Call<'_>) -> Results {
    let &[rows, columns] = call.input(0)?.shape() else { return None };
    let diagonal = call.node.int("k")?;
    let cells = ndarray::indices((rows, columns)).into_iter();
    call.only_result(cells.map(|(row, column)| i64::from(column as i64 - row as i64 == diagonal)))
}

fn one_hot(call: &Call<'_>) -> Results {
    let indices = call.array::<f64>(0)?;
    let off_and_on = call.positions(2)?;
    let shape = call.shape(0)?;
    let axis = from_front(call.node.int("axis")?, shape.len())?;
    call.pick_each(|at| {
        let index = *indices.get([&at[..axis], &at[axis + 1..]].concat().as_slice())? as i64;
        let is_on = from_front(index, shape[axis]) == Some(at[axis]);
        off_and_on.iter().nth(usize::from(is_on)).copied()
    })
}
