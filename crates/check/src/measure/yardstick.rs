//! What an output's error is measured against, apart from the reference itself.

use super::kind::Kind;
use super::padding::Padding;

/// Probabilities that are smaller on the whole are judged as if they were this large.
pub(super) const PROBABILITY_FLOOR: f64 = 0.1;

#[derive(Default)]
pub(crate) struct Yardstick<'a> {
    pub kind: Kind,
    pub padding: Option<&'a Padding>,
    /// A reference with a smaller root mean square is judged as if it had this one.
    pub least_scale: f64,
    /// Whether small probabilities are judged relative to their size, like other numbers. Made-up
    /// inputs give little else, and their relative error is what would show near 0.5.
    pub magnifies_probabilities: bool,
    /// Whether the result may have anything where the reference has NaN.
    pub forgives_nan: bool,
    /// Whether the inputs were derived from a sample.
    pub is_derived: bool,
    /// Whether rows of logits or probabilities get their KL divergence, which takes a scan of its own.
    pub measures_divergence: bool,
}
