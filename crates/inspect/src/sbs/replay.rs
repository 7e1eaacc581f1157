//! The smallest models that show what single nodes do.

use graphlathe_check::segments::{Piece, Run, steppable};
use graphlathe_ir::evaluate::{Evaluator, Feeds};
use graphlathe_ir::{Graph, Model, Name, Tensor, ValueId};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::SideBySide;
use crate::Pattern;
use crate::error::{Error, SideBySideError};

/// The cases whose values one run of A fetches, which bounds the memory that they take.
const CASES_PER_RUN: usize = 32;

/// Which nodes to replay. With neither, it is the culprit.
#[derive(Clone, Debug, Default)]
pub struct Choice {
    /// Those whose own relative error is above this, or that overflow.
    pub above: Option<f64>,
    /// Those with these names or operators.
    pub nodes: Vec<Pattern>,
}

/// One node of B, with any before it whose results A lacks.
pub struct Case {
    /// The row of the report.
    pub row: usize,
    /// Its one output is the node's result.
    pub model: Model,
    /// A's values for its inputs.
    pub inputs: Feeds,
    /// The output's name, and A's value for it.
    pub expected: (Name, Tensor),
}

impl SideBySide {
    /// The rows that `choice` asks for.
    pub fn choose(&self, choice: &Choice) -> Result<Vec<usize>, Error> {
        if choice.above.is_none() && choice.nodes.is_empty() {
            return Ok(self.report.culprit.iter().filter_map(|culprit| culprit.row).collect());
        }
        let is_above = |row: &super::Row| {
            choice.above.is_some_and(|limit| {
                row.own_rel_error > Some(limit) || row.status == super::Status::Overflow
            })
        };
        let mut rows = self.report.values.iter().positions(is_above).collect_vec();
        let row_of: FxHashMap<ValueId, usize> =
            self.pairs.iter().map(|pair| pair.0).zip(0..).collect();
        for pattern in &choice.nodes {
            let named = pattern
                .results(&self.b.graph)
                .iter()
                .filter_map(|value| row_of.get(value))
                .collect_vec();
            if named.is_empty() {
                return Err(SideBySideError::NothingToReplay { pattern: pattern.clone() }.into());
            }
            rows.extend(named);
        }
        Ok(rows.into_iter().sorted().dedup().collect())
    }

    /// Runs A again, and hands over a case for each of `rows`.
    pub fn replay<E: From<Error>>(
        &self,
        evaluator: &dyn Evaluator,
        rows: &[usize],
        mut take: impl FnMut(Case) -> Result<(), E>,
    ) -> Result<(), E> {
        let counterparts: FxHashMap<ValueId, ValueId> = self.pairs.iter().copied().collect();
        let b = &self.b.graph;
        let fed = |value: ValueId| {
            if b.producer(value).is_some() {
                return None;
            }
            self.feeds.iter().find(|(name, _)| *name == b[value].name).map(|(_, tensor)| tensor)
        };
        for rows in rows.chunks(CASES_PER_RUN) {
            let piece = |&row: &usize| {
                let (goal, _) = self.pairs[row];
                let is_given = |value| counterparts.contains_key(&value) || fed(value).is_some();
                Piece::new(&self.b, &b.needed_for([goal], is_given), is_given, |value| {
                    value == goal
                })
            };
            let pieces = rows.iter().map(piece).collect_vec();
            let needed = pieces.iter().flat_map(|piece| piece.inputs.iter().chain(&piece.outputs));
            let needed = needed.filter_map(|value| counterparts.get(value).copied()).collect_vec();
            let values =
                Run::values(evaluator, &self.a, &self.feeds, &needed).map_err(Error::from)?;
            let tensor = |value: ValueId| {
                let tensor = fed(value).or_else(|| values.get(counterparts.get(&value)?));
                tensor.cloned().ok_or_else(|| {
                    Error::from(SideBySideError::NotRepeated { value: b[value].name.clone() })
                })
            };
            for (piece, &row) in pieces.into_iter().zip(rows) {
                let inputs: Feeds = piece
                    .named_inputs()
                    .map(|(name, value)| Ok((name.clone(), tensor(value)?)))
                    .collect::<Result<_, Error>>()?;
                let inputs = graphlathe_check::fitted(&piece.model.graph, &inputs);
                let expected = tensor(self.pairs[row].0)?;
                let model = with_shapes_of(piece.model, &inputs)?;
                let name = model.graph[model.graph.outputs()[0].value()].name.clone();
                take(Case { row, model, inputs, expected: (name, expected) })?;
            }
        }
        Ok(())
    }
}

/// With fixed shapes a case is easier to read, and its arrays cannot be taken for several samples.
fn with_shapes_of(mut model: Model, inputs: &Feeds) -> Result<Model, Error> {
    for (port, (_, tensor)) in model.graph[Graph::MAIN].inputs_mut().iter_mut().zip(inputs) {
        port.declared = tensor.ty().with_dtype(port.declared.dtype().unwrap_or(tensor.dtype()));
    }
    let mut model = steppable(&model, None)?;
    model.graph.update_ports(Graph::MAIN, |_, inferred| inferred.clone());
    Ok(model)
}
