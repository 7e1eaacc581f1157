//! What the lossy passes are given besides their options.

use std::sync::Arc;

use graphlathe_check::{Checker, Tolerances};

use crate::candidates::Repairs;
use crate::plan::Plan;
use crate::quantization::Quantizer;
use crate::rule::PrecisionRule;

/// What the passes need and a pipeline's text cannot give them. A checker or a plan is required.
#[derive(Default)]
pub struct Resources<'a, 'c> {
    /// Runs the model for measurements.
    pub checker: Option<&'a mut Checker<'c>>,
    /// A caller's own rules. They come before the built-in ones.
    pub rules: &'a [Arc<dyn PrecisionRule>],
    /// Takes the place of calibration and of the rules.
    pub plan: Option<&'a Plan>,
    /// What to do about the last result, which the checker has found to have too much error.
    pub retry: Option<Retry<'a>>,
    /// Required for quantizing.
    pub quantizer: Option<&'a mut Quantizer<'c>>,
    /// What a search holds the result to, if that is not what the pass's own options say.
    pub tolerances: Option<Tolerances>,
}

/// How a conversion is repeated.
#[derive(Clone, Copy)]
pub enum Retry<'a> {
    /// Search for nodes to keep in fp32, besides those that earlier searches have.
    Search(&'a Repairs),
    /// Keep in fp32 all that the user has not asked to convert.
    Fp32,
}
