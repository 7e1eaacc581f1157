//! Operators that work along axes.

use graphlathe_ir::{DType, Graph, NodeId, Op, Tensor, ValueId, attrs, op};
use graphlathe_passes::decompose::decompose_node;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};

use super::integers::narrowed;
use crate::opcode::Opcode;
use crate::passes::axes::{Run, inverse, to_last};
use crate::passes::emit::{concat, finish_reshaped, on_last_axis, slice, transpose};
use crate::passes::kernels::kernel;
use crate::passes::matchers::sizes;

pub const RULES: &[Rule] = &[
    Rule { name: "reduce", roots: &[], rewrite: reduce },
    Rule { name: "arg-extreme", roots: &[Op::ArgMax, Op::ArgMin], rewrite: arg_extreme },
    Rule { name: "softmax-on-last-axis", roots: &[Op::LogSoftmax, Op::Softmax], rewrite: softmax },
    Rule { name: "cumulative-sum", roots: &[Op::CumSum], rewrite: cumulative_sum },
    Rule { name: "top-k", roots: &[Op::TopK], rewrite: top_k },
];

/// Reverses the order of numbers, without overflow.
fn reverse_order(patch: &mut Patch<'_>, x: ValueId) -> Rewrite<ValueId> {
    Ok(if patch.dtype(x)?.is_float() { op!(patch, Neg(x)) } else { op!(patch, Sub(-1.0, x)) })
}

/// Brings a reduction to one of the four that have a kernel, over listed axes that it keeps. onert is
/// wrong when it drops some axes.
fn reduce(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let node = &patch[id];
    let op = node.kind();
    matches(op.is_reduction())?;
    let [x] = patch.operands(id)?;
    let listed = patch.constant_ints(id, 1)?.unwrap_or_default();
    let is_in_kernel_form = kernel(op).is_some() && !listed.is_empty() && node.flag("keepdims");
    matches(!is_in_kernel_form)?;
    if listed.is_empty() && node.flag("noop_with_empty_axes") {
        return decompose_node(patch, id);
    }
    let axes = if listed.is_empty() { (0..patch.rank(x)?).collect() } else { listed };
    let y = reduce_by_kernels(patch, op, x, &axes)?;
    finish_reshaped(patch, id, y)
}

/// The reduction `op` of `x`, with its `axes` kept.
fn reduce_by_kernels(patch: &mut Patch<'_>, op: Op, x: ValueId, axes: &[i64]) -> Rewrite<ValueId> {
    let over_axes = |patch: &mut Patch<'_>, op: Op, x: ValueId| {
        patch.emit(op, vec![x.into(), axes.to_vec().into()], attrs![noop_with_empty_axes = 1])
    };
    Ok(match op {
        Op::ReduceMin if patch.dtype(x)? == DType::Bool => {
            let negated = op!(patch, Not(x));
            op!(patch, Not(over_axes(patch, Op::ReduceMax, negated)))
        }
        Op::ReduceMin => {
            let reversed = reverse_order(patch, x)?;
            let largest = over_axes(patch, Op::ReduceMax, reversed);
            reverse_order(patch, largest)?
        }
        Op::ReduceL1 => {
            let magnitudes = op!(patch, Abs(x));
            over_axes(patch, Op::ReduceSum, magnitudes)
        }
        Op::ReduceSumSquare => {
            let squares = op!(patch, Mul(x, x));
            over_axes(patch, Op::ReduceSum, squares)
        }
        Op::ReduceL2 => op!(patch, Sqrt(reduce_by_kernels(patch, Op::ReduceSumSquare, x, axes)?)),
        Op::ReduceLogSum => op!(patch, Log(over_axes(patch, Op::ReduceSum, x))),
        Op::ReduceLogSumExp => {
            // The maximum is clipped, since infinity minus itself is NaN.
            let largest = over_axes(patch, Op::ReduceMax, x);
            let shift = op!(patch, Clip(largest, f64::from(f32::MIN), f64::from(f32::MAX)));
            let powers = op!(patch, Exp(op!(patch, Sub(x, shift))));
            op!(patch, Add(op!(patch, Log(over_axes(patch, Op::ReduceSum, powers))), shift))
        }
        _ => over_axes(patch, op, x),
    })
}

/// Keeps its axis, so that it works in any layout.
fn arg_extreme(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x] = patch.operands(id)?;
    let node = patch[id].clone();
    if node.flag("select_last_index") {
        return decompose_node(patch, id);
    }
    matches(!node.flag("keepdims") || patch.dtype(x)? == DType::I64)?;
    let x = narrowed(patch, x)?;
    let indices = patch.emit_like(id, &[(0, x)], attrs![keepdims = 1]);
    finish_reshaped(patch, id, indices)
}

/// `axis` as a position among the axes of `x`.
fn checked_axis(graph: &Graph, x: ValueId, axis: Option<i64>) -> Rewrite<usize> {
    let axis = graph.axis(x, axis.or_decline("its axis is not constant")?)?;
    let rank = sizes(graph, x)?.len() as i64;
    ensure((0..rank).contains(&axis), "its axis is out of range")?;
    Ok(axis as usize)
}

fn softmax(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let axis = checked_axis(patch, x, patch[node].int("axis"))?;
    matches(axis as i64 != patch.rank(x)? - 1)?;
    let y = on_last_axis(patch, x, axis, |patch, x| {
        Ok(patch.emit_like(node, &[(0, x)], attrs![axis = -1]))
    })?;
    patch.finish(y)
}

/// onert has no CUMSUM. Each step adds the sums so far, shifted twice as far as before.
fn cumulative_sum(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x, axis] = patch.operands(id)?;
    let node = patch[id].clone();
    let axis = checked_axis(patch, x, patch.item(axis).map(|axis| axis as i64))?;
    let size = sizes(patch, x)?[axis];
    let reverse = node.flag("reverse");
    // The `length` elements that lie `skipped` from where the sums start.
    let part = |patch: &mut Patch<'_>, x: ValueId, skipped: i64, length: i64| {
        let start = if reverse { size - skipped - length } else { skipped };
        slice(patch, x, axis, Run::of(start, length))
    };
    let joined = |patch: &mut Patch<'_>, first: ValueId, rest: ValueId| {
        concat(patch, if reverse { vec![rest, first] } else { vec![first, rest] }, axis)
    };
    let mut y = x;
    if node.flag("exclusive") {
        let mut shape = sizes(patch, x)?;
        shape[axis] = 1;
        let zero = patch.number(Some(patch.dtype(x)?), 0.0);
        y = op!(patch, Expand(zero, shape));
        if size > 1 {
            let rest = part(patch, x, 0, size - 1);
            y = joined(patch, y, rest);
        }
    }
    for shift in (0..).map(|step| 1 << step).take_while(|&shift| shift < size) {
        let done = part(patch, y, 0, shift);
        let length = size - shift;
        let sums = op!(patch, Add(part(patch, y, shift, length), part(patch, y, 0, length)));
        y = joined(patch, done, sums);
    }
    patch.finish(y)
}

fn top_k(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x] = patch.operands(id)?;
    let node = patch[id].clone();
    let axis = checked_axis(patch, x, node.int("axis"))?;
    let k = sizes(patch, node.results().next().or_no_match()?)?[axis];
    ensure(patch.rank(x)? <= 4, "it has too many axes")?;
    let order = to_last(axis, patch.rank(x)? as usize);
    let ordered = if node.flag("largest") { x } else { reverse_order(patch, x)? };
    let inputs = vec![transpose(patch, ordered, &order).into(), Tensor::scalar(k as i32).into()];
    let results = patch.emit_results(Opcode::TOPK_V2, inputs, Vec::new(), 2);
    let values = transpose(patch, results[0], &inverse(&order));
    let indices = transpose(patch, results[1], &inverse(&order));
    let values = if node.flag("largest") { values } else { reverse_order(patch, values)? };
    let indices = patch.cast(indices, DType::I64);
    patch.finish_all(&[Some(values), Some(indices)])
}
