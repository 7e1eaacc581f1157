//! The names of declared dimensions that spell arithmetic, such as `past + sequence`.

use std::iter::Peekable;

use super::expression::Dim;

/// Longer names are not read, which also limits how deep brackets nest.
const MAX_LENGTH: usize = 200;

impl Dim {
    /// A declared dimension whose name spells sums, products or quotients, as that expression in
    /// other names. Any other is returned as it is.
    ///
    /// No runtime enforces such a name, so it tells what the exporter expects and proves nothing.
    pub fn read_label(&self) -> Dim {
        let Some(label) = self.as_symbol().filter(|label| label.len() <= MAX_LENGTH) else {
            return self.clone();
        };
        let mut tokens = tokens(label).into_iter().peekable();
        match sum(&mut tokens) {
            Some(size @ Dim::Expr(_)) if tokens.peek().is_none() => size,
            _ => self.clone(),
        }
    }
}

type Tokens<'a> = Peekable<std::vec::IntoIter<&'a str>>;

fn is_name_char(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '.')
}

fn tokens(mut text: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        let length = match first {
            _ if is_name_char(first) => text.find(|c| !is_name_char(c)).unwrap_or(text.len()),
            '/' if text.starts_with("//") => 2,
            _ => first.len_utf8(),
        };
        let (token, rest) = text.split_at(length);
        tokens.push(token);
        text = rest.trim_start();
    }
    tokens
}

fn sum(tokens: &mut Tokens<'_>) -> Option<Dim> {
    let mut total = product(tokens)?;
    while let Some(sign) = tokens.next_if(|token| matches!(*token, "+" | "-")) {
        let term = product(tokens)?;
        total = if sign == "+" { total + term } else { total - term };
    }
    Some(total)
}

fn product(tokens: &mut Tokens<'_>) -> Option<Dim> {
    let mut total = factor(tokens)?;
    while let Some(operator) = tokens.next_if(|token| matches!(*token, "*" | "/" | "//")) {
        let operand = factor(tokens)?;
        total = if operator == "*" { total * operand } else { total.floor_div(operand) };
    }
    Some(total)
}

fn factor(tokens: &mut Tokens<'_>) -> Option<Dim> {
    // Division rounds down here anyway.
    tokens.next_if_eq(&"floor");
    match tokens.next()? {
        "(" => {
            let inner = sum(tokens)?;
            tokens.next_if_eq(&")")?;
            Some(inner)
        }
        word if word.starts_with(|c: char| c.is_ascii_digit()) => word.parse().ok().map(Dim::Fixed),
        word if word.starts_with(is_name_char) => Some(Dim::symbol(word)),
        _ => None,
    }
}
