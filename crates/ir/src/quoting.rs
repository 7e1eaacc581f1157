//! How the text form spells names and strings. Types and dimensions are displayed the same way.

use std::fmt::{self, Write};

/// Whether `c` may stand in a name without quotes.
pub(crate) fn is_word_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '.' | '/')
}

/// A name, in quotes only if it needs them.
pub(crate) struct Word<'a>(pub &'a str);

/// Bytes in quotes. What is not printable UTF-8 is escaped, so the result is safe on a terminal.
pub(crate) struct Quoted<'a>(pub &'a [u8]);

impl fmt::Display for Word<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let starts_well = self.0.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
        if starts_well && self.0.chars().all(is_word_char) {
            f.write_str(self.0)
        } else {
            Quoted(self.0.as_bytes()).fmt(f)
        }
    }
}

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let escape = |f: &mut fmt::Formatter<'_>, bytes: &[u8]| {
            for b in bytes {
                write!(f, "\\{b:02x}")?;
            }
            Ok(())
        };
        f.write_char('"')?;
        for chunk in self.0.utf8_chunks() {
            for c in chunk.valid().chars() {
                match c {
                    '"' | '\\' => write!(f, "\\{c}")?,
                    '\n' => f.write_str("\\n")?,
                    _ if c == '\'' || c.escape_debug().len() == 1 => f.write_char(c)?,
                    _ => escape(f, c.encode_utf8(&mut [0; 4]).as_bytes())?,
                }
            }
            escape(f, chunk.invalid())?;
        }
        f.write_char('"')
    }
}
