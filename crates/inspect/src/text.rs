//! A model's names as text that cannot act on a terminal or a page.

use std::borrow::Cow;

/// With control and direction characters spelled out, as `\n` or `\u{202e}`.
pub(crate) fn printable(text: &str) -> Cow<'_, str> {
    let is_plain = |c: char| matches!(c, '\\' | '"' | '\'') || c.escape_debug().len() == 1;
    if text.chars().all(is_plain) {
        return text.into();
    }
    let spell = |c: char| if is_plain(c) { c.to_string() } else { c.escape_debug().to_string() };
    text.chars().map(spell).collect::<String>().into()
}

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
