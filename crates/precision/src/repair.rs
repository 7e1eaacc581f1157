//! Repeats a conversion more carefully until its check passes, and keeps the best result.
//!
//! The caller says what "more carefully" means. For one model it is a search for the nodes that
//! cause the error; for a pipeline of models it is a series of rules that keep ever more in fp32.

use std::fmt;

use graphlathe_check::Comparison;

use crate::report::PrecisionReport;

/// Which result to keep if none reaches the aim, which leaves headroom for inputs that were not
/// tried. One that passes always comes before one that misses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Repair {
    /// The one with the least error.
    LeastError,
    /// The first that is within the tolerance, or else the one with the least error.
    FirstToPass,
}

/// The result of one conversion, with its check.
pub trait Attempt {
    /// How it did.
    fn score(&self) -> Score;
}

/// What a repair needs to know of an attempt.
#[derive(Clone, Copy, Debug)]
pub struct Score {
    /// As a share of the aim.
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
    /// Keeps `first` if it reaches the aim. Otherwise calls `retry`, with the best attempt so far,
    /// until an attempt does or `retry` has no more.
    pub fn run<A: Attempt, E>(
        self,
        first: A,
        mut retry: impl FnMut(&A) -> Option<Result<A, E>>,
    ) -> Result<Repaired<A>, E> {
        let mut best = first;
        let mut advice = None;
        let mut has_improved = false;
        while !best.score().is_reached() || (has_improved && best.score().gains_nothing) {
            let Some(attempt) = retry(&best).transpose()? else { break };
            if self.prefers(attempt.score(), best.score()) {
                best = attempt;
                has_improved = true;
                advice = None;
            } else if attempt.score().gains_nothing && best.score().passed {
                advice = Some(Advice::NothingWouldBeConverted);
            } else if !has_improved {
                advice.get_or_insert(Advice::DidNotHelp);
            }
        }
        Ok(Repaired { best, advice })
    }

    /// Whether a later attempt should replace an earlier one.
    fn prefers(self, later: Score, earlier: Score) -> bool {
        if later.passed != earlier.passed {
            return later.passed;
        }
        if later.passed && later.gains_nothing != earlier.gains_nothing {
            return earlier.gains_nothing;
        }
        let keeps_earlier = self == Repair::FirstToPass && earlier.passed && !later.is_reached();
        later.error <= earlier.error && !keeps_earlier
    }
}

impl Score {
    /// The score of an attempt that converted the models of `reports`. With no check, it passes.
    pub fn new<'a>(
        check: Option<&Comparison>,
        reports: impl IntoIterator<Item = &'a PrecisionReport>,
    ) -> Score {
        Score {
            error: check.map_or(0.0, Comparison::share_of_aim),
            passed: check.is_none_or(Comparison::is_within_tolerance),
            gains_nothing: reports.into_iter().all(PrecisionReport::gains_nothing),
        }
    }

    /// The same for an attempt that is worth keeping whatever it has converted.
    pub fn with_gain(self) -> Score {
        Score { gains_nothing: false, ..self }
    }

    /// Whether every output is within its tolerance.
    pub fn passed(self) -> bool {
        self.passed
    }

    /// Whether it passes with the headroom that is aimed for.
    pub fn is_reached(self) -> bool {
        self.passed && self.error <= 1.0
    }
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Advice::DidNotHelp => "keeping more nodes in fp32 did not help",
            Advice::NothingWouldBeConverted => {
                "the result has little headroom; with more, no matrix product was left to convert"
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Attempt for Score {
        fn score(&self) -> Score {
            *self
        }
    }

    /// The aim is half the tolerance.
    fn with_error(error: f64) -> Score {
        Score { error, passed: error <= 2.0, gains_nothing: false }
    }

    const ALL_FP32: Score = Score { error: 0.0, passed: true, gains_nothing: true };

    /// The error of the attempt that is kept, the advice, and how many attempts were not needed.
    fn repair(repair: Repair, attempts: &[Score]) -> (f64, Option<Advice>, usize) {
        let mut later = attempts[1..].iter().copied().map(Ok::<_, ()>);
        let Repaired { best, advice } = repair.run(attempts[0], |_| later.next()).unwrap();
        (best.error, advice, later.count())
    }

    #[test]
    fn it_stops_at_the_first_attempt_within_the_aim() {
        assert_eq!(repair(Repair::LeastError, &[1.0, 0.1].map(with_error)), (1.0, None, 1));
        let attempts = [6.0, 1.5, 0.8, 0.1].map(with_error);
        assert_eq!(repair(Repair::FirstToPass, &attempts), (0.8, None, 1));
    }

    #[test]
    fn the_kind_of_repair_decides_among_results_that_only_pass() {
        let attempts = [6.0, 1.8, 1.2, 4.0].map(with_error);
        assert_eq!(repair(Repair::LeastError, &attempts).0, 1.2);
        assert_eq!(repair(Repair::FirstToPass, &attempts).0, 1.8);
    }

    #[test]
    fn a_pass_comes_before_a_miss_with_less_error() {
        let misses_by_another_measure = Score { passed: false, ..with_error(1.2) };
        assert_eq!(
            repair(Repair::LeastError, &[with_error(1.8), misses_by_another_measure]).0,
            1.8
        );
    }

    #[test]
    fn the_closest_miss_is_kept() {
        assert_eq!(repair(Repair::FirstToPass, &[6.0, 3.0, 4.0].map(with_error)).0, 3.0);
    }

    #[test]
    fn it_says_when_retrying_did_not_help() {
        let attempts = [1.4, 1.6].map(with_error);
        assert_eq!(repair(Repair::LeastError, &attempts), (1.4, Some(Advice::DidNotHelp), 0));
        assert_eq!(repair(Repair::LeastError, &attempts[..1]).1, None);
    }

    #[test]
    fn a_retry_that_converts_nothing_only_replaces_a_miss() {
        assert_eq!(repair(Repair::LeastError, &[with_error(6.0), ALL_FP32]), (0.0, None, 0));
        let advice = Some(Advice::NothingWouldBeConverted);
        assert_eq!(repair(Repair::LeastError, &[with_error(1.5), ALL_FP32]), (1.5, advice, 0));
        let attempts = [with_error(6.0), ALL_FP32, with_error(1.5)];
        assert_eq!(repair(Repair::FirstToPass, &attempts).0, 1.5);
    }
}
