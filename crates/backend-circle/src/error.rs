//! Why a model cannot be written.

/// A part of the model that Circle cannot hold.
#[derive(Debug, thiserror::Error)]
#[error("{subject} cannot be written as Circle: {reason}")]
pub struct Error {
    pub(crate) subject: String,
    pub(crate) reason: String,
}
