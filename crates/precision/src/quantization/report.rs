//! Which form each layer got, and why.

use graphlathe_ir::Name;
use graphlathe_lowering::Level;
use itertools::{Itertools, izip};

use super::choose::Options;
use super::cost::Costs;
use super::emit::Emitter;
use super::form::Form;
use super::planned::name_of;
use crate::plan::{PlannedNode, PlannedQuantization};
use crate::precision::LowPrecision;
use crate::reason::Reason;
use crate::search::Ladder;

/// The most points of the curve.
const CURVE_POINTS: usize = 40;

/// Which form each layer got, and why.
#[derive(Clone, Debug, serde::Serialize)]
pub struct QuantizationReport {
    /// What was asked for.
    pub precision: LowPrecision,
    /// One for each table, and for each group of layers that read one input.
    pub layers: Vec<QuantizedLayer>,
    /// How many batches the weights and scales were fitted to. The check has used none of them.
    pub fitted_batches: usize,
    /// The share of the weights that are stored in 8 bits or fewer.
    pub quantized_weight_share: f64,
    /// The share of the multiply-adds of those layers whose input is quantized too.
    pub quantized_work_share: f64,
    /// The inputs whose level decides whether fixed scales are used.
    pub levels: Vec<UsualLevel>,
    /// The choices that the search had, from the cheapest to the one that changes nothing.
    pub curve: Vec<CurvePoint>,
}

/// The form that one table or group of layers got.
#[derive(Clone, Debug, serde::Serialize)]
pub struct QuantizedLayer {
    /// The first node that reads its weights.
    pub node: Name,
    /// That node's operator.
    pub op: String,
    /// As a plan spells it, such as `int8-tokens`.
    pub form: String,
    /// How many weights it has.
    pub weights: usize,
    /// Whether it has more bits or fewer quantized operands than were asked for.
    pub is_wider: bool,
    /// The error that it causes in that form, as far as it has been estimated. Errors add in squares.
    pub error: Option<f64>,
    /// The rule that decided it.
    pub reason: Reason,
    /// The reason as a phrase, with the figures behind it.
    pub why: String,
    /// Whether a rule has set it apart from other layers of its input, for a plan.
    #[serde(skip)]
    pub(crate) is_apart: bool,
}

/// The numbers of one input for which fixed scales are used.
#[derive(Clone, Debug, serde::Serialize)]
pub struct UsualLevel {
    /// Its name.
    pub input: Name,
    /// All of them lie within this.
    pub range: [f32; 2],
    /// The largest magnitude among them is at least this.
    pub least_peak: f32,
}

/// One choice of forms.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct CurvePoint {
    /// Of the layers and tables, in the file.
    pub bytes: u64,
    /// The time that the layers take by the target's figures, as a share of that in floats.
    pub time: f64,
    /// From the probes.
    pub estimated_error: f64,
    /// If this choice was run.
    pub measured_error: Option<f64>,
    /// Whether it is the one that was taken.
    pub is_chosen: bool,
}

/// What a report is made from.
pub(super) struct Outcome<'a> {
    pub options: &'a Options<'a>,
    pub forms: &'a [Form],
    /// `None` if a plan has decided.
    pub ladder: Option<&'a Ladder<Form>>,
    /// The error that is aimed for, of which the search's errors are shares.
    pub aim: f64,
}

impl Outcome<'_> {
    pub fn report(&self, precision: LowPrecision) -> QuantizationReport {
        let Emitter { units, fit, .. } = self.options.emitter;
        let graph = &self.options.model.graph;
        let share = |amount: &dyn Fn(usize) -> f64, counts: &dyn Fn(Form) -> bool| {
            let counted = self.forms.iter().positions(|&form| counts(form)).map(amount);
            counted.sum::<f64>().abs() / (0..units.len()).map(amount).sum::<f64>().max(1.0)
        };
        let weights = |unit: usize| units[unit].elements() as f64;
        let work = |unit: usize| self.costs().time(&units[unit], &fit.units[unit], None);
        let has_fixed_scales = self.forms.iter().any(|form| form.is_static());
        let named = |&Level { input, range, least_peak }: &Level| UsualLevel {
            input: graph[input].name.clone(),
            range,
            least_peak,
        };
        let levels = fit.levels.iter().filter(|_| has_fixed_scales);
        // The ladder of a repair starts from the result that missed.
        let cheapest =
            self.ladder.map(|_| Options { missed: None, ..*self.options }.ladder().forms(0));
        let layer = |unit: usize| self.layer(unit, cheapest.as_ref().map(|forms| forms[unit]));
        QuantizationReport {
            precision,
            layers: (0..units.len()).filter_map(layer).collect(),
            fitted_batches: fit.batches,
            quantized_weight_share: share(&weights, &|form| form.bits() <= 8),
            quantized_work_share: share(&work, &|form| form.quantizes_input()),
            levels: levels.map(named).collect(),
            curve: self.curve(),
        }
    }

    fn costs(&self) -> Costs<'_> {
        Costs { graph: &self.options.model.graph, kernels: self.options.emitter.kernels }
    }

    /// `cheapest` is the form that the search has started from.
    fn layer(&self, index: usize, cheapest: Option<Form>) -> Option<QuantizedLayer> {
        let Emitter { units, fit, .. } = self.options.emitter;
        let (graph, unit, form) = (&self.options.model.graph, &units[index], self.forms[index]);
        let error = |form: Form| self.aim * self.options.estimate(index, form).sqrt();
        let fitted = &fit.units[index].forms;
        let coarsest = fitted.first().map(|fitted| fitted.form);
        let is_like = |other: Form| {
            other.bits() == form.bits() && other.quantizes_input() == form.quantizes_input()
        };
        let is_wider = !coarsest.is_some_and(is_like);
        let (reason, detail) = match (&unit.pin, cheapest) {
            (_, None) => (Reason::Plan, None),
            (Some(pin), _) => (pin.reason, Some(pin.explanation())),
            _ if fitted.is_empty() => (Reason::NoQuantizedForm, None),
            (_, Some(cheapest)) if cheapest == form && is_wider => (Reason::NoGain, None),
            (_, Some(cheapest)) if cheapest == form => (Reason::Cheapest, None),
            (_, Some(cheapest)) => {
                // The best of the forms that it was too sensitive for.
                let narrower = fitted.iter().map(|fitted| fitted.form).filter(|&x| x != form);
                let narrower = narrower.filter(|&other| error(other) > error(form));
                let next =
                    narrower.min_by(|&a, &b| error(a).total_cmp(&error(b))).unwrap_or(cheapest);
                let phrase = Reason::Sensitive.phrase();
                (Reason::Sensitive, Some(format!("{phrase}: {:.1e} as {next}", error(next))))
            }
        };
        Some(QuantizedLayer {
            node: name_of(graph, unit)?.clone(),
            op: graph[unit.matrices[0].readers().next()?].op.to_string(),
            form: form.to_string(),
            weights: unit.elements(),
            is_wider,
            error: self.ladder.map(|_| error(form)),
            is_apart: unit.pin.is_some(),
            reason,
            why: detail.unwrap_or_else(|| reason.phrase().into()),
        })
    }

    fn curve(&self) -> Vec<CurvePoint> {
        let Some(ladder) = self.ladder else { return Vec::new() };
        let Emitter { units, fit, .. } = self.options.emitter;
        let time_of = |forms: &[Form]| -> f64 {
            let all = izip!(units, &fit.units, forms);
            all.map(|(unit, fit, &form)| self.costs().time(unit, fit, fit.get(form))).sum()
        };
        let all_time = time_of(&vec![Form::Float; units.len()]).max(1.0);
        let point = |forms: &[Form], measured: Option<f64>| {
            let squares = forms.iter().enumerate().map(|(n, &form)| self.options.estimate(n, form));
            CurvePoint {
                bytes: self.options.bytes(forms),
                time: time_of(forms) / all_time,
                estimated_error: self.aim * squares.sum::<f64>().abs().sqrt(),
                measured_error: measured.map(|share| self.aim * share),
                is_chosen: forms == self.forms,
            }
        };
        let rungs = ladder.rungs();
        let stride = rungs.len().div_ceil(CURVE_POINTS);
        let mut curve = Vec::new();
        for (index, rung) in rungs.iter().enumerate() {
            if index % stride == 0 || index + 1 == rungs.len() || rung.measured.is_some() {
                curve.push(point(&ladder.forms(index), rung.measured));
            }
        }
        if !curve.iter().any(|point| point.is_chosen) {
            curve.push(point(self.forms, None));
            curve.sort_by(|a, b| b.estimated_error.total_cmp(&a.estimated_error));
        }
        curve
    }
}

impl QuantizationReport {
    /// Whether every weight has stayed as it was.
    pub fn gains_nothing(&self) -> bool {
        self.layers.iter().all(|layer| layer.form == Form::Float.to_string())
    }

    /// The forms, as a plan holds them.
    pub fn planned(&self) -> PlannedQuantization {
        let entry = |layer: &QuantizedLayer| PlannedNode {
            node: layer.node.clone(),
            op: layer.op.clone(),
            precision: layer.form.clone(),
            reason: layer.why.clone(),
        };
        PlannedQuantization {
            precision: self.precision,
            fitted: self.fitted_batches > 0,
            layers: self.layers.iter().map(entry).collect(),
            apart: self.layers.iter().filter(|x| x.is_apart).map(|x| x.node.clone()).collect(),
        }
    }
}
