//! The inputs that a user will bring besides the samples: louder and quieter, longer, padded,
//! through each branch, with more trips of a loop.
//!
//! `change` makes one such input from a sample, and `axes` tells which axes must change together.
//! `choose` says which changes are made, and `survey` runs them, through the probes that `observe`
//! adds. `domain` says which of them count. What is too large to be run is extrapolated by `growth`.

mod axes;
mod change;
mod choose;
mod domain;
mod growth;
mod observe;
mod survey;

use graphlathe_ir::{BlockId, DType, Name};

use crate::inputs::Stated;
pub(crate) use change::{Padded, first_row, with_padding};
pub(crate) use observe::Instrumented;
pub(crate) use survey::{Findings, Survey};

/// What a change of precision is to hold on.
#[derive(Clone, Debug, Default)]
pub struct Envelope {
    /// The user's own limits.
    pub stated: Stated,
    /// The half type that inputs and outputs are to get, if any. What that cannot hold is outside the envelope.
    pub interface: Option<DType>,
}

/// What running the original over the envelope has shown.
#[derive(Clone, Default)]
pub struct Calibration {
    /// One for each value that was asked for; `None` if it was never computed.
    pub peaks: Vec<Option<Peak>>,
    /// The branches and loop bodies that no input has entered.
    pub unreached: Vec<BlockId>,
    /// The outputs that were zero on every input.
    pub blank_outputs: Vec<Name>,
}

/// The largest magnitude of a value.
#[derive(Clone, Copy, Debug, Default)]
pub struct Peak {
    /// On the samples, and on what takes them through other branches.
    pub on_samples: f32,
    /// On the other derived inputs, as measured or extrapolated.
    pub on_envelope: f32,
}
