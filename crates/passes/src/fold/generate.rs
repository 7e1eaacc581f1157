//! Kernels that make a tensor from sizes.

use graphlathe_ir::{Op, Tensor};

use super::array::{Call, Kernel, Number, wrapped};

pub fn kernel(op: Op) -> Option<Kernel> {
    Some(match op {
        Op::ConstantOfShape => constant_of_shape,
        Op::Range => |call| if call.is_float(0) { range::<f64>(call) } else { range::<i64>(call) },
        Op::Shape => |call| {
            let shape = call.input(0)?.shape();
            let start = call.node.int("start")?;
            let start = usize::try_from(if start < 0 { start + shape.len() as i64 } else { start })
                .unwrap_or(0);
            call.only_result(
                shape.iter().skip(start).take(call.shape(0)?[0]).map(|&size| size as i64),
            )
        },
        Op::Size => |call| call.only_result([call.input(0)?.len() as i64]),
        Op::EyeLike => |call| {
            let (&[rows, columns], shift) =
                (call.input(0)?.shape().try_into().ok()?, call.node.int("k")?);
            call.only_result(
                ndarray::indices((rows, columns))
                    .into_iter()
                    .map(|(row, column)| i64::from(column as i64 - row as i64 == shift)),
            )
        },
        Op::OneHot => one_hot,
        _ => return None,
    })
}

fn constant_of_shape(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let (shape, filler) = (
        call.shape(0)?,
        call.node.tensor("value").cloned().unwrap_or_else(|| Tensor::scalar(0f32)),
    );
    if filler.dtype().bits() < 8 {
        return None;
    }
    let bytes = filler.bytes().repeat(shape.iter().product());
    Some(vec![Tensor::from_bytes(filler.dtype(), &shape, bytes.into()).ok()?])
}

/// Runtimes add the step again and again, and round each time.
fn range<T: Number>(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let ([start, step], dtype) = (
        [0, 2].map(|input| T::read(call.input(input)?)?.first().copied()),
        call.dtype(0).filter(|dtype| !dtype.is_half())?,
    );
    let step = step?;
    let next =
        |value: &T| T::read(&T::write(dtype, &[], vec![value.plus(step)])?)?.first().copied();
    call.only_result(std::iter::successors(start, next).take(call.shape(0)?[0]))
}

fn one_hot(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let (indices, values, shape) = (call.array::<f64>(0)?, call.positions(2)?, call.shape(0)?);
    let axis = wrapped(call.node.int("axis")?, shape.len())?;
    call.pick_each(|at| {
        let index = *indices.get([&at[..axis], &at[axis + 1..]].concat().as_slice())? as i64;
        values.iter().nth(usize::from(wrapped(index, shape[axis]) == Some(at[axis]))).copied()
    })
}
