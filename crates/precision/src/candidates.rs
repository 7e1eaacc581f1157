//! A conversion to fp16 or bf16, as a set of choices for the search.

use graphlathe_check::{Checker, Tolerances};
use graphlathe_ir::Model;
use graphlathe_passes::opset;
use graphlathe_rewrite::{Context, Error, Legality};
use itertools::Itertools;

use crate::apply::apply;
use crate::flow::{Flow, UnitId};
use crate::form::{Form, Pin, Pins};
use crate::options::PrecisionOptions;
use crate::placement::place;
use crate::ranges::Ranges;
use crate::reason::Reason;
use crate::search::{Candidate, Candidates, Choices, search};
use crate::work::product_weights;

/// What all units cost together apart from their matrix products, as a multiple of those.
const OVERHEAD: f64 = 0.5;
/// How many times as much a unit costs in fp32 as in the low type.
const FP32_FACTOR: f64 = 2.0;
/// A note gives no larger multiple of the aim than this. The error may be infinite.
const MAX_EXCESS_SHOWN: f64 = 1e4;

/// The units of a model that can stay in the low type or go back to fp32.
pub(crate) struct LowOrFp32<'a> {
    model: &'a Model,
    flow: &'a Flow,
    ranges: &'a Ranges,
    options: &'a PrecisionOptions,
    /// What the rules have decided.
    pins: Pins,
    /// The units that those pins put in the low type, without the user having asked for it.
    open: Vec<UnitId>,
}

impl<'a> LowOrFp32<'a> {
    pub fn new(
        model: &'a Model,
        flow: &'a Flow,
        ranges: &'a Ranges,
        options: &'a PrecisionOptions,
        pins: Pins,
    ) -> LowOrFp32<'a> {
        let forms = place(&model.graph, flow, &pins);
        let is_open = |&unit: &UnitId| {
            let was_requested = pins[unit].as_ref().is_some_and(|pin| pin.reason != Reason::Heavy);
            forms[unit] == Form::Low && !was_requested
        };
        let open = flow.units().map(|(unit, _)| unit).filter(is_open).collect();
        LowOrFp32 { model, flow, ranges, options, pins, open }
    }

    /// The pins, with as many more to fp32 as the tolerance needs. `error` is the share of the
    /// tolerance that they use as they are.
    pub fn search(
        &self,
        error: f64,
        checker: &mut Checker<'_>,
        context: &mut Context<'_>,
    ) -> Result<Pins, Error> {
        let generated_inputs = checker.has_generated_inputs();
        let aim = self.options.precision.aim(generated_inputs);
        let tolerances = self.options.tolerances(generated_inputs);
        let legality = &context.legality;
        let mut measured = Measured { units: self, checker, legality, tolerances, aim, runs: 0 };
        let forms = search(&mut measured, aim, error)?;

        let runs = measured.runs;
        let excess = (error / aim).min(MAX_EXCESS_SHOWN);
        context.note(format!(
            "the first result had {excess:.1} times the error aimed for, and {runs} more runs found the nodes to keep in fp32"
        ));
        Ok(self.pins_for(&forms))
    }

    /// The pins that give the open units `forms`. A low unit gets no new pin, so that the placement
    /// can still move it to fp32 if its neighbours are.
    fn pins_for(&self, forms: &[Form]) -> Pins {
        let mut pins = self.pins.clone();
        for (&unit, &form) in self.open.iter().zip(forms) {
            if form == Form::Fp32 {
                pins[unit] = Some(Pin::fp32(Reason::Repair));
            }
        }
        pins
    }

    /// A copy of the model, converted with these forms of the open units.
    fn converted(&self, forms: &[Form]) -> Model {
        let forms = place(&self.model.graph, self.flow, &self.pins_for(forms));
        let mut model = self.model.clone();
        apply(&mut model.graph, self.flow, self.ranges, &forms, self.options);
        model
    }

    /// What each open unit costs in the low type: its share of the weights of matrix products, and
    /// an equal share of the overhead.
    fn low_costs(&self) -> Vec<f64> {
        let graph = &self.model.graph;
        let weights = self
            .open
            .iter()
            .map(|&unit| product_weights(graph, self.flow[unit].node))
            .collect_vec();
        let total = weights.iter().sum::<f64>().max(1.0);
        let overhead = OVERHEAD / self.open.len() as f64;
        weights.into_iter().map(|own| own / total + overhead).collect()
    }
}

/// The choices, with the means to measure their error.
struct Measured<'a, 'c> {
    units: &'a LowOrFp32<'a>,
    checker: &'a mut Checker<'c>,
    legality: &'a Legality,
    tolerances: Tolerances,
    aim: f64,
    runs: usize,
}

impl Choices for Measured<'_, '_> {
    type Form = Form;

    fn candidates(&self) -> Vec<Candidates<Form>> {
        let candidates = |cost: f64| Candidates {
            exact: Candidate { form: Form::Fp32, cost: FP32_FACTOR * cost },
            lossy: vec![Candidate { form: Form::Low, cost }],
        };
        self.units.low_costs().into_iter().map(candidates).collect()
    }

    fn measure(&mut self, forms: &[Form]) -> Result<f64, Error> {
        self.runs += 1;
        let model = opset::legalized(self.units.converted(forms), self.legality)?;
        match self.checker.measure(&model, &self.tolerances) {
            Ok(comparison) => Ok(comparison.share_of_tolerance(self.aim)),
            // Rounding can make a model fail, for example by an index that is out of range.
            Err(graphlathe_check::Error::Evaluation { .. }) => Ok(f64::INFINITY),
            Err(error) => Err(error.into()),
        }
    }
}
