//! Runs models on sample inputs and on an [`Envelope`] around them: to measure their values, and to
//! compare a result with the original.
//!
//! [`Checker`] is the entry point. [`measure`] defines the error that every report gives, and
//! [`segments`] runs a model that is too large to be loaded whole. Nothing here changes a result.

mod case;
mod checker;
mod compare;
mod emulate;
mod envelope;
mod error;
mod inputs;
mod loaded;
pub mod measure;
mod noise;
mod probe;
mod reference;
mod runnable;
pub mod segments;
mod tally;
mod tolerance;
mod verdict;

pub use checker::{Checker, Focus, Variants};
pub use compare::{Comparison, DerivedCheck};
pub use envelope::{Calibration, Envelope, Peak};
pub use error::{Error, RESULT, WrapsError};
pub use inputs::{
    GeneratedInputs, Interval, Stated, fitted, generate_inputs, with_generated_inputs,
};
pub use loaded::Loaded;
pub use runnable::behind_custom_operators;
pub use tally::Tally;
pub use tolerance::{Metric, Quantized, Tolerance, Tolerances};
pub use verdict::OutputError;
