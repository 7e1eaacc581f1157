//! Runs two models side by side, compares the values that they share, and finds where they diverge.
//!
//! The second model, B, is run twice. Once it runs freely, which gives each value's whole error.
//! Once each node reads A's values, which gives the error that the node makes by itself.

mod amplifier;
mod culprit;
mod layer;
mod lockstep;
mod replay;
mod report;
mod verdict;

use graphlathe_check::segments::steppable;
use graphlathe_ir::evaluate::{Evaluator, Feeds};
use graphlathe_ir::{Graph, Model, NodeId, ValueId};
use itertools::Itertools;

use crate::Pattern;
use crate::error::{Error, SideBySideError};
use crate::matching::{Matching, branch_names};
pub use graphlathe_check::measure::Criterion;
pub use replay::{Case, Choice};
pub(crate) use report::FP16_MAX;
pub use report::{Culprit, Fault, Report, Row, Status};

/// How two models are compared.
#[derive(Clone, Debug)]
pub struct Options {
    /// When two values count as equal.
    pub criterion: Criterion,
    /// How near two values must be to be matched by their elements alone, as a relative error.
    pub likeness: f64,
    /// Whether B is quantized and A is not.
    pub is_quantized: bool,
    /// Values of B, or the results of nodes, whose readers get A's value instead.
    pub reset: Vec<Pattern>,
}

/// A finished comparison.
pub struct SideBySide {
    /// What was found.
    pub report: Report,
    /// The two models in the form in which they were run.
    a: Model,
    pub(crate) b: Model,
    feeds: Feeds,
    /// For each row, B's value and A's.
    pairs: Vec<(ValueId, ValueId)>,
    /// The culprit's node in B.
    pub(crate) culprit: Option<NodeId>,
}

/// Compares `b` with the reference `a`, whose values may also be weights that were recorded elsewhere.
pub fn compare(
    evaluator: &dyn Evaluator,
    a: &Model,
    b: &Model,
    feeds: &Feeds,
    options: &Options,
) -> Result<SideBySide, Error> {
    let feeds = under_both_names(&a.graph, &b.graph, feeds);
    let branches = branch_names(&b.graph);
    let a = steppable(a, Some((evaluator, &feeds)))?;
    let b = steppable(b, Some((evaluator, &feeds)))?;
    let mut matching = if options.is_quantized {
        Matching::of_quantized(&a.graph, &b.graph, &branches)
    } else {
        Matching::new(&a.graph, &b.graph)
    };
    let runs = lockstep::Lockstep { evaluator, a: &a, b: &b, feeds: &feeds };
    let is_float = |value: ValueId| b.graph[value].ty.dtype().is_some_and(|dtype| dtype.is_float());
    let names_suffice = options.is_quantized && matching.names_hold;
    if !names_suffice && (matching.has_doubtful_names() || matching.unmatched().any(is_float)) {
        runs.match_by_values(&mut matching, options.likeness)?;
    }
    if !matching.names_hold {
        matching.guess_the_rest();
    }
    let measured =
        runs.measure(&matching, &resets(&matching, &options.reset)?, options.criterion)?;
    let pairs = measured.values.iter().map(|value| (value.value, value.counterpart)).collect_vec();
    let other_outputs = runs.check_other_outputs(&matching, &measured, options.likeness);
    let (report, culprit) = verdict::conclude(
        &matching,
        measured,
        other_outputs,
        options.criterion,
        options.is_quantized,
        evaluator.describe(),
    )?;
    Ok(SideBySide { report, a, b, feeds, pairs, culprit })
}

/// Inputs that only one model has by name go to the other's by position.
fn under_both_names(a: &Graph, b: &Graph, feeds: &Feeds) -> Feeds {
    let missing = |own: &Graph, other: &Graph| {
        let required = own
            .inputs()
            .iter()
            .map(|port| &own[port.value()])
            .filter(|input| input.weight.is_none());
        let is_shared = |name| other.inputs().iter().any(|port| other[port.value()].name == name);
        required
            .map(|input| input.name.clone())
            .filter(|name| !is_shared(name.clone()))
            .collect_vec()
    };
    let only_in_a = missing(a, b);
    let only_in_b = missing(b, a);
    let mut all = feeds.clone();
    if only_in_a.len() != only_in_b.len() {
        return all;
    }
    for (in_a, in_b) in only_in_a.iter().zip(&only_in_b) {
        for (name, alias) in [(in_a, in_b), (in_b, in_a)] {
            if let Some((_, tensor)) = feeds.iter().find(|(fed, _)| fed == name) {
                all.push((alias.clone(), tensor.clone()));
            }
        }
    }
    all
}

fn resets(matching: &Matching<'_>, patterns: &[Pattern]) -> Result<Vec<ValueId>, Error> {
    let b = matching.b;
    let mut values = Vec::new();
    for pattern in patterns {
        let results = pattern
            .results(b)
            .into_iter()
            .filter(|&value| matching.of(value).is_some())
            .collect_vec();
        if results.is_empty() {
            return Err(SideBySideError::NothingToReset { pattern: pattern.clone() }.into());
        }
        values.extend(results);
    }
    Ok(values)
}
