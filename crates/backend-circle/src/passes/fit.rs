//! The last changes to standard operators: those that `simplify` would take back.

use graphlathe_ir::{NodeId, Op, op};
use graphlathe_passes::decompose::{fixed_parts, split_as_slices};
use graphlathe_rewrite::bounds::is_weight;
use graphlathe_rewrite::matchers::transposes::swap_last;
use graphlathe_rewrite::matchers::values::clamp;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, matches};
use itertools::Itertools;

use super::emit::transpose;
use super::matchers::{is_f32, sizes};
use super::{decompose, ranks};

/// The rules that no other pass has.
pub const RULES: &[Rule] = &[
    Rule { name: "uneven-split", roots: &[Op::Split], rewrite: uneven_split },
    Rule { name: "clip", roots: &[Op::Clip], rewrite: clip },
    ranks::RULE,
    Rule { name: "weights-on-the-right", roots: &[Op::MatMul], rewrite: weights_on_the_right },
];
/// The rules of `simplify` that undo none of these.
const SIMPLIFICATIONS: [&str; 3] = ["merge-reshapes", "merge-transposes", "moves-nothing"];

/// [`RULES`], after the simplifications and decompositions that their results may need.
pub fn rules() -> Vec<Rule> {
    let mut simplifications = graphlathe_passes::simplify::rules();
    simplifications.retain(|rule| SIMPLIFICATIONS.contains(&rule.name));
    [&simplifications, &decompose::rules(), RULES].concat()
}

/// Only the Clip from 0 to 6 is a kernel.
fn clip(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    matches(clamp(patch, node) != Some((x, 0.0, 6.0)))?;
    let mut y = match patch[node].input(1) {
        Some(low) if patch.item(low) == Some(0.0) && is_f32(patch, x) => op!(patch, Relu(x)),
        Some(low) => op!(patch, Max(x, low)),
        None => x,
    };
    if let Some(high) = patch[node].input(2) {
        y = op!(patch, Min(y, high));
    }
    patch.finish(y)
}

/// onert cannot multiply by a constant from the left.
fn weights_on_the_right(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [a, b] = patch.operands(node)?;
    matches(patch.constant(a).is_some() && !is_weight(patch, b))?;
    let a = transpose(patch, a, &swap_last(sizes(patch, a)?.len()));
    let b = transpose(patch, b, &swap_last(sizes(patch, b)?.len()));
    let product = op!(patch, MatMul(b, a));
    let y = op!(patch, Transpose(product; perm = swap_last(patch.rank(product)? as usize)));
    patch.finish(y)
}

/// onert's SPLIT_V is silently wrong.
fn uneven_split(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let lengths = fixed_parts(patch, id).or_decline("the sizes of its parts are not fixed")?;
    matches(!lengths.iter().all_equal())?;
    split_as_slices(patch, id)
}
