//! How large an error the user accepts.

use std::fmt;
use std::str::FromStr;

use graphlathe_ir::{Name, Tensor};
use regex::Regex;

use crate::error::Error;

/// What stands for the limit of an output that is not to be compared.
const IGNORE: &str = "ignore";
/// A quantized result is fitted to real inputs and uses its whole tolerance on them. On derived
/// ones it must not break, as it would by clipping, but may have this many times the error.
const QUANTIZED_SLACK: f64 = 2.0;

/// The largest error that each output may have.
#[derive(Clone, Debug, PartialEq)]
pub struct Tolerances {
    /// For the outputs that are given none.
    pub default: f64,
    /// One for an output comes before one for all. Of two that are alike in that, the later counts.
    pub given: Vec<Tolerance>,
    /// The share of the tolerance that the plain error should stay under on the samples, which leaves
    /// headroom for inputs that were not tried.
    pub aim: f64,
    /// How many times the tolerance the error may be once each row's mean is removed.
    pub centred_slack: f64,
    /// Whether the result has another precision. It may then differ at padded positions, and by as
    /// much as a quantized original's own rounding.
    pub is_lossy: bool,
    /// Whether it is quantized. The aim then holds for every measure.
    pub quantized: Option<Quantized>,
    /// How many times the tolerance any error may be.
    pub slack: f64,
}

/// How a result's activations are quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantized {
    /// So that its error falls with the level of its inputs, or not at all.
    AtAnyLevel,
    /// So that its noise stays when its inputs get quieter. It is held against the outputs' usual size.
    WithFixedScales,
}

/// `0.01` for all outputs, `PATTERN=0.01` for some, or `PATTERN=ignore`.
#[derive(Clone, Debug, PartialEq)]
pub struct Tolerance {
    /// An output's name, or else a regular expression for whole names; `None` for all outputs.
    pub output: Option<Name>,
    /// The largest [`OutputError::error`](crate::OutputError::error) that passes. If it is infinite,
    /// the output is not compared.
    pub limit: f64,
}

/// A caller's own measure of error, such as one minus the overlap of boxes.
pub trait Metric: Send + Sync {
    /// The error of one output on one batch, which is held against that output's tolerance. The two
    /// tensors may differ in shape. `Ok(None)` leaves the output to the built-in measures.
    fn error(&self, output: &str, wanted: &Tensor, got: &Tensor) -> Result<Option<f64>, String>;
}

impl<F: Fn(&str, &Tensor, &Tensor) -> Option<f64> + Send + Sync> Metric for F {
    fn error(&self, output: &str, wanted: &Tensor, got: &Tensor) -> Result<Option<f64>, String> {
        Ok(self(output, wanted, got))
    }
}

impl Tolerances {
    /// For a result of the same precision, with no headroom.
    pub fn new(default: f64, given: &[Tolerance]) -> Tolerances {
        let given = given.to_vec();
        Tolerances {
            default,
            given,
            aim: 1.0,
            centred_slack: 1.0,
            is_lossy: false,
            quantized: None,
            slack: 1.0,
        }
    }

    /// The tolerance of the outputs that have none of their own.
    pub fn for_all(&self) -> f64 {
        self.given_for_all().unwrap_or(self.default)
    }

    fn given_for_all(&self) -> Option<f64> {
        self.given.iter().rfind(|given| given.output.is_none()).map(|given| given.limit)
    }

    /// The same for inputs that are harder than real ones, and so have the headroom in them.
    pub fn without_headroom(&self) -> Tolerances {
        Tolerances { aim: 1.0, centred_slack: self.centred_slack / self.aim, ..self.clone() }
    }

    /// The same for inputs that are derived from the samples.
    pub(crate) fn for_derived_inputs(&self) -> Tolerances {
        match self.quantized {
            Some(_) => Tolerances { aim: 1.0, slack: QUANTIZED_SLACK, ..self.clone() },
            None => self.without_headroom(),
        }
    }

    /// The limit that was given for each of `outputs`, if any was. Unless some outputs `may_be_missing`,
    /// a pattern that matches none is an error.
    pub(crate) fn given_for(
        &self,
        outputs: &[Name],
        may_be_missing: bool,
    ) -> Result<Vec<Option<f64>>, Error> {
        let mut limits = vec![self.given_for_all(); outputs.len()];
        for Tolerance { output, limit } in &self.given {
            let Some(text) = output else { continue };
            let pattern =
                if outputs.contains(text) { regex::escape(text) } else { text.to_string() };
            let pattern = Regex::new(&format!("^(?:{pattern})$")).ok();
            let mut is_used = false;
            for (name, own) in outputs.iter().zip(&mut limits) {
                if pattern.as_ref().is_some_and(|pattern| pattern.is_match(name)) {
                    *own = Some(*limit);
                    is_used = true;
                }
            }
            if !is_used && !may_be_missing {
                return Err(Error::UnknownOutput { name: text.clone(), outputs: outputs.to_vec() });
            }
        }
        Ok(limits)
    }
}

impl FromStr for Tolerance {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Tolerance, &'static str> {
        let (output, number) = match text.rsplit_once('=') {
            Some((name, number)) => (Some(name.into()), number),
            None => (None, text),
        };
        if output.is_some() && number == IGNORE {
            return Ok(Tolerance { output, limit: f64::INFINITY });
        }
        match number.parse::<f64>() {
            Ok(limit) if limit >= 0.0 && limit.is_finite() => Ok(Tolerance { output, limit }),
            _ => Err("expected a number from 0 up, OUTPUT=NUMBER or OUTPUT=ignore"),
        }
    }
}

impl fmt::Display for Tolerance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = &self.output {
            write!(f, "{name}=")?;
        }
        if self.limit.is_finite() { self.limit.fmt(f) } else { f.write_str(IGNORE) }
    }
}
