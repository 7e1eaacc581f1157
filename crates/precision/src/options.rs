//! What the user can say about a change of precision.

use graphlathe_check::{Quantized, Tolerance, Tolerances};
use graphlathe_rewrite::manager::{Declaration, Declared, Options};
use graphlathe_rewrite::{Error, declare_options};

use crate::error::Error as PrecisionError;
use crate::precision::{ByteSize, LowPrecision};
use crate::selector::{CustomPrecision, Selector};

/// The share of the tolerance that a quantized result should stay under on the samples that were
/// held out: if there are enough of them, and if there are few or they were made up.
const QUANTIZED_AIMS: [f64; 2] = [0.9, 0.6];
const ENOUGH_BATCHES: usize = 3;
/// With a limit on the size and none on the error, a result must still be better than zeros.
const ANY_ERROR: f64 = 1.0;

declare_options! {
    /// The options of the passes `mixed-precision` and `quantize`.
    #[derive(Clone, Debug, Default)]
    pub struct PrecisionOptions {
        /// Convert to this type, and check the result on sample inputs or on generated ones
        pub precision: LowPrecision = Declaration::key("type").flag("precision").value("fp16|bf16|int8|int4|fp8"),
        /// The largest error of any output, PATTERN=X of some, or PATTERN=ignore; by default 0.01 for fp16, 0.25 for int4, and else 0.05
        pub tolerance: Vec<Tolerance> = Declaration::key("tolerance"),
        /// Quantize with the least error that a file of this size allows, such as 100MB
        pub max_size: Option<ByteSize> = Declaration::key("max-size").value("SIZE"),
        /// Keep an operator type, or nodes whose names start with a regular expression, in fp32
        pub keep: Vec<Selector> = Declaration::key("keep").flag("keep-fp32").value("TYPE|PATTERN"),
        /// Convert such nodes whatever other rules say; the check still applies
        pub force: Vec<Selector> = Declaration::key("force").flag("force-low").value("TYPE|PATTERN"),
        /// Give the low type to the f32 inputs and outputs whose names start with a pattern, which is .* if none is given
        pub low_io: Vec<Selector> = Declaration::key("low-io").value("PATTERN").implicit(".*"),
        /// The precisions that a custom operator takes: `OP:fp16`, or `OP:[fp16,fp32]:[fp16]`
        pub custom: Vec<CustomPrecision> = Declaration::key("custom").flag("custom-precision").value("SPEC"),
        /// Keep nodes with a larger weight in fp32; by default 65504 for fp16
        pub weight_max: Option<f32> = Declaration::key("weight-max"),
        /// Keep nodes with a larger input or output in fp32; by default 16384 for fp16, and 4096 on generated inputs
        pub activation_max: Option<f32> = Declaration::key("activation-max"),
        /// Keep nodes that sum more terms in fp32
        pub depth_max: Option<i64> = Declaration::key("depth-max").value("N"),
        /// Store weights of more bytes as fp32, and cast them when the model runs
        pub weight_bytes_max: Option<usize> = Declaration::key("weight-bytes-max").no_flag(),
        /// Make a pattern that matches nothing a note, not an error
        pub lenient: bool = Declaration::key("lenient").no_flag(),
    }
}

impl PrecisionOptions {
    /// The defaults for that type.
    pub fn new(precision: LowPrecision) -> PrecisionOptions {
        PrecisionOptions { precision, ..PrecisionOptions::default() }
    }

    /// What the result is checked against. Generated inputs are harder than real ones, and so need no headroom.
    pub fn tolerances(&self, generated_inputs: bool) -> Tolerances {
        let tolerances = Tolerances {
            aim: self.precision.aim(),
            is_lossy: true,
            ..Tolerances::new(self.precision.default_tolerance(), &self.tolerance)
        };
        if generated_inputs { tolerances.without_headroom() } else { tolerances }
    }

    /// The same for a quantized result that is checked on `held_out` batches, and has been fitted to
    /// `fitted` others.
    pub fn quantized_tolerances(
        &self,
        held_out: usize,
        fitted: usize,
        has_noise_floor: bool,
    ) -> Tolerances {
        let has_enough = held_out >= ENOUGH_BATCHES && fitted > 0;
        let mut tolerances = Tolerances {
            aim: QUANTIZED_AIMS[usize::from(!has_enough)],
            is_lossy: true,
            quantized: Some(if has_noise_floor {
                Quantized::WithFixedScales
            } else {
                Quantized::AtAnyLevel
            }),
            ..Tolerances::new(self.precision.default_tolerance(), &self.tolerance)
        };
        // The size decides, so there is no choice to leave headroom with.
        if self.max_size.is_some() {
            (tolerances.default, tolerances.aim) = (ANY_ERROR, 1.0);
        }
        tolerances
    }

    /// The options for what a quantized model keeps in floats, on a target that wants those in fp16.
    pub fn for_the_rest(&self) -> PrecisionOptions {
        // Quantizing has held the patterns against the model, and has renamed some nodes since.
        PrecisionOptions {
            precision: LowPrecision::Fp16,
            max_size: None,
            force: Vec::new(),
            lenient: true,
            ..self.clone()
        }
    }

    /// Reads the options as a pipeline spells them.
    pub fn parse(options: &Options) -> Result<PrecisionOptions, Error> {
        let parsed = PrecisionOptions::read(options)?;
        parsed.check_limits()?;
        Ok(parsed)
    }

    /// Fails unless the limits apply to the precision, and those on magnitudes are numbers above 0.
    pub fn check_limits(&self) -> Result<(), Error> {
        if self.max_size.is_some() && !self.precision.is_quantized() {
            let (option, precision) = ("a limit on the size", self.precision);
            return Err(PrecisionError::NotForPrecision { option, precision }.into());
        }
        let mut limits = [self.weight_max, self.activation_max].into_iter().flatten();
        if limits.all(|limit| limit > 0.0) {
            return Ok(());
        }
        Err(Error::Pipeline("weight-max and activation-max must be numbers above 0".into()))
    }
}
