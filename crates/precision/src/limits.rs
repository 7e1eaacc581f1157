//! The limits that the rules apply. They follow from the options, and from where the samples came from.

use std::ops::Deref;

use crate::options::PrecisionOptions;
use crate::precision::LowPrecision;

/// The largest finite value of fp16.
pub(crate) const FP16_MAX: f32 = 65504.0;
/// The most that a value may reach on a derived input. Others of that kind may give somewhat more.
pub(crate) const ENVELOPE_LIMIT: f32 = 32768.0;

/// The options, once it is known what the model was calibrated on.
pub(crate) struct CalibratedOptions {
    pub options: PrecisionOptions,
    /// Whether the samples were made up, so that real inputs need more headroom.
    pub generated_inputs: bool,
}

impl Deref for CalibratedOptions {
    type Target = PrecisionOptions;

    fn deref(&self) -> &PrecisionOptions {
        &self.options
    }
}

impl CalibratedOptions {
    /// How often a value can be rounded before the errors, which add in squares, use up the default tolerance.
    pub fn most_roundings(&self) -> usize {
        let typical_error = if self.precision == LowPrecision::Fp16 { 2.1e-4 } else { 1.7e-3 };
        let allowed = self.precision.default_tolerance() * self.precision.aim();
        (allowed / typical_error).powi(2) as usize
    }

    pub fn weight_limit(&self) -> f32 {
        self.weight_max.unwrap_or(match self.precision {
            LowPrecision::Fp16 => FP16_MAX,
            _ => f32::INFINITY,
        })
    }

    /// A part of fp16's range, which leaves room for inputs that calibration has not seen.
    pub fn activation_limit(&self) -> f32 {
        self.activation_max.unwrap_or(match self.precision {
            LowPrecision::Fp16 if self.generated_inputs => 4096.0,
            LowPrecision::Fp16 => 16384.0,
            _ => f32::INFINITY,
        })
    }

    /// The peak to which a residual stream is scaled down. That costs nothing, so made-up inputs,
    /// which have shown a two-hundredth of the real peak, get far more headroom here.
    pub fn stream_limit(&self) -> f32 {
        self.activation_limit().min(if self.generated_inputs { 256.0 } else { 16384.0 })
    }
}
