//! What the original's own noise changes about a verdict.
//!
//! It is measured only for batches that miss. An exact rewrite, and any result on a derived input,
//! may then differ by as much. So may a quantized model in another precision. For any other change
//! of precision that would let real damage pass. There the exactly rewritten fp32 model takes the
//! original's place, since a result can keep its last digits by staying fp32 where they matter.

use graphlathe_ir::Model;
use graphlathe_ir::evaluate::Datum;
use graphlathe_rewrite::Arithmetic;
use itertools::Itertools;

use super::Checker;
use crate::error::{Error, ORIGINAL};
use crate::loaded::Loaded;
use crate::noise::{Source, disturb};
use crate::tally::{Errors, Tally};
use crate::tolerance::Tolerances;

impl Checker<'_> {
    /// Measures it on those of the `missing` batches on which it is not known yet.
    pub(super) fn measure_noise(
        &mut self,
        tally: &Tally,
        tolerances: &Tolerances,
        missing: &[usize],
    ) -> Result<(), Error> {
        let is_new = |number: &&usize| !self.noise.by_batch.contains_key(number);
        let new = missing.iter().filter(is_new).copied().collect_vec();
        if new.is_empty() {
            return Ok(());
        }
        let mut disturbed = self.prepared(&self.original.clone(), &Arithmetic::default())?;
        let source = disturb(&mut disturbed, tolerances.is_lossy);
        let mut disturbed = Loaded::new(self.evaluator, disturbed, ORIGINAL);
        let wanted = |number| source == Source::Quantization || new.binary_search(&number).is_ok();

        let mut measured = Vec::new();
        let mut on_samples = Vec::new();
        let reference = self.reference()?;
        self.run_cases(&reference, &mut disturbed, &wanted, |_, case, outcome| {
            let outputs: Result<Vec<Datum>, String> = match outcome {
                Err(error) if error.is_failed_run_of(ORIGINAL) => Err(error.to_string()),
                outcome => Ok(outcome?),
            };
            let errors = tally.measure_noise(case, outputs.as_deref().map_err(Clone::clone))?;
            if case.derivation.is_none() {
                raise(&mut on_samples, &errors);
            }
            measured.push((case.number, errors));
            Ok(())
        })?;
        // A quantizer is as coarse on one batch as on any other. Where a few outputs happen to be
        // near the exact ones, that is luck.
        if source == Source::Quantization {
            measured.iter_mut().for_each(|(_, errors)| raise(errors, &on_samples));
        }
        let mut judged = on_samples.clone();
        tally.judge(false, &mut judged, Some((&on_samples, None)));
        self.noise.matters_on_samples |= judged.iter().any(|output| output.noise.is_some());
        self.noise.source = source;
        self.noise.by_batch.extend(measured);
        Ok(())
    }

    pub(super) fn judge(
        &self,
        tally: &Tally,
        number: usize,
        is_derived: bool,
        errors: &mut Errors,
    ) {
        let excuses = is_derived || !self.will_repair || self.noise.source == Source::Quantization;
        let source = if excuses { Some(self.noise.source) } else { None };
        tally.judge(is_derived, errors, self.noise.by_batch.get(&number).map(|own| (own, source)));
    }

    /// If the last digits of the original decide its outputs, later results are held against the
    /// model that `rewritten` gives: the one that is being converted, in runnable form. Returns
    /// whether this call has changed that.
    pub fn replace_unstable_original(
        &mut self,
        rewritten: impl FnOnce() -> Result<Model, Error>,
    ) -> Result<bool, Error> {
        let is_unstable = self.noise.matters_on_samples && self.noise.source == Source::Rounding;
        if !is_unstable || self.noise.has_replaced_original {
            return Ok(false);
        }
        self.original = rewritten()?;
        self.reference = None;
        self.noise.has_replaced_original = true;
        Ok(true)
    }
}

/// Makes each of `errors` at least as large as its counterpart in `other`.
fn raise(errors: &mut Errors, other: &Errors) {
    if errors.is_empty() {
        errors.clone_from(other);
    }
    errors.iter_mut().zip(other).for_each(|(error, other)| error.add(0, other));
}
