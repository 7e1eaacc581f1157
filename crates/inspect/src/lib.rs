//! Comparisons, statistics and pictures of models. Nothing here opens a file or links a runtime.
//!
//! A model's names are untrusted. Whatever is written here shows them as text, be it for a
//! terminal, a page, a picture or a spreadsheet.

mod category;
pub mod diff;
pub mod drawing;
mod error;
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
pub use error::{CutError, Error, LightenError, SideBySideError, TableError};
pub use matching::Evidence;
pub use pattern::Pattern;
pub use text::{ByteCount, printable};
