//! The steps of the pass, in order.

use graphlathe_check::{Checker, Tolerances};
use graphlathe_ir::evaluate::Feeds;
use graphlathe_ir::{Model, NodeTable};
use graphlathe_lowering::can_branch_on_levels;
use graphlathe_passes::opset;
use graphlathe_passes::sanitize::names;
use graphlathe_rewrite::manager::Size;
use graphlathe_rewrite::{
    Context, Error, Legality, Note, QuantizedActivations, QuantizedKernels, Remedy,
};
use itertools::Itertools;

use super::choose::{Goal, Measured, Options};
use super::emit::{Emitter, Purpose};
use super::fit::{Batches, Fitter};
use super::fitted::Fit;
use super::form::Form;
use super::levels::{self, Seen};
use super::planned;
use super::report::{Outcome, QuantizationReport};
use super::sensitivity::Prober;
use super::state::Quantizer;
use super::unit::Unit;
use crate::QUANTIZE;
use crate::classify::Classifier;
use crate::error::Error as PrecisionError;
use crate::form::Pin;
use crate::options::PrecisionOptions;
use crate::precision::LowPrecision;
use crate::prepare::check_selectors;
use crate::ranges::Ranges;
use crate::resources::{Resources, Retry};
use crate::search::{Choices, Ladder};
use crate::unchecked::Unchecked;
use crate::weights::MIN_STORED_ELEMENTS;

/// The multiply-adds of the samples that one run of the search takes, and the fewest of them.
const SEARCH_EFFORT: f64 = 1e11;
const SEARCH_BATCHES: usize = 4;
/// The runs after which a search is content with a choice that passes.
const RUNS: usize = 5;
/// How much lower each search aims than the one before.
const STRICTER: f64 = 1.1;
/// Batches that only tell the noise: few are enough.
const ESTIMATING_BATCHES: usize = 2;
/// What a node is taken to need in the file, until a result has shown it.
const BYTES_PER_NODE: usize = 300;

/// What one call of the pass did.
pub(crate) struct Quantized {
    pub report: QuantizationReport,
    pub plan_was_fitted: bool,
    /// What the result is held to, if it is checked.
    pub tolerances: Option<Tolerances>,
    /// Whether a retry has left the forms as they were, since what follows causes the error.
    pub is_unchanged: bool,
}

/// Quantizes the main graph of `model`, which is in canonical form.
pub(crate) fn quantize(
    model: &mut Model,
    context: &mut Context<'_>,
    options: &PrecisionOptions,
    resources: &mut Resources<'_, '_>,
) -> Result<Quantized, Error> {
    check_selectors(model, options, context)?;
    let kernels = context.legality.target().quantization;
    raise_opset(options.precision, &kernels, &mut context.legality)?;
    let legality = &context.legality.clone();
    let units = find_units(model, legality, options, resources)?;
    let Resources { checker, quantizer, plan, retry, .. } = resources;
    let Some(state) = quantizer else { return Err(PrecisionError::NeedsSamples(QUANTIZE).into()) };

    let graph = &model.graph;
    let planned = plan.and_then(|plan| Some((plan.quantization.as_ref()?, plan.is_edited())));
    let has_samples = !state.samples.is_empty() && planned.is_none_or(|(plan, _)| plan.fitted);
    let is_guarded = kernels.activations == QuantizedActivations::Dynamic;
    let may_be_static = has_samples && !(is_guarded && levels::is_copy_too_large(model));
    let candidates = |unit: &Unit| match &unit.pin {
        Some(pin) if !pin.is_low() && planned.is_none() => Vec::new(),
        _ => Form::candidates(graph, unit, options.precision, &kernels, may_be_static),
    };
    let mut forms = units.iter().map(candidates).collect_vec();
    let mut plan_was_fitted = false;
    if let Some((plan, is_edited)) = planned {
        if plan.fitted && !has_samples {
            return Err(PrecisionError::PlanNeedsSamples.into());
        }
        (forms, plan_was_fitted) = planned::read(plan, is_edited, graph, &units, &forms)?;
    }
    let job = Job { model, legality, options, units: &units, kernels: &kernels };
    let fit = match state.fit.take() {
        Some(fit) => fit,
        None => job.fit(&forms, state, checker.as_deref_mut(), has_samples, planned.is_some())?,
    };

    if let Some(checker) = checker {
        // For a GPU, the CPU's rewrites say nothing.
        let has_dequantizers = fit.has_fixed_scales() || !kernels.has_ort_weights;
        checker.optimizes_results = has_dequantizers && !kernels.rest_in_fp16;
    }
    let choice = match checker {
        Some(checker) if planned.is_none() => job.choose(&fit, state, checker, *retry)?,
        _ => job.as_planned(&fit),
    };
    add_notes(context, &fit, &choice.report, &kernels, planned.is_some());
    let emitter = Emitter { units: &units, fit: &fit, kernels: &kernels };
    emitter.apply(&mut model.graph, &choice.forms, Purpose::Result)?;
    names::run(model, context)?;
    context.settle_weight_types(None, MIN_STORED_ELEMENTS);
    context.count(QUANTIZE, choice.forms.iter().filter(|&&form| form != Form::Float).count());

    let is_unchanged = state.last.as_ref() == Some(&choice.forms);
    let tolerances = checker.as_deref().map(|checker| tolerances(options, &fit, checker));
    state.last = Some(choice.forms);
    state.fit = Some(fit);
    Ok(Quantized { report: choice.report, plan_was_fitted, tolerances, is_unchanged })
}

/// Raises the opset as far as the forms of `precision` need.
fn raise_opset(
    precision: LowPrecision,
    kernels: &QuantizedKernels,
    legality: &mut Legality,
) -> Result<(), PrecisionError> {
    let needed = match precision {
        LowPrecision::Fp8 if !kernels.has_fp8 => {
            return Err(PrecisionError::NotOnTarget { precision });
        }
        LowPrecision::Fp8 => 19,
        LowPrecision::Int4 if !kernels.has_ort_weights => 21,
        // For a Reshape to a shape that may hold 0.
        _ if kernels.activations == QuantizedActivations::Dynamic => 14,
        _ => 13,
    };
    if needed > legality.opset() {
        if needed > legality.max_opset() {
            return Err(PrecisionError::NeedsOpset {
                precision,
                needed,
                most: legality.max_opset(),
            });
        }
        legality.move_to(needed, precision.to_string());
    }
    Ok(())
}

/// Also has the checker derive the envelope.
fn find_units(
    model: &Model,
    legality: &Legality,
    options: &PrecisionOptions,
    resources: &mut Resources<'_, '_>,
) -> Result<Vec<Unit>, Error> {
    let graph = &model.graph;
    let mut ranges = Ranges::of_weights(graph);
    let mut unchecked = Unchecked::default();
    if let Some(checker) = &mut resources.checker {
        // Only a caller's rules ask for the peaks of values.
        let calibration = if resources.rules.is_empty() {
            checker.calibrate(graph, &[], || Ok(opset::legalized(model.clone(), legality)?))?
        } else {
            ranges.measure(model, checker, legality)?
        };
        unchecked = Unchecked::new(graph, &calibration, checker.is_partial()?);
    }
    let pins: NodeTable<Option<Pin>> = match resources.plan.and_then(|x| x.quantization.as_ref()) {
        Some(plan) => planned::pins(plan, graph),
        None => {
            ranges.bound_the_rest(graph);
            Classifier::for_quantization(
                graph,
                &ranges,
                options,
                legality,
                resources.rules,
                &unchecked,
            )
        }
    };
    Ok(Unit::all(graph, |node| pins[node].clone()))
}

/// One call of the pass, once its units are known.
struct Job<'a> {
    model: &'a Model,
    legality: &'a Legality,
    options: &'a PrecisionOptions,
    units: &'a [Unit],
    kernels: &'a QuantizedKernels,
}

struct Choice {
    forms: Vec<Form>,
    report: QuantizationReport,
}

impl Job<'_> {
    fn fit(
        &self,
        forms: &[Vec<Form>],
        state: &Quantizer<'_>,
        checker: Option<&mut Checker<'_>>,
        has_samples: bool,
        is_planned: bool,
    ) -> Result<Fit, Error> {
        let Job { model, units, kernels, .. } = *self;
        let Quantizer { stow, progress, .. } = *state;
        let fitter = Fitter { model, units, forms, kernels, stow, progress };
        let Some(checker) = checker.filter(|_| has_samples || !is_planned) else {
            return fitter.fit(None);
        };
        let stepper = checker.stepper(self.legality, stow);
        if !has_samples {
            let feeds: Vec<Feeds> = checker.batches().take(ESTIMATING_BATCHES).try_collect()?;
            let batches = Batches { samples: feeds.len(), feeds, are_for_fitting: false };
            return fitter.fit(Some((stepper, &batches)));
        }

        let graph = &model.graph;
        let mut feeds = state.samples.clone();
        let mut usual = Vec::new();
        let has_fixed_scales = |unit: &Unit| {
            let forms = Form::candidates(graph, unit, self.options.precision, kernels, true);
            forms.into_iter().any(Form::is_static)
        };
        if units.iter().any(has_fixed_scales) {
            let derived = checker.derived_batches().collect_vec();
            if kernels.activations == QuantizedActivations::Dynamic && can_branch_on_levels(graph) {
                let mut seen = Seen::new(graph);
                feeds.iter().for_each(|feeds| seen.include(graph, feeds));
                for held_out in checker.batches() {
                    seen.include(graph, &held_out?);
                }
                usual = seen.levels(graph, &derived);
            }
            feeds.extend(derived.into_iter().filter(|x| levels::hold(graph, &usual, x)).cloned());
        }
        let batches = Batches { feeds, samples: state.samples.len(), are_for_fitting: true };
        let fit = fitter.fit(Some((stepper, &batches)))?;
        Ok(Fit { levels: usual, batches: batches.samples, ..fit })
    }

    fn emitter<'e>(&'e self, fit: &'e Fit) -> Emitter<'e> {
        Emitter { units: self.units, fit, kernels: self.kernels }
    }

    /// Each unit in the one form that has been fitted.
    fn as_planned(&self, fit: &Fit) -> Choice {
        let only = fit.units.iter().map(|unit| unit.forms.first().map_or(Form::Float, |x| x.form));
        let forms = only.collect_vec();
        let (model, emitter) = (self.model, self.emitter(fit));
        let estimates = &vec![Vec::new(); forms.len()];
        let options = &Options { model, emitter, estimates, goal: Goal::Size, missed: None };
        let outcome = Outcome { options, forms: &forms, ladder: None, aim: 0.0 };
        Choice { report: outcome.report(self.options.precision), forms }
    }

    fn choose(
        &self,
        fit: &Fit,
        state: &mut Quantizer<'_>,
        checker: &mut Checker<'_>,
        retry: Option<Retry<'_>>,
    ) -> Result<Choice, Error> {
        let Job { model, legality, .. } = *self;
        let emitter = self.emitter(fit);
        let tolerances = &tolerances(self.options, fit, checker);
        let mut missed = None;
        if retry.is_some() {
            state.repairs += 1;
            let is_replaced = checker
                .replace_unstable_original(|| Ok(opset::legalized(model.clone(), legality)?))?;
            // Against an unstable original, the last search had to fail whatever it tried.
            missed = if is_replaced { None } else { state.last.clone() };
        }
        let focus = match missed {
            Some(_) => checker.focus(model, true)?,
            None => checker.focus_on_samples(SEARCH_EFFORT, SEARCH_BATCHES)?,
        };
        let Quantizer { stow, progress, .. } = *state;
        if state.estimates.is_none() || matches!(retry, Some(Retry::Search(_))) {
            let stepper = checker.stepper(legality, stow);
            let prober = Prober {
                model,
                emitter,
                stepper,
                tolerances,
                progress,
                is_repair: missed.is_some(),
            };
            let mut estimates = prober.estimates(checker, &focus)?;
            // A unit is as sensitive as on the worst batch that it has been probed on.
            let earlier = state.estimates.iter().flatten().flatten();
            estimates.iter_mut().flatten().zip(earlier).for_each(|(new, &old)| *new = new.max(old));
            state.estimates = Some(estimates);
        }

        let goal = match self.options.precision {
            _ if self.options.max_size.is_some() && retry.is_none() => Goal::Bytes,
            LowPrecision::Int4 => Goal::Size,
            _ => Goal::Speed,
        };
        let estimates = state.estimates.as_deref().unwrap_or_default();
        let options = &Options { model, emitter, estimates, goal, missed: missed.as_deref() };
        let mut ladder = options.ladder();
        let forms = match (retry, self.options.max_size) {
            (Some(Retry::Fp32), _) => ladder.forms(ladder.rungs().len() - 1),
            (None, Some(limit)) => {
                let other_bytes = state.other_bytes.unwrap_or_else(|| self.other_bytes());
                ladder.within_cost(limit.0.saturating_sub(other_bytes) as f64)
            }
            _ => {
                let mut runs = 0;
                let on_run = &mut || {
                    progress("search", f64::from(runs) / f64::from(runs + 1).max(RUNS as f64));
                    runs += 1;
                };
                let strictness = STRICTER.powi(state.repairs);
                let focus = &focus;
                let mut measured =
                    Measured { options, checker, legality, tolerances, focus, strictness, on_run };
                self.search(&mut measured, &mut ladder)?
            }
        };
        state.counted_bytes = options.bytes(&forms);
        let aim = tolerances.for_all() * tolerances.aim;
        let outcome = Outcome { options, forms: &forms, ladder: Some(&ladder), aim };
        Ok(Choice { report: outcome.report(self.options.precision), forms })
    }

    fn search(
        &self,
        measured: &mut Measured<'_, '_>,
        ladder: &mut Ladder<Form>,
    ) -> Result<Vec<Form>, Error> {
        // If the forms are good enough by themselves, it is the rest in fp16 that has missed.
        if let Some(missed) = measured.options.missed
            && self.kernels.rest_in_fp16
            && measured.measure(missed)? <= 1.0
        {
            return Ok(missed.to_vec());
        }
        let rung = ladder.within_aim(measured, RUNS)?;
        Ok(ladder.forms(rung))
    }

    /// An estimate of what the file needs besides the units.
    fn other_bytes(&self) -> u64 {
        let size = Size::of(self.model);
        let own: usize = self.units.iter().map(|unit| 4 * unit.elements()).sum();
        let rest = size.constant_bytes.saturating_sub(own);
        let rest = if self.kernels.rest_in_fp16 { rest / 2 } else { rest };
        (rest + BYTES_PER_NODE * size.nodes) as u64
    }
}

fn tolerances(options: &PrecisionOptions, fit: &Fit, checker: &Checker<'_>) -> Tolerances {
    let has_noise_floor = fit.levels.is_empty() && fit.has_fixed_scales();
    options.quantized_tolerances(checker.sample_count(), fit.batches, has_noise_floor)
}

fn add_notes(
    context: &mut Context<'_>,
    fit: &Fit,
    report: &QuantizationReport,
    kernels: &QuantizedKernels,
    is_planned: bool,
) {
    if is_planned || report.layers.is_empty() {
        return;
    }
    if fit.batches == 0 {
        let lost = match kernels.activations {
            QuantizedActivations::Never => "the weights were only rounded to the nearest step",
            QuantizedActivations::Dynamic => {
                "nothing was fitted, and no convolution computes in integers"
            }
            _ => "nothing was fitted, and only weights were quantized",
        };
        let text = format!("fitting takes two batches of samples or more; with fewer, {lost}");
        context.note(Note::with_remedy(text, Remedy::Samples));
    } else if 2 * fit.starved_layers > report.layers.len() {
        let (starved, all) = (fit.starved_layers, report.layers.len());
        context.note(format!(
            "the samples are few: {starved} of {all} layers saw fewer rows than they have inputs, \
             and more samples would let more be quantized"
        ));
    }
}
