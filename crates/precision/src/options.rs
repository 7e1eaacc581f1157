//! What the user can say about a change of precision.

use std::fmt;
use std::str::FromStr;

use graphlathe_check::{Tolerance, Tolerances};
use graphlathe_ir::DType;
use graphlathe_rewrite::Error;
use graphlathe_rewrite::manager::Options;

use super::selector::{CustomPrecision, Selector};

pub(super) const DESCRIPTIONS: [(&str, &str); 11] = [
    ("type", "fp16 or bf16"),
    (
        "tolerance",
        "the largest error of any output, or \"NAME=X\" of one; 0.01 for fp16, 0.05 for bf16; repeatable",
    ),
    (
        "keep",
        "an operator type, or a pattern for the start of node names, that stays fp32; repeatable",
    ),
    ("force", "likewise, for nodes that are converted whatever other rules say; repeatable"),
    (
        "low-io",
        "a pattern for the start of the names of inputs and outputs that get the low type; repeatable",
    ),
    (
        "custom",
        "the precisions that a custom operator takes, as Operator:fp16 or \"Op:[fp16,fp32]:[fp16]\"; repeatable",
    ),
    ("weight-max", "nodes with a larger weight stay fp32; 65504 for fp16"),
    (
        "activation-max",
        "nodes with a larger input or output stay fp32; 16384 for fp16, 4096 on generated inputs",
    ),
    ("depth-max", "nodes that sum more terms stay fp32; no limit by default"),
    ("weight-bytes-max", "larger weights are stored as fp32, and cast when the model runs"),
    ("lenient", "true makes a pattern that matches nothing a note, not an error"),
];

/// The largest finite value of fp16.
pub(super) const FP16_MAX: f32 = 65504.0;

/// A 16-bit float type to convert to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LowPrecision {
    /// IEEE half precision: 11 significant bits, and nothing above 65504.
    Fp16,
    /// The range of fp32, with 8 significant bits.
    Bf16,
}

/// The options of the pass `mixed-precision`, which `graphlathe passes` describes.
#[derive(Clone, Debug)]
pub struct PrecisionOptions {
    /// The type to convert to.
    pub precision: LowPrecision,
    /// The largest errors of the outputs; 0.01 for fp16 and 0.05 for bf16 where none is given.
    pub tolerance: Vec<Tolerance>,
    /// Nodes that stay fp32.
    pub keep: Vec<Selector>,
    /// Nodes that are converted whatever other rules say.
    pub force: Vec<Selector>,
    /// Inputs and outputs that get the low type. The others stay fp32.
    pub low_io: Vec<Selector>,
    /// The precisions that custom operators take.
    pub custom: Vec<CustomPrecision>,
    /// Nodes with a weight of a larger magnitude stay fp32; by default 65504 for fp16.
    pub weight_max: Option<f32>,
    /// Nodes with a larger input or output stay fp32; by default 16384 for fp16, and 4096 on
    /// generated inputs.
    pub activation_max: Option<f32>,
    /// Nodes that sum more terms stay fp32.
    pub depth_max: Option<i64>,
    /// Larger weights are stored as fp32, and cast when the model runs.
    pub weight_bytes_max: Option<usize>,
    /// Makes a selector that matches nothing a note, not an error.
    pub lenient: bool,
    /// Whether the samples were made up, so that real inputs need more headroom.
    pub(super) distrusts_samples: bool,
}

impl LowPrecision {
    /// The element type of converted values.
    pub fn dtype(self) -> DType {
        match self {
            LowPrecision::Fp16 => DType::F16,
            LowPrecision::Bf16 => DType::BF16,
        }
    }

    /// The largest relative error of an output, unless the user gives another.
    pub(crate) fn default_tolerance(self) -> f64 {
        match self {
            LowPrecision::Fp16 => 0.01,
            LowPrecision::Bf16 => 0.05,
        }
    }

    /// The share of the tolerance that a result should stay under. In fp16, inputs that
    /// calibration has not seen give up to a few times its error. Generated inputs are harder
    /// than real ones, and so have that headroom in them.
    pub fn aim(self, generated_inputs: bool) -> f64 {
        if self == LowPrecision::Fp16 && !generated_inputs { 0.5 } else { 1.0 }
    }

    /// The smallest magnitude that keeps the type's full precision.
    pub(super) fn smallest(self) -> f32 {
        match self {
            LowPrecision::Fp16 => 2f32.powi(-14),
            LowPrecision::Bf16 => 0.0,
        }
    }
}

impl PrecisionOptions {
    /// The defaults for that type.
    pub fn new(precision: LowPrecision) -> PrecisionOptions {
        let (tolerance, keep, force, low_io, custom) = Default::default();
        let (weight_max, activation_max, depth_max, weight_bytes_max, lenient, distrusts_samples) =
            Default::default();
        PrecisionOptions {
            precision,
            tolerance,
            keep,
            force,
            low_io,
            custom,
            weight_max,
            activation_max,
            depth_max,
            weight_bytes_max,
            lenient,
            distrusts_samples,
        }
    }

    /// What the result is checked against. On generated inputs, fp16 gets more room once each row's
    /// mean is removed.
    pub fn tolerances(&self, generated_inputs: bool) -> Tolerances {
        let mut tolerances = Tolerances::new(self.precision.default_tolerance(), &self.tolerance);
        // What raises the aim for the plain error raises it for the other too.
        tolerances.centred_slack = self.precision.aim(generated_inputs) / self.precision.aim(false);
        tolerances
    }

    /// How often a value can be rounded before the errors, which add in squares, use up the default tolerance.
    pub(super) fn most_roundings(&self) -> usize {
        let typical_error = if self.precision == LowPrecision::Fp16 { 2.1e-4 } else { 1.7e-3 };
        (self.precision.default_tolerance() * self.precision.aim(false) / typical_error).powi(2)
            as usize
    }

    pub(super) fn weight_limit(&self) -> f32 {
        self.weight_max.unwrap_or(if self.precision == LowPrecision::Fp16 {
            FP16_MAX
        } else {
            f32::INFINITY
        })
    }

    /// A part of fp16's range, which leaves room for inputs that calibration has not seen.
    pub(super) fn activation_limit(&self) -> f32 {
        self.activation_max.unwrap_or(match self.precision {
            LowPrecision::Fp16 if self.distrusts_samples => 4096.0,
            LowPrecision::Fp16 => 16384.0,
            LowPrecision::Bf16 => f32::INFINITY,
        })
    }

    /// The peak to which a residual stream is scaled down. That costs nothing, so made-up inputs,
    /// which have shown a two-hundredth of the real peak, get far more headroom here.
    pub(super) fn stream_limit(&self) -> f32 {
        self.activation_limit().min(if self.distrusts_samples { 256.0 } else { 16384.0 })
    }

    /// Reads the options as a pipeline spells them.
    pub fn parse(options: &Options) -> Result<PrecisionOptions, Error> {
        let parsed = PrecisionOptions {
            precision: options.required("type")?,
            tolerance: options.all("tolerance")?,
            keep: options.all("keep")?,
            force: options.all("force")?,
            low_io: options.all("low-io")?,
            custom: options.all("custom")?,
            weight_max: options.get("weight-max")?,
            activation_max: options.get("activation-max")?,
            depth_max: options.get("depth-max")?,
            weight_bytes_max: options.get("weight-bytes-max")?,
            lenient: options.get("lenient")?.unwrap_or(false),
            distrusts_samples: false,
        };
        if parsed.weight_limit() > 0.0 && parsed.activation_limit() > 0.0 {
            return Ok(parsed);
        }
        Err(Error::Pipeline("weight-max and activation-max must be numbers above 0".into()))
    }

    /// These options as a pipeline spells them.
    pub fn to_options(&self) -> Options {
        Options::default()
            .with("type", [self.precision])
            .with("tolerance", &self.tolerance)
            .with("keep", &self.keep)
            .with("force", &self.force)
            .with("low-io", &self.low_io)
            .with("custom", &self.custom)
            .with("weight-max", self.weight_max)
            .with("activation-max", self.activation_max)
            .with("depth-max", self.depth_max)
            .with("weight-bytes-max", self.weight_bytes_max)
            .with("lenient", self.lenient.then_some(true))
    }
}

impl FromStr for LowPrecision {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<LowPrecision, &'static str> {
        match text {
            "fp16" => Ok(LowPrecision::Fp16),
            "bf16" => Ok(LowPrecision::Bf16),
            _ => Err("expected fp16 or bf16"),
        }
    }
}

impl fmt::Display for LowPrecision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == LowPrecision::Fp16 { "fp16" } else { "bf16" })
    }
}
