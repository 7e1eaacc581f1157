//! Standard operators in terms of those that are one kernel, and of Circle's own for images.
//!
//! These rules need fixed shapes, or avoid a kernel that one runtime lacks. Everything else is left
//! to the decompositions that all targets share.

mod constants;
mod conv_transpose;
mod convolution;
mod elementwise;
mod grid_sample;
mod indexing;
mod integers;
mod movement;
mod norms;
mod pooling;
mod products;
mod quantized;
mod reductions;
mod resampling;
mod scatter;
mod window;

use graphlathe_ir::Op;
use graphlathe_passes::decompose;
use graphlathe_rewrite::{Rule, matches};

/// Each step of a recurrent layer takes over a dozen nodes.
const MAX_STEPS: i64 = 512;
const UNROLL: Rule = Rule {
    name: "unroll-recurrence",
    roots: &[Op::GRU, Op::LSTM, Op::RNN],
    rewrite: |patch, node| decompose::unroll(patch, node, MAX_STEPS),
};
/// The decompositions of all targets. They are not tried at MaxPool and Pow, so that the reason for
/// which a rule here has declined one of those is the one that is reported.
const SHARED: Rule = Rule {
    rewrite: |patch, node| {
        let has_own_rule = matches!(patch[node].kind(), Op::MaxPool | Op::Pow);
        matches(!has_own_rule)?;
        (decompose::RULE.rewrite)(patch, node)
    },
    ..decompose::RULE
};

pub fn rules() -> Vec<Rule> {
    [
        constants::RULES,
        quantized::RULES,
        convolution::RULES,
        conv_transpose::RULES,
        pooling::RULES,
        resampling::RULES,
        grid_sample::RULES,
        products::RULES,
        norms::RULES,
        reductions::RULES,
        indexing::RULES,
        scatter::RULES,
        movement::RULES,
        integers::RULES,
        elementwise::RULES,
        &[super::regroup::SHUFFLE, UNROLL, SHARED],
    ]
    .concat()
}
