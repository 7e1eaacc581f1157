//! The types that a model can be converted to, and the size that it may be held to.

use std::fmt;
use std::str::FromStr;

use graphlathe_ir::DType;
use graphlathe_rewrite::Error;
use graphlathe_rewrite::manager::{Arity, Field, Options};

/// A type to convert to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LowPrecision {
    /// IEEE half precision: 11 significant bits, and nothing above 65504.
    #[default]
    Fp16,
    /// The range of fp32, with 8 significant bits.
    Bf16,
    /// Weights in 8-bit integers, and activations too where the target gains from that.
    Int8,
    /// Weights in 4-bit integers, in blocks.
    Int4,
    /// Weights and activations in E4M3, which has 4 significant bits.
    Fp8,
}

impl LowPrecision {
    const ALL: [LowPrecision; 5] = [Self::Fp16, Self::Bf16, Self::Int8, Self::Int4, Self::Fp8];

    /// The element type of converted values.
    pub fn dtype(self) -> DType {
        match self {
            LowPrecision::Fp16 => DType::F16,
            LowPrecision::Bf16 => DType::BF16,
            LowPrecision::Int8 => DType::I8,
            LowPrecision::Int4 => DType::I4,
            LowPrecision::Fp8 => DType::F8E4M3FN,
        }
    }

    /// Whether its numbers come with scales.
    pub fn is_quantized(self) -> bool {
        !self.dtype().is_half()
    }

    /// The largest relative error of an output, unless the user gives another.
    pub(crate) fn default_tolerance(self) -> f64 {
        match self {
            LowPrecision::Fp16 => 0.01,
            LowPrecision::Bf16 | LowPrecision::Int8 | LowPrecision::Fp8 => 0.05,
            LowPrecision::Int4 => 0.25,
        }
    }

    /// The share of the tolerance that a result should stay under on the samples. In fp16, inputs
    /// that calibration has not seen give up to a few times its error.
    pub(crate) fn aim(self) -> f64 {
        if self == LowPrecision::Fp16 { 0.5 } else { 1.0 }
    }

    /// The smallest magnitude that keeps the type's full precision.
    pub(crate) fn smallest(self) -> f32 {
        if self == LowPrecision::Fp16 { 2f32.powi(-14) } else { 0.0 }
    }
}

/// The one option that must be given.
impl Field for LowPrecision {
    const ARITY: Arity = Arity::One;

    fn read(options: &Options, key: &str) -> Result<LowPrecision, Error> {
        options.required(key)
    }

    fn texts(&self) -> Vec<String> {
        vec![self.to_string()]
    }

    fn check(text: &str) -> Result<(), String> {
        Option::<LowPrecision>::check(text)
    }
}

impl FromStr for LowPrecision {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<LowPrecision, &'static str> {
        let named = LowPrecision::ALL.into_iter().find(|precision| precision.to_string() == text);
        named.ok_or("expected fp16, bf16, int8, int4 or fp8")
    }
}

impl fmt::Display for LowPrecision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            LowPrecision::Fp16 => "fp16",
            LowPrecision::Bf16 => "bf16",
            LowPrecision::Int8 => "int8",
            LowPrecision::Int4 => "int4",
            LowPrecision::Fp8 => "fp8",
        })
    }
}

/// A number of bytes. It parses from `25000000`, `25MB` or `23.8MiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ByteSize(pub u64);

const UNITS: [(&str, f64); 8] = [
    ("GB", 1e9),
    ("MB", 1e6),
    ("kB", 1e3),
    ("B", 1.0),
    ("", 1.0),
    ("KiB", 1024.0),
    ("MiB", 1_048_576.0),
    ("GiB", 1_073_741_824.0),
];

impl FromStr for ByteSize {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<ByteSize, &'static str> {
        let number = text.trim_end_matches(char::is_alphabetic);
        let unit = UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(&text[number.len()..]));
        match (number.trim().parse::<f64>(), unit) {
            (Ok(number), Some((_, unit))) if number * unit >= 1.0 && number.is_finite() => {
                Ok(ByteSize((number * unit).round() as u64))
            }
            _ => Err("expected a size such as 100MB, 1.5GB or 64MiB"),
        }
    }
}

/// With all its digits, so that it parses back.
impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = self.0 as f64;
        let (name, unit) = UNITS.into_iter().find(|(_, unit)| *unit <= bytes).unwrap_or(("B", 1.0));
        write!(f, "{}{name}", bytes / unit)
    }
}
