//! Fits each form of each unit, in one sweep of the samples through the model.
//!
//! The sweep stops at each unit's input. Its statistics are used at once and then dropped, and the
//! rounded weights are stowed.

use std::iter::repeat;

use graphlathe_check::Error as CheckError;
use graphlathe_check::segments::{Stepper, Stow};
use graphlathe_ir::evaluate::Feeds;
use graphlathe_ir::{Graph, Model, Op, Tensor, ValueId};
use graphlathe_quantize::{
    Estimator, Feedback, Grid, Layout, Observer, Price, RangeTracker, Rounded, Scheme, Statistics,
    Transform, Weights, round,
};
use graphlathe_rewrite::{Error, QuantizedActivations, QuantizedKernels};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::fitted::{Codes, Fit, Fitted, FittedUnit};
use super::fold::Fold;
use super::form::Form;
use super::integers::Integers;
use super::state::Progress;
use super::unit::Unit;
use crate::limits::FP16_MAX;

/// The rows that are kept of a layer's input: this many for each term of its sums, within these limits.
const ROWS_PER_TERM: usize = 4;
const ROWS: [usize; 2] = [2048, 6144];
/// The longest sum whose covariance is computed. That takes a gigabyte.
const MAX_FEEDBACK_DEPTH: usize = 16_384;
/// The squared relative error of fp16.
const FP16_NOISE: f64 = 4.4e-8;
/// A layer whose input never varies has no signal to set its noise against.
const MAX_NOISE: f64 = 100.0;
/// With a smaller peak, most weights would lose digits in fp16.
const FP16_FAINT: f32 = 1e-3;

/// The batches of a sweep.
pub(super) struct Batches {
    pub feeds: Vec<Feeds>,
    /// How many of the first are samples. The others only widen ranges.
    pub samples: usize,
    /// Whether weights may be fitted to them. If not, they only serve to estimate errors.
    pub are_for_fitting: bool,
}

pub(super) struct Fitter<'a> {
    pub model: &'a Model,
    pub units: &'a [Unit],
    /// The forms to fit, for each unit.
    pub forms: &'a [Vec<Form>],
    pub kernels: &'a QuantizedKernels,
    pub stow: Stow<'a>,
    pub progress: Progress<'a>,
}

impl Fitter<'_> {
    /// Without a sweep, only forms that need no samples are fitted.
    pub fn fit(&self, sweep: Option<(Stepper<'_>, &Batches)>) -> Result<Fit, Error> {
        let mut fit = Fit::default();
        fit.units.resize_with(self.units.len(), FittedUnit::default);
        let mut is_fitted = self.forms.iter().map(Vec::is_empty).collect_vec();
        if let Some((stepper, batches)) = sweep {
            self.sweep(stepper, batches, &mut fit, &mut is_fitted)?;
        }
        for unit in is_fitted.iter().positions(|is_fitted| !is_fitted) {
            fit.units[unit].forms = self.fit_unit(unit, None, false)?;
        }
        Ok(fit)
    }

    fn sweep(
        &self,
        stepper: Stepper<'_>,
        batches: &Batches,
        fit: &mut Fit,
        is_fitted: &mut [bool],
    ) -> Result<(), Error> {
        let graph = &self.model.graph;
        let mut readers = FxHashMap::<ValueId, Vec<(usize, Layout)>>::default();
        let mut all_work = 0.0;
        for (index, unit) in self.units.iter().enumerate().filter(|(n, _)| !is_fitted[*n]) {
            if let Some(layer) = unit.observed(graph) {
                readers.entry(layer.input).or_default().push((index, layer.layout));
                all_work += unit.elements() as f64;
            }
        }
        let results = self.integer_results();
        let is_watched = |value: &ValueId| readers.contains_key(value) || results.contains(value);
        let inputs = graph.inputs().iter().map(|port| port.value());
        let values = inputs.chain(graph.nodes(Graph::MAIN).flat_map(|node| graph[node].results()));
        let watched = values.filter(is_watched).collect_vec();

        let mut sweep = stepper.sweep(self.model, &watched, &batches.feeds);
        let mut observers = FxHashMap::<usize, Observer>::default();
        let mut work = 0.0;
        loop {
            let mut trackers = FxHashMap::<(ValueId, Layout), RangeTracker>::default();
            let visit = |batch: usize, value: ValueId, tensor: &Tensor| {
                let is_sample = batch < batches.samples;
                let units = readers.get(&value).map_or(&[][..], Vec::as_slice);
                let as_result = if results.contains(&value) { Some(Layout::Image) } else { None };
                for layout in units.iter().map(|(_, layout)| *layout).chain(as_result).unique() {
                    trackers.entry((value, layout)).or_default().add(tensor, layout);
                }
                for &(unit, _) in units.iter().filter(|_| is_sample) {
                    observers
                        .entry(unit)
                        .or_insert_with(|| self.observer(unit, batches))
                        .add(tensor);
                }
            };
            let Some(seen) = sweep.step(|value| readers.contains_key(&value), visit)? else {
                return Ok(());
            };
            for &value in &seen {
                let tracker = |layout: Layout| trackers.get(&(value, layout));
                let tracker = tracker(Layout::Image).or(tracker(Layout::Rows));
                fit.ranges.extend(tracker.map(|tracker| (value, tracker.clone())));
            }
            let inputs = seen.iter().filter_map(|value| Some((*value, readers.get(value)?)));
            for (value, &(unit, layout)) in inputs.flat_map(|(x, units)| repeat(x).zip(units)) {
                let (Some(observer), Some(tracker)) =
                    (observers.remove(&unit), trackers.get(&(value, layout)))
                else {
                    continue;
                };
                let shape = self.units[unit].shape();
                let rows = observer.rows_per_run();
                let is_starved = rows * (batches.samples as f64) < shape.depth() as f64;
                fit.starved_layers += usize::from(is_starved && batches.are_for_fitting);

                let has_feedback = shape.groups == 1 && shape.depth() <= MAX_FEEDBACK_DEPTH;
                let statistics = Statistics::of(
                    observer,
                    tracker.clone(),
                    batches.are_for_fitting && has_feedback,
                );
                let forms = self.fit_unit(unit, statistics.as_ref(), batches.are_for_fitting)?;
                fit.units[unit] = FittedUnit { forms, rows: Some(rows) };
                is_fitted[unit] = true;
                work += self.units[unit].elements() as f64;
                (self.progress)("fit", work / all_work);
            }
        }
    }

    /// The results that would be integers if every convolution were quantized.
    fn integer_results(&self) -> FxHashSet<ValueId> {
        if self.kernels.activations == QuantizedActivations::FixedOperands {
            return FxHashSet::default();
        }
        let units = self.units.iter().zip(self.forms);
        let units = units.filter(|(_, forms)| forms.contains(&Form::Int8Static));
        let layers = units.flat_map(|(unit, _)| unit.layers());
        let convolutions = layers.filter(|layer| layer.layout == Layout::Image);
        Integers::around(&self.model.graph, convolutions).results.into_iter().collect()
    }

    fn observer(&self, unit: usize, batches: &Batches) -> Observer {
        let (graph, unit) = (&self.model.graph, &self.units[unit]);
        let shape = unit.shape();
        let mut windows = unit.layers().next().map(|x| x.windows(graph)).unwrap_or_default();
        // Without a covariance, single pixels tell all that is needed.
        if shape.groups > 1 {
            windows.iter_mut().for_each(|window| *window = window.centre());
        }
        let mut rows = ROWS[0];
        if batches.are_for_fitting && shape.groups == 1 {
            rows = (ROWS_PER_TERM * shape.depth()).clamp(ROWS[0], ROWS[1].max(shape.depth()));
        }
        Observer::new(shape.channels * shape.groups, windows, rows.div_ceil(batches.samples.max(1)))
    }

    /// Unless it `adapts` to the `statistics`, they only tell the noise.
    fn fit_unit(
        &self,
        index: usize,
        statistics: Option<&Statistics>,
        adapts: bool,
    ) -> Result<Vec<Fitted>, Error> {
        let unit = &self.units[index];
        let matrices = unit.matrices.iter().map(|matrix| &matrix.weights).collect_vec();
        let Some(peak) = peak_of(&matrices) else { return Ok(Vec::new()) };
        let estimator = Estimator::new(&matrices, statistics);
        let signal = estimator.signal().max(f64::MIN_POSITIVE);
        let fold = Fold::of(&self.model.graph, unit);

        let mut all = Vec::new();
        // One factor serves all forms without a rotation.
        let mut unrotated = None;
        for &form in &self.forms[index] {
            let Some(grid) = form.grid(unit, self.kernels) else {
                if (FP16_FAINT..=FP16_MAX).contains(&peak) {
                    let (transform, range, matrices) = Default::default();
                    all.push(Fitted {
                        form,
                        transform,
                        range,
                        zero_point: 0,
                        matrices,
                        noise: FP16_NOISE,
                    });
                }
                continue;
            };
            if form.is_static() && statistics.is_none() {
                continue;
            }
            let scheme = self.scheme(unit, form, grid, fold.as_ref());
            let mut transform = Transform { rotation: scheme.rotation, ..Transform::default() };
            if adapts {
                transform = estimator.best_transform(&scheme);
            }
            let factor = || Feedback::new(statistics?, &transform);
            let rotated = if scheme.rotation.is_some() { Some(factor()) } else { None };
            let feedback = rotated.as_ref().unwrap_or_else(|| unrotated.get_or_insert_with(factor));

            let (mut noise, zero_point) =
                estimator.activation_noise(scheme.activations, &transform, adapts);
            let seen = statistics.filter(|_| form.is_static());
            let ranges = seen.map(|seen| seen.ranges.with_headroom(transform.factors.is_some()));
            let range = ranges.map(|x| transform.of_ranges(&x).whole(None)).unwrap_or_default();
            let mut codes = Vec::new();
            for weights in &matrices {
                let known = if adapts { statistics } else { None };
                let rounded = round(weights, grid, &transform, known, feedback.as_ref());
                noise += if adapts { rounded.noise } else { estimator.rescaled(rounded.noise) };
                codes.push(self.packed(weights, grid, rounded)?);
            }
            all.push(Fitted {
                form,
                transform,
                range,
                zero_point,
                matrices: codes,
                noise: (noise / signal).min(MAX_NOISE),
            });
        }
        Ok(all)
    }

    fn scheme(&self, unit: &Unit, form: Form, grid: Grid, fold: Option<&Fold>) -> Scheme {
        let graph = &self.model.graph;
        let producer = unit.observed(graph).and_then(|layer| graph.producer(layer.input));
        let op = producer.map_or(Op::Other, |node| graph[node].kind());
        let is_product = unit.layout() == Some(Layout::Rows);
        let quantizes_input = form.quantizes_input();
        // The cheapest form adds no pass, and none goes between two operators on integers.
        let is_computed_in_floats =
            matches!(op, Op::Div | Op::Gelu | Op::HardSwish | Op::Mul | Op::Swish);
        let may_add_pass =
            quantizes_input && form != Form::Int8Dynamic && (is_product || is_computed_in_floats);
        let price = |folds: bool| match (folds, may_add_pass) {
            (true, _) => Price::Free,
            (false, true) => Price::Pass,
            (false, false) => Price::Barred,
        };

        let mut factors = price(fold.is_some());
        if unit.is_table() && !quantizes_input {
            factors = Price::Barred;
        }
        // Only a norm's mean stays what it is when the model's inputs get quieter.
        let mut shift = Price::Barred;
        if quantizes_input && is_product && op.normalises() {
            shift = price(fold.is_some_and(Fold::takes_shift));
        }
        let (activations, rotation) = (form.activations(self.kernels), form.rotation(unit));
        Scheme { grid, activations, factors, shift, rotation }
    }

    fn packed(&self, weights: &Weights, grid: Grid, rounded: Rounded) -> Result<Codes, Error> {
        let Rounded { codes, scales, correction, .. } = rounded;
        let codes = grid.packed(weights, codes, self.kernels.has_ort_weights);
        let scales = Tensor::new(&[weights.outputs, scales.len() / weights.outputs], scales);
        let stow = |tensor: &Tensor| (self.stow)(tensor).map_err(CheckError::Runtime);
        Ok(Codes { codes: stow(&codes)?, scales: stow(&scales)?, correction })
    }
}

/// The largest magnitude among the weights; `None` if one is not finite.
fn peak_of(matrices: &[&Weights]) -> Option<f32> {
    let mut peak = 0f32;
    for weights in matrices {
        let magnitudes = weights.tensor().magnitudes()?;
        if magnitudes.non_finite {
            return None;
        }
        peak = peak.max(magnitudes.peak);
    }
    Some(peak)
}
