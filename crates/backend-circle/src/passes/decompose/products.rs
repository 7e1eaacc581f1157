//! Matrix products. One with a matrix of weights is a FULLY_CONNECTED, with the bias that follows.

use graphlathe_ir::{Graph, NodeId, Op, ValueId, op};
use graphlathe_rewrite::bounds::is_weight;
use graphlathe_rewrite::{Matching, Patch, Rewrite, Rule, matches};

use super::convolution::zeros;
use crate::passes::axes::element_count;
use crate::passes::emit::{reshape, transpose};
use crate::passes::matchers::{is_f32, result_sizes, sizes, sizes_of_rank};

pub const RULES: &[Rule] = &[
    Rule { name: "vector-as-matrix", roots: &[Op::MatMul], rewrite: vectors },
    Rule { name: "fully-connected", roots: &[Op::MatMul], rewrite: fully_connected },
];

fn vectors(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [a, b] = patch.operands(node)?;
    let left = sizes(patch, a)?;
    let right = sizes(patch, b)?;
    matches(left.len() == 1 || right.len() == 1)?;
    let a = if let [length] = left[..] { reshape(patch, a, &[1, length]) } else { a };
    let b = if let [length] = right[..] { reshape(patch, b, &[length, 1]) } else { b };
    let product = op!(patch, MatMul(a, b));
    let to = result_sizes(patch, node)?;
    let y = reshape(patch, product, &to);
    patch.finish(y)
}

/// An Add of one weight to each column of a product.
struct Bias {
    add: NodeId,
    value: ValueId,
}

fn bias_after(graph: &Graph, product: ValueId, columns: i64) -> Option<Bias> {
    let add = graph.only_used_by(product, Op::Add)?;
    let value = graph.other_operand(add, product)?;
    let shape = sizes(graph, value).ok()?;
    let is_one_row = shape.last() == Some(&columns) && element_count(&shape) == columns;
    if is_one_row && is_weight(graph, value) { Some(Bias { add, value }) } else { None }
}

/// Its operand is always a matrix, since onert gets the shape wrong with `keep_num_dims`.
fn fully_connected(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, weights] = patch.operands(node)?;
    let product = patch.result(node)?;
    matches(is_f32(patch, x) && is_weight(patch, weights))?;
    let [inner, columns] = sizes_of_rank(patch, weights)?;
    let mut last = node;
    let bias = match bias_after(patch, product, columns) {
        Some(Bias { add, value }) => {
            patch.build_before(add);
            last = add;
            reshape(patch, value, &[columns])
        }
        None => zeros(patch, columns),
    };
    let to = result_sizes(patch, last)?;
    let rows = reshape(patch, x, &[element_count(&to) / columns, inner]);
    let weights = transpose(patch, weights, &[1, 0]);
    let y = circle!(patch, FULLY_CONNECTED(rows, weights, bias));
    let y = reshape(patch, y, &to);
    patch.finish(y)
}
