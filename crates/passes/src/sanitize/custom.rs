//! Operators that a standard runtime does not have.

use std::collections::BTreeMap;

use graphlathe_ir::{Model, dialect};
use graphlathe_rewrite::{Context, Error};
use itertools::Itertools;

/// The number of nodes of each operator that is neither standard nor a local function.
fn custom_operators(model: &Model) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for graph in model.graphs() {
        for op in graph.walk().into_iter().map(|node| &graph[node].op) {
            let is_standard =
                op.schema().is_some() && [dialect::STANDARD, dialect::ML].contains(&op.domain());
            if !is_standard && model.function(op).is_none() {
                *counts.entry(op.to_string()).or_default() += 1;
            }
        }
    }
    counts
}

/// Notes the custom operators, if there are any.
pub fn report(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let counts = custom_operators(model);
    if !counts.is_empty() {
        let list = counts.iter().map(|(op, count)| format!("{op} ({count})")).join(", ");
        context.note(format!("custom operators, which the runtime must provide: {list}"));
    }
    Ok(())
}
