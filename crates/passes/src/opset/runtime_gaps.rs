//! Valid nodes that ONNX Runtime loads at some opsets and not at others.

use graphlathe_ir::{DType, Graph, Node, NodeId, Op};
use graphlathe_rewrite::{Context, Matching, Patch, Rewrite, Rule, matches};
use itertools::Itertools;

use crate::decompose;

/// Spells out such a node where it would not load. If that fails it stays, since it is valid.
pub const RULE: Rule =
    Rule { roots: &[Op::Clip, Op::GlobalLpPool, Op::Swish], rewrite: avoid, ..decompose::RULE };

fn avoid(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    match (patch[node].kind(), patch.legality.opset()) {
        (Op::Clip, 11) if patch.dtype(x)? == DType::F64 => clip_by_extremes(patch, node),
        (Op::GlobalLpPool, 22..=28) | (Op::Swish, 25..=28) => decompose::spell_out(patch, node),
        _ => matches(false),
    }
}

fn clip_by_extremes(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([mut x], node) = (patch.operands(id)?, patch[id].clone());
    for (op, limit) in [(Op::Max, node.input(1)), (Op::Min, node.input(2))] {
        if let Some(limit) = limit {
            x = patch.emit(op, vec![x.into(), limit.into()], Vec::new());
        }
    }
    patch.finish(x)
}

/// The last opset with a kernel, for operators that have no spelling and that no provider has later.
pub fn last_opset(node: &Node) -> Option<i64> {
    match node.op.id() {
        Op::MaxRoiPool | Op::Multinomial => Some(21),
        _ => None,
    }
}

/// Says which nodes the CPU provider no longer loads, if the opset has risen from `old`.
pub fn note_unloadable(graph: &Graph, old: i64, context: &mut Context<'_>) {
    let opset = context.legality.opset();
    let is_lost = |op: &Op| {
        let first_without = match *op {
            Op::Bernoulli
            | Op::MaxRoiPool
            | Op::Multinomial
            | Op::RandomNormal
            | Op::RandomNormalLike
            | Op::RandomUniform
            | Op::RandomUniformLike
            | Op::RoiAlign => 22,
            Op::DequantizeLinear
            | Op::Optional
            | Op::OptionalGetElement
            | Op::OptionalHasElement
            | Op::QuantizeLinear => 28,
            _ => return false,
        };
        old < first_without && first_without <= opset
    };
    let ops = graph.walk().into_iter().map(|node| graph[node].op.id());
    let lost = ops.filter(is_lost).unique().join(", ");
    if !lost.is_empty() {
        context.note(format!(
            "ONNX Runtime 1.32 does not load this result on the CPU, having no {lost} at opset {opset}; \
            give a lower --opset for it"
        ));
    }
}
