//! The arithmetic of quantization. It works on tensors, and knows no operators.
//!
//! A layer is `y = x W`. It is fitted in three steps:
//!
//! 1. An [`Observer`] sees `x` on the samples, and gives its [`Statistics`].
//! 2. A [`Transform`] is chosen, which makes `x` easier to quantize and is undone in `W`.
//! 3. [`round`] puts the transformed `W` on a [`Grid`]. With [`Feedback`], each weight's error is
//!    passed on to those that are not rounded yet.
//!
//! Work is divided into pieces of a fixed size, so no result depends on the number of threads.

mod feedback;
mod grid;
mod linalg;
mod noise;
mod observe;
mod parameters;
mod ranges;
mod round;
mod statistics;
mod transform;
mod weights;

pub use feedback::Feedback;
pub use grid::Grid;
pub use noise::{Activations, Estimator, Price, Scheme};
pub use observe::{Observer, Window};
pub use parameters::Parameters;
pub use ranges::{ChannelRanges, Layout, RangeTracker};
pub use round::{Rounded, round};
pub use statistics::Statistics;
pub use transform::{Transform, rotation_matrix};
pub use weights::Weights;

#[cfg(test)]
mod tests;
