//! The options and defaults of ModelOpt AutoCast, in our terms.

use std::fmt::Display;
use std::str::FromStr;

use graphlathe_precision::Selector;
use graphlathe_rewrite::Error as PassError;

use crate::{Error, LowPrecision, PrecisionOptions, Settings};

/// The highest IR version that ModelOpt writes.
const IR_VERSION_CAP: i64 = 10;

/// The arguments of ModelOpt's `convert_to_mixed_precision` that shape the result, under its names.
#[derive(Clone, Debug, serde::Deserialize)]
pub struct AutoCast {
    /// fp16 or bf16.
    pub low_precision_type: LowPrecision,
    /// Patterns for the start of the names of nodes that stay fp32.
    pub nodes_to_exclude: Vec<String>,
    /// Operators that stay fp32.
    pub op_types_to_exclude: Vec<String>,
    /// Patterns for nodes that are converted whatever other rules say.
    pub nodes_to_include: Vec<String>,
    /// Operators that are converted whatever other rules say.
    pub op_types_to_include: Vec<String>,
    /// Nodes with a larger input or output stay fp32. `None` is the limit of `optimize`.
    pub data_max: Option<f32>,
    /// Nodes with a larger weight stay fp32. `None` is the limit of `optimize`.
    pub init_max: Option<f32>,
    /// Larger weights are stored as fp32, and cast when the model runs.
    pub init_conversion_max_bytes: Option<f64>,
    /// Nodes that sum more terms stay fp32.
    pub max_depth_of_reduction: Option<i64>,
    /// Whether the inputs and outputs stay fp32.
    pub keep_io_types: bool,
    /// The lowest opset of the result.
    pub opset: Option<i64>,
    /// `OP:fp16`, or `OP:[fp16,fp32]:[fp16]` for each input and output of a plugin.
    pub trt_plugins_precision: Vec<String>,
    /// `X`, or `OUTPUT=X`: the largest error that passes the check. ModelOpt has no such argument.
    #[serde(default)]
    pub tolerance: Vec<String>,
}

impl AutoCast {
    /// What to give [`Compiler::optimize`](crate::Compiler::optimize) for the same job. Fails unless
    /// the type is fp16 or bf16.
    pub fn translate(&self) -> Result<(Settings, PrecisionOptions), Error> {
        let low = self.low_precision_type;
        if low.is_quantized() {
            let why = format!("AutoCast converts to fp16 or bf16; `optimize` quantizes to {low}");
            return Err(PassError::Pipeline(why).into());
        }
        let mut options = PrecisionOptions::new(low);
        options.keep = selectors(&self.nodes_to_exclude, &self.op_types_to_exclude)?;
        options.force = selectors(&self.nodes_to_include, &self.op_types_to_include)?;
        if !self.keep_io_types {
            // Every name starts with the empty pattern.
            options.low_io = selectors(&[String::new()], &[])?;
        }
        // A limit of 0 keeps everything in fp32.
        let positive = |limit: f32| if limit == 0.0 { f32::MIN_POSITIVE } else { limit };
        options.activation_max = self.data_max.map(positive);
        options.weight_max = self.init_max.map(positive);
        options.weight_bytes_max = self.init_conversion_max_bytes.map(|bytes| bytes as usize);
        options.depth_max = self.max_depth_of_reduction;
        options.lenient = true;
        options.custom = parse_all(&self.trt_plugins_precision)?;
        options.tolerance = parse_all(&self.tolerance)?;
        let lowest = self.opset.unwrap_or(0).max(if low == LowPrecision::Bf16 { 22 } else { 13 });
        let settings = Settings {
            min_opset: Some(lowest),
            ir_version_cap: Some(IR_VERSION_CAP),
            narrow_fp64: true,
            ..Settings::default()
        };
        Ok((settings, options))
    }
}

fn parse_all<T: FromStr<Err: Display>>(texts: &[String]) -> Result<Vec<T>, PassError> {
    let parse = |text: &String| {
        text.parse().map_err(|error| PassError::Pipeline(format!("{text:?}: {error}")))
    };
    texts.iter().map(parse).collect()
}

fn selectors(patterns: &[String], types: &[String]) -> Result<Vec<Selector>, PassError> {
    // The group keeps a pattern such as `Add` from being read as an operator type.
    let texts =
        patterns.iter().map(|pattern| format!("(?:{pattern})")).chain(types.iter().cloned());
    texts.map(|text| text.parse().map_err(PassError::Pipeline)).collect()
}
