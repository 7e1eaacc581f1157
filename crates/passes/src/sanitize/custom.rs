//! Operators that a standard runtime does not have.

use std::collections::BTreeMap;

use graphlathe_ir::{Model, Op, dialect};
use graphlathe_rewrite::{Context, Error, QuantizedActivations, Target};
use itertools::Itertools;

/// Whether `target` asks for the com.microsoft operator `op`, so that its runtime is known to have it.
fn is_provided(target: &Target, op: Op) -> bool {
    let kernels = &target.quantization;
    match op {
        Op::MsGatherBlockQuantized | Op::MsMatMulNBits if kernels.has_ort_weights => true,
        Op::MsMatMulIntegerToFloat if kernels.activations == QuantizedActivations::Dynamic => true,
        _ => target.prefers_contrib(op),
    }
}

/// The number of nodes of each operator that is not standard, a local function or the target's own.
fn custom_operators(model: &Model, target: &Target) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for graph in model.graphs() {
        for op in graph.walk().into_iter().map(|node| &graph[node].op) {
            let is_standard =
                op.schema().is_some() && [dialect::STANDARD, dialect::ML].contains(&op.domain());
            if !is_standard && !is_provided(target, op.id()) && model.function(op).is_none() {
                *counts.entry(op.to_string()).or_default() += 1;
            }
        }
    }
    counts
}

/// Notes the custom operators, if there are any.
pub fn report(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let counts = custom_operators(model, context.legality.target());
    if !counts.is_empty() {
        let list = counts.iter().map(|(op, count)| format!("{op} ({count})")).join(", ");
        context.note(format!("custom operators, which the runtime must provide: {list}"));
    }
    Ok(())
}
