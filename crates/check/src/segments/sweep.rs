//! Takes many batches through a model together, a few nodes at a time, so that each weight is
//! loaded once and the values in between can be looked at.

use graphlathe_ir::evaluate::{Datum, EvalError, Evaluator, Feeds, Session};
use graphlathe_ir::{Graph, Model, NodeId, Source, Tensor, ValueId, Weight};
use graphlathe_passes::opset;
use graphlathe_rewrite::Legality;
use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::chain::{LiveValues, initial_values};
use super::piece::Piece;
use super::schedule::Schedule;
use crate::error::{Error, ORIGINAL};
use crate::inputs::fitted;
use crate::runnable::{Loading, Preparation, load, prepare};

/// What one step may hold, unless a single node needs more.
const MAX_NODES: f64 = 1000.0;
const MAX_WEIGHT_BYTES: f64 = (64 << 20) as f64;
/// The values that one step computes stay in memory up to this size, and the rest are stowed.
const MAX_HELD_BYTES: usize = 96 << 20;

/// Moves a tensor out of memory, and gives a view of it.
pub type Stow<'a> = &'a (dyn Fn(&Tensor) -> Result<Tensor, EvalError> + Sync);

/// What runs the pieces of a model that is in canonical form.
#[derive(Clone, Copy)]
pub struct Stepper<'a> {
    pub(crate) evaluator: &'a dyn Evaluator,
    pub(crate) legality: &'a Legality,
    pub(crate) stow: Stow<'a>,
}

/// A piece that is ready to run.
pub(crate) struct Step<'a> {
    session: Box<dyn Session + 'a>,
    piece: Piece,
}

impl<'a> Stepper<'a> {
    /// `nodes` of `model` as a model of their own, which gives the results that are `wanted`.
    pub(crate) fn load(
        &self,
        model: &Model,
        nodes: &[NodeId],
        wanted: &[ValueId],
    ) -> Result<Step<'a>, Error> {
        let is_fed = |value: ValueId| model.graph[value].source() == Source::Input;
        let wanted = FxHashSet::from_iter(wanted);
        let mut piece = Piece::new(model, nodes, is_fed, |value| wanted.contains(&value));
        let legal = opset::legalized(std::mem::take(&mut piece.model), self.legality)?;
        piece.model = prepare(&legal, Preparation::default())?;
        let session = load(self.evaluator, &piece.model, Loading::Reference);
        Ok(Step { session: session.map_err(Error::evaluating(ORIGINAL))?, piece })
    }

    /// Stows those of `values` that go beyond the budget, of which `held` bytes are spent.
    pub(crate) fn hold(
        &self,
        live: &mut LiveValues,
        values: &[ValueId],
        held: &mut usize,
    ) -> Result<(), Error> {
        for value in values {
            let Some(Datum::Tensor(tensor)) = live.get_mut(value) else { continue };
            *held += tensor.byte_len();
            if *held > MAX_HELD_BYTES && tensor.strings().is_none() {
                *tensor = (self.stow)(tensor).map_err(Error::Runtime)?;
            }
        }
        Ok(())
    }

    /// A sweep that computes the `watched` values of `model` on `batches`.
    pub fn sweep(self, model: &'a Model, watched: &[ValueId], batches: &[Feeds]) -> Sweep<'a> {
        let graph = &model.graph;
        Sweep {
            stepper: self,
            model,
            schedule: Schedule::new(graph, watched.iter().copied()),
            watched: watched.iter().copied().collect(),
            position: None,
            batches: batches.iter().map(|x| initial_values(graph, &fitted(graph, x))).collect(),
        }
    }
}

impl Step<'_> {
    /// Adds its results to `live`.
    pub fn run(&mut self, live: &mut LiveValues) -> Result<(), EvalError> {
        let mut feeds = Feeds::new();
        for (name, value) in self.piece.named_inputs() {
            if let Some(Datum::Tensor(tensor)) = live.get(&value) {
                feeds.push((name.clone(), tensor.clone()));
            }
        }
        let results = self.session.run(&feeds)?;
        live.extend(self.piece.outputs.iter().copied().zip(results));
        Ok(())
    }
}

/// The end of the step from `start`: `wish` or the first cut after it, unless that is too much to load.
pub(crate) fn end_of_step(graph: &Graph, schedule: &Schedule, start: usize, wish: usize) -> usize {
    let cost = |node: NodeId| {
        let read = graph.dependencies(node).into_iter();
        let bytes: usize =
            read.filter_map(|x| graph[x].weight.as_ref()).map(Weight::byte_len).sum();
        bytes as f64 / MAX_WEIGHT_BYTES + 1.0 / MAX_NODES
    };
    let limit = schedule.segment(start, cost).map_or(start, |segment| segment.end);
    (wish.max(start + 1)..limit).find(|&end| schedule.may_cut(end)).unwrap_or(limit)
}

/// A run of all batches that is under way.
pub struct Sweep<'a> {
    stepper: Stepper<'a>,
    model: &'a Model,
    schedule: Schedule,
    watched: FxHashSet<ValueId>,
    /// In the schedule, of the next node to run; `None` until the inputs have been shown.
    position: Option<usize>,
    batches: Vec<LiveValues>,
}

impl Sweep<'_> {
    /// Runs on until a value has been computed for which it `stops`, and shows `visit` each watched
    /// value on each batch, with the batch's number. Returns those values, or `None` at the end.
    pub fn step(
        &mut self,
        stops: impl Fn(ValueId) -> bool,
        mut visit: impl FnMut(usize, ValueId, &Tensor),
    ) -> Result<Option<Vec<ValueId>>, Error> {
        let Sweep { stepper, schedule, watched, model, .. } = self;
        let graph = &model.graph;
        let mut show = |batch: usize, live: &LiveValues, values: &[ValueId]| {
            for value in values {
                if let Some(Datum::Tensor(tensor)) = live.get(value) {
                    visit(batch, *value, tensor);
                }
            }
        };
        let Some(start) = self.position else {
            let inputs = graph.inputs().iter().map(|port| port.value());
            let shown = inputs.filter(|value| watched.contains(value)).collect_vec();
            self.batches.iter().enumerate().for_each(|(batch, live)| show(batch, live, &shown));
            self.position = Some(0);
            return Ok(Some(shown));
        };
        let rest = &schedule.nodes()[start..];
        if rest.is_empty() {
            return Ok(None);
        }
        let stop = rest.iter().position(|&node| graph[node].results().any(&stops));
        let end = end_of_step(graph, schedule, start, start + stop.map_or(rest.len(), |n| n + 1));

        let nodes = &schedule.nodes()[start..end];
        let results = nodes.iter().flat_map(|&node| graph[node].results());
        let is_wanted = |&x: &ValueId| watched.contains(&x) || schedule.is_needed_from(x, end);
        let wanted = results.filter(is_wanted).collect_vec();
        let shown = wanted.iter().copied().filter(|value| watched.contains(value)).collect_vec();
        let mut step = stepper.load(model, nodes, &wanted)?;
        let mut held = 0;
        for (batch, live) in self.batches.iter_mut().enumerate() {
            step.run(live).map_err(Error::evaluating(ORIGINAL))?;
            show(batch, live, &shown);
            live.retain(|&value, _| schedule.is_needed_from(value, end));
            stepper.hold(live, &wanted, &mut held)?;
        }
        self.position = Some(end);
        Ok(Some(shown))
    }
}
