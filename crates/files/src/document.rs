//! A document as YAML or JSON, in ASCII, with each list of scalars on one line.
//!
//! PyYAML reads YAML 1.1, where `1e-5` is text and `off` is a truth value. Writers of YAML 1.2
//! produce both, so scalars are spelled here in the forms on which the versions agree.

use std::io::{self, Write};

use yaml_serde::{Number, Value};

/// The notation of a document.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    /// Keys must be strings, and numbers finite.
    Json,
    /// YAML that means the same in versions 1.1 and 1.2.
    Yaml,
}

const RESERVED: [&str; 7] = ["false", "no", "null", "off", "on", "true", "yes"];

/// Writes `document`, and ends the last line.
pub fn write_text(document: &Value, syntax: Syntax, out: &mut impl Write) -> io::Result<()> {
    match syntax {
        Syntax::Json => json(document, 0, out)?,
        Syntax::Yaml => yaml(document, 0, out)?,
    }
    writeln!(out)
}

/// The keys and values of a collection that takes several lines.
fn spread(value: &Value) -> Option<Vec<(Option<&Value>, &Value)>> {
    match value {
        Value::Mapping(entries) if !entries.is_empty() => {
            Some(entries.iter().map(|(key, value)| (Some(key), value)).collect())
        }
        Value::Sequence(items) if items.iter().any(|x| x.is_mapping() || x.is_sequence()) => {
            Some(items.iter().map(|item| (None, item)).collect())
        }
        _ => None,
    }
}

fn json(value: &Value, indent: usize, out: &mut impl Write) -> io::Result<()> {
    let Some(entries) = spread(value) else {
        return write!(out, "{}", inline(value, Syntax::Json));
    };
    let (mut before, close) = if value.is_mapping() { ('{', '}') } else { ('[', ']') };
    for (key, item) in entries {
        write!(out, "{before}\n{:1$}", "", indent + 2)?;
        if let Some(key) = key {
            write!(out, "{}: ", inline(key, Syntax::Json))?;
        }
        json(item, indent + 2, out)?;
        before = ',';
    }
    write!(out, "\n{:indent$}{close}", "")
}

/// The first line has been indented already.
fn yaml(value: &Value, indent: usize, out: &mut impl Write) -> io::Result<()> {
    let Some(entries) = spread(value) else {
        return write!(out, "{}", inline(value, Syntax::Yaml));
    };
    for (index, (key, item)) in entries.into_iter().enumerate() {
        if index > 0 {
            write!(out, "\n{:indent$}", "")?;
        }
        match key.map(|key| inline(key, Syntax::Yaml)) {
            None => write!(out, "- ")?,
            Some(key) if spread(item).is_some() => write!(out, "{key}:\n{:1$}", "", indent + 2)?,
            Some(key) => write!(out, "{key}: ")?,
        }
        yaml(item, indent + 2, out)?;
    }
    Ok(())
}

fn inline(value: &Value, syntax: Syntax) -> String {
    let part = |value| inline(value, syntax);
    match value {
        Value::Null => "null".into(),
        Value::Bool(truth) => truth.to_string(),
        Value::Number(number) => spell_number(number),
        Value::String(text) if syntax == Syntax::Yaml && is_plain(text) => text.clone(),
        Value::String(text) => quoted(text, syntax),
        Value::Sequence(items) => {
            format!("[{}]", items.iter().map(part).collect::<Vec<_>>().join(", "))
        }
        Value::Mapping(entries) => {
            let entries =
                entries.iter().map(|(key, item)| format!("{}: {}", part(key), part(item)));
            format!("{{{}}}", entries.collect::<Vec<_>>().join(", "))
        }
        Value::Tagged(tagged) => format!("{} {}", tagged.tag, part(&tagged.value)),
    }
}

/// An exponent needs a point before it, and a sign.
fn spell_number(number: &Number) -> String {
    let text = number.to_string();
    let Some((digits, exponent)) = text.split_once('e') else { return text };
    let point = if digits.contains('.') { "" } else { ".0" };
    let sign = if exponent.starts_with(['-', '+']) { "" } else { "+" };
    format!("{digits}{point}e{sign}{exponent}")
}

fn is_plain(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && !text.ends_with(' ')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_./- ".contains(c))
        && !RESERVED.iter().any(|word| word.eq_ignore_ascii_case(text))
}

/// Python opens text files in the locale's encoding, so only ASCII is safe.
fn quoted(text: &str, syntax: Syntax) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        ' '..='~' => c.to_string(),
        '\u{10000}'.. if syntax == Syntax::Yaml => format!("\\U{:08x}", u32::from(c)),
        _ => c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(source: &str, syntax: Syntax) -> String {
        let mut out = Vec::new();
        write_text(&yaml_serde::from_str(source).unwrap(), syntax, &mut out).unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn scalars_mean_the_same_in_both_versions_of_yaml() {
        assert_eq!(
            rewritten("[1e-7, 2.5e30, 'off', '1_000', '12:30', a b, é😀, -.inf]", Syntax::Yaml),
            "[1.0e-7, 2.5e+30, \"off\", \"1_000\", \"12:30\", a b, \"\\u00e9\\U0001f600\", -.inf]\n"
        );
    }

    #[test]
    fn nested_documents_come_back_equal() {
        let source = "{a: [[1, 2], [], [{b: {}, c: [[x]]}]], 'd: e': {f: null, g: \"\\\"\\n\"}}";
        let parse = |text: &str| yaml_serde::from_str::<Value>(text).unwrap();
        for syntax in [Syntax::Json, Syntax::Yaml] {
            assert_eq!(parse(&rewritten(source, syntax)), parse(source));
        }
    }
}
