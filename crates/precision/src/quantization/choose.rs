//! A quantization, as a set of choices for the search.

use graphlathe_check::{Checker, Focus, Tolerances};
use graphlathe_ir::Model;
use graphlathe_passes::opset;
use graphlathe_rewrite::{Error, Legality};
use itertools::izip;

use super::cost::Costs;
use super::emit::{Emitter, Purpose};
use super::fitted::Fitted;
use super::form::Form;
use crate::search::{Candidate, Candidates, Choices, Ladder};

/// What the whole file costs, if a whole run in floats costs 1.
const SIZE_WEIGHT: f64 = 0.5;

/// What the search spends.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Goal {
    /// Time, and size too.
    Speed,
    /// Size, as a share of that in floats.
    Size,
    /// Size in bytes.
    Bytes,
}

/// The forms that are open to each unit, with their costs and their estimated errors.
pub(super) struct Options<'a> {
    pub model: &'a Model,
    pub emitter: Emitter<'a>,
    /// For each unit and each of its fitted forms.
    pub estimates: &'a [Vec<f64>],
    pub goal: Goal,
    /// If a result has missed: its forms, none of which may give way to one with more noise.
    pub missed: Option<&'a [Form]>,
}

impl Options<'_> {
    pub fn ladder(&self) -> Ladder<Form> {
        Ladder::new(&self.candidates(), |unit, form| self.estimate(unit, form))
    }

    /// The squared share of the aim that one unit takes in `form`.
    pub fn estimate(&self, unit: usize, form: Form) -> f64 {
        let forms = self.emitter.fit.units[unit].forms.iter();
        let estimate = forms.zip(&self.estimates[unit]).find(|(fitted, _)| fitted.form == form);
        estimate.map_or(0.0, |(_, estimate)| *estimate)
    }

    fn costs(&self) -> Costs<'_> {
        Costs { graph: &self.model.graph, kernels: self.emitter.kernels }
    }

    /// Of all units, in the file.
    pub fn bytes(&self, forms: &[Form]) -> u64 {
        let Emitter { units, fit, .. } = self.emitter;
        izip!(units, &fit.units, forms)
            .map(|(x, fit, &form)| self.costs().bytes(x, fit.get(form)))
            .sum()
    }

    pub fn candidates(&self) -> Vec<Candidates<Form>> {
        let (Emitter { units, fit, .. }, costs) = (self.emitter, self.costs());
        let all_bytes = self.bytes(&vec![Form::Float; units.len()]).max(1) as f64;
        let times = izip!(units, &fit.units).map(|(unit, fit)| costs.time(unit, fit, None));
        let all_time = times.sum::<f64>().max(1.0);

        let mut all = Vec::new();
        for (index, (unit, fit)) in izip!(units, &fit.units).enumerate() {
            let candidate = |fitted: Option<&Fitted>| {
                let bytes = costs.bytes(unit, fitted) as f64;
                let cost = match self.goal {
                    Goal::Speed => {
                        costs.time(unit, fit, fitted) / all_time + SIZE_WEIGHT * bytes / all_bytes
                    }
                    Goal::Size => bytes / all_bytes,
                    Goal::Bytes => bytes,
                };
                Candidate { form: fitted.map_or(Form::Float, |fitted| fitted.form), cost }
            };
            let is_forced = unit.pin.as_ref().is_some_and(|pin| pin.is_low());
            if is_forced {
                all.push(Candidates { exact: candidate(fit.forms.first()), lossy: Vec::new() });
                continue;
            }
            let most_noise = match self.missed {
                Some(forms) => fit.get(forms[index]).map_or(-1.0, |fitted| fitted.noise),
                None => f64::INFINITY,
            };
            let open = fit.forms.iter().filter(|fitted| fitted.noise <= most_noise);
            let lossy = open.map(|fitted| candidate(Some(fitted))).collect();
            all.push(Candidates { exact: candidate(None), lossy });
        }
        all
    }
}

/// The options, with the means to measure their error.
pub(super) struct Measured<'a, 'c> {
    pub options: &'a Options<'a>,
    pub checker: &'a mut Checker<'c>,
    pub legality: &'a Legality,
    pub tolerances: &'a Tolerances,
    pub focus: &'a Focus,
    /// How many times as large each error is taken to be.
    pub strictness: f64,
    /// Called before each run.
    pub on_run: &'a mut dyn FnMut(),
}

impl Choices for Measured<'_, '_> {
    type Form = Form;

    fn candidates(&self) -> Vec<Candidates<Form>> {
        self.options.candidates()
    }

    fn measure(&mut self, forms: &[Form]) -> Result<f64, Error> {
        (self.on_run)();
        let mut model = self.options.model.clone();
        self.options.emitter.apply(&mut model.graph, forms, Purpose::Result)?;
        let model = opset::legalized(model, self.legality)?;
        Ok(self.strictness * self.checker.measure(&model, self.tolerances, self.focus)?)
    }
}
