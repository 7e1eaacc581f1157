//! Divides the samples into those that a quantization is fitted to, and those that judge it.

use graphlathe_check::Error as CheckError;
use graphlathe_files::samples::in_parts;
use graphlathe_ir::Graph;
use graphlathe_ir::evaluate::{Batches, Feeds, Samples};
use itertools::Itertools;

/// One batch in this many is held out; of fewer than `ENOUGH` batches, every second.
const PERIOD: usize = 4;
/// Fewer batches are cut into parts, if their rows are independent.
const ENOUGH: usize = 12;
/// More would only take longer. The others are held out too.
const MAX_FITTED: usize = 96;

/// The samples that fitting does not see.
pub(crate) struct HeldOut<'a> {
    all: &'a dyn Samples,
    /// In place of `all`, if those had to be cut.
    parts: Option<Vec<Feeds>>,
    /// For each batch.
    is_fitted: Vec<bool>,
}

impl<'a> HeldOut<'a> {
    /// Also gives the batches to fit to: none if there is only one.
    pub fn split(
        all: &'a dyn Samples,
        graph: &Graph,
    ) -> Result<(HeldOut<'a>, Vec<Feeds>), CheckError> {
        let mut count = all
            .batches()
            .process_results(|batches| batches.count())
            .map_err(CheckError::Runtime)?;
        let mut parts = None;
        if (1..ENOUGH).contains(&count) {
            let mut cut = Vec::new();
            for feeds in all.batches() {
                cut.extend(in_parts(
                    graph,
                    feeds.map_err(CheckError::Runtime)?,
                    ENOUGH.div_ceil(count),
                ));
            }
            count = cut.len();
            parts = Some(cut);
        }
        let period = if count < ENOUGH { 2 } else { PERIOD };
        // The place moves on from one period to the next, in case that kinds of samples alternate.
        let is_held_out =
            |number: usize| count == 1 || number % period == (number / period + 1) % period;
        let open = (0..count).filter(|&number| !is_held_out(number)).collect_vec();
        let mut is_fitted = vec![false; count];
        for &number in open.iter().step_by(open.len().div_ceil(MAX_FITTED).max(1)) {
            is_fitted[number] = true;
        }
        let held_out = HeldOut { all, parts, is_fitted };
        let fitted = held_out.those(true).try_collect().map_err(CheckError::Runtime)?;
        Ok((held_out, fitted))
    }

    fn those(&self, are_fitted: bool) -> Batches<'_> {
        let all = self.parts.as_ref().map_or_else(|| self.all.batches(), Samples::batches);
        let marked = all.zip(&self.is_fitted);
        Box::new(marked.filter(move |(_, is_fitted)| **is_fitted == are_fitted).map(|(x, _)| x))
    }
}

impl Samples for HeldOut<'_> {
    fn batches(&self) -> Batches<'_> {
        self.those(false)
    }

    fn are_generated(&self) -> bool {
        self.all.are_generated()
    }
}

#[cfg(test)]
mod tests {
    use graphlathe_ir::Tensor;

    use super::*;

    /// The numbers of the batches that are held out, and of those that are fitted to.
    fn split(count: i64) -> [Vec<i64>; 2] {
        let all = (0..count).map(|n| vec![("x".into(), Tensor::scalar(n))]).collect::<Vec<Feeds>>();
        let (held_out, fitted) = HeldOut::split(&all, &Graph::default()).unwrap();
        let held_out = held_out.batches().map(Result::unwrap).collect_vec();
        [held_out, fitted]
            .map(|x| x.iter().map(|feeds| feeds[0].1.item().unwrap() as i64).collect())
    }

    #[test]
    fn each_of_several_alternating_kinds_is_held_out() {
        let [held_out, fitted] = split(16);
        assert_eq!(held_out, [1, 6, 11, 12]);
        assert!(fitted.len() == 12 && !fitted.iter().any(|number| held_out.contains(number)));
    }

    #[test]
    fn the_check_always_gets_a_batch_and_all_that_fitting_leaves() {
        assert_eq!(split(1), [vec![0], vec![]]);
        assert_eq!(split(2), [vec![1], vec![0]]);
        let [held_out, fitted] = split(1000);
        assert!(fitted.len() <= MAX_FITTED && held_out.len() + fitted.len() == 1000);
    }
}
