//! Why an exact pass refuses a model.

use graphlathe_rewrite::Remedy;

/// What was asked for cannot be done with this model.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {}

impl Refusal {
    /// What the user could change.
    pub fn remedy(&self) -> Option<Remedy> {
        None
    }
}

impl From<Refusal> for graphlathe_rewrite::Error {
    fn from(error: Refusal) -> graphlathe_rewrite::Error {
        graphlathe_rewrite::Error::of_pass(error)
    }
}
