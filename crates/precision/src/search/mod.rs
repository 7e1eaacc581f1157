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
//! with little error can be accepted.

mod choices;
mod segment;

use graphlathe_rewrite::Error;
use itertools::Itertools;

pub(crate) use choices::{Candidate, Candidates, Choices};
use segment::{Segment, Trial, rank};

/// How often a round halves a segment. Each time takes one or two runs.
const MAX_HALVINGS: usize = 12;
/// If the first half has less than this share of a segment's squared error, the second is taken to
/// have the rest. Above it, the difference would be mostly noise, and the second is measured too.
const MAX_SUBTRACTED_SHARE: f64 = 0.75;
/// The share of the squared error that a round plans to use, since the parts are estimates.
const MARGIN: f64 = 0.8;
/// How many selections of segments a round measures. Each plans for half the squared error of the last.
const MAX_SELECTIONS: i32 = 5;
/// How many rejected segments a round tries again.
const MAX_RETRIES: usize = 4;
/// A rejected segment that saves less is not worth another run.
const MIN_RETRY_SAVING: f64 = 0.05;

/// A form for each unit of `choices`, such that the error is at most `aim`, or else all are exact.
///
/// `cheapest_error` is the error with the cheapest form of every unit. The caller has measured that
/// already, or it would not know that a search is needed.
pub(crate) fn search<C: Choices>(
    choices: &mut C,
    aim: f64,
    cheapest_error: f64,
) -> Result<Vec<C::Form>, Error> {
    let candidates = choices.candidates();
    let exact = candidates.iter().map(|unit| unit.exact.form).collect_vec();
    let mut search = Search { choices, aim, exact, accepted: Vec::new(), accepted_error: 0.0 };
    for round in 0.. {
        let trials = search.trials(&candidates, round);
        if trials.is_empty() {
            break;
        }
        let error = if round == 0 { cheapest_error } else { search.measure_added(&trials)? };
        search.run_round(&trials, error)?;
    }
    Ok(search.forms(&search.accepted))
}

struct Search<'a, C: Choices> {
    choices: &'a mut C,
    aim: f64,
    /// The exact form of each unit.
    exact: Vec<C::Form>,
    /// The lossy forms that earlier rounds have chosen.
    accepted: Vec<Trial<C::Form>>,
    /// The error that those have together.
    accepted_error: f64,
}

/// Trials that were measured to be within the aim, together with those accepted before.
struct Selection<'a, F> {
    kept: Vec<&'a Segment<'a, F>>,
    rejected: Vec<&'a Segment<'a, F>>,
    error: f64,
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
        if error <= self.aim {
            self.accepted.extend(trials);
            self.accepted_error = error;
            return Ok(());
        }
        let spent = self.accepted_error.powi(2);
        let budget = MARGIN * (self.aim.powi(2) - spent);
        let all = Segment { trials, squared_error: error.powi(2) - spent };
        let mut segments = self.locate_error(all, budget)?;
        if let Some(mut selection) = self.select(&mut segments, budget)? {
            self.retry_rejected(&mut selection)?;
            self.accepted.extend(trials_of(&selection.kept));
            self.accepted_error = selection.error;
        }
        Ok(())
    }

    /// Cuts `all` into segments, which are shortest where the error is.
    fn locate_error<'t>(
        &mut self,
        all: Segment<'t, C::Form>,
        budget: f64,
    ) -> Result<Vec<Segment<'t, C::Form>>, Error> {
        let mut segments = vec![all];
        for _ in 0..MAX_HALVINGS {
            let rejected = rank(&mut segments, budget);
            let divisible = (0..rejected).filter(|&index| segments[index].trials.len() > 1);
            let largest =
                divisible.max_by(|&a, &b| segments[a].saving().total_cmp(&segments[b].saving()));
            let Some(largest) = largest else { break };

            let whole = segments.swap_remove(largest);
            let [first, second] = whole.halves();
            let first_part = self.measure_alone(first)?.powi(2);
            let second_part = if first_part < MAX_SUBTRACTED_SHARE * whole.squared_error {
                whole.squared_error - first_part
            } else {
                self.measure_alone(second)?.powi(2)
            };
            segments.push(Segment { trials: first, squared_error: first_part });
            segments.push(Segment { trials: second, squared_error: second_part });
        }
        Ok(segments)
    }

    /// Rejects ever more of the worst segments, until a run shows that the others are within the
    /// aim. `None` if all have to be rejected.
    fn select<'t>(
        &mut self,
        segments: &'t mut [Segment<'t, C::Form>],
        budget: f64,
    ) -> Result<Option<Selection<'t, C::Form>>, Error> {
        let mut count = 0;
        for misses in 0..MAX_SELECTIONS {
            count = rank(segments, budget / 2f64.powi(misses)).max(count + 1);
            if count >= segments.len() {
                break;
            }
            let error =
                self.measure_added(segments[count..].iter().flat_map(|kept| kept.trials))?;
            if error <= self.aim {
                let (rejected, kept) = segments.split_at(count);
                let rejected = rejected.iter().collect();
                return Ok(Some(Selection { kept: kept.iter().collect(), rejected, error }));
            }
        }
        Ok(None)
    }

    /// The parts of the error are estimates, so some of several rejections may have been needless.
    /// Tries the segments that would save most once more.
    fn retry_rejected(&mut self, selection: &mut Selection<'_, C::Form>) -> Result<(), Error> {
        selection.rejected.sort_by(|a, b| b.saving().total_cmp(&a.saving()));
        let mut still_rejected = selection.rejected.len();
        for &segment in selection.rejected.iter().take(MAX_RETRIES) {
            // With none rejected, the error is known to be too large.
            if still_rejected == 1 || segment.saving() < MIN_RETRY_SAVING {
                break;
            }
            let error = self.measure_added(trials_of(&selection.kept).chain(segment.trials))?;
            if error <= self.aim {
                selection.kept.push(segment);
                selection.error = error;
                still_rejected -= 1;
            }
        }
        Ok(())
    }

    /// The error of `trials` with all other units exact.
    fn measure_alone(&mut self, trials: &[Trial<C::Form>]) -> Result<f64, Error> {
        self.choices.measure(&self.forms(trials))
    }

    /// The error of `trials` together with what has been accepted.
    fn measure_added<'t>(
        &mut self,
        trials: impl IntoIterator<Item = &'t Trial<C::Form>>,
    ) -> Result<f64, Error>
    where
        C::Form: 't,
    {
        let mut all = self.accepted.clone();
        all.extend(trials);
        self.measure_alone(&all)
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

fn trials_of<'a, F>(segments: &[&'a Segment<'a, F>]) -> impl Iterator<Item = &'a Trial<F>> {
    segments.iter().flat_map(|segment| segment.trials)
}

#[cfg(test)]
mod tests;
