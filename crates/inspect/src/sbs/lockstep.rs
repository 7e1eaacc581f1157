//! Steps the two models along together, and holds only the values that are still to be compared.

use graphlathe_check::measure::{Criterion, Deviation, Masks};
use graphlathe_check::segments::{Run, Schedule, Values};
use graphlathe_check::{Checker, Tolerances};
use graphlathe_ir::evaluate::{EvalError, Evaluator, Feeds};
use graphlathe_ir::{Graph, Model, Name, NodeId, Tensor, ValueId};
use itertools::Itertools;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Error;
use crate::matching::{Matching, Sketch};
use crate::table::figure;

/// The two models, and what they are run with.
pub(super) struct Lockstep<'a> {
    pub evaluator: &'a dyn Evaluator,
    pub a: &'a Model,
    pub b: &'a Model,
    pub feeds: &'a Feeds,
}

/// One value of B against A's.
pub(super) struct Measurement {
    pub value: ValueId,
    pub counterpart: ValueId,
    /// A's, and B's.
    pub shapes: [Vec<usize>; 2],
    /// `None` if the shapes differ.
    pub whole: Option<Deviation>,
    /// On A's operands. `None` if that run failed or gave another shape.
    pub own: Option<Deviation>,
    pub is_reset: bool,
}

pub(super) struct Measured {
    /// In the order in which B computes them.
    pub values: Vec<Measurement>,
    /// The nodes of A and of B that failed to run.
    pub failures: [Vec<(NodeId, EvalError)>; 2],
}

/// A's run, which goes only as far as B's needs.
struct Reference<'a> {
    run: Run<'a>,
    graph: &'a Graph,
    positions: FxHashMap<NodeId, usize>,
    reached: usize,
    ready: Values,
    /// How many more times each value will be asked for.
    claims: FxHashMap<ValueId, usize>,
}

impl Reference<'_> {
    fn take(&mut self, value: ValueId) -> Result<Option<Tensor>, Error> {
        let Some(node) = self.graph.producer(value) else { return Ok(self.run.known(value)) };
        while self.reached <= self.positions[&node]
            && let Some(segment) = self.run.next_segment()
        {
            let is_claimed = |value| self.claims.contains_key(&value);
            self.ready.extend(self.run.advance(segment.end, &Values::default(), &is_claimed)?);
            self.reached = segment.end;
        }
        let claims = self.claims.entry(value).or_insert(1);
        *claims -= 1;
        Ok(if *claims == 0 { self.ready.remove(&value) } else { self.ready.get(&value).cloned() })
    }
}

impl Lockstep<'_> {
    /// Runs each model once, remembering a little of each value.
    pub fn match_by_values(
        &self,
        matching: &mut Matching<'_>,
        tolerance: f64,
    ) -> Result<(), Error> {
        let doubts = matching.has_doubtful_names();
        let is_open =
            |value| matching.of(value).is_none() || (doubts && !matching.b.is_interface(value));
        let of_b = self.sketches(self.b, &is_open)?;
        if !of_b.is_empty() {
            let mut of_a = self.sketches(self.a, &|_| true)?;
            // A recording's values are weights that nothing reads.
            let a = &self.a.graph;
            let recorded = a.outputs().iter().map(|port| port.value());
            of_a.extend(
                recorded.filter_map(|value| Some((value, Sketch::of(&a.constant(value)?)?))),
            );
            matching.match_values(&of_a, &of_b, tolerance);
        }
        Ok(())
    }

    fn sketches(
        &self,
        model: &Model,
        wanted: &dyn Fn(ValueId) -> bool,
    ) -> Result<Vec<(ValueId, Sketch)>, Error> {
        let graph = &model.graph;
        let wanted = |value: ValueId| {
            graph[value].ty.dtype().is_some_and(|dtype| dtype.is_float()) && wanted(value)
        };
        let goals = Schedule::whole(graph)
            .nodes()
            .iter()
            .flat_map(|&node| graph[node].results())
            .collect_vec();
        let schedule = Schedule::new(graph, goals.into_iter().filter(|&value| wanted(value)));
        let mut run = Run::new(self.evaluator, model, &schedule, self.feeds);
        let mut sketches = Vec::new();
        while let Some(segment) = run.next_segment() {
            let values = run.advance(segment.end, &Values::default(), &wanted)?;
            sketches.extend(
                values.iter().filter_map(|(&value, tensor)| Some((value, Sketch::of(tensor)?))),
            );
        }
        Ok(sketches)
    }

    /// What is wrong with the outputs that have no row: constants, sequences, and those that B lacks.
    pub fn check_other_outputs(
        &self,
        matching: &Matching<'_>,
        measured: &Measured,
        tolerance: f64,
    ) -> Vec<String> {
        let Matching { a, b, .. } = *matching;
        let seen = measured.values.iter().filter(|value| b.is_interface(value.value));
        let seen: FxHashSet<_> =
            seen.flat_map(|value| [&a[value.counterpart].name, &b[value.value].name]).collect();
        // All of a recording's values are its outputs, so there it is B that says which count.
        let listed =
            if a.inputs().is_empty() && a.nodes(Graph::MAIN).next().is_none() { b } else { a };
        let names = listed.outputs().iter().map(|port| &listed[port.value()].name);
        let names = names.filter(|name| !seen.contains(name)).collect_vec();
        if names.is_empty() {
            return Vec::new();
        }
        let mut reference = self.a.clone();
        reference.graph.retain_outputs(Graph::MAIN, |_, output| names.contains(&&output.name));
        let samples = vec![self.feeds.clone()];
        let comparison = Checker::new(self.evaluator, &reference, &samples)
            .compare(self.b, &Tolerances::new(tolerance, &[]));
        let outputs = comparison.map(|comparison| comparison.outputs).unwrap_or_default();
        let problem = |name: &Name| match outputs.iter().find(|output| output.name == *name) {
            None => Some(format!("the output {name:?} could not be compared")),
            Some(output) if output.passed() => None,
            Some(output) => Some(format!(
                "in B, the output {name:?} {}",
                output
                    .problem
                    .clone()
                    .unwrap_or(format!("has an error of {}", figure(output.judged())))
            )),
        };
        names.into_iter().filter_map(problem).collect()
    }

    pub fn measure(
        &self,
        matching: &Matching<'_>,
        resets: &[ValueId],
        criterion: Criterion,
    ) -> Result<Measured, Error> {
        let b = &self.b.graph;
        let schedule = Schedule::whole(b);
        let pairs_of = |nodes: &[NodeId]| {
            let results = nodes.iter().flat_map(|&node| b[node].results());
            results.filter_map(|value| Some((value, matching.of(value)?))).collect_vec()
        };
        let counterparts = pairs_of(schedule.nodes()).into_iter().map(|pair| pair.1).collect_vec();
        let schedule_a = Schedule::new(&self.a.graph, counterparts.iter().copied());
        let mut reference = Reference {
            run: Run::new(self.evaluator, self.a, &schedule_a, self.feeds),
            graph: &self.a.graph,
            positions: schedule_a.nodes().iter().copied().zip(0..).collect(),
            reached: 0,
            ready: Values::default(),
            claims: counterparts.into_iter().counts().into_iter().collect(),
        };
        let mut free = Run::new(self.evaluator, self.b, &schedule, self.feeds);
        let mut isolated = Run::new(self.evaluator, self.b, &schedule, self.feeds);
        // A's tensors, by the values of B.
        let mut given = Values::default();
        let mut values = Vec::new();
        while let Some(segment) = free.next_segment() {
            let pairs = pairs_of(&schedule.nodes()[segment.clone()]);
            for &(value, counterpart) in &pairs {
                if let Some(tensor) = reference.take(counterpart)? {
                    given.insert(value, tensor);
                }
            }
            let reset: Values = resets
                .iter()
                .filter_map(|value| Some((*value, given.get(value)?.clone())))
                .collect();
            let is_watched = |value| given.contains_key(&value);
            let whole = free.advance(segment.end, &reset, &is_watched)?;
            let own = isolated.advance(segment.end, &given, &is_watched)?;
            let measure = |&(value, counterpart): &(ValueId, ValueId)| {
                // Behind a node that fails, only the run on A's values gives anything.
                let got = whole.get(&value).or(own.get(&value))?;
                let wanted = given.get(&value)?;
                let masks = if b.is_interface(value) { Masks::Count } else { Masks::AreEqual };
                let against = |got: &Tensor| {
                    if got.shape() != wanted.shape() {
                        return None;
                    }
                    Some(Deviation::between(wanted, got, criterion, masks))
                };
                let whole = against(got);
                let own =
                    own.get(&value).and_then(|own| if own == got { whole } else { against(own) });
                let shapes = [wanted, got].map(|tensor| tensor.shape().to_vec());
                Some(Measurement {
                    value,
                    counterpart,
                    shapes,
                    whole,
                    own,
                    is_reset: reset.contains_key(&value),
                })
            };
            values.par_extend(pairs.par_iter().filter_map(measure));
            given.retain(|&value, _| schedule.is_needed_from(value, segment.end));
        }
        Ok(Measured { values, failures: [reference.run.failures, free.failures] })
    }
}
