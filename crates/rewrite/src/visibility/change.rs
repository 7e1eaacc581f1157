//! The kinds of small change.

use std::ops::BitOr;

/// A set of small changes of a float value, each of which some nodes turn into a large one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Visible(u8);

impl Visible {
    /// Its last digit, to a comparison, a rounding or a cast to integers.
    pub const LAST_DIGIT: Visible = Visible(1);
    /// Its last digit, to a quantizer.
    pub const QUANTIZED: Visible = Visible(2);
    /// Whether it is tiny or zero, huge or infinite: to a logarithm, a division or a test for that.
    pub const EXTREMES: Visible = Visible(4);
    /// The sign of a zero, to a division.
    pub const ZERO_SIGN: Visible = Visible(8);
    /// All of these.
    pub const ANY: Visible = Visible(15);
    pub(super) const NONE: Visible = Visible(0);

    pub(super) fn intersects(self, other: Visible) -> bool {
        self.0 & other.0 != 0
    }

    pub(super) fn without(self, other: Visible) -> Visible {
        Visible(self.0 & !other.0)
    }
}

impl BitOr for Visible {
    type Output = Visible;

    fn bitor(self, other: Visible) -> Visible {
        Visible(self.0 | other.0)
    }
}
