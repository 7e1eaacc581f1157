//! The verdict on each output, over all batches.

use std::str::FromStr;

use graphlathe_ir::Name;
use graphlathe_ir::evaluate::Datum;
use itertools::Itertools;

use super::distance::distance;
use crate::error::Error;

/// The largest error that each output may have.
#[derive(Clone, Debug, PartialEq)]
pub struct Tolerances {
    /// How many times the tolerance the error may be once each row's mean is removed.
    pub centred_slack: f64,
    /// For the outputs that have none of their own.
    pub default: f64,
    /// If an output is named twice, the later entry counts.
    pub by_output: Vec<(Name, f64)>,
}

/// `0.01` for all outputs, or `NAME=0.01` for one.
#[derive(Clone, Debug, PartialEq)]
pub struct Tolerance {
    /// `None` for all outputs.
    pub output: Option<Name>,
    /// The largest [`OutputError::error`] that passes.
    pub limit: f64,
}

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
    /// The relative L2 error of the worst row. It is reported, not held against the tolerance.
    pub worst_row: Option<f64>,
    /// The share of rows whose largest element is the same.
    pub top1_agreement: Option<f64>,
    /// The batch with the largest error, counted from 0.
    pub worst_batch: usize,
    /// What makes the two incomparable, such as another shape or NaN.
    pub problem: Option<String>,
}

impl Tolerances {
    /// `default` holds unless one of `given` is for all outputs.
    pub fn new(default: f64, given: &[Tolerance]) -> Tolerances {
        let for_all = given.iter().rfind(|tolerance| tolerance.output.is_none());
        let by_output = given
            .iter()
            .filter_map(|tolerance| Some((tolerance.output.clone()?, tolerance.limit)))
            .collect();
        Tolerances {
            centred_slack: 1.0,
            default: for_all.map_or(default, |tolerance| tolerance.limit),
            by_output,
        }
    }
}

impl FromStr for Tolerance {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Tolerance, &'static str> {
        let (output, limit) =
            text.rsplit_once('=').map_or((None, text), |(name, limit)| (Some(name.into()), limit));
        let limit = limit.parse().ok().filter(|limit| (0.0..f64::INFINITY).contains(limit));
        Ok(Tolerance {
            output,
            limit: limit.ok_or("expected a number from 0 up, or OUTPUT=NUMBER")?,
        })
    }
}

impl std::fmt::Display for Tolerance {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.output.iter().try_for_each(|name| write!(f, "{name}="))?;
        self.limit.fmt(f)
    }
}

impl OutputError {
    /// The larger of the two errors that count.
    pub fn judged(&self) -> f64 {
        self.error.max(self.centred_error.unwrap_or(0.0) / self.centred_slack)
    }

    /// What is known of an output beyond its error; empty if nothing.
    pub fn details(&self) -> String {
        match (&self.problem, self.centred_error, self.worst_row, self.top1_agreement) {
            (Some(problem), ..) => problem.clone(),
            (_, Some(centred), Some(worst), Some(agreement)) => {
                format!(
                    "{centred:.1e} without each row's mean, {worst:.1e} in the worst row, top-1 agreement {:.1}%",
                    100.0 * agreement
                )
            }
            _ => String::new(),
        }
    }

    /// The larger of the two errors that count, as a share of the tolerance.
    pub fn share(&self) -> f64 {
        if self.judged() == 0.0 { 0.0 } else { self.judged() / self.tolerance }
    }

    /// Whether the error is within the tolerance, also with each row's mean removed.
    pub fn passed(&self) -> bool {
        self.judged() <= self.tolerance
    }
}

impl Comparison {
    /// The output that uses the largest share of its tolerance; `None` if nothing was compared.
    pub fn worst(&self) -> Option<&OutputError> {
        self.outputs.iter().max_by(|a, b| a.share().total_cmp(&b.share()))
    }

    /// The share that is held against a repair's `aim`. Only the plain error needs that headroom:
    /// without each row's mean, the error is mostly the output's own rounding, which is steady.
    pub fn strain(&self, aim: f64) -> f64 {
        let strain = |output: &OutputError| match output.judged() {
            0.0 => 0.0,
            judged => output.error.max(aim * judged) / output.tolerance,
        };
        self.outputs.iter().map(strain).fold(0.0, f64::max)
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
        format!(
            "error {:.1e} (tolerance {}) on {:?}, in {} on {} {}{}{}{}",
            worst.error,
            worst.tolerance,
            worst.name,
            self.evaluator,
            self.batches,
            if self.generated_inputs { "generated " } else { "" },
            if self.batches == 1 { "batch" } else { "batches" },
            if self.emulated { ", with true rounding" } else { "" },
            if self.partial { "; ONLY the part before custom operators could run" } else { "" },
        )
    }

    /// One line on the outputs that miss.
    pub fn describe_misses(&self) -> String {
        let miss = |output: &OutputError| {
            let how = match &output.problem {
                Some(problem) => problem.clone(),
                None if output.error > output.tolerance => {
                    format!("has error {:.2e}", output.error)
                }
                None => {
                    format!(
                        "has error {:.2e} once each row's mean is removed",
                        output.judged() * output.centred_slack
                    )
                }
            };
            format!("output {:?} {how} (tolerance {})", output.name, output.tolerance)
        };
        format!(
            "the result misses the tolerance: {}",
            self.outputs.iter().filter(|output| !output.passed()).map(miss).join("; ")
        )
    }
}

/// Gathers the errors of outputs, batch by batch.
pub struct Tally(Vec<Entry>);

struct Entry {
    /// Among the reference's outputs and among the result's.
    positions: (usize, Option<usize>),
    error: OutputError,
    rows: usize,
    agreeing_rows: usize,
}

impl Tally {
    /// If `partial`, the two may have been cut at different values, and the shared ones are compared.
    pub fn new(
        reference: &[Name],
        result: &[Name],
        tolerances: &Tolerances,
        partial: bool,
    ) -> Result<Tally, Error> {
        if let Some((name, _)) =
            tolerances.by_output.iter().find(|(name, _)| !reference.contains(name) && !partial)
        {
            return Err(Error::refused(format!(
                "a tolerance is given for {name:?}, but the outputs are {reference:?}"
            )));
        }
        let entry = |(index, name): (usize, &Name)| {
            let tolerance = tolerances
                .by_output
                .iter()
                .rfind(|(output, _)| output == name)
                .map_or(tolerances.default, |own| own.1);
            let error = OutputError {
                name: name.clone(),
                tolerance,
                error: 0.0,
                centred_error: None,
                centred_slack: tolerances.centred_slack,
                worst_row: None,
                top1_agreement: None,
                worst_batch: 0,
                problem: None,
            };
            Entry {
                positions: (index, result.iter().position(|other| other == name)),
                error,
                rows: 0,
                agreeing_rows: 0,
            }
        };
        Ok(Tally(
            reference
                .iter()
                .enumerate()
                .map(entry)
                .filter(|entry| entry.positions.1.is_some() || !partial)
                .collect(),
        ))
    }

    /// Takes both models' outputs on one batch. Fails if one of `wanted` is all NaN, which proves
    /// nothing.
    pub fn add(&mut self, batch: usize, wanted: &[Datum], got: &[Datum]) -> Result<(), Error> {
        for Entry { positions, error, rows, agreeing_rows } in &mut self.0 {
            let before = error.judged();
            let worse =
                |old: Option<f64>, new: Option<f64>| old.into_iter().chain(new).reduce(f64::max);
            match positions
                .1
                .ok_or("is missing".into())
                .and_then(|position| distance(&wanted[positions.0], &got[position]))
            {
                Ok(sums) if sums.is_all_nan() => {
                    let name = &error.name;
                    return Err(Error::refused(format!(
                        "the original model's output {name:?} is all NaN on the sample inputs, so nothing can be checked"
                    )));
                }
                Ok(sums) => {
                    error.error = error.error.max(sums.error());
                    error.centred_error = worse(error.centred_error, sums.centred_error());
                    error.worst_row =
                        worse(error.worst_row, (sums.rows > 0).then_some(sums.worst_row));
                    (*rows, *agreeing_rows) =
                        (*rows + sums.rows, *agreeing_rows + sums.agreeing_rows);
                }
                Err(problem) => (error.error, error.problem) = (f64::INFINITY, Some(problem)),
            }
            if error.judged() > before {
                error.worst_batch = batch;
            }
        }
        Ok(())
    }

    /// The errors over all batches, in the reference's order.
    pub fn finish(self) -> Vec<OutputError> {
        let agreement = |entry: &Entry| {
            (entry.rows > 0).then(|| entry.agreeing_rows as f64 / entry.rows as f64)
        };
        self.0
            .into_iter()
            .map(|entry| OutputError { top1_agreement: agreement(&entry), ..entry.error })
            .collect()
    }
}

/// A line for each output, and the summary.
impl std::fmt::Display for Comparison {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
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
