//! Repeats a conversion more carefully until its check passes, and keeps the best result.
//!
//! The caller says what "more carefully" means. For one model it is a search for the nodes that
//! cause the error; for a pipeline of models it is a series of rules that keep ever more in fp32.

use std::fmt;

use graphlathe_check::Comparison;

use crate::report::PrecisionReport;

/// When a result is good enough, and which to keep if none is.
#[derive(Clone, Copy, Debug)]
pub struct Repair {
    /// The share of the tolerance that a result should stay under, which leaves headroom for
    /// inputs that were not tried.
    pub aim: f64,
    /// Which result to keep if none reaches the aim.
    pub fallback: Fallback,
}

/// Which result to keep if none reaches the aim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    /// The one with the least error.
    LeastError,
    /// The first that is within the tolerance, or else the one with the least error.
    FirstToPass,
}

/// The result of one conversion, with its check.
pub trait Attempt {
    /// How it did, for a repair with that aim.
    fn score(&self, aim: f64) -> Score;
}

/// What a repair needs to know of an attempt.
#[derive(Clone, Copy, Debug)]
pub struct Score {
    /// The share of the tolerance that is held against the aim.
    error: f64,
    /// Whether every output is within its tolerance.
    passed: bool,
    /// Whether so much stayed fp32 that converting is pointless.
    gains_nothing: bool,
}

/// The end of a repair.
pub struct Repaired<A> {
    /// The attempt to use. It may still miss its tolerance.
    pub best: A,
    /// Why the aim was not reached, where the repair can tell.
    pub advice: Option<Advice>,
}

/// Why a repair did not reach its aim. It displays as a sentence for the user.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    /// No further attempt was better than the first.
    DidNotHelp,
    /// An attempt was dropped, because it converted none of the work that matters.
    NothingWouldBeConverted,
}

impl Repair {
    /// Keeps `first` if it reaches the aim. Otherwise calls `retry` with each of `strategies`, and
    /// with the error of the best attempt so far, until an attempt does.
    pub fn run<A: Attempt, S, E>(
        &self,
        first: A,
        strategies: impl IntoIterator<Item = S>,
        mut retry: impl FnMut(S, f64) -> Result<A, E>,
    ) -> Result<Repaired<A>, E> {
        let mut best_score = first.score(self.aim);
        let mut best = first;
        if self.is_reached(best_score) {
            return Ok(Repaired { best, advice: None });
        }
        let mut has_retried = false;
        let mut has_improved = false;
        let mut has_dropped = false;
        for strategy in strategies {
            let attempt = retry(strategy, best_score.error)?;
            let score = attempt.score(self.aim);
            has_retried = true;
            if score.gains_nothing {
                has_dropped = true;
            } else if self.is_reached(score) {
                return Ok(Repaired { best: attempt, advice: None });
            } else if self.prefers(score, best_score) {
                best = attempt;
                best_score = score;
                has_improved = true;
            }
        }
        let advice = if has_dropped {
            Some(Advice::NothingWouldBeConverted)
        } else if has_retried && !has_improved {
            Some(Advice::DidNotHelp)
        } else {
            None
        };
        Ok(Repaired { best, advice })
    }

    fn is_reached(&self, score: Score) -> bool {
        score.passed && score.error <= self.aim
    }

    /// Whether a later attempt should replace an earlier one, when neither reaches the aim.
    fn prefers(&self, later: Score, earlier: Score) -> bool {
        let has_less_error = later.error < earlier.error;
        match self.fallback {
            Fallback::LeastError => has_less_error,
            Fallback::FirstToPass => !earlier.passed && (later.passed || has_less_error),
        }
    }
}

impl Score {
    /// The score of an attempt that converted the models of `reports`. With no check, it passes.
    pub fn new<'a>(
        check: Option<&Comparison>,
        reports: impl IntoIterator<Item = &'a PrecisionReport>,
        aim: f64,
    ) -> Score {
        Score {
            error: check.map_or(0.0, |check| check.share_of_tolerance(aim)),
            passed: check.is_none_or(Comparison::passed),
            gains_nothing: reports.into_iter().all(PrecisionReport::gains_nothing),
        }
    }
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Advice::DidNotHelp => "keeping more nodes in fp32 did not help",
            Advice::NothingWouldBeConverted => {
                "to do better, every matrix product and convolution would have to stay fp32"
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Attempt for Score {
        fn score(&self, _: f64) -> Score {
            *self
        }
    }

    fn with_error(error: f64) -> Score {
        Score { error, passed: error <= 1.0, gains_nothing: false }
    }

    /// Repairs towards half the tolerance, and gives the errors that each retry was told as well.
    fn repair(fallback: Fallback, attempts: &[Score]) -> (Repaired<Score>, Vec<f64>) {
        let mut told = Vec::new();
        let retry = |attempt: &Score, error| {
            told.push(error);
            Ok::<_, ()>(*attempt)
        };
        let repaired = Repair { aim: 0.5, fallback }.run(attempts[0], &attempts[1..], retry);
        (repaired.unwrap(), told)
    }

    #[test]
    fn a_result_within_the_aim_is_not_retried() {
        let (repaired, told) = repair(Fallback::LeastError, &[0.5, 0.1].map(with_error));
        assert_eq!((repaired.best.error, repaired.advice), (0.5, None));
        assert!(told.is_empty());
    }

    #[test]
    fn it_stops_at_the_first_attempt_within_the_aim() {
        let (repaired, told) = repair(Fallback::FirstToPass, &[3.0, 2.0, 0.4, 0.1].map(with_error));
        assert_eq!((repaired.best.error, repaired.advice), (0.4, None));
        assert_eq!(told, [3.0, 2.0]);
    }

    #[test]
    fn the_fallback_decides_among_results_that_only_pass() {
        let attempts = [3.0, 0.9, 0.6, 2.0].map(with_error);
        assert_eq!(repair(Fallback::LeastError, &attempts).0.best.error, 0.6);
        assert_eq!(repair(Fallback::FirstToPass, &attempts).0.best.error, 0.9);
    }

    #[test]
    fn the_closest_miss_is_kept() {
        let attempts = [3.0, 1.5, 2.0].map(with_error);
        assert_eq!(repair(Fallback::FirstToPass, &attempts).0.best.error, 1.5);
    }

    #[test]
    fn it_says_when_retrying_did_not_help() {
        let (repaired, _) = repair(Fallback::LeastError, &[0.7, 0.8].map(with_error));
        assert_eq!((repaired.best.error, repaired.advice), (0.7, Some(Advice::DidNotHelp)));
        let (never_retried, _) = repair(Fallback::LeastError, &[with_error(0.7)]);
        assert_eq!(never_retried.advice, None);
    }

    #[test]
    fn a_retry_that_converts_nothing_is_dropped() {
        let all_fp32 = Score { gains_nothing: true, ..with_error(0.0) };
        let (repaired, _) = repair(Fallback::LeastError, &[with_error(3.0), all_fp32]);
        assert_eq!(repaired.best.error, 3.0);
        assert_eq!(repaired.advice, Some(Advice::NothingWouldBeConverted));
    }
}
