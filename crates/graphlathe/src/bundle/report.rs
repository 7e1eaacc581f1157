//! What was done with a bundle, as data and as a summary for people.

use std::fmt::{self, Display, Formatter};

use graphlathe_bundle::Pipeline;
use graphlathe_check::Comparison;
use graphlathe_inspect::{ByteCount, printable};
use graphlathe_ir::evaluate::Feeds;
use graphlathe_rewrite::{Note, Spelling};

use crate::{Report, Saved};

/// A pipeline in brief, with each port as `MODEL/PORT`.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Outline {
    /// In the order in which they run.
    pub models: Vec<String>,
    /// What the caller feeds on each step.
    pub inputs: Vec<String>,
    /// What the caller gets from each step.
    pub outputs: Vec<String>,
    /// The inputs that feedback leads to.
    pub state: Vec<String>,
}

/// What [`create`](super::create) wrote.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Created {
    /// With the order and the inputs and outputs that were worked out.
    pub pipeline: Outline,
    /// The manifest, and the size of all files.
    pub output: Saved,
}

/// What [`verify`](super::verify) found.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Verification {
    /// `None` if there are problems.
    pub pipeline: Option<Outline>,
    /// The files that match their checksums.
    pub verified: Vec<String>,
    /// Each of these keeps the bundle from running, or from running right.
    pub problems: Vec<String>,
    /// What could not be checked.
    pub notes: Vec<String>,
}

/// What [`Bundle::run`](super::Bundle::run) gave.
#[derive(Debug, serde::Serialize)]
pub struct Run {
    /// What ran the models.
    pub evaluator: String,
    /// How many were taken.
    pub steps: usize,
    /// From the inputs on the host to the outputs on the host, in microseconds.
    pub median_step: f64,
    /// The time that 99 steps in 100 stay under, likewise.
    pub slow_step: f64,
    /// By `MODEL/PORT`, with the steps along a new first axis. JSON has only their types.
    #[serde(serialize_with = "types")]
    pub outputs: Feeds,
}

/// What [`Bundle::optimize`](super::Bundle::optimize) did.
#[derive(Debug, serde::Serialize)]
pub struct Optimized {
    /// In the order in which they run.
    pub models: Vec<ModelReport>,
    /// The pipeline against the original, with a batch for each step; `None` if it was not run.
    pub check: Option<Comparison>,
    /// What was done against drift.
    pub repair: Option<&'static str>,
    /// The manifest, and the size of all files.
    pub output: Saved,
    /// What the summary says if there is no check.
    #[serde(skip)]
    pub(super) not_run: Note,
}

/// What was done to one model.
#[derive(Debug, serde::Serialize)]
pub struct ModelReport {
    /// Its name in the pipeline.
    pub name: String,
    /// Without a check of its own: that of the pipeline counts.
    #[serde(flatten)]
    pub report: Report,
}

impl Optimized {
    /// See [`Report::spell_remedies`].
    pub fn spell_remedies(&mut self, spell: Spelling) {
        self.not_run.spell_remedy(spell);
        for model in &mut self.models {
            model.report.spell_remedies(spell);
        }
    }
}

impl Outline {
    /// The names in a pipeline.
    pub fn of(pipeline: &Pipeline) -> Outline {
        Outline {
            models: pipeline.stages().iter().map(|stage| stage.name.clone()).collect(),
            inputs: pipeline.inputs().iter().map(|&id| pipeline.input_key(id)).collect(),
            outputs: pipeline.outputs().iter().map(|&id| pipeline.output_key(id)).collect(),
            state: pipeline.state().map(|id| pipeline.input_key(id)).collect(),
        }
    }
}

fn types<S: serde::Serializer>(outputs: &Feeds, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(outputs.iter().map(|(key, tensor)| (key, tensor.ty().to_string())))
}

impl Display for Outline {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        list(f, "models", &self.models)?;
        list(f, "inputs", &self.inputs)?;
        list(f, "outputs", &self.outputs)?;
        list(f, "state", &self.state)
    }
}

impl Display for Created {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.pipeline.fmt(f)?;
        wrote(f, &self.output)
    }
}

/// Without the problems, which are for an error message.
impl Display for Verification {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.pipeline.iter().try_for_each(|pipeline| pipeline.fmt(f))?;
        list(f, "unchanged", &self.verified)?;
        self.notes.iter().try_for_each(|note| row(f, "note", note))
    }
}

impl Display for Run {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Run { evaluator, steps, median_step, slow_step, outputs } = self;
        row(f, "steps", &format!("{steps} in {evaluator}"))?;
        row(f, "step time", &format!("median {median_step:.1} µs, 99% under {slow_step:.1} µs"))?;
        outputs.iter().try_for_each(|(key, x)| row(f, "output", &format!("{key}: {}", x.ty())))
    }
}

impl Display for Optimized {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for ModelReport { name, report } in &self.models {
            row(f, "model", name)?;
            // The models are checked together, below.
            for line in report.to_string().lines().filter(|line| !line.starts_with("checked")) {
                writeln!(f, "  {line}")?;
            }
        }
        self.repair.iter().try_for_each(|repair| row(f, "repair", repair))?;
        match &self.check {
            Some(check) => {
                row(f, "checked", &check.summary())?;
                row(f, "", "each batch is a step, and each pipeline carried its own state")?;
            }
            None => row(f, "checked", &self.not_run.text)?,
        }
        wrote(f, &self.output)
    }
}

fn wrote(f: &mut Formatter<'_>, saved: &Saved) -> fmt::Result {
    saved.notes.iter().try_for_each(|note| row(f, "note", note))?;
    row(f, "wrote", &format!("{} and its files ({})", saved.path.display(), ByteCount(saved.bytes)))
}

fn list(f: &mut Formatter<'_>, label: &str, names: &[String]) -> fmt::Result {
    row(f, label, &if names.is_empty() { "none".into() } else { names.join(", ") })
}

fn row(f: &mut Formatter<'_>, label: &str, text: &str) -> fmt::Result {
    writeln!(f, "{label:<10} {}", printable(text))
}
