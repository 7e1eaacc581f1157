//! Runs models on sample inputs: to measure their values, and to compare a result with the original.
//!
//! [`Checker`] is the entry point. [`measure`] defines the error that every report gives, and
//! [`segments`] runs a model that is too large to be loaded whole. Nothing here changes a result.

mod checker;
mod compare;
mod emulate;
mod error;
mod generate;
mod inputs;
mod loaded;
pub mod measure;
mod probe;
mod runnable;
pub mod segments;
mod sizes;
mod tally;
mod tolerance;

pub use checker::Checker;
pub use compare::{Comparison, OutputError};
pub use error::{Error, RESULT, WrapsError};
pub use generate::{GeneratedInputs, generate_inputs, with_generated_inputs};
pub use inputs::fitted;
pub use loaded::Loaded;
pub use runnable::behind_custom_operators;
pub use tally::Tally;
pub use tolerance::{Tolerance, Tolerances};
