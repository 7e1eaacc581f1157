//! How a shape rule ends, and the checks that may end one early.

use crate::Dim;

/// Why a rule ended early. What it had set by then stands.
#[derive(Debug)]
pub enum Stop {
    /// Too little is known of the operands.
    Unknown,
    /// The operator has no rule, so its declared types are kept.
    NoRule,
    /// The node can never run.
    Invalid(String),
}

/// What a shape rule gives: nothing more to say, or why it stopped.
pub type Outcome<T = ()> = Result<T, Stop>;

/// The highest rank that a rule makes up from a number in the model.
const MAX_RANK: usize = 64;

/// `rank` unknown dimensions.
pub(super) fn unknown_dims(rank: &Dim) -> Outcome<Vec<Dim>> {
    match rank.fixed().map(usize::try_from) {
        Some(Ok(rank @ ..=MAX_RANK)) => Ok(vec![Dim::Unknown; rank]),
        _ => Err(Stop::Unknown),
    }
}

/// `axis`, counted from the front.
pub(super) fn normal_axis(axis: i64, rank: usize) -> Outcome<usize> {
    let counted = if axis < 0 { axis + rank as i64 } else { axis };
    match usize::try_from(counted) {
        Ok(counted) if counted < rank => Ok(counted),
        _ => Err(Stop::Invalid(format!("axis {axis} is out of range for rank {rank}"))),
    }
}

pub(super) fn normal_axes(axes: &[Dim], rank: usize) -> Outcome<Vec<usize>> {
    axes.iter().map(|axis| normal_axis(axis.fixed().ok_or(Stop::Unknown)?, rank)).collect()
}

/// The better known of two sizes that must be equal.
pub(super) fn unify(a: &Dim, b: &Dim, what: &str) -> Outcome<Dim> {
    match (a, b) {
        (Dim::Fixed(x), Dim::Fixed(y)) if x != y => {
            Err(Stop::Invalid(format!("{what} differ: {x} and {y}")))
        }
        (_, Dim::Fixed(_)) | (Dim::Unknown, _) => Ok(b.clone()),
        _ => Ok(a.clone()),
    }
}

/// Says that the node can never run unless `condition` holds.
pub(super) fn require(condition: bool, message: impl FnOnce() -> String) -> Outcome {
    if condition { Ok(()) } else { Err(Stop::Invalid(message())) }
}
