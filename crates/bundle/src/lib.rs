//! Checksummed pipelines of models with state, in LEAPP's format: the file, the wiring, and the
//! stepping. Nothing here reads a model or links a runtime.

mod checksum;
mod drift;
mod manifest;
mod order;
mod picture;
mod pipeline;
pub mod state;
mod state_path;
mod step;
mod yaml;

use itertools::Itertools;

pub use checksum::Checksums;
pub use drift::{ClosedLoop, generate_sequence};
pub use manifest::{Manifest, ModelFile};
pub use order::in_running_order;
pub use pipeline::{Link, Pipeline, Port, PortId, Stage, Wiring};
pub use state_path::{Extent, StatePath};
pub use step::{Device, Stepper, stack};

/// All that is wrong with a bundle, as sentences.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.iter().join("\n  "))]
pub struct Problems(pub Vec<String>);

impl Problems {
    /// Fails unless the list is empty.
    pub fn check(problems: Vec<String>) -> Result<(), Problems> {
        if problems.is_empty() { Ok(()) } else { Err(Problems(problems)) }
    }
}

impl From<String> for Problems {
    fn from(problem: String) -> Problems {
        Problems(vec![problem])
    }
}
