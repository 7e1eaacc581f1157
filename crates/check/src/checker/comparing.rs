//! Runs a result on each batch, and the original against itself where the result misses.

use graphlathe_ir::Model;
use graphlathe_ir::evaluate::Feeds;
use itertools::Itertools;

use super::Checker;
use crate::case::Case;
use crate::compare::{Comparison, DerivedCheck};
use crate::emulate;
use crate::error::{Error, RESULT};
use crate::loaded::{Loaded, Outcome, can_be_optimized};
use crate::reference::Reference;
use crate::runnable::{Preparation, prepare};
use crate::tally::{Errors, Tally};
use crate::tolerance::Tolerances;
use crate::verdict::OutputError;

/// How many inputs a message gives the shapes of.
const MAX_LISTED_INPUTS: usize = 4;
/// This many samples and all derived batches fit in memory together.
const FEW_SAMPLES: usize = 3;

/// The errors on one batch.
struct Verdict {
    number: usize,
    /// `None` for a sample.
    description: Option<String>,
    errors: Errors,
}

pub(super) fn share_of_aim(errors: &Errors) -> f64 {
    errors.iter().map(OutputError::share_of_aim).fold(0.0, f64::max)
}

impl<'a> Checker<'a> {
    /// How far each output of `result` is from the original's. It must be legal at its opset, and
    /// must also load without the emulation.
    pub fn compare(
        &mut self,
        result: &Model,
        tolerances: &Tolerances,
    ) -> Result<Comparison, Error> {
        let reference = self.reference()?;
        let mut candidate = self.load(result, RESULT)?;
        let mut tally = self.tally(&candidate, tolerances)?.with_divergence();
        let mut verdicts = Vec::new();
        self.run_cases(&reference, &mut candidate, &|_| true, |checker, case, outcome| {
            let errors = checker.errors(&tally, case, outcome)?;
            tally.note_reference(case);
            verdicts.push(Verdict {
                number: case.number,
                description: case.description().cloned(),
                errors,
            });
            Ok(())
        })?;
        drop(candidate);
        let missing = verdicts.iter().filter(|verdict| share_of_aim(&verdict.errors) > 1.0);
        let missing = missing.map(|verdict| verdict.number).collect_vec();
        self.measure_noise(&tally, tolerances, &missing)?;
        for Verdict { number, description, errors } in &mut verdicts {
            self.judge(&tally, *number, description.is_some(), errors);
        }

        let mut comparison = self.conclude(result, tally, verdicts)?;
        comparison.is_quantized = tolerances.quantized.is_some();
        // Emulation hides type errors. The CPU provider has too few bf16 kernels to be asked.
        if comparison.emulated && !emulate::has_bf16(&result.graph) {
            let plain =
                prepare(result, Preparation { partial: comparison.partial, emulate: None })?;
            self.try_loading(&plain).map_err(Error::evaluating(RESULT))?;
        }
        Ok(comparison)
    }

    /// Whether `result` is within the tolerance on the samples alone. The answer does not depend on
    /// what else this checker has been asked.
    pub fn holds_on_samples(
        &mut self,
        result: &Model,
        tolerances: &Tolerances,
    ) -> Result<bool, Error> {
        let derived = std::mem::take(&mut self.derived);
        let misses = std::mem::take(&mut self.misses);
        let comparison = self.compare(result, tolerances);
        self.derived = derived;
        self.misses = misses;
        Ok(comparison?.holds_on_samples())
    }

    pub(super) fn tally(
        &mut self,
        candidate: &Loaded<'_>,
        tolerances: &Tolerances,
    ) -> Result<Tally, Error> {
        let reference = self.reference()?;
        let tally =
            Tally::new(&reference.names, &candidate.names(), tolerances, self.is_partial()?)?;
        Ok(tally.knowing(&reference.kinds, self.has_generated_inputs(), self.metric.clone()))
    }

    /// The verdict on one run of a result, with the original's noise if that is known.
    pub(super) fn errors(
        &self,
        tally: &Tally,
        case: &Case,
        outcome: Outcome,
    ) -> Result<Errors, Error> {
        // Rounding can make a model fail, for example by an index that is out of range. That is a
        // miss like any other, which a repair can mend.
        let may_fail = self.calibrated.is_some() || case.derivation.is_some();
        let mut errors = match outcome {
            Ok(got) => tally.measure(case, Ok(&got))?,
            Err(error) if may_fail && error.is_failed_run_of(RESULT) => {
                tally.measure(case, Err(format!("is not computed: {error}")))?
            }
            // The runtime's own rewrites may make of some forms what it then refuses.
            Err(error @ Error::Evaluation { .. }) if self.optimizes_results => {
                tally.measure(case, Err(format!("is not computed: {error}")))?
            }
            Err(error) => return Err(error),
        };
        self.judge(tally, case.number, case.derivation.is_some(), &mut errors);
        Ok(errors)
    }

    /// Runs `model` on the samples and the derived batches whose numbers are `wanted`.
    pub(super) fn run_cases(
        &mut self,
        reference: &Reference,
        model: &mut Loaded<'a>,
        wanted: &dyn Fn(usize) -> bool,
        mut visit: impl FnMut(&Self, &Case, Outcome) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut original = self.original_if_needed(reference)?;
        let has_few_samples = !reference.is_over_budget() && reference.batches.len() <= FEW_SAMPLES;
        let together =
            if has_few_samples { reference.batches.len() + self.derived.len() } else { 0 };
        let cases = self.cases(reference, original.as_mut(), wanted);
        for run in model.run_keeping(together, cases, |case: &Case| &case.feeds) {
            let (case, outcome) = run?;
            visit(self, &case, outcome)?;
        }
        Ok(())
    }

    /// The original, if its outputs have not all been kept.
    pub(super) fn original_if_needed(
        &mut self,
        reference: &Reference,
    ) -> Result<Option<Loaded<'a>>, Error> {
        if reference.is_over_budget() { self.load_original().map(Some) } else { Ok(None) }
    }

    pub(super) fn cases<'c>(
        &'c self,
        reference: &'c Reference,
        original: Option<&'c mut Loaded<'a>>,
        wanted: &'c dyn Fn(usize) -> bool,
    ) -> impl Iterator<Item = Result<Case, Error>> + use<'c, 'a> {
        let numbered = move || {
            let batches = self.batches().enumerate().filter(move |(number, _)| wanted(*number));
            batches.map(|(number, feeds)| Ok::<_, Error>((number, feeds?)))
        };
        let is_kept = |batch: &Result<(usize, Feeds), Error>| {
            batch.as_ref().ok().is_none_or(|(number, _)| *number < reference.batches.len())
        };
        let kept = numbered().take_while(is_kept).map_ok(|(number, feeds)| {
            Case::of_sample(number, feeds, reference.batches[number].clone())
        });
        let recomputed = original.into_iter().flat_map(move |original| {
            let runs = original.run_keeping(0, numbered().skip_while(is_kept), |batch| &batch.1);
            runs.map(|run| {
                let ((number, feeds), outputs) = run?;
                Ok(Case::of_sample(number, feeds, outputs?))
            })
        });
        let derived = self.derived.iter().filter(move |case| wanted(case.number));
        kept.chain(recomputed).chain(derived.cloned().map(Ok))
    }

    fn conclude(
        &mut self,
        result: &Model,
        mut tally: Tally,
        verdicts: Vec<Verdict>,
    ) -> Result<Comparison, Error> {
        let mut comparison = Comparison {
            evaluator: self.evaluator.describe(),
            emulated: !self.evaluator.rounds_natively() && emulate::has_half_type(&result.graph),
            generated_inputs: self.has_generated_inputs(),
            partial: self.is_partial()?,
            against_rewritten: self.noise.has_replaced_original,
            not_covered: self.not_covered.clone(),
            ..Comparison::default()
        };
        if self.optimizes_results && !can_be_optimized(result) {
            let why = "the runtime's own rewrites (the result is too large to be loaded whole)";
            comparison.not_covered.push(why.into());
        }
        self.misses.clear();
        for Verdict { number, description, errors } in verdicts {
            if share_of_aim(&errors) > 1.0 {
                self.misses.push((number, share_of_aim(&errors)));
            }
            let Some(inputs) = description else {
                tally.record(number, &errors);
                comparison.batches += 1;
                continue;
            };
            match errors.into_iter().max_by(|a, b| a.share().total_cmp(&b.share())) {
                Some(worst) if worst.passed() && self.noise.hides(&worst) => {
                    comparison.not_covered.push(format!("{inputs} (the original is unstable)"));
                }
                Some(worst) => comparison.envelope.push(DerivedCheck { inputs, worst }),
                None => {}
            }
        }
        comparison.not_covered = comparison.not_covered.into_iter().unique().collect();
        comparison.outputs = tally.finish();
        if comparison.generated_inputs {
            comparison.outputs.iter_mut().for_each(|output| self.add_input_shapes(output));
        }
        Ok(comparison)
    }

    /// The user has not seen the shapes of generated inputs, and may need them to reproduce a problem.
    fn add_input_shapes(&self, output: &mut OutputError) {
        let Some(problem) = &mut output.problem else { return };
        let Some(Ok(feeds)) = self.batches().nth(output.worst_batch) else { return };
        let listed = feeds.iter().take(MAX_LISTED_INPUTS);
        let shapes = listed.map(|(name, x)| format!("{name:?} of {:?}", x.shape())).join(", ");
        *problem += &format!(", given {shapes}");
    }
}
