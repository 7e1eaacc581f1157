//! The verdict on each output, over all batches.

use std::fmt;

use graphlathe_ir::Name;
use itertools::Itertools;

use crate::tolerance::Tolerances;

/// How far a result's outputs are from the original's.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Comparison {
    /// What ran the models, as it describes itself.
    pub evaluator: String,
    /// Whether fp16 or bf16 values were rounded by added casts, since the evaluator computes them in fp32.
    pub emulated: bool,
    /// How many sets of inputs both models were run on.
    pub batches: usize,
    /// Whether the inputs were made up, and so say little about real ones.
    pub generated_inputs: bool,
    /// Whether only the values that precede custom operators were compared.
    pub partial: bool,
    /// In the original's order.
    pub outputs: Vec<OutputError>,
}

/// Each error is that of the worst batch. JSON shows an infinite one as null.
#[derive(Clone, Debug, serde::Serialize)]
pub struct OutputError {
    /// The output's name in the original.
    pub name: Name,
    /// The largest error that passes.
    pub tolerance: f64,
    /// The relative L2 error of floats, or the share of other elements that differ.
    pub error: f64,
    /// The same with each row's mean removed, since an offset that all logits share hides their errors.
    pub centred_error: Option<f64>,
    #[serde(skip)]
    centred_slack: f64,
    /// The relative L2 error of the worst row. It is only reported, and has no tolerance.
    pub worst_row: Option<f64>,
    /// The share of rows whose largest element is the same.
    pub top1_agreement: Option<f64>,
    /// The batch with the largest error, counted from 0.
    pub worst_batch: usize,
    /// What makes the two incomparable, such as another shape or NaN.
    pub problem: Option<String>,
}

impl OutputError {
    /// An output that has shown no error yet.
    pub(crate) fn exact(name: &Name, tolerances: &Tolerances) -> OutputError {
        OutputError {
            name: name.clone(),
            tolerance: tolerances.of_output(name),
            error: 0.0,
            centred_error: None,
            centred_slack: tolerances.centred_slack,
            worst_row: None,
            top1_agreement: None,
            worst_batch: 0,
            problem: None,
        }
    }

    /// What is compared with the tolerance: the error, or the centred error divided by
    /// [`Tolerances::centred_slack`] if that is larger.
    pub fn judged(&self) -> f64 {
        self.error.max(self.centred_error.unwrap_or(0.0) / self.centred_slack)
    }

    /// What is known of an output beyond its error; empty if nothing.
    pub fn details(&self) -> String {
        if let Some(problem) = &self.problem {
            return problem.clone();
        }
        let (Some(centred), Some(worst), Some(agreement)) =
            (self.centred_error, self.worst_row, self.top1_agreement)
        else {
            return String::new();
        };
        let percent = 100.0 * agreement;
        format!(
            "{centred:.1e} without each row's mean, {worst:.1e} in the worst row, \
             top-1 agreement {percent:.1}%"
        )
    }

    /// [`OutputError::judged`] as a share of the tolerance.
    pub fn share(&self) -> f64 {
        self.share_with_headroom(1.0)
    }

    fn share_with_headroom(&self, aim: f64) -> f64 {
        // The tolerance may be zero too.
        if self.judged() == 0.0 {
            return 0.0;
        }
        self.error.max(aim * self.judged()) / self.tolerance
    }

    /// Whether the error is within the tolerance, also with each row's mean removed.
    pub fn passed(&self) -> bool {
        self.judged() <= self.tolerance
    }

    fn describe_miss(&self) -> String {
        let how = if let Some(problem) = &self.problem {
            problem.clone()
        } else if self.error > self.tolerance {
            format!("has error {:.2e}", self.error)
        } else {
            let centred = self.judged() * self.centred_slack;
            format!("has error {centred:.2e} once each row's mean is removed")
        };
        format!("output {:?} {how} (tolerance {})", self.name, self.tolerance)
    }
}

impl Comparison {
    /// The output that uses the largest share of its tolerance; `None` if nothing was compared.
    pub fn worst(&self) -> Option<&OutputError> {
        self.outputs.iter().max_by(|a, b| a.share().total_cmp(&b.share()))
    }

    /// The largest share of its tolerance that any output uses, for a repair that aims to use at most
    /// the share `aim`. The aim is met if this is at most `aim`.
    ///
    /// Only the plain error needs that headroom. The centred error is mostly the output's own
    /// rounding, which varies little with the inputs, so it meets the aim whenever it passes.
    pub fn share_of_tolerance(&self, aim: f64) -> f64 {
        self.outputs.iter().map(|output| output.share_with_headroom(aim)).fold(0.0, f64::max)
    }

    /// Whether no output misses. That is also so if none could be compared; see
    /// [`Comparison::partial`].
    pub fn passed(&self) -> bool {
        self.outputs.iter().all(OutputError::passed)
    }

    /// One line on what was compared, and how it came out.
    pub fn summary(&self) -> String {
        let Some(worst) = self.worst() else {
            return "by the verifier only: custom operators keep all of the model from running"
                .into();
        };
        let OutputError { error, tolerance, name, .. } = worst;
        let Comparison { evaluator, batches, .. } = self;
        let generated = if self.generated_inputs { "generated " } else { "" };
        let unit = if *batches == 1 { "batch" } else { "batches" };
        let mut line = format!(
            "error {error:.1e} (tolerance {tolerance}) on {name:?}, \
             in {evaluator} on {batches} {generated}{unit}"
        );
        if self.emulated {
            line += ", with true rounding";
        }
        if self.partial {
            line += "; ONLY the part before custom operators could run";
        }
        line
    }

    /// One line on the outputs that miss.
    pub fn describe_misses(&self) -> String {
        let misses = self.outputs.iter().filter(|output| !output.passed());
        let misses = misses.map(OutputError::describe_miss).join("; ");
        format!("the result misses the tolerance: {misses}")
    }
}

/// A line for each output, and the summary.
impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for output in &self.outputs {
            let verdict = if output.passed() { "ok  " } else { "MISS" };
            writeln!(
                f,
                "{verdict} {:>9.2e}  {:?} {}",
                output.error,
                output.name,
                output.details()
            )?;
        }
        writeln!(f, "{}", self.summary())
    }
}
