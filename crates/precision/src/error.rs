//! Why a model cannot be converted.

use graphlathe_rewrite::Remedy;

/// Why a model cannot be converted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {}

impl Error {
    /// What the user could change.
    pub fn remedy(&self) -> Option<Remedy> {
        None
    }
}

impl From<Error> for graphlathe_rewrite::Error {
    fn from(error: Error) -> graphlathe_rewrite::Error {
        graphlathe_rewrite::Error::of_pass(error)
    }
}
