//! One run of a model on one batch, a segment at a time.

use std::ops::Range;

use graphlathe_ir::evaluate::{Datum, EvalError, Evaluator, Feeds};
use graphlathe_ir::{Dim, Graph, Model, Name, NodeId, Tensor, Type, ValueId, Weight};
use rustc_hash::{FxHashMap, FxHashSet};

use super::piece::Piece;
use super::schedule::Schedule;
use crate::emulate::round_everywhere;
use crate::error::Error;
use crate::inputs::fitted;
use crate::runnable::{Loading, load};

// What one segment may hold, unless a single node needs more.
const MAX_NODES: f64 = 1000.0;
const MAX_WEIGHT_BYTES: f64 = (64 << 20) as f64;
const MAX_RESULT_BYTES: f64 = (64 << 20) as f64;
/// The least that a result of unknown rank is taken to need.
const UNKNOWN_RESULT_BYTES: f64 = MAX_RESULT_BYTES / 16.0;
/// The least size that an axis of which inference knows nothing is taken to have.
const UNKNOWN_AXIS: i64 = 64;

/// Tensors by the values that they belong to.
pub type Values = FxHashMap<ValueId, Tensor>;

/// A run that is under way. Half types are really rounded, though their tensors may be f32.
pub struct Run<'a> {
    evaluator: &'a dyn Evaluator,
    model: &'a Model,
    schedule: &'a Schedule,
    /// In the schedule, of the next node to run.
    position: usize,
    /// The inputs, and the results that later nodes read.
    alive: Values,
    /// The size that each symbol has in this batch, as far as the tensors so far have shown it.
    sizes: FxHashMap<Name, Dim>,
    /// The nodes that failed, and why. Those that depend on them are left out.
    pub failures: Vec<(NodeId, EvalError)>,
}

impl<'a> Run<'a> {
    /// `model` must be [`steppable`](super::steppable()).
    pub fn new(
        evaluator: &'a dyn Evaluator,
        model: &'a Model,
        schedule: &'a Schedule,
        feeds: &Feeds,
    ) -> Run<'a> {
        let graph = &model.graph;
        let mut run = Run {
            evaluator,
            model,
            schedule,
            position: 0,
            alive: Values::default(),
            sizes: FxHashMap::default(),
            failures: Vec::new(),
        };
        for value in graph.inputs().iter().map(|port| port.value()) {
            let Some((_, tensor)) = feeds.iter().find(|(name, _)| *name == graph[value].name)
            else {
                continue;
            };
            run.hold(value, tensor.clone());
        }
        run
    }

    /// Keeps the tensor of `value` for later nodes, and learns the sizes of symbols from it.
    fn hold(&mut self, value: ValueId, tensor: Tensor) {
        for (dim, &size) in self.model.graph[value].ty.leaf_dims().iter().zip(tensor.shape()) {
            let size = Dim::Fixed(size as i64);
            if let Some(name) = dim.as_symbol() {
                self.sizes.insert(name.clone(), size);
                continue;
            }
            // Until a symbol is seen by itself, it is taken to be as large as the axis that it is part of.
            for name in dim.symbols() {
                self.sizes.entry(name).or_insert_with(|| size.clone());
            }
        }
        self.alive.insert(value, tensor);
    }

    /// Runs only what `goals` need, and gives those that could be computed.
    pub fn values(
        evaluator: &dyn Evaluator,
        model: &Model,
        feeds: &Feeds,
        goals: &[ValueId],
    ) -> Result<Values, Error> {
        let schedule = Schedule::new(&model.graph, goals.iter().copied());
        let mut run = Run::new(evaluator, model, &schedule, feeds);
        let mut values: Values =
            goals.iter().filter_map(|&goal| Some((goal, run.known(goal)?))).collect();
        let goals: FxHashSet<_> = goals.iter().collect();
        while let Some(segment) = run.next_segment() {
            values.extend(
                run.advance(segment.end, &Values::default(), &|value| goals.contains(&value))?,
            );
        }
        Ok(values)
    }

    /// The tensor of an input or a weight.
    pub fn known(&self, value: ValueId) -> Option<Tensor> {
        let graph = &self.model.graph;
        if graph.producer(value).is_some() {
            return None;
        }
        if let Some(fed) = self.alive.get(&value) {
            return Some(fed.clone());
        }
        match &graph[value].weight {
            Some(Weight::Dense(tensor)) => Some(tensor.clone()),
            _ => None,
        }
    }

    /// The next positions that fit in memory together, with all their results. `None` at the end.
    ///
    /// A segment ends with any node that brings in a size which depends on data, since the
    /// results after it can only be estimated once that node has run.
    pub fn next_segment(&self) -> Option<Range<usize>> {
        let graph = &self.model.graph;
        let largest_alive = self.alive.values().map(Tensor::byte_len).max().unwrap_or(0) as f64;
        let estimate = |value: ValueId| self.estimate_bytes(value, largest_alive);
        let cost = |node: NodeId| {
            let weights = graph[node].operands().filter_map(|value| graph[value].weight.as_ref());
            let weight_bytes: usize = weights.map(Weight::byte_len).sum();
            let result_bytes: Option<f64> = graph[node].results().map(estimate).sum();
            let result_bytes = result_bytes.unwrap_or(MAX_RESULT_BYTES);
            weight_bytes as f64 / MAX_WEIGHT_BYTES
                + result_bytes / MAX_RESULT_BYTES
                + 1.0 / MAX_NODES
        };
        self.schedule.segment(self.position, cost)
    }

    /// At four bytes an element. `None` if the shape has a symbol whose size is still to be learned.
    /// Where inference knows too little, a result is taken to be no smaller than `largest_alive`.
    fn estimate_bytes(&self, value: ValueId, largest_alive: f64) -> Option<f64> {
        let Some(shape) = self.model.graph[value].ty.shape() else {
            return Some(largest_alive.max(UNKNOWN_RESULT_BYTES));
        };
        let mut bytes = 4.0;
        let mut at_least = 0.0;
        for dim in shape {
            let size = dim.substitute(&|name| self.sizes.get(name).cloned());
            if let Some(size) = size.fixed() {
                bytes *= size as f64;
            } else if size.symbols().is_empty() {
                bytes *= UNKNOWN_AXIS as f64;
                at_least = largest_alive;
            } else {
                return None;
            }
        }
        Some(bytes.max(at_least))
    }

    /// Runs on to the position `end`, and gives the results that are `watched`. Nodes read what is
    /// `given` in place of what was computed.
    pub fn advance(
        &mut self,
        end: usize,
        given: &Values,
        watched: &dyn Fn(ValueId) -> bool,
    ) -> Result<Values, Error> {
        let mut seen = Values::default();
        // A range that fails is halved until the node at fault stands alone.
        let mut ends = vec![end];
        while let Some(&end) = ends.last() {
            let range = self.position..end;
            let nodes = self.runnable(&range, given);
            match self.run_piece(&nodes, end, given, watched) {
                Ok(results) => seen.extend(results),
                Err(error) if !error.is_of_model() => return Err(Error::Runtime(error)),
                Err(error) => {
                    if let Some(middle) = self.schedule.middle(&range) {
                        ends.push(middle);
                        continue;
                    }
                    if let Some(&node) = nodes.first() {
                        self.failures.push((node, error));
                    }
                }
            }
            self.move_to(end);
            ends.pop();
        }
        Ok(seen)
    }

    /// Also drops the results that no node from `position` on reads.
    fn move_to(&mut self, position: usize) {
        self.position = position;
        self.alive.retain(|&value, _| {
            let is_input = self.model.graph.producer(value).is_none();
            is_input || self.schedule.is_needed_from(value, position)
        });
    }

    /// The nodes in `range` that depend on no failed one.
    fn runnable(&self, range: &Range<usize>, given: &Values) -> Vec<NodeId> {
        let graph = &self.model.graph;
        let mut computed = FxHashSet::default();
        let mut nodes = Vec::new();
        for &node in &self.schedule.nodes()[range.clone()] {
            let is_available = |value: &ValueId| {
                graph.producer(*value).is_none()
                    || self.operand(*value, given).is_some()
                    || computed.contains(value)
            };
            if graph.dependencies(node).iter().all(is_available) {
                computed.extend(graph[node].results());
                nodes.push(node);
            }
        }
        nodes
    }

    /// What a piece is fed for `value`, if that is at hand.
    fn operand<'v>(&'v self, value: ValueId, given: &'v Values) -> Option<&'v Tensor> {
        given.get(&value).or_else(|| self.alive.get(&value))
    }

    /// Runs `nodes`, which end at the position `end`, and gives their `watched` results.
    fn run_piece(
        &mut self,
        nodes: &[NodeId],
        end: usize,
        given: &Values,
        watched: &dyn Fn(ValueId) -> bool,
    ) -> Result<Values, EvalError> {
        let graph = &self.model.graph;
        let is_given = |value: ValueId| self.operand(value, given).is_some();
        let is_wanted = |value: ValueId| {
            let may_be_tensor = matches!(graph[value].ty, Type::Tensor(_) | Type::Unknown);
            may_be_tensor && (watched(value) || self.schedule.is_needed_from(value, end))
        };
        let mut piece = Piece::new(self.model, nodes, is_given, is_wanted);
        if piece.outputs.is_empty() {
            return Ok(Values::default());
        }
        let mut feeds = Feeds::new();
        for (name, value) in piece.named_inputs() {
            if let Some(tensor) = self.operand(value, given) {
                feeds.push((name.clone(), tensor.clone()));
            }
        }
        if feeds.len() == piece.inputs.len() {
            declare_untyped_inputs(&mut piece.model.graph, &feeds);
        }
        if !self.evaluator.rounds_natively() {
            round_everywhere(&mut piece.model, &[]);
        }
        let results = load(self.evaluator, &piece.model, Loading::Plain)?
            .run(&fitted(&piece.model.graph, &feeds))?;

        let mut seen = Values::default();
        for (value, result) in piece.outputs.into_iter().zip(results) {
            let Datum::Tensor(tensor) = result else { continue };
            if watched(value) {
                seen.insert(value, tensor.clone());
            }
            self.hold(value, tensor);
        }
        Ok(seen)
    }
}

/// The result of a custom operator has no known type until it has been computed. `feeds` has a
/// tensor for each input, in order.
fn declare_untyped_inputs(graph: &mut Graph, feeds: &Feeds) {
    for (port, (_, tensor)) in graph[Graph::MAIN].inputs_mut().iter_mut().zip(feeds) {
        if port.declared.leaf_dtype().is_none() {
            port.declared = Type::of(Some(tensor.dtype()), None);
        }
    }
}
