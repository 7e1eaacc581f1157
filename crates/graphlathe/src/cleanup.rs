//! For a program that handles signals. The library itself installs no handler.
//!
//! Call [`enable`] at the start. On a signal, call [`abandon_outputs`] from an ordinary thread, not
//! from the handler, and then end the process.

pub use graphlathe_files::cleanup::{abandon_outputs, enable};

use crate::Error;

/// The error for a mapped input that has been written to since [`enable`]. That is the usual cause
/// of SIGBUS.
pub fn changed_input() -> Option<Error> {
    graphlathe_files::cleanup::changed_input().as_ref().map(crate::source::changed)
}
