//! A run of a pipeline with its check, repeated if the result has too much error.

mod attempt;
mod halves;
mod quantized;
mod start;

pub(crate) use attempt::{CHECK, EXACT_TOLERANCE, Run, same_precision_tolerances};
