//! Fusion of spelled-out computations into standard operators, as far as the target has them.

mod activations;
mod affine;
mod attention;
pub(crate) mod attention_empty;
mod attention_inputs;
mod attention_mask;
mod attention_shapes;
mod layer_norm;
mod rotary;
mod statistics;

use graphlathe_ir::Model;
use graphlathe_rewrite::engine::{self, Need};
use graphlathe_rewrite::manager::PassInfo;
use graphlathe_rewrite::{Context, Error, Rule};
use itertools::Itertools;

/// The opset that has the operators of transformers.
const SUGGESTED_OPSET: i64 = 23;

fn rules() -> Vec<Rule> {
    [layer_norm::RMS_RULES, activations::RULES, rotary::RULES, attention::RULES].concat()
}

pub(crate) fn passes() -> Vec<PassInfo> {
    vec![
        PassInfo::of_rules(
            "fuse-layer-norm",
            "Fuses spelled-out layer normalisation.",
            layer_norm::RULES.to_vec(),
        ),
        PassInfo::of_rules(
            "fuse",
            "Fuses activations, RMS normalisation, rotary embeddings and attention.",
            [&rules(), attention_inputs::RULES].concat(),
        ),
        PassInfo::new(
            "pad-empty-attention",
            "Pads the operands of a fused attention that may be empty, which the runtime refuses.",
            attention_empty::run,
        )
        .canonical()
        .essential(),
        PassInfo::new(
            "suggest-opset",
            "Says what opset 23 would fuse, if the opset is lower and free to rise.",
            suggest_opset,
        )
        .canonical(),
    ]
}

fn suggest_opset(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    if !(context.legality.opset() + 1..=context.legality.max_opset()).contains(&SUGGESTED_OPSET) {
        return Ok(());
    }
    let mut trial = Context::with_legality(context.legality.at_opset(SUGGESTED_OPSET));
    engine::apply(&mut model.graph, &mut trial, &rules(), Need::Count);
    if !trial.findings.rewrites.is_empty() {
        let counts = trial
            .findings
            .rewrites
            .iter()
            .map(|(rule, count)| format!("{rule} {count}"))
            .join(", ");
        context.note(format!("--opset {SUGGESTED_OPSET} would also fuse: {counts}"));
    }
    Ok(())
}
