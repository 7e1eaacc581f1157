//! The framework that passes are written in: the pass manager, the rewrite engine, targets, and the
//! matchers and analyses that rules share. It names no pass, does no IO and runs no model.

pub mod bounds;
mod context;
mod decline;
mod edit;
pub mod engine;
mod error;
mod findings;
mod growth;
mod legality;
pub mod manager;
pub mod matchers;
mod matching;
mod patch;
mod target;
mod visibility;

pub use context::{Context, Form};
pub use decline::{Declined, OrDecline, Rewrite, ensure, matches};
pub use edit::{forward, forward_some};
pub use engine::Rule;
pub use error::Error;
pub use findings::{Findings, Note, Remedy, Spelling};
pub use growth::Trade;
pub use legality::Legality;
pub use matching::Matching;
pub use patch::{Evaluate, Patch};
pub use target::{
    Arithmetic, Contrib, Gap, Limits, LowSum, QuantizedActivations, QuantizedKernels, RareOption,
    Restriction, Target,
};
pub use visibility::{Visible, is_short};
