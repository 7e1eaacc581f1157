//! The verdict on all outputs, over all batches.

use std::fmt;

use itertools::Itertools;

use crate::verdict::OutputError;

/// How far a result's outputs are from the original's.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct Comparison {
    /// What ran the models, as it describes itself.
    pub evaluator: String,
    /// Whether fp16 or bf16 values were rounded by added casts, since the evaluator computes them in fp32.
    pub emulated: bool,
    /// How many sets of inputs both models were run on, apart from those of the envelope.
    pub batches: usize,
    /// Whether the inputs were made up, and so say little about real ones.
    pub generated_inputs: bool,
    /// Whether only the values that precede custom operators were compared.
    pub partial: bool,
    /// Whether the original is so sensitive to its last digits that its exactly rewritten fp32 form
    /// took its place.
    pub against_rewritten: bool,
    /// The errors on those batches, in the original's order. Ignored outputs are left out.
    pub outputs: Vec<OutputError>,
    /// The inputs that were derived from the samples, each with its worst output.
    pub envelope: Vec<DerivedCheck>,
    /// What the envelope was to cover and could not, as phrases.
    pub not_covered: Vec<String>,
    /// Whether the result was held to the tolerances of a quantized one.
    #[serde(skip)]
    pub is_quantized: bool,
}

/// How a result did on one derived batch.
#[derive(Clone, Debug, serde::Serialize)]
pub struct DerivedCheck {
    /// How it differs from the samples, such as `floats x4`.
    pub inputs: String,
    /// The output that takes most of its tolerance.
    pub worst: OutputError,
}

impl Comparison {
    /// The output that uses the largest share of its tolerance on the samples; `None` if nothing was compared.
    pub fn worst(&self) -> Option<&OutputError> {
        self.outputs.iter().max_by(|a, b| a.share().total_cmp(&b.share()))
    }

    fn all_errors(&self) -> impl Iterator<Item = &OutputError> {
        self.outputs.iter().chain(self.envelope.iter().map(|derived| &derived.worst))
    }

    /// The largest share of its aim that any output uses on any batch. A repair tries to bring it down to 1.
    pub fn share_of_aim(&self) -> f64 {
        self.all_errors().map(OutputError::share_of_aim).fold(0.0, f64::max)
    }

    /// Whether no output misses, and that shows something. It is also true if none could be
    /// compared; see [`Comparison::partial`].
    pub fn passed(&self) -> bool {
        self.is_within_tolerance() && !self.proves_nothing()
    }

    /// Whether no output misses.
    pub fn is_within_tolerance(&self) -> bool {
        self.all_errors().all(OutputError::passed)
    }

    /// Whether no output misses on the samples themselves.
    pub fn holds_on_samples(&self) -> bool {
        self.outputs.iter().all(OutputError::passed)
    }

    /// Whether there are outputs, and each is all zeros in the original.
    pub fn proves_nothing(&self) -> bool {
        !self.outputs.is_empty() && self.outputs.iter().all(|output| output.all_zero)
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
        // A quantized result uses up its tolerance, so the plain error alone would suggest room.
        let verdict = match worst.describe_decisive() {
            Some(decisive) if self.is_quantized => decisive,
            _ => format!("error {error:.1e} (tolerance {tolerance})"),
        };
        let mut line =
            format!("{verdict} on {name:?}, in {evaluator} on {batches} {generated}{unit}");
        if self.emulated {
            line += ", with true rounding";
        }
        if self.partial {
            line += "; ONLY the part before custom operators could run";
        }
        line
    }

    /// One line on the derived inputs; `None` if there were none.
    pub fn coverage(&self) -> Option<String> {
        let worst = self.envelope.iter().max_by(|a, b| a.worst.error.total_cmp(&b.worst.error))?;
        let inputs = self.envelope.iter().map(|derived| &derived.inputs).unique().join(", ");
        Some(format!("{inputs}; error up to {:.1e} ({})", worst.worst.error, worst.inputs))
    }

    /// What limits the worth of a check that has passed, as sentences.
    pub fn caveats(&self) -> Vec<String> {
        let mut caveats = Vec::new();
        let noisy = self.outputs.iter().filter_map(|output| Some((output, output.noise?)));
        if let Some((output, noise)) = noisy.max_by(|a, b| a.1.total_cmp(&b.1)) {
            let OutputError { name, tolerance, .. } = output;
            let consequence = if self.against_rewritten {
                "so the result was held against its exactly rewritten fp32 form"
            } else if output.judged() > *tolerance && output.passed() {
                "so the result was held against that, and not against the tolerance"
            } else {
                "and is part of the error"
            };
            caveats.push(format!(
                "the original's own noise on {name:?} is {noise:.1e}, {consequence}"
            ));
        }
        let void = self.outputs.iter().filter(|output| output.all_zero);
        caveats.extend(void.map(describe_void));
        caveats
    }

    /// One line on why the check did not pass.
    pub fn describe_misses(&self) -> String {
        if self.is_within_tolerance() {
            let reasons = self.outputs.iter().map(describe_void).join("; ");
            return format!("the check proves nothing: {reasons}");
        }
        let misses = self.outputs.iter().filter(|output| !output.passed());
        let mut misses = misses.map(OutputError::describe_miss).collect_vec();
        if misses.is_empty() {
            let derived = self.envelope.iter().filter(|derived| !derived.worst.passed());
            let describe = |DerivedCheck { inputs, worst }: &DerivedCheck| {
                format!("with {inputs}, {}", worst.describe_miss())
            };
            misses.extend(derived.unique_by(|derived| &derived.inputs).map(describe));
        }
        format!("the result misses the tolerance: {}", misses.join("; "))
    }
}

fn describe_void(output: &OutputError) -> String {
    format!("the original's output {:?} is all zeros on these inputs", output.name)
}

/// A line for each output, and the summary.
impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for output in &self.outputs {
            let verdict = match (output.passed(), output.all_zero) {
                (false, _) => "MISS",
                (true, true) => "VOID",
                (true, false) => "ok  ",
            };
            let OutputError { error, name, .. } = output;
            writeln!(f, "{verdict} {error:>9.2e}  {name:?} {}", output.details())?;
        }
        writeln!(f, "{}", self.summary())?;
        self.caveats().iter().try_for_each(|caveat| writeln!(f, "Note: {caveat}."))
    }
}
