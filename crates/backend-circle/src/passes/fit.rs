//! The last changes to standard operators: those that `simplify` would take back.

use graphlathe_ir::{NodeId, Op, ValueId, op};
use graphlathe_passes::decompose::{fixed_parts, split_as_slices};
use graphlathe_rewrite::matchers::transposes::swap_last;
use graphlathe_rewrite::matchers::values::clamp;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, matches};
use itertools::Itertools;

use super::emit::{is_f32, is_weight, sizes, transpose};
use super::{decompose, ranks};

const RULES: &[Rule] = &[
    Rule { name: "uneven-split", roots: &[Op::Split], rewrite: uneven_split },
    Rule { name: "clip", roots: &[Op::Clip], rewrite: clip },
    ranks::RULE,
    Rule { name: "weights-on-the-right", roots: &[Op::MatMul], rewrite: weights_on_the_right },
];
/// The simplifications that take none of them back.
const TIDYING: [&str; 3] = ["merge-reshapes", "merge-transposes", "moves-nothing"];

/// With the decompositions, since what these rules make may need one.
pub fn rules() -> Vec<Rule> {
    let mut tidying = graphlathe_passes::simplify::rules();
    tidying.retain(|rule| TIDYING.contains(&rule.name));
    [&tidying, &decompose::rules(), RULES].concat()
}

/// Only the one from 0 to 6 is a kernel.
fn clip(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x], node) = (patch.operands(id)?, patch[id].clone());
    matches(clamp(patch, id) != Some((x, 0.0, 6.0)))?;
    let raised = match node.input(1) {
        Some(low) if patch.item(low) == Some(0.0) && is_f32(patch, x) => op!(patch, Relu(x)),
        low => low.map_or(x, |low| op!(patch, Max(x, low))),
    };
    let y = node.input(2).map_or(raised, |high| op!(patch, Min(raised, high)));
    patch.finish(y)
}

/// onert cannot multiply by a constant from the left.
fn weights_on_the_right(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [a, b] = patch.operands(node)?;
    matches(patch.constant(a).is_some() && !is_weight(patch, b))?;
    let mut swapped = |x: ValueId| {
        let order = swap_last(sizes(patch, x)?.len());
        Ok(transpose(patch, x, &order))
    };
    let (a, b) = (swapped(a)?, swapped(b)?);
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
