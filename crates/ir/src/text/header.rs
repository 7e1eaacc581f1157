//! The first line of a file in the text form.

/// The first word of a file; the format's version follows.
pub const MAGIC: &str = "graphlathe";
/// The version that is printed, and the newest that is parsed.
pub(super) const VERSION: i64 = 1;
