//! What each value of a graph can hold, when the inputs are finite.
//!
//! This finds the infinities and NaNs that a model makes by design or at a pole: masks, divisions
//! by zero, logarithms, roots of negative numbers and exponentials. Sums and products of finite
//! numbers count as finite, since otherwise every value of every model could overflow. An operator
//! without a rule of its own is taken to make NaN of an infinity.

mod interval;
mod operators;
mod table;
mod weights;

pub use interval::Bounds;
pub use table::BoundsTable;
pub use weights::is_weight;
