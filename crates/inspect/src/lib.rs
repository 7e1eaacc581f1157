//! Comparisons, statistics and pictures of models. Nothing here opens a file or links a runtime.
//!
//! A model's names are untrusted. Whatever is written here shows them as text, be it for a
//! terminal, a page, a picture or a spreadsheet.

mod category;
pub mod diff;
pub mod drawing;
pub mod extract;
pub mod find;
pub mod html;
pub mod interface;
pub mod lighten;
mod matching;
mod pattern;
pub mod picture;
pub mod sbs;
pub mod stats;
pub mod table;
mod text;

pub use category::Category;
pub use matching::Evidence;
pub use pattern::Pattern;
pub use text::{ByteCount, printable};

/// Why a question about a model has no answer.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// What was asked for cannot be done with this model or this table.
    #[error("{0}")]
    Refused(String),
    /// The model is invalid, or cannot be run.
    #[error(transparent)]
    Model(#[from] graphlathe_rewrite::Error),
    /// The models could not be run.
    #[error(transparent)]
    Check(#[from] graphlathe_check::Error),
}
