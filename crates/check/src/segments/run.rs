//! One run of a model on one batch, a segment at a time.

use std::ops::Range;

use graphlathe_ir::evaluate::{Datum, EvalError, Evaluator, Feeds};
use graphlathe_ir::{Dim, Graph, Model, Name, NodeId, Op, Tensor, Type, ValueId, Weight};
use graphlathe_passes::sanitize::constants;
use graphlathe_rewrite::{Context, Target};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Piece, Schedule};
use crate::error::Error;

/// What one segment may hold, unless a single node needs more.
const NODES: f64 = 1000.0;
const WEIGHT_BYTES: f64 = (64 << 20) as f64;
const RESULT_BYTES: f64 = (64 << 20) as f64;
/// An If with fewer nodes is not worth a run to find its branch.
const LARGE_BRANCH: usize = 16;

/// Tensors by the values that they belong to.
pub type Values = FxHashMap<ValueId, Tensor>;

/// A run that is under way. Half types are really rounded, though their tensors may be f32.
pub struct Run<'a> {
    evaluator: &'a dyn Evaluator,
    model: &'a Model,
    schedule: &'a Schedule,
    position: usize,
    /// The inputs, and the results that later nodes read.
    alive: Values,
    sizes: FxHashMap<Name, Dim>,
    /// The nodes that failed, and why. Those that depend on them are left out.
    pub failures: Vec<(NodeId, EvalError)>,
}

/// The model in the form that a [`Run`] needs: typed, in order, and with its functions inlined.
/// With `feeds`, each large If is replaced by the branch that they take.
pub fn steppable(model: &Model, run: Option<(&dyn Evaluator, &Feeds)>) -> Result<Model, Error> {
    let mut model = model.clone();
    graphlathe_ir::verify::verify(&model, graphlathe_ir::verify::Stage::Raw)?;
    let context = &mut Context::new(Target::default(), &model);
    crate::inline_for_running(&mut model, context)?;
    constants::run(&mut model, context)?;
    let mut model = crate::prepare(&model, false, false)?;
    let Some((evaluator, feeds)) = run else { return Ok(model) };
    if !evaluator.rounds_natively() && crate::has_half_type(&model.graph) {
        crate::check_evaluator(evaluator)?;
    }
    while take_branches(&mut model, evaluator, feeds)? {
        model = crate::prepare(&model, false, false)?;
    }
    Ok(model)
}

fn take_branches(
    model: &mut Model,
    evaluator: &dyn Evaluator,
    feeds: &Feeds,
) -> Result<bool, Error> {
    let graph = &model.graph;
    let is_large = |&node: &NodeId| {
        let mut inner = Vec::new();
        graph[node].blocks().for_each(|block| graph.walk_into(block, &mut inner));
        graph[node].op.id() == Op::If && inner.len() >= LARGE_BRANCH
    };
    let choices = graph
        .nodes(Graph::MAIN)
        .filter(is_large)
        .filter_map(|node| Some((node, graph[node].input(0)?)));
    let choices = choices.collect_vec();
    let conditions =
        Run::values(evaluator, model, feeds, &choices.iter().map(|choice| choice.1).collect_vec())?;
    let (graph, mut changed) = (&mut model.graph, false);
    for (node, condition) in choices {
        let Some(truth) = conditions.get(&condition).and_then(Tensor::item) else { continue };
        let branch = graph[node].body(if truth == 0.0 { "else_branch" } else { "then_branch" });
        let Some(branch) = branch else { continue };
        graph.hoist(branch);
        let yielded = graph[branch].outputs().iter().map(|port| port.value()).collect_vec();
        for (result, value) in graph[node].outputs().to_vec().into_iter().zip(yielded) {
            let identity = model.opsets.resolve("", "Identity");
            graph.add_node(
                graphlathe_ir::Place::Before(node),
                identity,
                [Some(value)],
                Vec::new(),
                [result],
            );
        }
        graph.remove_node(node);
        changed = true;
    }
    Ok(changed)
}

impl<'a> Run<'a> {
    /// `model` must be [`steppable`].
    pub fn new(
        evaluator: &'a dyn Evaluator,
        model: &'a Model,
        schedule: &'a Schedule,
        feeds: &Feeds,
    ) -> Run<'a> {
        let graph = &model.graph;
        let (mut alive, mut sizes) = (Values::default(), FxHashMap::default());
        for value in graph.inputs().iter().map(|port| port.value()) {
            let Some((_, tensor)) = feeds.iter().find(|(name, _)| *name == graph[value].name)
            else {
                continue;
            };
            for (dim, &size) in graph[value].ty.leaf_dims().iter().zip(tensor.shape()) {
                sizes.extend(dim.as_symbol().map(|name| (name.clone(), Dim::Fixed(size as i64))));
            }
            alive.insert(value, tensor.clone());
        }
        Run { evaluator, model, schedule, position: 0, alive, sizes, failures: Vec::new() }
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
        match (self.alive.get(&value), &self.model.graph[value].weight) {
            _ if self.model.graph.producer(value).is_some() => None,
            (Some(tensor), _) | (_, Some(Weight::Dense(tensor))) => Some(tensor.clone()),
            _ => None,
        }
    }

    /// The next positions that fit in memory together, with all their results. `None` at the end.
    pub fn next_segment(&self) -> Option<Range<usize>> {
        let graph = &self.model.graph;
        // A size that depends on data is taken to be the largest of the inputs'.
        let guess = self.sizes.values().filter_map(Dim::fixed).fold(64, i64::max);
        let bytes = |value: ValueId| {
            let size = |dim: &Dim| {
                dim.substitute(&|name| self.sizes.get(name).cloned()).fixed().unwrap_or(guess)
            };
            let shape = graph[value].ty.shape();
            shape.map_or(RESULT_BYTES / 16.0, |shape| {
                shape.iter().fold(4.0, |bytes, dim| bytes * size(dim) as f64)
            })
        };
        let cost = |node: NodeId| {
            let weights = graph[node].operands().filter_map(|value| graph[value].weight.as_ref());
            weights.map(Weight::byte_len).sum::<usize>() as f64 / WEIGHT_BYTES
                + graph[node].results().map(bytes).sum::<f64>() / RESULT_BYTES
                + 1.0 / NODES
        };
        Some(self.schedule.segment(self.position, cost)).filter(|range| !range.is_empty())
    }

    /// Runs on to the position `end`, and gives the results that are `watched`. Nodes read what is
    /// `given` in place of what was computed.
    pub fn advance(
        &mut self,
        end: usize,
        given: &Values,
        watched: &dyn Fn(ValueId) -> bool,
    ) -> Result<Values, Error> {
        let (mut seen, mut ends) = (Values::default(), vec![end]);
        // A range that fails is halved until the node at fault stands alone.
        while let Some(&end) = ends.last() {
            let range = self.position..end;
            let nodes = self.runnable(&range, given);
            match (self.run(&nodes, end, given, watched), self.schedule.middle(&range)) {
                (Ok(results), _) => seen.extend(results),
                (Err(error @ EvalError::Unavailable(_)), _) => return Err(Error::Runtime(error)),
                (Err(_), Some(middle)) => {
                    ends.push(middle);
                    continue;
                }
                (Err(error), None) => {
                    self.failures.extend(nodes.first().map(|&node| (node, error)))
                }
            }
            let (graph, schedule) = (&self.model.graph, self.schedule);
            self.alive.retain(|&value, _| {
                graph.producer(value).is_none() || schedule.is_needed_from(value, end)
            });
            self.position = end;
            ends.pop();
        }
        Ok(seen)
    }

    /// The nodes in `range` that depend on no failed one.
    fn runnable(&self, range: &Range<usize>, given: &Values) -> Vec<NodeId> {
        let (graph, mut computed) = (&self.model.graph, FxHashSet::default());
        let can_run = |&node: &NodeId| {
            let is_there = |value: &ValueId| {
                graph.producer(*value).is_none()
                    || [given, &self.alive].iter().any(|values| values.contains_key(value))
                    || computed.contains(value)
            };
            let can_run = graph.dependencies(node).iter().all(is_there);
            computed.extend(graph[node].results().filter(|_| can_run));
            can_run
        };
        self.schedule.nodes()[range.clone()].iter().copied().filter(can_run).collect()
    }

    fn run(
        &mut self,
        nodes: &[NodeId],
        end: usize,
        given: &Values,
        watched: &dyn Fn(ValueId) -> bool,
    ) -> Result<Values, EvalError> {
        let graph = &self.model.graph;
        let is_given =
            |value: ValueId| given.contains_key(&value) || self.alive.contains_key(&value);
        let wanted = |value: ValueId| {
            matches!(graph[value].ty, Type::Tensor(_) | Type::Unknown)
                && (watched(value) || self.schedule.is_needed_from(value, end))
        };
        let mut piece = Piece::new(self.model, nodes, is_given, wanted);
        if piece.outputs.is_empty() {
            return Ok(Values::default());
        }
        let feed = |(name, value): (&Name, ValueId)| {
            Some((name.clone(), given.get(&value).or(self.alive.get(&value))?.clone()))
        };
        let feeds: Feeds = piece.named_inputs().filter_map(feed).collect();
        // What a custom operator gives has no type until it is there.
        for (port, (_, tensor)) in
            piece.model.graph[Graph::MAIN].inputs_mut().iter_mut().zip(&feeds)
        {
            if port.declared.leaf_dtype().is_none() && feeds.len() == piece.inputs.len() {
                port.declared = Type::of(Some(tensor.dtype()), None);
            }
        }
        if !self.evaluator.rounds_natively() {
            crate::round_everywhere(&mut piece.model);
        }
        let results = crate::load(self.evaluator, &piece.model)?
            .run(&crate::fitted(&piece.model.graph, &feeds))?;
        let tensor = |(value, datum)| {
            if let Datum::Tensor(tensor) = datum { Some((value, tensor)) } else { None }
        };
        let mut results: Values =
            piece.outputs.into_iter().zip(results).filter_map(tensor).collect();
        self.alive.extend(results.iter().map(|(&value, tensor)| (value, tensor.clone())));
        results.retain(|&value, _| watched(value));
        Ok(results)
    }
}
