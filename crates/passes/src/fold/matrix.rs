//! Matrix products.

use graphlathe_ir::{Op, Tensor};
use ndarray::{Array3, ArrayD, Axis};

use super::array::{Call, Kernel};

/// The most multiplications that are worth waiting for.
const MAX_WORK: usize = 1 << 30;

pub fn kernel(op: Op) -> Option<Kernel> {
    match op {
        Op::MatMul => Some(matmul),
        _ => None,
    }
}

fn matmul(call: &Call<'_>) -> Option<Vec<Tensor>> {
    if !call.is_float(0) {
        return None;
    }
    let (mut a, mut b) = (call.array::<f64>(0)?, call.array::<f64>(1)?);
    let shape = call.shape(0)?;
    let batch = &shape[..a.ndim().max(b.ndim()).saturating_sub(2)];
    for (vector, axis) in [(&mut a, 0), (&mut b, 1)].into_iter().filter(|(x, _)| x.ndim() == 1) {
        vector.insert_axis_inplace(Axis(axis));
    }
    let work = shape.iter().product::<usize>().checked_mul(*a.shape().last()?)?;
    if work > MAX_WORK {
        return None;
    }
    let stacked = |x: &ArrayD<f64>| {
        let &[.., rows, columns] = x.shape() else { return None };
        let count: usize = batch.iter().product();
        if count.checked_mul(rows * columns)? > 4 * super::MAX_ELEMENTS {
            return None;
        }
        Array3::from_shape_vec(
            (count, rows, columns),
            x.broadcast([batch, &[rows, columns]].concat())?.iter().copied().collect(),
        )
        .ok()
    };
    let (a, b) = (stacked(&a)?, stacked(&b)?);
    call.only_result(a.outer_iter().zip(b.outer_iter()).flat_map(|(a, b)| a.dot(&b)))
}
