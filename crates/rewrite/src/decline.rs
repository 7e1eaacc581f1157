//! How a rule says that it leaves a node alone.

use std::borrow::Cow;

/// Why a rule leaves a node alone.
#[derive(Clone, Debug)]
pub enum Declined {
    /// The node is not what the rule is about.
    NoMatch,
    /// It is, but a precondition fails or cannot be proved.
    Because(Cow<'static, str>),
}

/// The outcome of a rule, or of one of its steps.
pub type Rewrite<T = ()> = Result<T, Declined>;

/// Declines unless `condition` holds.
pub fn ensure(condition: bool, reason: &'static str) -> Rewrite {
    if condition { Ok(()) } else { Err(Declined::Because(reason.into())) }
}

/// Ends a match unless `condition` holds.
pub fn matches(condition: bool) -> Rewrite {
    if condition { Ok(()) } else { Err(Declined::NoMatch) }
}

/// Lets a rule end with `?` on an `Option`.
pub trait OrDecline<T> {
    /// `None` is a failed precondition, and a trace shows `reason`.
    fn or_decline(self, reason: &'static str) -> Rewrite<T>;
    /// `None` means that the rule is not about this node, and no trace shows it.
    fn or_no_match(self) -> Rewrite<T>;
}

impl<T> OrDecline<T> for Option<T> {
    fn or_decline(self, reason: &'static str) -> Rewrite<T> {
        self.ok_or(Declined::Because(reason.into()))
    }

    fn or_no_match(self) -> Rewrite<T> {
        self.ok_or(Declined::NoMatch)
    }
}
