//! The exact passes that fit a model to a target. What they do follows only from what the
//! [`Target`](graphlathe_rewrite::Target) holds, and for the default one they do nothing.
//!
//! | Module | Job |
//! | --- | --- |
//! | `opset` | picks the opset at which the target has the most kernels |
//! | `branch` | tests at run time what a fast kernel needs of masks, sizes and levels |
//! | `fused` | makes the target's own fused operators |
//! | `fit` | rewrites what the target does not take, and lists what is left |

mod biased;
mod branch;
mod fit;
mod fused;
mod layer_norms;
mod opset;

use graphlathe_rewrite::manager::PassInfo;

pub use branch::levels::{Level, Unrounded, branch_on_levels, can_branch_on_levels};
pub use fit::{Misfit, Problem, Severity, problems};

/// The passes, in the order in which a pipeline has them.
pub fn passes() -> Vec<PassInfo> {
    vec![
        PassInfo::with_options(
            "choose-opset",
            "Moves to the opset at which the target lacks the fewest of the model's kernels.",
            opset::choose,
        )
        .option("for", "a half type that the model is about to get")
        .canonical(),
        PassInfo::of_rules(
            "pack-projections",
            "Computes the queries, keys and values of an attention in one product.",
            vec![fused::projections::RULE],
        ),
        PassInfo::new(
            branch::ON_MASK,
            "Tests at run time whether masks can be left out, and whether fused kernels take the batch.",
            branch::run,
        )
        .with_rewrites(&[branch::ON_BATCH])
        .canonical(),
        PassInfo::with_options("lower-to-target", "Uses the target's own fused operators.", fused::pass)
            .option("low-scores", "whether attention may keep its scores in fp16; true by default")
            .with_rewrites(&fused::names())
            .canonical(),
        PassInfo::new(
            "fit-target",
            "Rewrites what the target does not take, and refuses what is left.",
            fit::run,
        )
        .with_rewrites(&fit::names())
        .canonical()
        .essential(),
    ]
}
