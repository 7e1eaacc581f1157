//! Pipelines of models with state, in LEAPP's format.
//!
//! ```no_run
//! # #[cfg(feature = "runtime")] {
//! use graphlathe::bundle::{self, Bundle};
//! use graphlathe::runtime::{OnnxRuntime, RuntimeOptions};
//!
//! let bundle = Bundle::open("policy/bundle.yaml")?;
//! let runtime = OnnxRuntime::new(RuntimeOptions::default());
//! let mut stepper = bundle.start(&runtime)?;
//! for inputs in bundle::read_sequence("episode.npz".as_ref(), bundle.pipeline())? {
//!     let outputs = stepper.step(&inputs)?;
//! }
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod create;
mod loaded;
mod open;
mod optimize;
mod report;
#[cfg(feature = "runtime")]
mod run;
mod sequence;
mod write;

pub use create::{Recipe, create};
pub use graphlathe_bundle::{Pipeline, Stepper, Wiring};
pub use loaded::Bundle;
pub use open::verify;
pub use optimize::Optimization;
pub use report::{Created, ModelReport, Optimized, Outline, Run, Verification};
#[cfg(feature = "runtime")]
pub use run::Sessions;
pub use sequence::read_sequence;
