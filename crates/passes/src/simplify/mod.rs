//! Rewrites that leave fewer or cheaper nodes, and the same results.

pub(crate) mod arithmetic;
pub(crate) mod control_flow;
pub(crate) mod layout;
mod linear;
pub(crate) mod positions;
pub(crate) mod reshape;
mod scaling;
mod sequences;
mod share;
pub(crate) mod sizes;
pub(crate) mod tied;
mod transposes;

use crate::fold;
use crate::manager::PassInfo;

pub(crate) fn passes() -> Vec<PassInfo> {
    let rules = [
        sizes::RULES,
        &[fold::RULE],
        arithmetic::RULES,
        layout::RULES,
        reshape::RULES,
        positions::RULES,
        sequences::RULES,
    ]
    .concat();
    vec![
        PassInfo::of_rules(
            "simplify",
            "Folds constants and known sizes, and removes or merges nodes that add nothing.",
            rules,
        ),
        PassInfo::new(
            "resolve-control-flow",
            "Inlines an If with a known condition, hoists loop state that never changes, and drops what is unused.",
            control_flow::run,
        )
        .with_rewrites(&["constant-if", "unused-branch-result", "invariant-loop-state", "unused-loop-state"])
        .canonical(),
        PassInfo::new(
            "share",
            "Merges identical weights, common subexpressions and equal sizes.",
            share::run,
        )
        .with_rewrites(&["identical-weight", "tied-weight", "common-subexpression"])
        .canonical(),
        PassInfo::of_rules(
            "fold-linear",
            "Folds BatchNorm, Pad, Mul and Add into convolutions and matrix products.",
            linear::RULES.to_vec(),
        ),
        PassInfo::of_rules(
            "move-transposes",
            "Moves transposes through elementwise operators, Concat and Pad until fewest remain.",
            vec![transposes::RULE],
        ),
    ]
}
