//! The tokens of the text form.

use std::str::FromStr;

use crate::Name;
use crate::quoting::is_word_char;

/// How deep brackets of any kind may nest; deeper input would overflow the stack.
const MAX_DEPTH: usize = 200;

/// Text is not a model in the text form.
#[derive(Debug, thiserror::Error)]
#[error("line {line}, column {column}: {message}")]
pub struct ParseError {
    /// Counted from 1.
    pub line: usize,
    /// Counted from 1.
    pub column: usize,
    /// What was expected there.
    pub message: String,
}

pub(super) type Parsed<T> = Result<T, ParseError>;

pub(super) struct Cursor<'a> {
    text: &'a str,
    /// Always starts at a token.
    rest: &'a str,
    /// Where the last token that was taken starts.
    last: usize,
    depth: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str) -> Cursor<'a> {
        let mut cursor = Cursor { text, rest: text, last: 0, depth: 0 };
        cursor.advance(0);
        cursor
    }

    fn advance(&mut self, bytes: usize) -> &'a str {
        self.last = self.position();
        let (token, rest) = self.rest.split_at(bytes);
        self.rest = rest.trim_start();
        while self.rest.starts_with("//") {
            self.rest = self.rest.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
        }
        token
    }

    fn position(&self) -> usize {
        self.text.len() - self.rest.len()
    }

    /// An error in what has just been read.
    pub fn error(&self, message: impl Into<String>) -> ParseError {
        self.error_at(self.last, message)
    }

    fn error_at(&self, position: usize, message: impl Into<String>) -> ParseError {
        let before = &self.text[..position];
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        ParseError { line: before.matches('\n').count() + 1, column, message: message.into() }
    }

    pub fn expected(&self, what: &str) -> ParseError {
        let found: String = self.rest.chars().take_while(|c| !c.is_whitespace()).take(20).collect();
        let found = if found.is_empty() { "the end".into() } else { format!("{found:?}") };
        self.error_at(self.position(), format!("expected {what}, found {found}"))
    }

    pub fn at_end(&self) -> bool {
        self.rest.is_empty()
    }

    pub fn at(&self, symbol: &str) -> bool {
        self.rest.starts_with(symbol)
    }

    /// Takes a symbol, or a whole word.
    pub fn eat(&mut self, token: &str) -> bool {
        let found = if token.starts_with(is_word_char) {
            self.peek_word() == token
        } else {
            self.at(token)
        };
        if found {
            self.advance(token.len());
        }
        found
    }

    pub fn expect(&mut self, token: &str) -> Parsed<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    pub fn peek_word(&self) -> &'a str {
        &self.rest[..self.rest.find(|c| !is_word_char(c)).unwrap_or(self.rest.len())]
    }

    /// The number here, with its sign and exponent; `inf` and `NaN` count.
    pub fn peek_number(&self) -> &'a str {
        let mut previous = 'e';
        let end = self.rest.find(|c: char| {
            let signs = matches!(c, '-' | '+') && previous == 'e';
            previous = c;
            !(signs || c == '.' || c.is_ascii_alphanumeric())
        });
        &self.rest[..end.unwrap_or(self.rest.len())]
    }

    pub fn number<T: FromStr>(&mut self) -> Parsed<T> {
        let text = self.peek_number();
        let number = text.parse().map_err(|_| self.expected("a number of the right type"))?;
        self.advance(text.len());
        Ok(number)
    }

    /// A word, or a quoted string that is UTF-8.
    pub fn name(&mut self) -> Parsed<Name> {
        if self.at("\"") {
            let bytes = self.string()?;
            return str::from_utf8(&bytes)
                .map(Name::new)
                .map_err(|_| self.error("a name must be UTF-8"));
        }
        match self.peek_word() {
            "" => Err(self.expected("a name")),
            word => Ok(self.advance(word.len()).into()),
        }
    }

    /// A word that `lookup` knows.
    pub fn keyword<T>(&mut self, what: &str, lookup: impl FnOnce(&str) -> Option<T>) -> Parsed<T> {
        let found = lookup(self.peek_word()).ok_or_else(|| self.expected(what))?;
        self.advance(self.peek_word().len());
        Ok(found)
    }

    pub fn string(&mut self) -> Parsed<Vec<u8>> {
        let mut rest =
            self.rest.strip_prefix('"').ok_or_else(|| self.expected("a string"))?.as_bytes();
        let mut bytes = Vec::new();
        loop {
            let (byte, after) = match rest {
                [] => return Err(self.error("this string does not end")),
                [b'"', after @ ..] => {
                    self.advance(self.rest.len() - after.len());
                    return Ok(bytes);
                }
                [b'\\', byte @ (b'"' | b'\\'), after @ ..] => (*byte, after),
                [b'\\', b'n', after @ ..] => (b'\n', after),
                [b'\\', high, low, after @ ..] => (
                    hex_byte([*high, *low])
                        .ok_or_else(|| self.error("this string has a bad escape"))?,
                    after,
                ),
                [byte, after @ ..] => (*byte, after),
            };
            bytes.push(byte);
            rest = after;
        }
    }

    pub fn hex(&mut self) -> Parsed<Vec<u8>> {
        let digits = self.string()?;
        let (pairs, odd) = digits.as_chunks();
        let bytes: Option<_> = pairs.iter().copied().map(hex_byte).collect();
        match bytes {
            Some(bytes) if odd.is_empty() => Ok(bytes),
            _ => Err(self.error("expected pairs of hex digits")),
        }
    }

    /// Takes an opening bracket. [`Cursor::close`] must follow.
    pub fn open(&mut self, bracket: &str) -> Parsed<()> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(self.error(format!("brackets nest deeper than the limit of {MAX_DEPTH}")));
        }
        self.expect(bracket)
    }

    pub fn close(&mut self, bracket: &str) -> Parsed<()> {
        self.depth -= 1;
        self.expect(bracket)
    }
}

fn hex_byte(digits: [u8; 2]) -> Option<u8> {
    let [high, low] = digits.map(|digit| char::from(digit).to_digit(16));
    Some((high? * 16 + low?) as u8)
}

impl<'a> AsMut<Cursor<'a>> for Cursor<'a> {
    fn as_mut(&mut self) -> &mut Cursor<'a> {
        self
    }
}

/// Items between commas, inside the two characters of `brackets`.
pub(super) fn list<'a, P: AsMut<Cursor<'a>>, T>(
    parser: &mut P,
    brackets: &str,
    mut item: impl FnMut(&mut P) -> Parsed<T>,
) -> Parsed<Vec<T>> {
    let (open, close) = brackets.split_at(1);
    let mut items = Vec::new();
    parser.as_mut().open(open)?;
    while !parser.as_mut().at(close) {
        items.push(item(parser)?);
        if !parser.as_mut().eat(",") {
            break;
        }
    }
    parser.as_mut().close(close)?;
    Ok(items)
}
