//! Operators that work along axes.

use graphlathe_ir::{DType, NodeId, Op, Tensor, ValueId, attrs, op};
use graphlathe_passes::decompose::spell_out;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};
use itertools::Itertools;

use super::integers::narrowed;
use crate::passes::dialect;
use crate::passes::emit::{
    Run, concat, inverse, on_last_axis, reshape, sizes, slice, to_last, transpose,
};

pub const RULES: &[Rule] = &[
    Rule { name: "reduce", roots: &[], rewrite: reduce },
    Rule { name: "arg-extreme", roots: &[Op::ArgMax, Op::ArgMin], rewrite: arg_extreme },
    Rule { name: "softmax-on-last-axis", roots: &[Op::LogSoftmax, Op::Softmax], rewrite: softmax },
    Rule { name: "cumulative-sum", roots: &[Op::CumSum], rewrite: cumulative_sum },
    Rule { name: "top-k", roots: &[Op::TopK], rewrite: top_k },
];

/// Reverses the order of numbers, without overflow.
fn mirrored(patch: &mut Patch<'_>, x: ValueId) -> Rewrite<ValueId> {
    Ok(if patch.dtype(x)?.is_float() { op!(patch, Neg(x)) } else { op!(patch, Sub(-1.0, x)) })
}

/// One of four reductions, over listed axes that it keeps. onert drops only some axes rightly.
fn reduce(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x], node) = (patch.operands(id)?, patch[id].clone());
    let kind = node.kind();
    matches(kind.is_reduction())?;
    let listed = patch.constant_ints(id, 1)?.unwrap_or_default();
    let has_kernel =
        matches!(kind, Op::ReduceMax | Op::ReduceMean | Op::ReduceProd | Op::ReduceSum);
    matches(!has_kernel || listed.is_empty() || !node.flag("keepdims"))?;
    if listed.is_empty() && node.flag("noop_with_empty_axes") {
        return spell_out(patch, id);
    }
    let axes = if listed.is_empty() { (0..patch.rank(x)?).collect() } else { listed };
    let over = |patch: &mut Patch<'_>, op: Op, x: ValueId| {
        patch.emit(op, vec![x.into(), axes.clone().into()], attrs![noop_with_empty_axes = 1])
    };
    let terms = match kind {
        Op::ReduceMin if patch.dtype(x)? == DType::Bool => op!(patch, Not(x)),
        Op::ReduceMin => mirrored(patch, x)?,
        Op::ReduceL1 => op!(patch, Abs(x)),
        Op::ReduceL2 | Op::ReduceSumSquare => op!(patch, Mul(x, x)),
        _ => x,
    };
    let y = match kind {
        _ if has_kernel => over(patch, node.kind(), x),
        Op::ReduceMin if patch.dtype(x)? == DType::Bool => {
            op!(patch, Not(over(patch, Op::ReduceMax, terms)))
        }
        Op::ReduceMin => {
            let largest = over(patch, Op::ReduceMax, terms);
            mirrored(patch, largest)?
        }
        Op::ReduceL2 => op!(patch, Sqrt(over(patch, Op::ReduceSum, terms))),
        Op::ReduceLogSum => op!(patch, Log(over(patch, Op::ReduceSum, terms))),
        Op::ReduceLogSumExp => {
            // An infinite maximum must not be taken from itself.
            let largest = over(patch, Op::ReduceMax, x);
            let shift = op!(patch, Clip(largest, f64::from(f32::MIN), f64::from(f32::MAX)));
            let powers = op!(patch, Exp(op!(patch, Sub(x, shift))));
            op!(patch, Add(op!(patch, Log(over(patch, Op::ReduceSum, powers))), shift))
        }
        _ => over(patch, Op::ReduceSum, terms),
    };
    let y = reshape(patch, y, &sizes(patch, patch.result(id)?)?);
    patch.finish(y)
}

/// Keeps its axis, so that it works in any layout.
fn arg_extreme(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x], node) = (patch.operands(id)?, patch[id].clone());
    if node.flag("select_last_index") {
        return spell_out(patch, id);
    }
    matches(!node.flag("keepdims") || patch.dtype(x)? == DType::I64)?;
    let x = narrowed(patch, x)?;
    let indices = patch.emit_like(id, &[(0, x)], attrs![keepdims = 1]);
    let y = reshape(patch, indices, &sizes(patch, patch.result(id)?)?);
    patch.finish(y)
}

fn axis_and_size(patch: &Patch<'_>, x: ValueId, axis: Option<i64>) -> Rewrite<(usize, i64)> {
    let axis = usize::try_from(patch.axis(x, axis.or_decline("its axis is not constant")?)?).ok();
    let shape = sizes(patch, x)?;
    axis.and_then(|axis| Some((axis, *shape.get(axis)?))).or_decline("its axis is out of range")
}

fn softmax(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let (axis, _) = axis_and_size(patch, x, patch[node].int("axis"))?;
    matches(axis as i64 != patch.rank(x)? - 1)?;
    let y = on_last_axis(patch, x, axis, |patch, x| {
        Ok(patch.emit_like(node, &[(0, x)], attrs![axis = -1]))
    })?;
    patch.finish(y)
}

/// onert has no CUMSUM. Each step adds the sums so far, shifted twice as far as before.
fn cumulative_sum(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x, axis], node) = (patch.operands(id)?, patch[id].clone());
    let (axis, size) = axis_and_size(patch, x, patch.item(axis).map(|axis| axis as i64))?;
    let reverse = node.flag("reverse");
    // The `length` elements that lie `skipped` from where the sums start.
    let part = |patch: &mut Patch<'_>, x: ValueId, skipped: i64, length: i64| {
        slice(
            patch,
            x,
            axis,
            Run::of(if reverse { size - skipped - length } else { skipped }, length),
        )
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
        let (done, length) = (part(patch, y, 0, shift), size - shift);
        let sums = op!(patch, Add(part(patch, y, shift, length), part(patch, y, 0, length)));
        y = joined(patch, done, sums);
    }
    patch.finish(y)
}

fn top_k(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x], node) = (patch.operands(id)?, patch[id].clone());
    let (axis, _) = axis_and_size(patch, x, node.int("axis"))?;
    let k = sizes(patch, node.results().next().or_no_match()?)?[axis];
    ensure(patch.rank(x)? <= 4, "it has too many axes")?;
    let order = to_last(axis, patch.rank(x)? as usize);
    let ordered = if node.flag("largest") { x } else { mirrored(patch, x)? };
    let inputs = vec![transpose(patch, ordered, &order).into(), Tensor::scalar(k as i32).into()];
    let results = patch.emit_results(dialect::op("TOPK_V2"), inputs, Vec::new(), 2).into_iter();
    let results = results.map(|result| transpose(patch, result, &inverse(&order)));
    let [values, indices] = results.collect_array().or_no_match()?;
    let values = if node.flag("largest") { values } else { mirrored(patch, values)? };
    let indices = patch.cast(indices, DType::I64);
    patch.finish_all(&[Some(values), Some(indices)])
}
