//! The one measure of error: the relative L2 error of floats, or the share of other elements that
//! differ.
//!
//! `sums` defines it. Two scans compute it, and differ in what else they gather: `distance` the
//! figures for each row that a check of outputs needs, and `deviation` the ranges and the largest
//! difference that a report on every value shows.

mod deviation;
mod distance;
mod sums;

pub use deviation::{Criterion, Deviation, Extent, MASKED, Masks};
pub(crate) use distance::Distance;
pub use sums::Squares;
