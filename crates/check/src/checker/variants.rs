//! The errors of many variants of a model, each of which changes a few nodes, in one sweep.
//!
//! A variant branches off from the model's own run where it first differs. After its last changed
//! node it goes through the model's own pieces, which are loaded once for all variants.

use graphlathe_ir::evaluate::Datum;
use graphlathe_ir::{Graph, Model, NodeId, NodeTable, ValueId};
use itertools::Itertools;

use super::comparing::share_of_aim;
use super::{Checker, Focus};
use crate::case::Case;
use crate::error::{Error, ORIGINAL};
use crate::inputs::fitted;
use crate::measure::Kind;
use crate::segments::{LiveValues, Schedule, Stepper, end_of_step, initial_values, outputs_of};
use crate::tally::Tally;
use crate::tolerance::Tolerances;

/// Edited clones of one model, which is in canonical form.
pub struct Variants<'a> {
    /// The model that they differ from.
    pub model: &'a Model,
    /// How many there are.
    pub count: usize,
    /// Makes one, and must make the same each time. Each of the model's values that it keeps must
    /// stand for the same quantity.
    pub build: &'a dyn Fn(usize) -> Result<Model, graphlathe_rewrite::Error>,
}

/// The run of one variant.
struct Branch {
    /// The positions of the nodes that it changes, in order.
    changed: Vec<usize>,
    /// For each batch, from where it has branched off. A batch on which it has failed has none.
    live: Vec<Option<LiveValues>>,
    /// The sum over the batches of its squared share of the aim.
    squares: f64,
}

impl Checker<'_> {
    /// For each variant, how far it is from the model on the batches of `focus`: the mean square of
    /// its share of the aim. `progress` hears which share of the work is done.
    pub fn errors_of_variants(
        &self,
        stepper: Stepper<'_>,
        variants: &Variants<'_>,
        focus: &Focus,
        tolerances: &Tolerances,
        progress: &dyn Fn(f64),
    ) -> Result<Vec<f64>, Error> {
        let Variants { model, count, build } = *variants;
        let graph = &model.graph;
        let schedule = Schedule::whole(graph);
        let length = schedule.nodes().len();
        let mut branches = Vec::new();
        for index in 0..count {
            let changed = changed_positions(graph, &build(index)?.graph, &schedule);
            branches.push(Branch { changed, live: Vec::new(), squares: 0.0 });
        }
        let starts = branches.iter().filter_map(|branch| branch.changed.first());
        let starts = starts.map(|&first| schedule.last_cut(first)).sorted().collect_vec();
        let all_work: usize = starts.iter().map(|start| length - start).sum();

        let names = graph.outputs().iter().map(|port| graph[port.value()].name.clone());
        let names = names.collect_vec();
        let tally = Tally::new(&names, &names, tolerances, false)?;
        let tally = tally.knowing(
            &Kind::of_outputs(graph),
            self.has_generated_inputs(),
            self.metric.clone(),
        );
        let initial = |case: &Case| initial_values(graph, &fitted(graph, &case.feeds));
        let mut own = focus.cases.iter().map(initial).collect_vec();
        let mut start = 0;
        let mut work = 0;
        while start < length {
            let wish = starts.iter().copied().find(|&next| next > start).unwrap_or(length);
            let end = end_of_step(graph, &schedule, start, wish);
            let is_live = |x: ValueId| graph.is_interface(x) || schedule.is_needed_from(x, end);
            let nodes = &schedule.nodes()[start..end];
            let results = nodes.iter().flat_map(|&node| graph[node].results());
            let wanted = results.filter(|&value| is_live(value)).collect_vec();
            let mut step = stepper.load(model, nodes, &wanted)?;
            let before = own.iter().cloned().map(Some).collect_vec();
            for live in &mut own {
                step.run(live).map_err(Error::evaluating(ORIGINAL))?;
                live.retain(|&value, _| is_live(value));
            }

            let mut held = 0;
            for (index, branch) in branches.iter_mut().enumerate() {
                let Some(&first) = branch.changed.first().filter(|&&first| first < end) else {
                    continue;
                };
                if first >= start {
                    branch.live.clone_from(&before);
                }
                let mut changed_step = None;
                if branch.changed.iter().any(|position| (start..end).contains(position))
                    && let Some(known) = branch.live.iter().flatten().next()
                {
                    let variant = build(index)?;
                    let is_known = |value: ValueId| known.contains_key(&value);
                    let nodes = variant.graph.needed_for(wanted.iter().copied(), is_known);
                    changed_step = Some(stepper.load(&variant, &nodes, &wanted)?);
                }
                // A later changed node may read what the model's own nodes no longer do.
                let keeps_all = branch.changed.last().is_some_and(|&last| last >= end);
                for (batch, slot) in branch.live.iter_mut().enumerate() {
                    let Some(live) = slot else { continue };
                    match changed_step.as_mut().unwrap_or(&mut step).run(live) {
                        Err(error) if !error.is_of_model() => return Err(Error::Runtime(error)),
                        Err(_) => branch.squares = f64::INFINITY,
                        Ok(()) if end == length => {
                            let outputs = [&own[batch], live].map(|live| outputs_of(graph, live));
                            branch.squares += share(&tally, &focus.cases[batch], outputs)?.powi(2);
                        }
                        Ok(()) => {
                            live.retain(|&value, _| keeps_all || is_live(value));
                            stepper.hold(live, &wanted, &mut held)?;
                            continue;
                        }
                    }
                    *slot = None;
                }
                work += end - start;
            }
            progress(work as f64 / all_work.max(1) as f64);
            start = end;
        }
        Ok(branches.iter().map(|branch| branch.squares / own.len().max(1) as f64).collect())
    }
}

/// The share of the aim that `got` uses, with `wanted` in place of the original's outputs on `case`.
fn share(tally: &Tally, case: &Case, [wanted, got]: [Vec<Datum>; 2]) -> Result<f64, Error> {
    let case = Case { wanted, ..case.clone() };
    let mut errors = tally.measure(&case, Ok(&got))?;
    tally.judge(case.derivation.is_some(), &mut errors, None);
    Ok(share_of_aim(&errors))
}

/// The positions of the nodes that `variant` has wired otherwise, or that hold such a node.
fn changed_positions(graph: &Graph, variant: &Graph, schedule: &Schedule) -> Vec<usize> {
    let mut is_changed = NodeTable::filled(false);
    let differs = |&node: &NodeId| {
        let (own, other) = (&graph[node], &variant[node]);
        other.is_removed() || own.inputs() != other.inputs() || own.outputs() != other.outputs()
    };
    for mut node in graph.walk().into_iter().filter(differs) {
        while let Some(owner) = graph[graph[node].block()].owner() {
            node = owner;
        }
        is_changed[node] = true;
    }
    schedule.nodes().iter().positions(|&node| is_changed[node]).collect()
}
