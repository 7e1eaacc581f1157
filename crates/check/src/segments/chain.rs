//! A large model as a chain of pieces, each of which is loaded, run on several batches and let go.
//!
//! Memory then holds only a few weights at a time. It is also faster for a graph of very many
//! nodes, since the time that ONNX Runtime takes to load one grows faster than its size.

use std::ops::Range;

use graphlathe_ir::evaluate::{Datum, EvalError, Evaluator, Feeds};
use graphlathe_ir::{Model, Name, NodeId, Source, ValueId, Weight};
use itertools::Itertools;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::{Piece, Schedule};

/// What one piece may hold, unless a single node needs more.
const NODES: usize = 1000;
const WEIGHT_BYTES: usize = 128 << 20;
/// The weights of the pieces that are loaded at once.
const LOADED_BYTES: usize = 256 << 20;

/// Where a model is cut.
pub(crate) struct Chain {
    schedule: Schedule,
    /// Positions in the schedule, and the bytes of their weights.
    segments: Vec<(Range<usize>, usize)>,
    /// Each node's position in the graph.
    places: FxHashMap<NodeId, usize>,
}

/// One batch on its way through the chain.
type Alive = FxHashMap<ValueId, Datum>;

impl Chain {
    /// `None` if the model is small enough to be run whole, or cannot be cut.
    pub fn of(model: &Model) -> Option<Chain> {
        let graph = &model.graph;
        let bytes = |node: NodeId| -> usize {
            let read = graph.dependencies(node).into_iter();
            read.filter_map(|value| graph[value].weight.as_ref()).map(Weight::byte_len).sum()
        };
        let size = graphlathe_rewrite::manager::Size::of(model);
        (size.nodes > NODES || size.constant_bytes > WEIGHT_BYTES).then_some(())?;
        let (schedule, mut segments) =
            (Schedule::whole(graph), Vec::<(Range<usize>, usize)>::new());
        let cost = |node| bytes(node) as f64 / WEIGHT_BYTES as f64 + 1.0 / NODES as f64;
        loop {
            let range = schedule.segment(segments.last().map_or(0, |last| last.0.end), cost);
            if range.is_empty() {
                break;
            }
            segments
                .push((range.clone(), schedule.nodes()[range].iter().copied().map(bytes).sum()));
        }
        let places = graph.walk().into_iter().zip(0..).collect();
        let gives_sparse = graph
            .outputs()
            .iter()
            .any(|port| matches!(graph[port.value()].weight, Some(Weight::Sparse(_))));
        (segments.len() > 1 && !gives_sparse).then_some(Chain { schedule, segments, places })
    }

    fn piece(&self, model: &Model, range: &Range<usize>) -> Piece {
        let graph = &model.graph;
        // In the graph's own order, from which a runtime takes its order of execution.
        let nodes = self.schedule.nodes()[range.clone()]
            .iter()
            .copied()
            .sorted_by_key(|node| self.places[node]);
        let is_fed = |value: ValueId| {
            graph[value].source() == Source::Input
                && !matches!(graph[value].weight, Some(Weight::Sparse(_)))
        };
        let wanted =
            |value| graph.is_interface(value) || self.schedule.is_needed_from(value, range.end);
        Piece::new(model, &nodes.collect_vec(), is_fed, wanted)
    }

    /// Fails if the evaluator would not load one of the pieces.
    pub fn is_accepted(&self, model: &Model, evaluator: &dyn Evaluator) -> Result<(), EvalError> {
        let verdicts: Vec<_> = self
            .segments
            .par_iter()
            .map(|(range, _)| evaluator.accepts(&self.piece(model, range).model))
            .collect();
        verdicts.into_iter().collect()
    }

    /// The model's outputs for each of `batches`, and about the most bytes that one batch held.
    pub fn run(
        &self,
        model: &Model,
        evaluator: &dyn Evaluator,
        batches: &[Feeds],
    ) -> Result<(Vec<Vec<Datum>>, usize), EvalError> {
        let graph = &model.graph;
        let start = |feeds: &Feeds| -> Alive {
            let known = |value: ValueId| {
                let fed = feeds.iter().find(|(name, _)| {
                    *name == graph[value].name && graph[value].source() == Source::Input
                });
                match (fed, &graph[value].weight) {
                    (Some((_, tensor)), _) | (_, Some(Weight::Dense(tensor))) => {
                        Some((value, Datum::Tensor(tensor.clone())))
                    }
                    _ => None,
                }
            };
            graph
                .inputs()
                .iter()
                .chain(graph.outputs())
                .filter_map(|port| known(port.value()))
                .collect()
        };
        let (mut states, mut most_bytes) = (batches.iter().map(start).collect_vec(), 0);
        let mut rest = self.segments.as_slice();
        while !rest.is_empty() {
            // Loading takes one thread, so as many pieces as fit are loaded at once.
            let totals =
                rest.iter().take(rayon::current_num_threads()).scan(0, |total, (_, bytes)| {
                    *total += bytes;
                    Some(*total)
                });
            let count = totals.take_while(|&total| total <= LOADED_BYTES).count().max(1);
            let load = |(range, _): &(Range<usize>, usize)| {
                let piece = self.piece(model, range);
                Ok((crate::load(evaluator, &piece.model)?, piece, range.end))
            };
            let loaded: Vec<Result<_, EvalError>> =
                rest.split_off(..count).unwrap_or_default().par_iter().map(load).collect();
            for (mut session, piece, end) in loaded.into_iter().collect::<Result<Vec<_>, _>>()? {
                for alive in &mut states {
                    let feed = |(name, value): (&Name, ValueId)| match alive.get(&value)? {
                        Datum::Tensor(tensor) => Some((name.clone(), tensor.clone())),
                        _ => None,
                    };
                    let results = session.run(&piece.named_inputs().filter_map(feed).collect())?;
                    let bytes = results.iter().map(Datum::byte_len).sum::<usize>();
                    most_bytes = most_bytes.max(bytes);
                    alive.extend(piece.outputs.iter().copied().zip(results));
                    let is_spent = |value: &&ValueId| {
                        !graph.is_interface(**value) && !self.schedule.is_needed_from(**value, end)
                    };
                    piece
                        .inputs
                        .iter()
                        .filter(is_spent)
                        .for_each(|value| drop(alive.remove(value)));
                }
            }
        }
        let outputs = |alive: Alive| {
            graph
                .outputs()
                .iter()
                .map(|port| alive.get(&port.value()).cloned().unwrap_or(Datum::Absent))
                .collect_vec()
        };
        let outputs = states.into_iter().map(outputs).collect_vec();
        let given =
            outputs.iter().map(|outputs| outputs.iter().map(Datum::byte_len).sum::<usize>()).max();
        Ok((outputs, most_bytes + given.unwrap_or(0)))
    }
}
