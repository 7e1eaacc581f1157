//! From standard operators to the fastest forms that the target has.
//!
//! These passes run last, on a model whose precision is settled. What they make follows only from
//! the target's preferred com.microsoft operators and its flash head sizes. For a target with
//! neither they do nothing.

mod attention;
mod blocks;
mod fused;
mod plain_masks;
mod projections;
mod unmasked;

use graphlathe_rewrite::manager::PassInfo;

pub(crate) fn passes() -> Vec<PassInfo> {
    vec![
        PassInfo::of_rules(
            "pack-projections",
            "Computes the queries, keys and values of an attention in one product.",
            vec![projections::RULE],
        ),
        PassInfo::new(
            "branch-on-mask",
            "Tests at run time whether masks are all ones or causal, and then runs without them.",
            unmasked::run,
        )
        .canonical(),
        PassInfo::of_rules(
            "lower-to-target",
            "Uses the target's own fused operators.",
            [attention::RULES, blocks::RULES].concat(),
        ),
    ]
}
