//! Pipelines as text: `sort,fixpoint(simplify,fuse-layer-norm),convert-opset{to=17}`.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;

use crate::error::Error;

/// How deep `fixpoint` groups may nest.
const MAX_NESTING: usize = 16;

/// Passes in the order in which they run. It prints as text that parses to the same pipeline.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pipeline(pub Vec<Step>);

/// One item of a pipeline.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Run once.
    Pass(Invocation),
    /// Repeated until it changes nothing.
    Fixpoint(Pipeline),
}

/// A pass with its options: `convert-opset{to=17}`.
#[derive(Clone, Debug, PartialEq)]
pub struct Invocation {
    /// It is looked up in the registry only when the pipeline is run.
    pub name: String,
    /// What stands in the braces.
    pub options: Options,
}

/// Keys and values in order. A key may repeat where a pass takes a list.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options(pub Vec<(String, String)>);

impl Pipeline {
    /// Adds a pass at the end.
    pub fn push(&mut self, name: &str, options: Options) {
        self.0.push(Step::Pass(Invocation { name: name.into(), options }));
    }

    /// Adds the steps that `text` spells.
    pub fn append(&mut self, text: &str) -> Result<(), Error> {
        let Pipeline(steps) = text.parse()?;
        self.0.extend(steps);
        Ok(())
    }

    /// The last call of the pass `name`.
    pub fn find(&self, name: &str) -> Option<&Invocation> {
        self.0.iter().rev().find_map(|step| match step {
            Step::Pass(call) if call.name == name => Some(call),
            Step::Pass(_) => None,
            Step::Fixpoint(group) => group.find(name),
        })
    }
}

impl Options {
    /// Adds `key` once for each of `values`.
    pub fn with(mut self, key: &str, values: impl IntoIterator<Item = impl ToString>) -> Options {
        self.0.extend(values.into_iter().map(|value| (key.into(), value.to_string())));
        self
    }

    /// Every value of `key`, in order. Fails if one cannot be parsed.
    pub fn all<T: FromStr<Err: fmt::Display>>(&self, key: &str) -> Result<Vec<T>, Error> {
        let parse = |text: &String| {
            text.parse().map_err(|error| Error::Pipeline(format!("{key}={text}: {error}")))
        };
        self.0.iter().filter(|(name, _)| name == key).map(|(_, text)| parse(text)).collect()
    }

    /// The value of `key`, if it is given. Fails if it is given twice or cannot be parsed.
    pub fn get<T: FromStr<Err: fmt::Display>>(&self, key: &str) -> Result<Option<T>, Error> {
        let mut values = self.all(key)?;
        if values.len() > 1 {
            return Err(Error::Pipeline(format!("the option {key} is given twice")));
        }
        Ok(values.pop())
    }

    /// Like [`Options::get`], but also fails if `key` is not given.
    pub fn required<T: FromStr<Err: fmt::Display>>(&self, key: &str) -> Result<T, Error> {
        self.get(key)?.ok_or_else(|| Error::Pipeline(format!("the option {key} is required")))
    }
}

impl FromStr for Pipeline {
    type Err = Error;

    fn from_str(text: &str) -> Result<Pipeline, Error> {
        let mut parser = Parser { rest: text };
        let pipeline = parser.pipeline(0)?;
        if parser.rest.trim().is_empty() { Ok(pipeline) } else { Err(parser.expected("a comma")) }
    }
}

/// A recursive-descent parser of pipelines.
struct Parser<'a> {
    rest: &'a str,
}

/// Whether `c` may stand in a name, or in a value without quotes.
fn is_plain(c: char) -> bool {
    !c.is_whitespace() && !",{}()=\"".contains(c)
}

impl Parser<'_> {
    fn expected(&self, what: &str) -> Error {
        let place =
            if self.rest.is_empty() { "its end".into() } else { format!("{:?}", self.rest) };
        Error::Pipeline(format!("the pipeline needs {what} at {place}"))
    }

    /// Takes `symbol` if it comes next, and says whether it did.
    fn eat(&mut self, symbol: char) -> bool {
        self.rest = self.rest.trim_start();
        let Some(rest) = self.rest.strip_prefix(symbol) else { return false };
        self.rest = rest;
        true
    }

    fn expect(&mut self, symbol: char) -> Result<(), Error> {
        if self.eat(symbol) { Ok(()) } else { Err(self.expected(&format!("`{symbol}`"))) }
    }

    /// Plain, or in quotes, within which a quote is doubled. Backslashes stay, for patterns.
    fn value(&mut self) -> Result<String, Error> {
        if !self.eat('"') {
            return self.word("a value");
        }
        let mut value = String::new();
        loop {
            let Some((text, rest)) = self.rest.split_once('"') else {
                return Err(self.expected("a closing quote"));
            };
            value.push_str(text);
            let Some(after_doubled_quote) = rest.strip_prefix('"') else {
                self.rest = rest;
                return Ok(value);
            };
            value.push('"');
            self.rest = after_doubled_quote;
        }
    }

    fn word(&mut self, what: &str) -> Result<String, Error> {
        self.rest = self.rest.trim_start();
        let end = self.rest.find(|c| !is_plain(c)).unwrap_or(self.rest.len());
        let (word, rest) = self.rest.split_at(end);
        if word.is_empty() {
            return Err(self.expected(what));
        }
        self.rest = rest;
        Ok(word.into())
    }

    fn pipeline(&mut self, depth: usize) -> Result<Pipeline, Error> {
        let mut steps = vec![self.step(depth)?];
        while self.eat(',') {
            steps.push(self.step(depth)?);
        }
        Ok(Pipeline(steps))
    }

    fn step(&mut self, depth: usize) -> Result<Step, Error> {
        let name = self.word("the name of a pass")?;
        if name == "fixpoint" && depth < MAX_NESTING {
            self.expect('(')?;
            let group = self.pipeline(depth + 1)?;
            self.expect(')')?;
            return Ok(Step::Fixpoint(group));
        }
        Ok(Step::Pass(Invocation { name, options: self.options()? }))
    }

    /// `{key=value,...}`, which may be left out.
    fn options(&mut self) -> Result<Options, Error> {
        let mut options = Options::default();
        if !self.eat('{') {
            return Ok(options);
        }
        while !self.eat('}') {
            let key = self.word("an option or `}`")?;
            self.expect('=')?;
            options.0.push((key, self.value()?));
            self.eat(',');
        }
        Ok(options)
    }
}

impl fmt::Display for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.iter().format(","))
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Step::Pass(call) => call.fmt(f),
            Step::Fixpoint(group) => write!(f, "fixpoint({group})"),
        }
    }
}

impl fmt::Display for Invocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.options.0.is_empty() {
            return f.write_str(&self.name);
        }
        let options = self.options.0.iter().map(|(key, value)| option_text(key, value));
        write!(f, "{}{{{}}}", self.name, options.format(","))
    }
}

fn option_text(key: &str, value: &str) -> String {
    let needs_quotes = value.is_empty() || !value.chars().all(is_plain);
    if needs_quotes {
        format!("{key}=\"{}\"", value.replace('"', "\"\""))
    } else {
        format!("{key}={value}")
    }
}
