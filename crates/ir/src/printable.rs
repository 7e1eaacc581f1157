//! A model's text, made safe for a terminal.

use std::borrow::Cow;

/// With control and direction characters spelled out, as `\n` or `\u{202e}`.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_plain = |c: char| matches!(c, '\\' | '"' | '\'') || c.escape_debug().len() == 1;
    if text.chars().all(is_plain) {
        return text.into();
    }
    let spell = |c: char| if is_plain(c) { c.to_string() } else { c.escape_debug().to_string() };
    text.chars().map(spell).collect::<String>().into()
}
