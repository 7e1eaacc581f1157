//! Interval arithmetic on floats, with infinities and NaN.

use std::ops::{Add, Div, Mul, Neg};

use graphlathe_ir::DType;

/// What the elements of a value can be. An infinite end means that this infinity can occur.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bounds {
    /// No element is less.
    pub low: f64,
    /// No element is greater.
    pub high: f64,
    /// Whether an element can be NaN.
    pub nan: bool,
}

impl Bounds {
    /// Any number, infinity or NaN.
    pub const ANY: Bounds = Bounds { low: f64::NEG_INFINITY, high: f64::INFINITY, nan: true };
    /// Any number.
    pub const FINITE: Bounds = Bounds::new(f64::MIN, f64::MAX);

    /// From `low` to `high`, and never NaN.
    pub const fn new(low: f64, high: f64) -> Bounds {
        Bounds { low, high, nan: false }
    }

    /// The narrowest bounds that hold `numbers`, or 0 if there is none.
    pub fn around(numbers: impl IntoIterator<Item = f64>) -> Bounds {
        let mut bounds = Bounds::new(f64::INFINITY, f64::NEG_INFINITY);
        for number in numbers {
            bounds.low = bounds.low.min(number);
            bounds.high = bounds.high.max(number);
            bounds.nan |= number.is_nan();
        }
        if bounds.low > bounds.high { Bounds::new(0.0, 0.0).or_nan(bounds.nan) } else { bounds }
    }

    /// The greatest absolute value.
    pub fn magnitude(self) -> f64 {
        self.abs().high
    }

    /// The least absolute value.
    pub fn distance_from_zero(self) -> f64 {
        self.abs().low
    }

    /// Whether an element can be either infinity.
    pub fn may_be_infinite(self) -> bool {
        self.magnitude() == f64::INFINITY
    }

    /// Whether every element is a number.
    pub fn is_finite(self) -> bool {
        !self.nan && !self.may_be_infinite()
    }

    /// Whether an element can be `number`.
    pub fn contains(self, number: f64) -> bool {
        (self.low..=self.high).contains(&number)
    }

    /// The same bounds, which also allow NaN if `nan` is true.
    pub(super) fn or_nan(self, nan: bool) -> Bounds {
        Bounds { nan: self.nan || nan, ..self }
    }

    /// The narrowest bounds that hold both.
    pub(super) fn union(self, other: Bounds) -> Bounds {
        Bounds::around([self.low, self.high, other.low, other.high]).or_nan(self.nan || other.nan)
    }

    /// The bounds of the elementwise maximum.
    pub(super) fn max(self, other: Bounds) -> Bounds {
        Bounds::new(self.low.max(other.low), self.high.max(other.high))
            .or_nan(self.nan || other.nan)
    }

    pub(super) fn min(self, other: Bounds) -> Bounds {
        -(-self).max(-other)
    }

    pub(super) fn abs(self) -> Bounds {
        self.max(-self).max(Bounds::new(0.0, 0.0))
    }

    /// The results of a monotonic function.
    pub(super) fn map(self, function: impl Fn(f64) -> f64) -> Bounds {
        Bounds::around([self.low, self.high].map(function)).or_nan(self.nan)
    }

    /// The part that lies in a function's domain. The function makes NaN of the rest.
    pub(super) fn in_domain(self, low: f64, high: f64) -> Bounds {
        self.map(|end| end.clamp(low, high)).or_nan(self.low < low || self.high > high)
    }

    pub(super) fn reciprocal(self) -> Bounds {
        // A zero may have either sign.
        if self.contains(0.0) {
            return Bounds { nan: self.nan, ..Bounds::ANY };
        }
        self.map(|end| end.recip().clamp(f64::MIN, f64::MAX))
    }

    /// With each finite end rounded to f32 and clamped to its range, unless `dtype` is f64.
    pub(super) fn saturated(self, dtype: DType) -> Bounds {
        self.map(|end| {
            if end.is_infinite() || dtype == DType::F64 {
                return end;
            }
            f64::from((end as f32).clamp(f32::MIN, f32::MAX))
        })
    }
}

/// The sum or product of two ends, which is infinite only if one of them is.
fn without_overflow(a: f64, b: f64, result: f64) -> f64 {
    if a.is_finite() && b.is_finite() { result.clamp(f64::MIN, f64::MAX) } else { result }
}

impl Neg for Bounds {
    type Output = Bounds;

    fn neg(self) -> Bounds {
        Bounds { low: -self.high, high: -self.low, nan: self.nan }
    }
}

impl Add for Bounds {
    type Output = Bounds;

    fn add(self, other: Bounds) -> Bounds {
        corners(self, other, |a, b| a + b)
    }
}

impl Mul for Bounds {
    type Output = Bounds;

    fn mul(self, other: Bounds) -> Bounds {
        let zero_times_infinity = |a: Bounds, b: Bounds| a.contains(0.0) && b.may_be_infinite();
        let nan = zero_times_infinity(self, other) || zero_times_infinity(other, self);
        corners(self, other, |a, b| if a == 0.0 || b == 0.0 { 0.0 } else { a * b }).or_nan(nan)
    }
}

impl Div for Bounds {
    type Output = Bounds;

    fn div(self, other: Bounds) -> Bounds {
        self.mul(other.reciprocal())
    }
}

/// The results of an operation that has its extremes at the ends of its operands.
fn corners(a: Bounds, b: Bounds, operation: fn(f64, f64) -> f64) -> Bounds {
    let pairs = [(a.low, b.low), (a.low, b.high), (a.high, b.low), (a.high, b.high)];
    let results = pairs.map(|(a, b)| without_overflow(a, b, operation(a, b)));
    Bounds::around(results).or_nan(a.nan || b.nan)
}
