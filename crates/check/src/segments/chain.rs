//! A large model as a chain of pieces, each of which is loaded, run on several batches and unloaded.
//!
//! Memory then holds only a few weights at a time. It is also faster for a graph of very many
//! nodes, since the time that ONNX Runtime takes to load one grows faster than its size.

use std::ops::Range;

use graphlathe_ir::evaluate::{Datum, EvalError, Evaluator, Feeds, Session};
use graphlathe_ir::{Graph, Model, NodeId, NodeTable, Source, ValueId, Weight};
use graphlathe_rewrite::manager::Size;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::piece::Piece;
use super::schedule::Schedule;
use crate::runnable::{Loading, load};

/// The most nodes of one piece.
const MAX_NODES: usize = 1000;
/// The most bytes of one piece's weights, unless a single node needs more.
const MAX_WEIGHT_BYTES: usize = 128 << 20;
/// The most bytes of the weights of all pieces that are loaded at once.
const MAX_LOADED_BYTES: usize = 256 << 20;

/// Where a model is cut.
pub(crate) struct Chain {
    schedule: Schedule,
    segments: Vec<Segment>,
    /// Each node's position in the graph, which is not its position in the schedule.
    graph_order: NodeTable<usize>,
}

/// The nodes of one piece.
struct Segment {
    /// In the schedule.
    positions: Range<usize>,
    weight_bytes: usize,
}

/// A piece that is ready to run.
struct LoadedPiece<'a> {
    session: Box<dyn Session + 'a>,
    piece: Piece,
    /// The position in the schedule after its last node.
    end: usize,
}

/// What [`Chain::run`] gives.
pub(crate) struct Results {
    /// For each batch, the model's outputs, or why it fails on that batch.
    pub outputs: Vec<Result<Vec<Datum>, EvalError>>,
    /// An estimate of the most memory that the values of one batch took.
    pub bytes_per_batch: usize,
}

/// The values of one batch that later pieces read, or that are inputs or outputs of the model.
pub(crate) type LiveValues = FxHashMap<ValueId, Datum>;

impl Chain {
    /// `None` if the model is small enough to be run whole, or cannot be cut.
    pub fn of(model: &Model) -> Option<Chain> {
        let graph = &model.graph;
        let size = Size::of(model);
        let is_small = size.nodes <= MAX_NODES && size.constant_bytes <= MAX_WEIGHT_BYTES;
        // No piece would give an output that is a weight, and only a runtime makes a sparse one dense.
        if is_small || graph.outputs().iter().any(|port| is_sparse(graph, port.value())) {
            return None;
        }
        let schedule = Schedule::whole(graph);
        let segments = cut(graph, &schedule);
        if segments.len() < 2 {
            return None;
        }
        Some(Chain { schedule, segments, graph_order: graph.walk().into_iter().zip(0..).collect() })
    }

    fn piece(&self, model: &Model, segment: &Segment) -> Piece {
        let graph = &model.graph;
        // In the graph's own order, from which a runtime takes its order of execution.
        let mut nodes = self.schedule.nodes()[segment.positions.clone()].to_vec();
        nodes.sort_by_key(|&node| self.graph_order[node]);
        let is_fed =
            |value: ValueId| graph[value].source() == Source::Input && !is_sparse(graph, value);
        Piece::new(model, &nodes, is_fed, |value| self.is_live(graph, value, segment.positions.end))
    }

    /// Whether `value` must still be held when the schedule has reached `position`.
    fn is_live(&self, graph: &Graph, value: ValueId, position: usize) -> bool {
        graph.is_interface(value) || self.schedule.is_needed_from(value, position)
    }

    /// Fails if the evaluator would not load one of the pieces.
    pub fn try_loading(&self, model: &Model, evaluator: &dyn Evaluator) -> Result<(), EvalError> {
        let accepts = |segment: &Segment| evaluator.accepts(&self.piece(model, segment).model);
        // Collected first, so that the error is always that of the earliest piece.
        let outcomes: Vec<_> = self.segments.par_iter().map(accepts).collect();
        outcomes.into_iter().collect()
    }

    /// Runs all of `batches` through each piece in turn.
    pub fn run(
        &self,
        model: &Model,
        evaluator: &dyn Evaluator,
        loading: Loading,
        batches: &[Feeds],
    ) -> Result<Results, EvalError> {
        let graph = &model.graph;
        let mut live_by_batch: Vec<Result<LiveValues, EvalError>> =
            batches.iter().map(|feeds| Ok(initial_values(graph, feeds))).collect();
        let mut most_result_bytes = 0;
        let mut rest = self.segments.as_slice();
        while !rest.is_empty() && live_by_batch.iter().any(Result::is_ok) {
            let (now, later) = rest.split_at(how_many_to_load(rest));
            for mut loaded in self.load_in_parallel(model, evaluator, loading, now)? {
                for batch in &mut live_by_batch {
                    let Ok(live) = batch else { continue };
                    match self.run_piece(graph, &mut loaded, live) {
                        Ok(bytes) => most_result_bytes = most_result_bytes.max(bytes),
                        Err(error) => *batch = Err(error),
                    }
                }
            }
            rest = later;
        }
        let outputs: Vec<_> =
            live_by_batch.into_iter().map(|live| Ok(outputs_of(graph, &live?))).collect();
        let output_bytes = outputs.iter().flatten().map(|outputs| byte_len(outputs)).max();
        Ok(Results { outputs, bytes_per_batch: most_result_bytes + output_bytes.unwrap_or(0) })
    }

    fn load_in_parallel<'a>(
        &self,
        model: &Model,
        evaluator: &'a dyn Evaluator,
        loading: Loading,
        segments: &[Segment],
    ) -> Result<Vec<LoadedPiece<'a>>, EvalError> {
        let load_one = |segment: &Segment| {
            let piece = self.piece(model, segment);
            let session = load(evaluator, &piece.model, loading)?;
            Ok(LoadedPiece { session, piece, end: segment.positions.end })
        };
        // Collected first, so that the error is always that of the earliest piece.
        let outcomes: Vec<_> = segments.par_iter().map(load_one).collect();
        outcomes.into_iter().collect()
    }

    /// Takes one batch through one piece, and returns the bytes of that piece's results.
    fn run_piece(
        &self,
        graph: &Graph,
        loaded: &mut LoadedPiece<'_>,
        live: &mut LiveValues,
    ) -> Result<usize, EvalError> {
        let mut feeds = Feeds::new();
        for (name, value) in loaded.piece.named_inputs() {
            if let Some(Datum::Tensor(tensor)) = live.get(&value) {
                feeds.push((name.clone(), tensor.clone()));
            }
        }
        let results = loaded.session.run(&feeds)?;
        let result_bytes = byte_len(&results);
        live.extend(loaded.piece.outputs.iter().copied().zip(results));
        for &value in &loaded.piece.inputs {
            if !self.is_live(graph, value, loaded.end) {
                live.remove(&value);
            }
        }
        Ok(result_bytes)
    }
}

fn is_sparse(graph: &Graph, value: ValueId) -> bool {
    matches!(graph[value].weight, Some(Weight::Sparse(_)))
}

fn byte_len(data: &[Datum]) -> usize {
    data.iter().map(Datum::byte_len).sum()
}

fn cut(graph: &Graph, schedule: &Schedule) -> Vec<Segment> {
    let bytes_read_by = |node: NodeId| -> usize {
        let read = graph.dependencies(node).into_iter();
        read.filter_map(|value| graph[value].weight.as_ref()).map(Weight::byte_len).sum()
    };
    let cost = |node| bytes_read_by(node) as f64 / MAX_WEIGHT_BYTES as f64 + 1.0 / MAX_NODES as f64;
    let mut segments = Vec::new();
    let mut start = 0;
    while let Some(positions) = schedule.segment(start, cost) {
        start = positions.end;
        let nodes = &schedule.nodes()[positions.clone()];
        let weight_bytes = nodes.iter().copied().map(bytes_read_by).sum();
        segments.push(Segment { positions, weight_bytes });
    }
    segments
}

/// Loading a piece takes one thread, so as many as fit in memory are loaded at once.
fn how_many_to_load(segments: &[Segment]) -> usize {
    let mut count = 0;
    let mut bytes = 0;
    for segment in segments.iter().take(rayon::current_num_threads()) {
        bytes += segment.weight_bytes;
        if bytes > MAX_LOADED_BYTES {
            break;
        }
        count += 1;
    }
    count.max(1)
}

/// The inputs and outputs that are known before any node runs: what is fed, and what has a weight.
pub(crate) fn initial_values(graph: &Graph, feeds: &Feeds) -> LiveValues {
    let mut live = LiveValues::default();
    for port in graph.inputs().iter().chain(graph.outputs()) {
        let value = &graph[port.value()];
        if value.source() == Source::Input
            && let Some((_, fed)) = feeds.iter().find(|(name, _)| *name == value.name)
        {
            live.insert(port.value(), Datum::Tensor(fed.clone()));
        } else if let Some(Weight::Dense(weight)) = &value.weight {
            live.insert(port.value(), Datum::Tensor(weight.clone()));
        }
    }
    live
}

pub(crate) fn outputs_of(graph: &Graph, live: &LiveValues) -> Vec<Datum> {
    let values = graph.outputs().iter().map(|port| port.value());
    values.map(|value| live.get(&value).cloned().unwrap_or(Datum::Absent)).collect()
}
