//! What can be said of a model without running it.

use std::fmt;

use graphlathe_inspect::stats::Stats;
use graphlathe_ir::infer::infer_by_labels;
use graphlathe_ir::verify::Diagnostic;
use graphlathe_ir::{Model, Type};
use graphlathe_passes::run;

use crate::{Error, Settings};

/// What is wrong with a model.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct CheckReport {
    /// With one of these the model cannot run.
    pub errors: Vec<Diagnostic>,
    /// Some runtimes would reject these, and `optimize` mends most of them.
    pub warnings: Vec<Diagnostic>,
}

impl fmt::Display for CheckReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.errors.iter().try_for_each(|error| writeln!(f, "error: {error}"))?;
        self.warnings.iter().try_for_each(|warning| writeln!(f, "warning: {warning}"))?;
        if self.errors.is_empty() { writeln!(f, "no errors") } else { Ok(()) }
    }
}

/// The model in order and with inferred types; or as it is, if it has errors.
pub fn with_types(model: Model) -> Model {
    let mut typed = model.clone();
    if run(&mut typed, "infer-shapes{outputs=false}").is_ok() { typed } else { model }
}

/// Counts a model's operators, weights and multiply-adds, at the input shapes that `settings` fix.
/// Axes of one name count as equal, unless the model cannot run that way.
pub fn stats(model: &Model, settings: &Settings) -> Result<Stats, Error> {
    let mut typed = settings.with_fixed_shapes(model)?.into_owned();
    run(&mut typed, "infer-shapes{outputs=false}")?;
    let mut expected = typed.clone();
    let counted = if infer_by_labels(&mut expected).is_ok() { expected } else { typed };
    Ok(Stats::of(model, &counted.graph))
}

/// Verifies a model and infers its types, and lists all that this finds, by node.
pub fn check(model: &Model) -> CheckReport {
    let general = |message: String| Diagnostic { subject: String::new(), message };
    let mut typed = model.clone();
    let findings = match run(&mut typed, "infer-shapes{outputs=false},report-custom-ops") {
        Ok(findings) => findings,
        Err(graphlathe_rewrite::Error::Invalid(errors)) => {
            return CheckReport { errors: errors.0, warnings: Vec::new() };
        }
        Err(other) => {
            return CheckReport { errors: vec![general(other.to_string())], warnings: Vec::new() };
        }
    };
    let mut warnings: Vec<_> = findings.notes.into_iter().map(|note| general(note.text)).collect();
    if findings.rewrites.contains_key("sort") {
        warnings.push(general("the nodes are not in topological order".into()));
    }
    let graph = &typed.graph;
    let mut names = std::collections::HashSet::new();
    for node in graph.walk() {
        if !graph[node].name.is_empty() && !names.insert((graph[node].block(), &graph[node].name)) {
            warnings.push(Diagnostic::at(graph, node, "another node has the same name"));
        }
        if graph[node].op.schema().is_some_and(|schema| schema.deprecated) {
            warnings.push(Diagnostic::at(graph, node, "the operator is deprecated at this opset"));
        }
        for value in graph[node].results() {
            let declared = without_negative_sizes(&model.graph[value].ty);
            let inferred = &graph[value].ty;
            if declared.conflicts_with(inferred) {
                warnings.push(Diagnostic::at(
                    graph,
                    node,
                    format!("{:?} is declared as {declared}, but is {inferred}", graph[value].name),
                ));
            }
        }
    }
    CheckReport { errors: Vec::new(), warnings }
}

/// Some exporters write -1 for a dynamic axis.
fn without_negative_sizes(declared: &Type) -> Type {
    declared.map_dims(
        |dim| if dim.is_non_negative() { dim.clone() } else { graphlathe_ir::Dim::Unknown },
    )
}
