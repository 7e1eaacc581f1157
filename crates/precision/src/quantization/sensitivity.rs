//! Estimates the share of the error that each form of each unit causes.
//!
//! Fitting has told how much noise a form adds to the unit's own results. A *probe* runs the model
//! with one unit quantized, and so shows how much of that unit's noise reaches the outputs.

use graphlathe_check::segments::Stepper;
use graphlathe_check::{Checker, Error as CheckError, Focus, Tolerances, Variants};
use graphlathe_ir::Model;
use graphlathe_rewrite::Error;
use itertools::Itertools;

use super::emit::{Emitter, Purpose};
use super::fitted::{Fitted, FittedUnit};
use super::form::Form;
use super::levels;
use super::state::Progress;

/// The multiply-adds that all probes may take: for more than one row of a batch, and at most.
const EFFORT: [f64; 2] = [2e11, 1.5e12];
/// The fewest and the most probes, whatever they take. With more units, neighbours share one.
const PROBES: [f64; 2] = [24.0, 128.0];
/// Where a probe shows no error, as it may among labels, the unit gets this share of the median gain.
const LEAST_GAIN: f64 = 1e-3;

/// Some units in one form each, which are measured together.
struct Probe {
    forms: Vec<(usize, Form)>,
    speaks_for: Forms,
}

/// Some forms of a probe's units.
#[derive(Clone, Copy)]
enum Forms {
    All,
    WeightsOnly,
    Its,
}

pub(super) struct Prober<'a> {
    pub model: &'a Model,
    pub emitter: Emitter<'a>,
    pub stepper: Stepper<'a>,
    pub tolerances: &'a Tolerances,
    pub progress: Progress<'a>,
    /// Whether a result has missed on the inputs that are probed.
    pub is_repair: bool,
}

impl Prober<'_> {
    /// For each unit and each of its fitted forms, the squared share of the aim that it takes on `focus`.
    pub fn estimates(
        &self,
        checker: &mut Checker<'_>,
        focus: &Focus,
    ) -> Result<Vec<Vec<f64>>, Error> {
        let units = &self.emitter.fit.units;
        let count = units.iter().filter(|unit| !unit.forms.is_empty()).count().max(1) as f64;
        // On average, a probe runs half of the model.
        let focus = checker.narrowed(focus, &self.model.graph, 2.0 * EFFORT[0] / count);
        let probes = self.probes((2.0 * EFFORT[1] / focus.effort).clamp(PROBES[0], PROBES[1]));
        let noise_of = |probe: &Probe| -> f64 {
            let fitted = probe.forms.iter().filter_map(|&(unit, form)| units[unit].get(form));
            fitted.map(|fitted| fitted.noise).sum::<f64>().max(f64::MIN_POSITIVE)
        };
        let gains = match self.measure(checker, &probes, &focus)? {
            Some(errors) => {
                errors.iter().zip(&probes).map(|(x, probe)| x / noise_of(probe)).collect()
            }
            // As if all noise reached the outputs as it is.
            None => vec![(self.tolerances.for_all() * self.tolerances.aim).powi(-2); probes.len()],
        };
        let finite =
            gains.iter().copied().filter(|gain| gain.is_finite()).sorted_by(f64::total_cmp);
        let finite = finite.filter(|&gain| gain > 0.0).collect_vec();
        let least = LEAST_GAIN * finite.get(finite.len() / 2).unwrap_or(&1.0);

        let mut estimates = units.iter().map(|unit| vec![0.0; unit.forms.len()]).collect_vec();
        for (probe, gain) in probes.iter().zip(gains) {
            for &(unit, form) in &probe.forms {
                for (estimate, fitted) in estimates[unit].iter_mut().zip(&units[unit].forms) {
                    let applies = match probe.speaks_for {
                        Forms::All => true,
                        Forms::WeightsOnly => !fitted.form.quantizes_input(),
                        Forms::Its => fitted.form == form,
                    };
                    if applies {
                        *estimate = gain.max(least) * fitted.noise.max(f64::MIN_POSITIVE);
                    }
                }
            }
        }
        Ok(estimates)
    }

    /// About `most` probes, or fewer. A later one overrides an earlier one.
    fn probes(&self, most: f64) -> Vec<Probe> {
        let Emitter { units, fit, .. } = self.emitter;
        let typical = |(index, unit): (usize, &FittedUnit)| Some((index, typical_form(unit)?.form));
        let (tables, layers): (Vec<_>, Vec<_>) =
            fit.units.iter().enumerate().filter_map(typical).partition(|x| units[x.0].is_table());
        let mut probes = Vec::new();
        let size = ((tables.len() + layers.len()) as f64 / most).ceil().max(1.0) as usize;
        for forms in tables.chunks(size).chain(layers.chunks(size)) {
            probes.push(Probe { forms: forms.to_vec(), speaks_for: Forms::All });
        }
        // What breaks on such inputs is mostly an activation's scale, which says nothing of the weights.
        if self.is_repair {
            let weights_only = |&(unit, typical): &(usize, Form)| {
                let mut forms = fit.units[unit].forms.iter().map(|fitted| fitted.form);
                let form = forms.find(|form| !form.quantizes_input())?;
                if form == typical { None } else { Some((unit, form)) }
            };
            let forms = layers.iter().filter_map(weights_only).collect_vec();
            let probe =
                |forms: &[_]| Probe { forms: forms.to_vec(), speaks_for: Forms::WeightsOnly };
            probes.extend(forms.chunks(size).map(probe));
        }
        // The noise of a table's layer says little about that of its rows.
        for &(unit, typical) in tables.iter().filter(|x| units[x.0].layout().is_some()) {
            let forms = fit.units[unit].forms.iter().map(|fitted| fitted.form);
            for form in forms.filter(|&form| form != typical && form != Form::Fp16Weights) {
                probes.push(Probe { forms: vec![(unit, form)], speaks_for: Forms::Its });
            }
        }
        probes
    }

    /// The squared share of the aim that each probe takes. `None` if the model cannot be run so.
    fn measure(
        &self,
        checker: &mut Checker<'_>,
        probes: &[Probe],
        focus: &Focus,
    ) -> Result<Option<Vec<f64>>, Error> {
        if checker.is_partial()? {
            return Ok(None);
        }
        let Prober { model, emitter, .. } = *self;
        let is_usual = |feeds| levels::hold(&model.graph, &emitter.fit.levels, feeds);
        let purpose = Purpose::Probe { at_usual_level: focus.batches().any(is_usual) };
        let build = |index: usize| {
            let mut forms = vec![Form::Float; emitter.units.len()];
            probes[index].forms.iter().for_each(|&(unit, form)| forms[unit] = form);
            let mut variant = model.clone();
            emitter.apply(&mut variant.graph, &forms, purpose)?;
            Ok(variant)
        };
        let variants = Variants { model, count: probes.len(), build: &build };
        let progress = |share| (self.progress)("probe", share);
        match checker.errors_of_variants(self.stepper, &variants, focus, self.tolerances, &progress)
        {
            Ok(errors) => Ok(Some(errors)),
            // A single row may be no input that the model takes.
            Err(error) if error.is_failed_run_of_original() => Ok(None),
            Err(error) => Err(CheckError::into(error)),
        }
    }
}

/// The form that a unit is probed in. The coarsest dynamic one may be so wrong that its error no
/// longer grows with its noise.
fn typical_form(unit: &FittedUnit) -> Option<&Fitted> {
    unit.get(Form::Int8Tokens).or(unit.forms.first())
}
