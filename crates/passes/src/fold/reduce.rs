//! Kernels that work along axes.

use graphlathe_ir::{Op, Tensor};
use itertools::Itertools;
use ndarray::{ArrayD, Axis};

use super::array::{Call, Kernel, Number};

pub fn kernel(op: Op) -> Option<Kernel> {
    Some(match op {
        Op::ReduceProd | Op::ReduceSum => |call| {
            // This fails if an integer type cannot hold the total, which runtimes wrap or saturate.
            let rounded = exact::<f64>(call)?;
            if call.is_float(0) { Some(rounded) } else { exact::<i64>(call) }
        },
        Op::ReduceMax | Op::ReduceMin => {
            |call| if call.is_float(0) { exact::<f64>(call) } else { exact::<i64>(call) }
        }
        _ if op.is_reduction() => inexact,
        Op::ArgMax | Op::ArgMin | Op::TopK => {
            |call| if call.is_float(0) { ranked::<f64>(call) } else { ranked::<i64>(call) }
        }
        Op::CumProd | Op::CumSum => {
            |call| if call.is_float(0) { running::<f64>(call) } else { running::<i64>(call) }
        }
        Op::LogSoftmax | Op::Softmax => softmax,
        _ => return None,
    })
}

/// For each element of the result, the elements that are reduced to it.
fn groups<T: Number>(call: &Call<'_>) -> Option<Vec<Vec<T>>> {
    let (x, listed) = (call.array::<T>(0)?, call.ints(1).unwrap_or_default());
    let all = listed.is_empty() && !call.node.flag("noop_with_empty_axes");
    let listed: Vec<usize> =
        listed.into_iter().map(|axis| call.axis(axis)).collect::<Option<_>>()?;
    let (reduced, kept): (Vec<usize>, Vec<usize>) =
        (0..x.ndim()).partition(|axis| all || listed.contains(axis));
    let [count, size] =
        [&kept, &reduced].map(|axes| axes.iter().map(|&axis| x.shape()[axis]).product::<usize>());
    let ordered = x.permuted_axes([kept, reduced].concat());
    let mut elements = ordered.iter().copied();
    Some((0..count).map(|_| elements.by_ref().take(size).collect()).collect())
}

fn exact<T: Number>(call: &Call<'_>) -> Option<Vec<Tensor>> {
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

fn inexact(call: &Call<'_>) -> Option<Vec<Tensor>> {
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
    if !call.is_float(0) {
        return None;
    }
    call.only_result(groups::<f64>(call)?.into_iter().map(reduce).collect::<Option<Vec<f64>>>()?)
}

/// The best elements of each lane, and where they are. Ties go to the first, or to the last on request.
fn ranked<T: Number>(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let (x, axis, op) = (call.array::<T>(0)?, Axis(call.own_axis()?), call.node.kind());
    let has_nan = x.iter().any(|value| value.partial_cmp(value).is_none());
    let is_unordered = op == Op::TopK && !call.node.flag("sorted");
    let mut shape = x.shape().to_vec();
    shape[axis.0] = if op == Op::TopK { call.shape(0)?[axis.0] } else { 1 };
    if has_nan || is_unordered || shape[axis.0] > x.len_of(axis) {
        return None;
    }
    let (mut values, mut indices) =
        (ArrayD::from_elem(shape.as_slice(), T::ZERO), ArrayD::<i64>::zeros(shape));
    for (lane, mut values, mut indices) in
        itertools::izip!(x.lanes(axis), values.lanes_mut(axis), indices.lanes_mut(axis))
    {
        let mut order = (0..lane.len()).collect_vec();
        if call.node.flag("select_last_index") {
            order.reverse();
        }
        order.sort_by(|&a, &b| {
            let (a, b) =
                if op == Op::ArgMax || call.node.flag("largest") { (b, a) } else { (a, b) };
            lane[a].partial_cmp(&lane[b]).unwrap_or(std::cmp::Ordering::Equal)
        });
        for (value, index, at) in itertools::izip!(&mut values, &mut indices, order) {
            *value = lane[at];
            *index = at as i64;
        }
    }
    if op == Op::TopK {
        Some(vec![call.result(0, values)?, call.result(1, indices)?])
    } else {
        call.only_result(indices)
    }
}

fn running<T: Number>(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let (mut x, axis) = (call.array::<T>(0)?, Axis(call.axis(*call.ints(1)?.first()?)?));
    let (start, step): (T, fn(T, T) -> T) =
        if call.node.kind() == Op::CumSum { (T::ZERO, T::plus) } else { (T::ONE, T::times) };
    for mut lane in x.lanes_mut(axis) {
        if call.node.flag("reverse") {
            lane.invert_axis(Axis(0));
        }
        let mut total = start;
        for element in lane {
            let next = step(total, *element);
            *element = if call.node.flag("exclusive") { total } else { next };
            total = next;
        }
    }
    call.only_result(x)
}

fn softmax(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let mut x = call.array::<f64>(0)?;
    for mut lane in x.lanes_mut(Axis(call.own_axis()?)) {
        // The largest is subtracted first: added to a mask value, the logarithm would be lost.
        let top = lane.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        lane -= top;
        let total = log_sum_exp(&lane.to_vec());
        lane.mapv_inplace(|x| {
            if call.node.kind() == Op::Softmax { (x - total).exp() } else { x - total }
        });
    }
    call.only_result(x)
}
