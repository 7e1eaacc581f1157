//! The verdict on one output.

use graphlathe_ir::Name;

use crate::measure::{Distance, Divergence, larger};
use crate::noise;
use crate::tolerance::Tolerances;

/// A class may lose this many times the tolerance, since its border moves with any rounding.
const CLASS_SLACK: f64 = 10.0;
/// Likewise, quantizing moves the one probability that is nearest to a tie by far more than the others.
const PROBABILITY_SLACK: f64 = 4.0;
/// Each error is that of the worst batch. JSON shows an infinite one as null.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct OutputError {
    /// The output's name in the original.
    pub name: Name,
    /// The largest error that passes.
    pub tolerance: f64,
    /// The relative L2 error of floats, the share of other elements that differ, or what the
    /// caller's metric gave.
    pub error: f64,
    /// The same with each row's mean removed, since an offset that all logits share hides their errors.
    pub centred_error: Option<f64>,
    /// The error of the worst column that larger ones would hide.
    pub column_error: Option<f64>,
    /// The share of the worst class of booleans or labels that has changed.
    pub class_error: Option<f64>,
    /// The largest difference of two probabilities.
    pub absolute_error: Option<f64>,
    /// The relative L2 error of the worst row. It is only reported, and has no tolerance.
    pub worst_row: Option<f64>,
    /// The share of rows whose largest element is the same.
    pub top1_agreement: Option<f64>,
    /// The mean of KL(original ‖ result) in nats, over the rows of all samples. Only the logits and
    /// probabilities of a quantized result have one, and it has no tolerance.
    pub kl_divergence: Option<f64>,
    /// The error of the original against itself, where it was measured and matters.
    pub noise: Option<f64>,
    /// Whether the original gives only zeros, so that agreeing with it shows nothing.
    pub all_zero: bool,
    /// The batch with the largest error, counted from 0.
    pub worst_batch: usize,
    /// What makes the two incomparable, such as another shape or NaN.
    pub problem: Option<String>,
    /// The measure that takes most of its limit.
    #[serde(skip)]
    decisive: Measure,
    #[serde(skip)]
    share: f64,
    #[serde(skip)]
    share_of_aim: f64,
    #[serde(skip)]
    rows: usize,
    #[serde(skip)]
    agreeing_rows: usize,
    #[serde(skip)]
    divergence: Divergence,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Measure {
    #[default]
    Plain,
    Centred,
    Column,
    Class,
    Absolute,
}

impl Measure {
    /// What follows its figure in a sentence.
    fn phrase(self) -> &'static str {
        match self {
            Measure::Plain => "as a whole",
            Measure::Centred => "without each row's mean",
            Measure::Column => "in the worst column",
            Measure::Class => "of the worst class",
            Measure::Absolute => "in the worst probability",
        }
    }
}

const MEASURES: [Measure; 5] =
    [Measure::Plain, Measure::Centred, Measure::Column, Measure::Class, Measure::Absolute];

/// The original's errors against itself on one batch.
#[derive(Clone, Copy)]
pub(crate) struct Noise<'a> {
    pub errors: &'a OutputError,
    /// `None` if the noise excuses nothing, and is only reported.
    pub source: Option<noise::Source>,
}

impl OutputError {
    /// An output that has shown no error yet.
    pub(crate) fn exact(name: &Name, tolerance: f64) -> OutputError {
        OutputError { name: name.clone(), tolerance, ..OutputError::default() }
    }

    /// With the figures of one batch, which have not been judged yet.
    pub(crate) fn with_distance(self, distance: Result<Distance, String>) -> OutputError {
        let distance = match distance {
            Ok(distance) => distance,
            Err(problem) => {
                return OutputError { error: f64::INFINITY, problem: Some(problem), ..self };
            }
        };
        OutputError {
            error: distance.error(),
            centred_error: distance.centred_error(),
            column_error: distance.column_error,
            class_error: distance.class_error,
            absolute_error: distance.absolute_error,
            worst_row: distance.worst_row(),
            rows: distance.rows,
            agreeing_rows: distance.agreeing_rows,
            divergence: distance.divergence,
            ..self
        }
    }

    fn by(&self, measure: Measure) -> f64 {
        let error = match measure {
            Measure::Plain => Some(self.error),
            Measure::Centred => self.centred_error,
            Measure::Column => self.column_error,
            Measure::Class => self.class_error,
            Measure::Absolute => self.absolute_error,
        };
        error.unwrap_or(0.0)
    }

    /// Holds the figures of one batch against their limits.
    pub(crate) fn judge(&mut self, tolerances: &Tolerances, noise: Option<Noise<'_>>) {
        self.share = 0.0;
        self.share_of_aim = 0.0;
        for measure in MEASURES {
            let slack = match measure {
                Measure::Centred => tolerances.centred_slack,
                Measure::Class => CLASS_SLACK,
                Measure::Absolute if tolerances.quantized.is_some() => PROBABILITY_SLACK,
                _ => 1.0,
            };
            let limit = self.tolerance * tolerances.slack * slack;
            // In a half type only the plain error needs headroom. The others are largest values
            // already, or mostly the output's own rounding, which varies little with the inputs.
            let needs_headroom = measure == Measure::Plain || tolerances.quantized.is_some();
            let aim = if needs_headroom { limit * tolerances.aim } else { limit };
            let mut excused = 0.0;
            if let Some(Noise { errors, source }) = noise {
                let own = if errors.problem.is_some() { f64::INFINITY } else { errors.by(measure) };
                if source.unwrap_or_default().excuses(own) > aim {
                    self.noise = Some(errors.error);
                }
                excused = source.map_or(0.0, |source| source.excuses(own));
            }
            let share = ratio(self.by(measure), limit.max(excused));
            if share > self.share {
                self.share = share;
                self.decisive = measure;
            }
            self.share_of_aim = self.share_of_aim.max(ratio(self.by(measure), aim.max(excused)));
        }
    }

    /// Takes in the verdict on one more batch.
    pub(crate) fn add(&mut self, batch: usize, other: &OutputError) {
        if other.share > self.share {
            self.share = other.share;
            self.decisive = other.decisive;
            self.worst_batch = batch;
        }
        self.share_of_aim = self.share_of_aim.max(other.share_of_aim);
        self.error = self.error.max(other.error);
        self.centred_error = larger(self.centred_error, other.centred_error);
        self.column_error = larger(self.column_error, other.column_error);
        self.class_error = larger(self.class_error, other.class_error);
        self.absolute_error = larger(self.absolute_error, other.absolute_error);
        self.worst_row = larger(self.worst_row, other.worst_row);
        self.noise = larger(self.noise, other.noise);
        if other.problem.is_some() && self.worst_batch == batch {
            self.problem.clone_from(&other.problem);
        }
        self.rows += other.rows;
        self.agreeing_rows += other.agreeing_rows;
        if self.rows > 0 {
            self.top1_agreement = Some(self.agreeing_rows as f64 / self.rows as f64);
        }
        self.divergence += other.divergence;
        self.kl_divergence = self.divergence.mean();
    }

    /// The error by the measure that takes most of its limit.
    pub fn judged(&self) -> f64 {
        self.by(self.decisive)
    }

    /// How much of its limit that error takes. It passes up to 1.
    pub fn share(&self) -> f64 {
        self.share
    }

    /// The same with the headroom that [`Tolerances::aim`] asks for.
    pub fn share_of_aim(&self) -> f64 {
        self.share_of_aim
    }

    /// Whether each error is within its limit, or within the original's own noise.
    pub fn passed(&self) -> bool {
        self.share <= 1.0
    }

    /// What is known of an output beyond its error; empty if nothing.
    pub fn details(&self) -> String {
        if let Some(problem) = &self.problem {
            return problem.clone();
        }
        if self.all_zero {
            return "the original gives only zeros, which proves nothing".into();
        }
        let figures = [
            (self.centred_error, Measure::Centred.phrase()),
            (self.column_error, Measure::Column.phrase()),
            (self.class_error, Measure::Class.phrase()),
            (self.absolute_error, Measure::Absolute.phrase()),
            (self.worst_row.filter(|_| self.absolute_error.is_none()), "in the worst row"),
        ];
        let mut parts = Vec::new();
        for (figure, place) in figures {
            parts.extend(figure.map(|figure| format!("{figure:.1e} {place}")));
        }
        parts.extend(
            self.top1_agreement.map(|share| format!("top-1 agreement {:.1}%", 100.0 * share)),
        );
        parts.extend(self.kl_divergence.map(|nats| format!("KL divergence {nats:.1e}")));
        parts.extend(self.noise.map(|noise| format!("the original's own noise is {noise:.1e}")));
        parts.join(", ")
    }

    /// The error that takes most of its limit, with that limit; `None` if it is the plain one.
    pub(crate) fn describe_decisive(&self) -> Option<String> {
        let OutputError { error, tolerance, decisive, .. } = *self;
        let limit = match decisive {
            Measure::Plain => return None,
            Measure::Class => format!("{CLASS_SLACK} times the tolerance {tolerance}"),
            _ => format!("tolerance {tolerance}"),
        };
        let (judged, plain) = (self.judged(), Measure::Plain.phrase());
        Some(format!("error {judged:.1e} {} ({limit}; {error:.1e} {plain})", decisive.phrase()))
    }

    pub(crate) fn describe_miss(&self) -> String {
        let OutputError { name, tolerance, .. } = self;
        let error = self.judged();
        let how = match (&self.problem, self.decisive) {
            (Some(problem), _) => problem.clone(),
            _ if self.error > *tolerance => format!("has error {:.2e}", self.error),
            (_, Measure::Plain) => format!("has error {error:.2e}"),
            (_, Measure::Centred) => {
                format!("has error {error:.2e} once each row's mean is removed")
            }
            (_, Measure::Column) => {
                format!("has error {error:.2e} in a column that larger ones hide")
            }
            (_, Measure::Class) => format!("has {:.0}% of one class changed", 100.0 * error),
            (_, Measure::Absolute) => format!("has a probability that is off by {error:.2e}"),
        };
        let noise =
            self.noise.map(|noise| format!(", and the original's own noise is {noise:.1e}"));
        format!("output {name:?} {how} (tolerance {tolerance}{})", noise.unwrap_or_default())
    }
}

/// The limit may be zero or infinite, and so may the error.
fn ratio(error: f64, limit: f64) -> f64 {
    if error == 0.0 || limit.is_infinite() { 0.0 } else { error / limit }
}
