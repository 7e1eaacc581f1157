//! Names and sizes for people to read. A name can then act on neither a terminal nor a page.

use std::fmt;

pub use graphlathe_ir::printable;

/// For the text or an attribute of HTML and SVG.
pub(crate) fn markup(text: &str) -> String {
    html_escape::encode_quoted_attribute(&printable(text)).into_owned()
}

/// At most `most` characters. The end is kept, since that is where an exporter's names differ.
pub(crate) fn shortened(text: &str, most: usize) -> String {
    let text = printable(text);
    match text.chars().count() {
        count if count <= most => text.into_owned(),
        count => std::iter::once('…').chain(text.chars().skip(count + 1 - most)).collect(),
    }
}

/// A number of bytes with a unit.
pub struct ByteCount(pub u64);

impl fmt::Display for ByteCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")]
            .into_iter()
            .find(|(scale, _)| self.0 as f64 >= *scale);
        f.pad(&unit.map_or(format!("{} B", self.0), |(scale, unit)| {
            format!("{:.1} {unit}", self.0 as f64 / scale)
        }))
    }
}
