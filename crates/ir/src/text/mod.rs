//! The text form of the IR, which `docs/text-ir.md` describes.

mod cursor;
mod header;
mod parse;
mod parse_data;
mod print;

pub use cursor::ParseError;
pub use header::MAGIC;
pub use parse::parse;
pub use print::{Detail, print};
