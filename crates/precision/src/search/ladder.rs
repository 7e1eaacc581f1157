//! The search for a conversion that can estimate the error of each form.
//!
//! Squared errors roughly add up. So the steps from one form of a unit to a dearer one can be put in
//! order once, by the error that they remove for their cost. A *rung* is the choice after some of
//! those steps, and each is the best for its cost. Runs only have to find the first that is good enough.

use std::ops::Range;

use graphlathe_rewrite::Error;
use itertools::Itertools;

use super::choices::{Candidate, Candidates, Choices};

/// A run is aimed this far below the limit, and as much further for each run that has missed.
const MARGIN: f64 = 0.93;
/// Estimates are not believed after so many misses, nor if a run shows so many times their error.
const MAX_MISSES: i32 = 4;
const MAX_CORRECTION: f64 = 5.0;
/// A share of the cost that is not worth another run. It is rather spent on headroom, for inputs
/// unlike the samples, until the error is down to this share of the aim.
const SMALL_COST: f64 = 0.03;
const COMFORTABLE: f64 = 0.55;
/// However loose the aim, a share of the cost that nobody can measure is spent if it leaves this
/// share of the error.
const NEGLIGIBLE_COST: f64 = 0.01;
const BARGAIN: f64 = 0.7;
/// Getting below this share of the aim is worth that much more of the cost.
const SAFE: f64 = 0.87;
const SAFETY_COST: f64 = 0.15;
/// An estimate counts as no more than this, so that the others still show beside it.
const MAX_ESTIMATE: f64 = 1e6;

/// The choices from the cheapest to the exact one.
pub(crate) struct Ladder<F> {
    cheapest: Vec<F>,
    /// Each gives one unit another form.
    steps: Vec<(usize, F)>,
    /// One more than there are steps.
    rungs: Vec<Rung>,
}

/// What is known of one choice.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rung {
    pub cost: f64,
    /// As a share of the aim.
    pub estimate: f64,
    /// Likewise, if it has been run.
    pub measured: Option<f64>,
}

struct Step<F> {
    unit: usize,
    form: F,
    cost: f64,
    /// The squared error that it removes.
    gain: f64,
}

impl<F: Copy> Ladder<F> {
    /// `estimate` gives the squared share of the aim that a lossy form of a unit takes.
    pub fn new(candidates: &[Candidates<F>], estimate: impl Fn(usize, F) -> f64) -> Ladder<F> {
        let mut cheapest = Vec::new();
        let mut steps = Vec::new();
        let mut cost = 0.0;
        for (unit, Candidates { exact, lossy }) in candidates.iter().enumerate() {
            let lossy = lossy.iter().map(|&x| (x, estimate(unit, x.form).min(MAX_ESTIMATE)));
            let hull = lower_hull(lossy.collect(), *exact);
            cheapest.push(hull[0].0.form);
            cost += hull[0].0.cost;
            for ((from, before), (to, after)) in hull.into_iter().tuple_windows() {
                let (cost, gain) = (to.cost - from.cost, before - after);
                steps.push(Step { unit, form: to.form, cost, gain });
            }
        }
        // Stable, so that the steps of one unit stay in order.
        steps.sort_by(|a, b| (b.gain / b.cost).total_cmp(&(a.gain / a.cost)));

        let mut rungs = vec![Rung { cost, estimate: 0.0, measured: None }];
        for step in &steps {
            cost += step.cost;
            rungs.push(Rung { cost, estimate: 0.0, measured: None });
        }
        let mut squared = 0.0;
        for (rung, step) in rungs.iter_mut().zip(&steps).rev() {
            squared += step.gain;
            rung.estimate = squared.sqrt();
        }
        Ladder { cheapest, steps: steps.iter().map(|step| (step.unit, step.form)).collect(), rungs }
    }

    pub fn rungs(&self) -> &[Rung] {
        &self.rungs
    }

    /// The form of each unit on a rung.
    pub fn forms(&self, rung: usize) -> Vec<F> {
        let mut forms = self.cheapest.clone();
        for &(unit, form) in &self.steps[..rung] {
            forms[unit] = form;
        }
        forms
    }

    /// The choice with the least error that costs `budget` at most, or else the cheapest. A step that
    /// is too dear is passed over, since smaller ones may still fit.
    pub fn within_cost(&self, budget: f64) -> Vec<F> {
        let mut forms = self.cheapest.clone();
        let mut is_stuck = vec![false; forms.len()];
        let mut cost = self.rungs[0].cost;
        for (&(unit, form), (from, to)) in self.steps.iter().zip(self.rungs.iter().tuple_windows())
        {
            is_stuck[unit] |= cost + to.cost - from.cost > budget;
            if !is_stuck[unit] {
                forms[unit] = form;
                cost += to.cost - from.cost;
            }
        }
        forms
    }

    /// A low rung on which a run shows an error of at most 1, or else the exact one. Once it has such
    /// a rung, it stops after `runs` runs.
    pub fn within_aim(
        &mut self,
        choices: &mut impl Choices<Form = F>,
        runs: usize,
    ) -> Result<usize, Error> {
        // All rungs below the start are taken to miss, and the end has passed.
        let mut open = 0..self.steps.len();
        // What the estimates are multiplied by, to agree with the last run.
        let mut correction = 1.0;
        let mut misses = 0;
        for run in 0.. {
            let has_passed = open.end < self.steps.len();
            let by_estimates = || self.guess(&open, correction / MARGIN.powi(misses + 1));
            let mut next = self.between_runs(&open).unwrap_or_else(by_estimates);
            // Where estimates mislead, halving is the surer way.
            let has_no_guess = next == open.end && (!has_passed || correction > MAX_CORRECTION);
            if misses >= MAX_MISSES || has_no_guess {
                next = open.start.midpoint(open.end);
            }
            let is_worth_a_run =
                self.rungs[next].cost < (1.0 - SMALL_COST) * self.rungs[open.end].cost;
            if open.is_empty() || (has_passed && (!is_worth_a_run || run >= runs)) {
                break;
            }
            let error = choices.measure(&self.forms(next))?;
            self.rungs[next].measured = Some(error);
            if error <= 1.0 {
                open.end = next;
            } else {
                open.start = next + 1;
                misses += 1;
            }
            if error.is_finite() && self.rungs[next].estimate > 0.0 {
                correction = error / self.rungs[next].estimate;
            }
        }
        self.off_the_edge(choices, open.end)
    }

    /// A rung a little above `passed`, if that one only just passes and a run shows the other to be
    /// safer. Otherwise `passed`.
    fn off_the_edge(
        &mut self,
        choices: &mut impl Choices<Form = F>,
        passed: usize,
    ) -> Result<usize, Error> {
        let Rung { cost, estimate, measured: Some(error @ SAFE..) } = self.rungs[passed] else {
            return Ok(passed);
        };
        // A dearer rung has been run already.
        if let Some(rung) =
            (passed + 1..self.steps.len()).find(|&x| self.rungs[x].measured.is_some())
        {
            let Rung { cost: dearer, measured, .. } = self.rungs[rung];
            let is_worth_it =
                measured.is_some_and(|error| error < SAFE) && dearer <= (1.0 + SAFETY_COST) * cost;
            return Ok(if is_worth_it { rung } else { passed });
        }
        let is_safe = |rung: &Rung| error * rung.estimate <= MARGIN * SAFE * estimate;
        let safer = (passed + 1..self.steps.len()).find(|&rung| is_safe(&self.rungs[rung]));
        let Some(safer) = safer.filter(|&rung| self.rungs[rung].cost <= (1.0 + SAFETY_COST) * cost)
        else {
            return Ok(passed);
        };
        let error = choices.measure(&self.forms(safer))?;
        self.rungs[safer].measured = Some(error);
        Ok(if error < SAFE { safer } else { passed })
    }

    /// If the rungs on both sides of `open` have been run: where between them the error comes down to 1.
    fn between_runs(&self, open: &Range<usize>) -> Option<usize> {
        let (missed, passed) = (self.rungs[open.start.checked_sub(1)?], self.rungs[open.end]);
        let (above, below) = (missed.measured.filter(|x| x.is_finite())?, passed.measured?);
        // Halfway at most, since a straight line is a poor guide to where that happens.
        let share = ((above - 1.0) / (above - below)).min(0.5);
        let estimate = missed.estimate + share * (passed.estimate - missed.estimate);
        Some(open.clone().find(|&rung| self.rungs[rung].estimate <= estimate).unwrap_or(open.end))
    }

    /// The first of the `open` rungs that is expected to pass, or a later one that costs little more.
    fn guess(&self, open: &Range<usize>, correction: f64) -> usize {
        let expected = |rung: usize| correction * self.rungs[rung].estimate;
        let Some(mut rung) = open.clone().find(|&rung| expected(rung) <= 1.0) else {
            return open.end;
        };
        let Rung { cost, estimate, .. } = self.rungs[rung];
        let is_negligible =
            |&later: &usize| self.rungs[later].cost <= (1.0 + NEGLIGIBLE_COST) * cost;
        let bargain = (rung..open.end).take_while(is_negligible).last().unwrap_or(rung);
        if self.rungs[bargain].estimate < BARGAIN * estimate {
            rung = bargain;
        }
        let most = (1.0 + SMALL_COST) * cost;
        while rung + 1 < open.end
            && expected(rung) > COMFORTABLE
            && self.rungs[rung + 1].cost <= most
        {
            rung += 1;
        }
        rung
    }
}

/// The forms that are the best for some price of error, cheapest first, each with its estimate.
/// The last is the exact one.
fn lower_hull<F: Copy>(
    mut lossy: Vec<(Candidate<F>, f64)>,
    exact: Candidate<F>,
) -> Vec<(Candidate<F>, f64)> {
    lossy.retain(|(candidate, _)| candidate.cost < exact.cost);
    lossy.sort_by(|a, b| a.0.cost.total_cmp(&b.0.cost).then(a.1.total_cmp(&b.1)));
    let slope =
        |a: &(Candidate<F>, f64), b: &(Candidate<F>, f64)| (a.1 - b.1) / (b.0.cost - a.0.cost);
    let count = lossy.len();
    let mut hull: Vec<(Candidate<F>, f64)> = Vec::new();
    for (index, point) in lossy.into_iter().chain([(exact, 0.0)]).enumerate() {
        if index < count && hull.last().is_some_and(|last| last.1 <= point.1) {
            continue;
        }
        while let [.., before, last] = &hull[..]
            && slope(before, last) < slope(last, &point)
        {
            hull.pop();
        }
        hull.push(point);
    }
    hull
}
