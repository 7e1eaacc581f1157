//! The one measure of error: the relative L2 error of floats, or the share of other elements that
//! differ.
//!
//! `sums` defines it. Two scans compute it, and differ in what else they gather: `distance` the
//! figures that a check of outputs needs, and `deviation` the ranges and the largest difference
//! that a report on every value shows. One norm over a whole output can hide a part of it, so a
//! check also looks at `columns` and `classes`, as the output's `kind` suggests, and leaves out
//! `padding`. For a quantized result it also reports the `divergence`, which has no limit.

mod classes;
mod columns;
mod deviation;
mod distance;
mod divergence;
mod kind;
mod padding;
mod sums;
mod yardstick;

pub use deviation::{Criterion, Deviation, Extent, MASKED, Masks};
pub(crate) use distance::{Distance, larger};
pub(crate) use divergence::Divergence;
pub(crate) use kind::Kind;
pub(crate) use padding::Padding;
pub use sums::Squares;
pub(crate) use yardstick::Yardstick;
