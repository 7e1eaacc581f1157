//! Matrix products. One with a matrix of weights is a FULLY_CONNECTED, with the bias that follows.

use graphlathe_ir::{Graph, NodeId, Op, ValueId, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, matches};
use itertools::Itertools;

use super::convolution::zeros;
use crate::passes::emit::{count, is_f32, is_weight, reshape, sizes, transpose};

pub const RULES: &[Rule] = &[
    Rule { name: "vector-as-matrix", roots: &[Op::MatMul], rewrite: vectors },
    Rule { name: "fully-connected", roots: &[Op::MatMul], rewrite: fully_connected },
];

fn vectors(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [a, b] = patch.operands(node)?;
    let (left, right) = (sizes(patch, a)?, sizes(patch, b)?);
    matches(left.len() == 1 || right.len() == 1)?;
    let a = if let [length] = left[..] { reshape(patch, a, &[1, length]) } else { a };
    let b = if let [length] = right[..] { reshape(patch, b, &[length, 1]) } else { b };
    let (product, to) = (op!(patch, MatMul(a, b)), sizes(patch, patch.result(node)?)?);
    let y = reshape(patch, product, &to);
    patch.finish(y)
}

/// The Add that gives each of `columns` of a product its bias, and that bias.
fn bias_after(graph: &Graph, product: ValueId, columns: i64) -> Option<(NodeId, ValueId)> {
    let add = graph.only_used_by(product, Op::Add)?;
    let bias = graph.other_operand(add, product).filter(|&bias| is_weight(graph, bias))?;
    let shape = sizes(graph, bias).ok()?;
    (shape.last() == Some(&columns) && count(&shape) == columns).then_some((add, bias))
}

/// Its operand is always a matrix, since onert gets the shape wrong with `keep_num_dims`.
fn fully_connected(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let ([x, weights], product) = (patch.operands(node)?, patch.result(node)?);
    matches(is_f32(patch, x) && is_weight(patch, weights))?;
    let [inner, columns] = sizes(patch, weights)?.into_iter().collect_array().or_no_match()?;
    let (last, bias) = match bias_after(patch, product, columns) {
        Some((add, bias)) => {
            patch.build_before(add);
            (add, reshape(patch, bias, &[columns]))
        }
        None => (node, zeros(patch, columns)),
    };
    let to = sizes(patch, patch.result(last)?)?;
    let rows = reshape(patch, x, &[count(&to) / columns, inner]);
    let weights = transpose(patch, weights, &[1, 0]);
    let y = circle!(patch, FULLY_CONNECTED(rows, weights, bias));
    let y = reshape(patch, y, &to);
    patch.finish(y)
}
