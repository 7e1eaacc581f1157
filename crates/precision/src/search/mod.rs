//! Chooses a cheap form for each unit within a tolerance, in few runs of the model.
//!
//! The search knows only what [`Choices`] tells it: costs, and errors that it has measured. It
//! works in rounds. The first tries the cheapest form of every unit, and rejects it for those that
//! cause most of the error for what they save. Each further round tries the next cheapest form of
//! the units that are left, within the error that is left. What no round accepts stays exact.
//!
//! Rounding errors are roughly independent, so their squares add up. A round therefore cuts its
//! units into segments, and measures a segment's part of the squared error by converting nothing
//! else. The segments that would have to be rejected are halved again and again, so that the halves
//! with little error can be accepted. Where errors do not add, as when a label flips, those parts
//! mislead. So a selection counts only once a run has confirmed it, and the runs that are left go
//! to adding rejected units again.
//!
//! A conversion that can estimate the error of each form needs no rounds, and uses the [`Ladder`].

mod choices;
mod ladder;
mod segment;

use graphlathe_rewrite::Error;
use itertools::Itertools;

pub(crate) use choices::{Candidate, Candidates, Choices};
pub(crate) use ladder::Ladder;
use segment::{Segment, Trial, halves, rank, saving};

/// The share of a round's runs that may go to locating the error.
const LOCATING_SHARE: f64 = 0.5;
/// The share of the runs that a round leaves for later ones, if there are any.
const LATER_SHARE: f64 = 0.25;
/// If the first half has less than this share of a segment's squared error, the second is taken to
/// have the rest. Above it, the difference would be mostly noise, and the second is measured too.
const MAX_SUBTRACTED_SHARE: f64 = 0.75;
/// The share of the squared error that a round plans to use, since the parts are estimates.
const MARGIN: f64 = 0.8;
/// Units that save less together are not worth another run.
const MIN_SAVING: f64 = 0.02;

/// A form for each unit of `choices`, such that the error is at most 1, or else all are exact.
///
/// `cheapest_error` is the error with the cheapest form of every unit, if the caller knows it. The
/// search takes about `runs` runs at most.
pub(crate) fn search<C: Choices>(
    choices: &mut C,
    cheapest_error: Option<f64>,
    runs: usize,
) -> Result<Vec<C::Form>, Error> {
    let candidates = choices.candidates();
    let exact = candidates.iter().map(|unit| unit.exact.form).collect_vec();
    let mut search =
        Search { choices, exact, accepted: Vec::new(), accepted_error: 0.0, runs_left: runs };
    for round in 0.. {
        let trials = search.trials(&candidates, round);
        if trials.is_empty() {
            break;
        }
        let error = match cheapest_error {
            Some(error) if round == 0 => error,
            _ => search.measure_added(&trials)?,
        };
        let has_later_round = candidates.iter().any(|unit| unit.lossy.len() > round + 1);
        let spared =
            if has_later_round { (LATER_SHARE * search.runs_left as f64) as usize } else { 0 };
        search.runs_left -= spared;
        search.run_round(&trials, error)?;
        search.runs_left += spared;
    }
    Ok(search.forms(&search.accepted))
}

struct Search<'a, C: Choices> {
    choices: &'a mut C,
    /// The exact form of each unit.
    exact: Vec<C::Form>,
    /// The lossy forms that earlier rounds have chosen.
    accepted: Vec<Trial<C::Form>>,
    /// The error that those have together.
    accepted_error: f64,
    runs_left: usize,
}

impl<C: Choices> Search<'_, C> {
    /// The form that `round` tries for each unit that is still exact and has one left.
    fn trials(&self, candidates: &[Candidates<C::Form>], round: usize) -> Vec<Trial<C::Form>> {
        let mut is_decided = vec![false; candidates.len()];
        for trial in &self.accepted {
            is_decided[trial.unit] = true;
        }
        let mut trials = Vec::new();
        for (unit, Candidates { exact, lossy }) in candidates.iter().enumerate() {
            if !is_decided[unit]
                && let Some(&Candidate { form, cost }) = lossy.get(round)
            {
                trials.push(Trial { unit, form, saving: exact.cost - cost });
            }
        }
        trials
    }

    /// Accepts as many of `trials` as the aim allows. `error` is what accepting all would give.
    fn run_round(&mut self, trials: &[Trial<C::Form>], error: f64) -> Result<(), Error> {
        if error <= 1.0 {
            self.accept(trials, error);
            return Ok(());
        }
        let spent = self.accepted_error.powi(2);
        let budget = MARGIN * (1.0 - spent);
        let all = Segment { trials, squared_error: error.powi(2) - spent, is_measured: true };
        let mut segments = self.locate_error(all, budget)?;
        let rejected = self.select(&mut segments, budget)?;
        self.retry_rejected(&segments[..rejected])
    }

    fn accept(&mut self, trials: &[Trial<C::Form>], error: f64) {
        self.accepted.extend(trials);
        self.accepted_error = error;
    }

    /// Cuts `all` into segments, which are shortest where the error is.
    fn locate_error<'t>(
        &mut self,
        all: Segment<'t, C::Form>,
        budget: f64,
    ) -> Result<Vec<Segment<'t, C::Form>>, Error> {
        let mut segments = vec![all];
        let spared = ((1.0 - LOCATING_SHARE) * self.runs_left as f64) as usize;
        while self.runs_left > spared {
            let rejected = rank(&mut segments, budget);
            let divisible = (0..rejected).filter(|&index| {
                segments[index].trials.len() > 1 && segments[index].saving() >= MIN_SAVING
            });
            let largest =
                divisible.max_by(|&a, &b| segments[a].saving().total_cmp(&segments[b].saving()));
            let Some(largest) = largest else { break };

            let whole = segments.swap_remove(largest);
            let [first, second] = halves(whole.trials);
            let first_part = self.measure_alone(first)?.powi(2);
            let is_measured = first_part >= MAX_SUBTRACTED_SHARE * whole.squared_error;
            let second_part = if is_measured {
                self.measure_alone(second)?.powi(2)
            } else {
                whole.squared_error - first_part
            };
            segments.push(Segment { trials: first, squared_error: first_part, is_measured: true });
            segments.push(Segment { trials: second, squared_error: second_part, is_measured });
        }
        Ok(segments)
    }

    /// Rejects ever more of the worst segments, until a run shows that the others are within the
    /// aim, and accepts those. Returns how many are rejected, which now come first.
    fn select(
        &mut self,
        segments: &mut [Segment<'_, C::Form>],
        budget: f64,
    ) -> Result<usize, Error> {
        let mut count = 0;
        for misses in 0.. {
            let by_estimate = rank(segments, budget / 2f64.powi(misses));
            count = by_estimate.max(count + (count / 2).max(1));
            if count >= segments.len() {
                break;
            }
            let kept = segments[count..].iter().flat_map(|kept| kept.trials).copied().collect_vec();
            let error = self.measure_added(&kept)?;
            if error <= 1.0 {
                self.accept(&kept, error);
                return Ok(count);
            }
        }
        Ok(segments.len())
    }

    /// The parts of the error are estimates, and a rejected segment may owe its part to a few units.
    /// A unit that saves much is no likelier to be one of those than any other. So the rejected units
    /// are tried again in the order of their savings, in halves that are halved again if they fail.
    fn retry_rejected(&mut self, rejected: &[Segment<'_, C::Form>]) -> Result<(), Error> {
        let room = 1.0 - self.accepted_error.powi(2);
        let is_hopeless = |segment: &&Segment<'_, C::Form>| {
            segment.trials.len() == 1 && segment.is_measured && segment.squared_error > room
        };
        let hopeful = rejected.iter().filter(|segment| !is_hopeless(segment));
        let mut trials = hopeful.flat_map(|segment| segment.trials).copied().collect_vec();
        trials.sort_by(|a, b| b.saving.total_cmp(&a.saving));

        let mut pending =
            if trials.len() > 1 { halves(&trials).to_vec() } else { vec![&trials[..]] };
        while self.runs_left > 0 {
            pending.retain(|part| saving(part) >= MIN_SAVING);
            let worth = |part: &[Trial<C::Form>]| saving(part) / (part.len() as f64).sqrt();
            let best = pending.iter().position_max_by(|a, b| worth(a).total_cmp(&worth(b)));
            let Some(part) = best.map(|best| pending.swap_remove(best)) else { break };
            let error = self.measure_added(part)?;
            if error.powi(2) <= MARGIN.max(self.accepted_error.powi(2)) {
                self.accept(part, error);
            } else if part.len() > 1 {
                pending.extend(halves(part));
            }
        }
        Ok(())
    }

    /// The error of `trials` with all other units exact.
    fn measure_alone(&mut self, trials: &[Trial<C::Form>]) -> Result<f64, Error> {
        self.runs_left = self.runs_left.saturating_sub(1);
        self.choices.measure(&self.forms(trials))
    }

    /// The error of `trials` together with what has been accepted.
    fn measure_added(&mut self, trials: &[Trial<C::Form>]) -> Result<f64, Error> {
        self.measure_alone(&[&self.accepted, trials].concat())
    }

    /// For each unit, its form in `trials`, or else its exact one.
    fn forms(&self, trials: &[Trial<C::Form>]) -> Vec<C::Form> {
        let mut forms = self.exact.clone();
        for trial in trials {
            forms[trial.unit] = trial.form;
        }
        forms
    }
}

#[cfg(test)]
mod ladder_tests;
#[cfg(test)]
mod tests;
