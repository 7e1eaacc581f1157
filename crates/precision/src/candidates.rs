//! A conversion to fp16 or bf16, as a set of choices for the search.

use std::cmp::Reverse;

use graphlathe_check::{Checker, Tolerances};
use graphlathe_ir::{Graph, Model};
use graphlathe_passes::opset;
use graphlathe_rewrite::matchers::sizes::reduction_depth;
use graphlathe_rewrite::{Arithmetic, Error, Legality};
use itertools::Itertools;

use crate::apply::apply;
use crate::flow::{Flow, UnitId};
use crate::form::{Form, Pin, Pins};
use crate::options::PrecisionOptions;
use crate::placement::place;
use crate::ranges::Ranges;
use crate::reason::Reason;
use crate::search::{Candidate, Candidates, Choices, search};
use crate::work::elements;
use crate::{quantized, weights};

/// What all units cost together apart from their weights, as a multiple of those.
const OVERHEAD: f64 = 0.5;
/// How many times as much a unit costs in fp32 as in the low type: with its weights low, and without.
const STORED_FACTOR: f64 = 1.5;
const FP32_FACTOR: f64 = 2.0;
/// If storing all weights in the low type takes more of the aim, each is searched for too.
const MAX_STORED_ERROR: f64 = 0.95;
/// How much lower each search aims than the one before.
const STRICTER: f64 = 1.2;
/// The multiply-adds that one search may take: some seconds on two cores.
const SEARCH_EFFORT: f64 = 5e11;
/// The fewest and the most runs of one search, whatever they take.
const RUNS: [f64; 2] = [10.0, 80.0];

/// What searches have decided.
#[derive(Clone, Default)]
pub struct Repairs {
    /// The units that are out of the low type, each with its form. Later entries count.
    forms: Vec<(UnitId, Form)>,
    searches: usize,
}

impl Repairs {
    /// Whether no unit has been changed.
    pub fn is_empty(&self) -> bool {
        self.forms.is_empty()
    }

    /// Whether the searches since `earlier` have changed any unit.
    pub fn go_beyond(&self, earlier: &Repairs) -> bool {
        self.forms.len() > earlier.forms.len()
    }

    pub(crate) fn extend(&mut self, later: Repairs) {
        self.forms.extend(later.forms);
        self.searches += later.searches;
    }

    pub(crate) fn pin(&self, graph: &Graph, flow: &Flow, pins: &mut Pins) {
        for &(unit, form) in &self.forms {
            pins[unit] = Some(Pin::new(form, Reason::Repair));
        }
        quantized::keep_together(graph, flow, pins);
    }
}

/// The units that add error, without the user having asked for that.
pub(crate) struct OpenUnits<'a> {
    model: &'a Model,
    flow: &'a Flow,
    ranges: &'a Ranges,
    options: &'a PrecisionOptions,
    /// What has been decided so far.
    pins: &'a Pins,
    /// Each with the form that those pins give it.
    open: Vec<(UnitId, Form)>,
}

impl<'a> OpenUnits<'a> {
    pub fn new(
        model: &'a Model,
        flow: &'a Flow,
        ranges: &'a Ranges,
        options: &'a PrecisionOptions,
        pins: &'a Pins,
    ) -> OpenUnits<'a> {
        let forms = place(&model.graph, flow, pins);
        let is_open = |&(unit, form): &(UnitId, Form)| match form {
            Form::Fp32 => false,
            Form::Stored => true,
            Form::Low => pins[unit].as_ref().is_none_or(Pin::is_preference),
        };
        let open = flow.units().map(|(unit, _)| (unit, forms[unit])).filter(is_open).collect();
        OpenUnits { model, flow, ranges, options, pins, open }
    }

    /// As few changes as bring the batches that missed in the checker's last comparison within their aim.
    /// What mends some batches may not mend all, so each search after the `earlier` ones aims lower,
    /// and looks at the worst batch whatever that costs.
    pub fn search(
        &self,
        checker: &mut Checker<'_>,
        legality: &Legality,
        tolerances: &Tolerances,
        earlier: &Repairs,
    ) -> Result<Repairs, Error> {
        let focus = checker.focus(self.model, earlier.searches > 0)?;
        let strictness = STRICTER.powi(earlier.searches as i32);
        let runs = (SEARCH_EFFORT / focus.effort).clamp(RUNS[0], RUNS[1]) as usize;
        let error = focus.error.map(|error| strictness * error);
        let mut measure = |units: &OpenUnits<'_>, forms: &[Form]| {
            let model = opset::legalized(units.converted(forms), legality)?;
            Ok(strictness * checker.measure(&model, tolerances, &focus)?)
        };

        // Weights should stay low even where their nodes cannot, so the error of that is set aside
        // first. Where the target rounds its sums, widening some of those alone may be enough.
        let low_sums = self.with_low_sums(&legality.target().arithmetic);
        for units in [&low_sums, self] {
            let start = units.candidates(true).iter().map(|unit| unit.exact.form).collect_vec();
            if !start.contains(&Form::Stored) {
                continue;
            }
            let stored_error = measure(units, &start)?;
            if stored_error <= MAX_STORED_ERROR {
                let stored_error = Some(stored_error);
                return Measured { units, measure: &mut measure, stored_error }.search(error, runs);
            }
        }
        Measured { units: self, measure: &mut measure, stored_error: None }.search(error, runs)
    }

    /// The products among them that round their sums, those with the longest sums first.
    fn with_low_sums(&self, arithmetic: &Arithmetic) -> OpenUnits<'a> {
        let graph = &self.model.graph;
        let mut open = self.open.clone();
        open.retain(|&(unit, form)| {
            let op = self.flow[unit].op(graph);
            form == Form::Low && op.is_linear_layer() && arithmetic.terms_per_rounding(op).is_some()
        });
        open.sort_by_key(|&(unit, _)| Reverse(reduction_depth(graph, self.flow[unit].node)));
        OpenUnits { open, ..*self }
    }

    pub fn all_fp32(&self) -> Repairs {
        self.changes(&vec![Form::Fp32; self.open.len()])
    }

    /// A unit that stays low gets no pin, so that the placement can still move it to fp32 if its
    /// neighbours are.
    fn changes(&self, forms: &[Form]) -> Repairs {
        let changed = self.open.iter().zip(forms).filter(|((_, old), new)| old != *new);
        Repairs { forms: changed.map(|(&(unit, _), &form)| (unit, form)).collect(), searches: 1 }
    }

    /// A copy of the model, with exactly these forms of the open units.
    fn converted(&self, forms: &[Form]) -> Model {
        let graph = &self.model.graph;
        let mut pins = self.pins.clone();
        for &(unit, _) in self.open.iter().filter(|(_, form)| *form == Form::Low) {
            pins[unit] = Some(Pin::low(Reason::Heavy));
        }
        self.changes(forms).pin(graph, self.flow, &mut pins);
        let mut forms = place(graph, self.flow, &pins);
        weights::store_unpinned(graph, self.flow, self.ranges, self.options, &pins, &mut forms);
        let mut model = self.model.clone();
        apply(&mut model.graph, self.flow, self.ranges, &forms, self.options);
        model
    }

    /// If `stores_all`, the form with the least error still has low weights.
    fn candidates(&self, stores_all: bool) -> Vec<Candidates<Form>> {
        let graph = &self.model.graph;
        let sizes = |&(unit, _): &(UnitId, Form)| {
            let unit = &self.flow[unit];
            let storable = weights::storable(graph, self.ranges, self.options, unit);
            let stored = storable.map(|weight| elements(graph, weight)).sum::<i64>() as f64;
            (stored.max(weights::product_elements(graph, unit.node)), stored > 0.0)
        };
        let sizes = self.open.iter().map(sizes).collect_vec();
        let total = sizes.iter().map(|(size, _)| size).sum::<f64>().max(1.0);

        let mut all = Vec::new();
        for (&(_, current), (size, can_be_stored)) in self.open.iter().zip(sizes) {
            let cost = size / total + OVERHEAD / self.open.len() as f64;
            let mut lossy = Vec::new();
            if current == Form::Low {
                lossy.push(Candidate { form: Form::Low, cost });
            }
            let stored = Candidate { form: Form::Stored, cost: STORED_FACTOR * cost };
            let mut exact = Candidate { form: Form::Fp32, cost: FP32_FACTOR * cost };
            if can_be_stored && stores_all {
                exact = stored;
            } else if can_be_stored {
                lossy.push(stored);
            }
            all.push(Candidates { exact, lossy });
        }
        all
    }
}

/// The error that some units have in the given forms.
type Measure<'m> = dyn FnMut(&OpenUnits<'_>, &[Form]) -> Result<f64, Error> + 'm;

/// The choices, with the means to measure their error.
struct Measured<'a, 'm> {
    units: &'a OpenUnits<'a>,
    measure: &'a mut Measure<'m>,
    /// The error with all their weights stored in the low type, if the search starts from that.
    stored_error: Option<f64>,
}

impl Measured<'_, '_> {
    /// `error` is that of the forms that the units have now, if it is known.
    fn search(mut self, error: Option<f64>, runs: usize) -> Result<Repairs, Error> {
        let error = error.map(|error| self.share_of_rest(error));
        Ok(self.units.changes(&search(&mut self, error, runs)?))
    }

    /// What `error` adds to the start of the search, as a share of what the aim leaves for that.
    fn share_of_rest(&self, error: f64) -> f64 {
        let spent = self.stored_error.unwrap_or(0.0).powi(2);
        let added = if error.is_nan() { f64::INFINITY } else { error.powi(2) - spent };
        (added.max(0.0) / (1.0 - spent)).sqrt()
    }
}

impl Choices for Measured<'_, '_> {
    type Form = Form;

    fn candidates(&self) -> Vec<Candidates<Form>> {
        self.units.candidates(self.stored_error.is_some())
    }

    fn measure(&mut self, forms: &[Form]) -> Result<f64, Error> {
        let error = (self.measure)(self.units, forms)?;
        Ok(self.share_of_rest(error))
    }
}
