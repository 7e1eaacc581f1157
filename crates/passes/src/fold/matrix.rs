//! Matrix products.

use graphlathe_ir::Op;
use ndarray::{Array3, ArrayD, Axis};

use super::call::{Call, Kernel, MAX_ELEMENTS, Results};

/// The most multiplications that are worth waiting for.
const MAX_WORK: usize = 1 << 30;
/// The most elements of an operand once it is broadcast.
const MAX_BROADCAST: usize = 4 * MAX_ELEMENTS;

pub fn kernel(op: Op) -> Option<Kernel> {
    if op == Op::MatMul { Some(matmul) } else { None }
}

fn matmul(call: &Call<'_>) -> Results {
    if !call.is_float(0) {
        return None;
    }
    let mut a = call.array::<f64>(0)?;
    let mut b = call.array::<f64>(1)?;
    let shape = call.shape(0)?;
    let batch = &shape[..a.ndim().max(b.ndim()).saturating_sub(2)];
    // A vector is a row on the left, and a column on the right.
    if a.ndim() == 1 {
        a.insert_axis_inplace(Axis(0));
    }
    if b.ndim() == 1 {
        b.insert_axis_inplace(Axis(1));
    }
    let work = shape.iter().product::<usize>().checked_mul(*a.shape().last()?)?;
    if work > MAX_WORK {
        return None;
    }
    let a = stack_of_matrices(&a, batch)?;
    let b = stack_of_matrices(&b, batch)?;
    call.only_result(a.outer_iter().zip(b.outer_iter()).flat_map(|(a, b)| a.dot(&b)))
}

/// `x` broadcast to the axes `batch`, with those merged into one.
fn stack_of_matrices(x: &ArrayD<f64>, batch: &[usize]) -> Option<Array3<f64>> {
    let &[.., rows, columns] = x.shape() else { return None };
    let count: usize = batch.iter().product();
    if count.checked_mul(rows * columns)? > MAX_BROADCAST {
        return None;
    }
    let elements = x.broadcast([batch, &[rows, columns]].concat())?.iter().copied().collect();
    Array3::from_shape_vec((count, rows, columns), elements).ok()
}
