//! Kernels that work along axes.

use std::cmp::Ordering;

use graphlathe_ir::{Node, Op};
use itertools::{Itertools, izip};
use ndarray::{ArrayD, ArrayView1, Axis};

use super::call::{Call, Kernel, Results, on_floats_or_integers};
use super::number::Number;

pub fn kernel(op: Op) -> Option<Kernel> {
    Some(match op {
        Op::ReduceProd | Op::ReduceSum => sum_or_product,
        Op::ReduceMax | Op::ReduceMin => {
            on_floats_or_integers!(reduce_numbers)
        }
        _ if op.is_reduction() => reduce_floats,
        Op::ArgMax | Op::ArgMin | Op::TopK => {
            on_floats_or_integers!(ranked)
        }
        Op::CumProd | Op::CumSum => {
            on_floats_or_integers!(cumulative)
        }
        Op::LogSoftmax | Op::Softmax => softmax,
        _ => return None,
    })
}

/// For each element of the result, the elements that are reduced to it.
fn groups<T: Number>(call: &Call<'_>) -> Option<Vec<Vec<T>>> {
    let x = call.array::<T>(0)?;
    let listed = call.ints(1).unwrap_or_default();
    let reduces_all = listed.is_empty() && !call.node.flag("noop_with_empty_axes");
    let listed: Vec<usize> =
        listed.into_iter().map(|axis| call.axis(axis)).collect::<Option<_>>()?;
    let (reduced, kept): (Vec<usize>, Vec<usize>) =
        (0..x.ndim()).partition(|axis| reduces_all || listed.contains(axis));
    let count: usize = kept.iter().map(|&axis| x.shape()[axis]).product();
    let size: usize = reduced.iter().map(|&axis| x.shape()[axis]).product();
    let ordered = x.permuted_axes([kept, reduced].concat());
    let mut elements = ordered.iter().copied();
    Some((0..count).map(|_| elements.by_ref().take(size).collect()).collect())
}

fn sum_or_product(call: &Call<'_>) -> Results {
    // This fails if an integer type cannot hold the total, which runtimes wrap or saturate.
    let on_floats = reduce_numbers::<f64>(call)?;
    if call.is_float(0) { Some(on_floats) } else { reduce_numbers::<i64>(call) }
}

/// The reductions that are folded on integers too.
fn reduce_numbers<T: Number>(call: &Call<'_>) -> Results {
    let reduce = |group: Vec<T>| match call.node.kind() {
        Op::ReduceSum => Some(group.into_iter().fold(T::ZERO, T::plus)),
        Op::ReduceProd => Some(group.into_iter().fold(T::ONE, T::times)),
        Op::ReduceMax => group.iter().copied().try_fold(*group.first()?, T::larger),
        _ => group.iter().copied().try_fold(*group.first()?, T::smaller),
    };
    call.only_result(groups::<T>(call)?.into_iter().map(reduce).collect::<Option<Vec<T>>>()?)
}

fn log_sum_exp(values: &[f64]) -> f64 {
    let top = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    if top.is_infinite() {
        top
    } else {
        top + values.iter().map(|x| (x - top).exp()).sum::<f64>().ln()
    }
}

/// The reductions that are only folded on floats.
fn reduce_floats(call: &Call<'_>) -> Results {
    if !call.is_float(0) {
        return None;
    }
    let reduce = |group: Vec<f64>| {
        let sum = |term: fn(f64) -> f64| group.iter().fold(0.0, |sum, &x| sum + term(x));
        Some(match call.node.kind() {
            Op::ReduceL1 => sum(f64::abs),
            Op::ReduceL2 => sum(|x| x * x).sqrt(),
            Op::ReduceLogSum => sum(|x| x).ln(),
            Op::ReduceLogSumExp => log_sum_exp(&group),
            Op::ReduceMean if !group.is_empty() => sum(|x| x) / group.len() as f64,
            Op::ReduceSumSquare => sum(|x| x * x),
            _ => return None,
        })
    };
    call.only_result(groups::<f64>(call)?.into_iter().map(reduce).collect::<Option<Vec<f64>>>()?)
}

/// TopK gives the best elements of each lane and their indices; ArgMax and ArgMin give one index.
fn ranked<T: Number>(call: &Call<'_>) -> Results {
    let x = call.array::<T>(0)?;
    let axis = call.own_axis()?;
    let is_top_k = call.node.kind() == Op::TopK;
    let count = if is_top_k { call.shape(0)?[axis] } else { 1 };
    let has_nan = x.iter().any(|value| value.partial_cmp(value).is_none());
    let has_any_order = is_top_k && !call.node.flag("sorted");
    if has_nan || has_any_order || count > x.shape()[axis] {
        return None;
    }

    let mut shape = x.shape().to_vec();
    shape[axis] = count;
    let mut values = ArrayD::from_elem(shape.as_slice(), T::ZERO);
    let mut indices = ArrayD::<i64>::zeros(shape);
    let axis = Axis(axis);
    for (lane, values, indices) in
        izip!(x.lanes(axis), values.lanes_mut(axis), indices.lanes_mut(axis))
    {
        for (value, index, at) in izip!(values, indices, best_first(call.node, lane)) {
            *value = lane[at];
            *index = at as i64;
        }
    }
    if is_top_k {
        Some(vec![call.result(0, values)?, call.result(1, indices)?])
    } else {
        call.only_result(indices)
    }
}

/// The indices of `lane`. Ties go to the first, or to the last if the node asks for that.
fn best_first<T: Number>(node: &Node, lane: ArrayView1<'_, T>) -> Vec<usize> {
    let mut order = (0..lane.len()).collect_vec();
    if node.flag("select_last_index") {
        order.reverse();
    }
    let wants_largest = node.kind() == Op::ArgMax || node.flag("largest");
    order.sort_by(|&a, &b| {
        let ascending = lane[a].partial_cmp(&lane[b]).unwrap_or(Ordering::Equal);
        if wants_largest { ascending.reverse() } else { ascending }
    });
    order
}

fn cumulative<T: Number>(call: &Call<'_>) -> Results {
    let mut x = call.array::<T>(0)?;
    let axis = Axis(call.axis(*call.ints(1)?.first()?)?);
    let is_sum = call.node.kind() == Op::CumSum;
    for mut lane in x.lanes_mut(axis) {
        if call.node.flag("reverse") {
            lane.invert_axis(Axis(0));
        }
        let mut total = if is_sum { T::ZERO } else { T::ONE };
        for element in lane {
            let next = if is_sum { total.plus(*element) } else { total.times(*element) };
            *element = if call.node.flag("exclusive") { total } else { next };
            total = next;
        }
    }
    call.only_result(x)
}

fn softmax(call: &Call<'_>) -> Results {
    let mut x = call.array::<f64>(0)?;
    for mut lane in x.lanes_mut(Axis(call.own_axis()?)) {
        // The largest goes first: added to a mask's huge bias, the logarithm would be rounded away.
        let top = lane.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        lane -= top;
        let total = log_sum_exp(&lane.to_vec());
        lane.mapv_inplace(|x| {
            if call.node.kind() == Op::Softmax { (x - total).exp() } else { x - total }
        });
    }
    call.only_result(x)
}
