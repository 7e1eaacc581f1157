//! Running a model a few nodes at a time, so that neither its weights nor its values need fit in memory.
//!
//! A [`Schedule`] orders the nodes and says where they may be cut. A [`Piece`] is some of them as a
//! model of their own. A [`Run`] steps through the pieces and shows the values between them.
//! A `Chain` gives only the outputs, for the check. A [`Sweep`] shows some values on many batches.

mod chain;
mod piece;
mod run;
mod schedule;
mod steppable;
mod sweep;

pub(crate) use chain::{Chain, LiveValues, initial_values, outputs_of};
pub use piece::Piece;
pub use run::{Run, Values};
pub use schedule::Schedule;
pub use steppable::steppable;
pub(crate) use sweep::end_of_step;
pub use sweep::{Stepper, Stow, Sweep};
