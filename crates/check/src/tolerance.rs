//! How large an error the user accepts.

use std::fmt;
use std::str::FromStr;

use graphlathe_ir::Name;

/// The largest error that each output may have.
#[derive(Clone, Debug, PartialEq)]
pub struct Tolerances {
    /// How many times the tolerance the error may be once each row's mean is removed.
    pub centred_slack: f64,
    /// For the outputs that have none of their own.
    pub default: f64,
    /// If an output is named twice, the later entry counts.
    pub by_output: Vec<(Name, f64)>,
}

/// `0.01` for all outputs, or `NAME=0.01` for one.
#[derive(Clone, Debug, PartialEq)]
pub struct Tolerance {
    /// `None` for all outputs.
    pub output: Option<Name>,
    /// The largest [`OutputError::error`](crate::OutputError::error) that passes.
    pub limit: f64,
}

impl Tolerances {
    /// `default` holds unless one of `given` is for all outputs.
    pub fn new(default: f64, given: &[Tolerance]) -> Tolerances {
        let mut tolerances = Tolerances { centred_slack: 1.0, default, by_output: Vec::new() };
        for Tolerance { output, limit } in given {
            match output {
                Some(name) => tolerances.by_output.push((name.clone(), *limit)),
                None => tolerances.default = *limit,
            }
        }
        tolerances
    }

    pub(crate) fn of_output(&self, output: &Name) -> f64 {
        match self.by_output.iter().rfind(|(name, _)| name == output) {
            Some((_, limit)) => *limit,
            None => self.default,
        }
    }
}

impl FromStr for Tolerance {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Tolerance, &'static str> {
        let (output, number) = match text.rsplit_once('=') {
            Some((name, number)) => (Some(name.into()), number),
            None => (None, text),
        };
        match number.parse::<f64>() {
            Ok(limit) if limit >= 0.0 && limit.is_finite() => Ok(Tolerance { output, limit }),
            _ => Err("expected a number from 0 up, or OUTPUT=NUMBER"),
        }
    }
}

impl fmt::Display for Tolerance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = &self.output {
            write!(f, "{name}=")?;
        }
        self.limit.fmt(f)
    }
}
