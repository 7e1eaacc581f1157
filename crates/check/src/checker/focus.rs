//! The few batches on which a search measures its trials.

use graphlathe_ir::evaluate::Feeds;
use graphlathe_ir::{Graph, Model};
use graphlathe_rewrite::manager::Size;
use itertools::Itertools;

use super::Checker;
use super::comparing::share_of_aim;
use crate::case::Case;
use crate::envelope::first_row;
use crate::error::{Error, RESULT};
use crate::tolerance::Tolerances;

/// Of the batches that miss, the worst this many are considered.
const MAX_CONSIDERED: usize = 12;
/// Batches join the cheapest while all together take at most this many times as long as it does.
const EFFORT_FACTOR: f64 = 2.5;
/// What loading one node and one byte of weights take, in multiply-adds of the same duration.
const NODE_EFFORT: f64 = 8e6;
const WEIGHT_EFFORT: f64 = 25.0;

/// Some of the batches that results are compared on.
pub struct Focus {
    pub(super) cases: Vec<Case>,
    /// That result's share of the aim on them; `None` if the reference may have changed since.
    pub error: Option<f64>,
    /// What one [`Checker::measure`] on them takes, in multiply-adds.
    pub effort: f64,
}

impl Focus {
    /// The inputs of each batch.
    pub fn batches(&self) -> impl Iterator<Item = &Feeds> {
        self.cases.iter().map(|case| &case.feeds)
    }
}

impl Checker<'_> {
    /// The cheapest of the batches that missed in the last [`Checker::compare`]. What mends them
    /// usually mends the others. If it has not, ask for the worst batch too. `model` is like those that
    /// will be measured.
    pub fn focus(&mut self, model: &Model, with_worst: bool) -> Result<Focus, Error> {
        let size = Size::of(model);
        let mut effort =
            NODE_EFFORT * size.nodes as f64 + WEIGHT_EFFORT * size.constant_bytes as f64;
        let effort_of = |number: usize| self.efforts.get(number).copied().unwrap_or(0.0);
        let worst = self.misses.iter().sorted_by(|a, b| b.1.total_cmp(&a.1)).take(MAX_CONSIDERED);
        let cheapest = worst.sorted_by(|a, b| effort_of(a.0).total_cmp(&effort_of(b.0)));

        let mut numbers = Vec::new();
        let mut error = 0f64;
        let mut limit = f64::INFINITY;
        for &(number, share) in cheapest {
            if effort + effort_of(number) > limit {
                break;
            }
            effort += effort_of(number);
            limit = limit.min(EFFORT_FACTOR * effort);
            numbers.push(number);
            error = error.max(share);
        }
        let worst = self.misses.iter().max_by(|a, b| a.1.total_cmp(&b.1));
        if let Some(&(number, share)) = worst
            && with_worst
            && !numbers.contains(&number)
        {
            effort += effort_of(number);
            numbers.push(number);
            error = share;
        }
        let reference = self.reference()?;
        let mut original = self.original_if_needed(&reference)?;
        let wanted = |number| numbers.contains(&number);
        let cases = self.cases(&reference, original.as_mut(), &wanted).try_collect()?;
        let error = if self.noise.has_replaced_original { None } else { Some(error) };
        Ok(Focus { cases, error, effort })
    }

    /// The first samples, as many as take `effort` multiply-adds, but at least `fewest` of them.
    pub fn focus_on_samples(&mut self, effort: f64, fewest: usize) -> Result<Focus, Error> {
        let reference = self.reference()?;
        let mut count = 0;
        let mut spent = 0.0;
        for own in self.efforts.iter().take(self.sample_count) {
            if count >= MAX_CONSIDERED || (count >= fewest && spent + own > effort) {
                break;
            }
            count += 1;
            spent += own;
        }
        let mut original = self.original_if_needed(&reference)?;
        let wanted = |number| number < count;
        let cases = self.cases(&reference, original.as_mut(), &wanted).take(count).try_collect()?;
        Ok(Focus { cases, error: None, effort: spent })
    }

    /// As much of `focus` as takes `effort` multiply-adds, for [`Checker::errors_of_variants`]. At
    /// least that is the first row of one batch. The worst of the batches that missed come first.
    pub fn narrowed(&self, focus: &Focus, graph: &Graph, effort: f64) -> Focus {
        let miss = |case: &Case| {
            let missed = self.misses.iter().find(|(number, _)| *number == case.number);
            missed.map_or(0.0, |(_, share)| *share)
        };
        let mut narrow = Focus { cases: Vec::new(), error: None, effort: 0.0 };
        for case in focus.cases.iter().sorted_by(|a, b| miss(b).total_cmp(&miss(a))) {
            let own = self.efforts.get(case.number).copied().unwrap_or(0.0);
            if narrow.effort + own <= effort {
                narrow.cases.push(case.clone());
                narrow.effort += own;
                continue;
            }
            if narrow.cases.is_empty() {
                let whole = (case.feeds.clone(), 1);
                let row = first_row(graph, &self.envelope.stated, &case.feeds);
                let (feeds, rows) = row.unwrap_or(whole);
                narrow.cases.push(Case { feeds, ..case.clone() });
                narrow.effort = own / rows as f64;
            }
            break;
        }
        narrow
    }

    /// The share of its aim that `result` uses on the batches of `focus`.
    pub fn measure(
        &mut self,
        result: &Model,
        tolerances: &Tolerances,
        focus: &Focus,
    ) -> Result<f64, Error> {
        let mut candidate = self.load(result, RESULT)?;
        let tally = self.tally(&candidate, tolerances)?;
        let cases = focus.cases.iter().map(Ok);
        let mut share = 0f64;
        for run in candidate.run_keeping(focus.cases.len(), cases, |case| &case.feeds) {
            let (case, outcome) = run?;
            share = share.max(share_of_aim(&self.errors(&tally, case, outcome)?));
        }
        Ok(share)
    }
}
