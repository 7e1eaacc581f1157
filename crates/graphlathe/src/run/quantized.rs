//! Repeats a quantization until its result has the size that was asked for, and passes its check.

use graphlathe_backend_onnx::Layout;
use graphlathe_check::{Checker, Comparison};
use graphlathe_ir::evaluate::EvalError;
use graphlathe_ir::{Model, Tensor};
use graphlathe_precision::{
    Attempt, ByteSize, PrecisionError, PrecisionOptions, Quantizer, Repair, Repaired, Repairs,
    Retry,
};
use graphlathe_rewrite::Remedy;

use super::attempt::{Compiled, MISSES_IN_FP32, Run};
use crate::Error;
use crate::report::{Report, Summary};

/// How many searches may follow the first before nothing is quantized.
const MAX_SEARCHES: usize = 5;
/// How often the forms are chosen for a limit on the size.
const MAX_SIZINGS: usize = 4;
/// A file that leaves more than this share of the limit unused is tried once more.
const UNUSED: f64 = 0.02;

const MISSES_AT_THAT_SIZE: &str = "that is the least error that was found for that size";
const MISSES_AS_ASKED: &str = "that is with nothing quantized that was not asked to be";

pub(super) fn stow(tensor: &Tensor) -> Result<Tensor, EvalError> {
    graphlathe_files::stow(tensor).map_err(|error| {
        let folder = std::env::temp_dir();
        EvalError::Unavailable(format!("quantizing needs room in {}: {error}", folder.display()))
    })
}

impl Run<'_, '_> {
    pub(super) fn quantize_and_repair<'c>(
        &mut self,
        model: &Model,
        options: &PrecisionOptions,
        mut checker: Option<&mut Checker<'c>>,
        quantizer: &mut Quantizer<'c>,
    ) -> Result<(Model, Report), Error> {
        if let Some(limit) = options.max_size {
            let result = self.within_size(model, options, limit, checker, quantizer)?;
            let advice =
                if result.score().passed() { None } else { Some(MISSES_AT_THAT_SIZE.into()) };
            return result.unless_it_misses(Vec::from_iter(advice), None);
        }
        let first = self.attempt(model.clone(), checker.as_deref_mut(), Some(quantizer), None)?;

        let mut repairs = Repairs::default();
        let mut searches = 0;
        let retry = |best: &Compiled| {
            searches += 1;
            let retry = match searches {
                ..=MAX_SEARCHES => Retry::Search(&repairs),
                _ if searches == MAX_SEARCHES + 1 && !best.score().passed() => Retry::Fp32,
                _ => return None,
            };
            let attempt =
                self.attempt(model.clone(), checker.as_deref_mut(), Some(quantizer), Some(retry));
            Some(attempt.inspect(|attempt| {
                self.calm_down(attempt);
                repairs = attempt.repairs.clone();
            }))
        };
        let Repaired { best, .. } = Repair::FirstToPass.run(first, retry)?;
        if best.score().passed() {
            return best.unless_it_misses(Vec::new(), None);
        }
        if options.force.is_empty() && options.low_io.is_empty() {
            return best.unless_it_misses(vec![MISSES_IN_FP32.into()], None);
        }
        let holds_on_samples = best.report.check.as_ref().is_some_and(Comparison::holds_on_samples);
        let remedy = if holds_on_samples { Remedy::StateEnvelope } else { Remedy::ForceLess };
        best.unless_it_misses(vec![MISSES_AS_ASKED.into()], Some(remedy))
    }

    /// The search counts the bytes of the weights. What else the file holds, only a result can show.
    fn within_size<'c>(
        &mut self,
        model: &Model,
        options: &PrecisionOptions,
        limit: ByteSize,
        mut checker: Option<&mut Checker<'c>>,
        quantizer: &mut Quantizer<'c>,
    ) -> Result<Compiled, Error> {
        let mut fitting = None;
        let mut last_size = None;
        for sizing in 0..MAX_SIZINGS {
            let mut result = model.clone();
            let passes =
                self.run_passes(&mut result, checker.as_deref_mut(), Some(quantizer), None)?;
            let size = file_size(&result)?;
            quantizer.learn_size(size.0);
            let is_close = size.0 as f64 >= (1.0 - UNUSED) * limit.0 as f64;
            let is_stuck = last_size.replace(size) == Some(size);
            if size <= limit {
                fitting = Some((result, passes));
            }
            if is_stuck || (size <= limit && (is_close || sizing > 0)) {
                break;
            }
        }
        let Some((result, passes)) = fitting else {
            let (precision, smallest) = (options.precision, last_size.unwrap_or(limit));
            return Err(PrecisionError::TooLarge { precision, smallest, limit }.into());
        };
        self.conclude(Summary::of(model), result, passes, checker)
    }
}

/// With its external data, if it needs any.
fn file_size(model: &Model) -> Result<ByteSize, Error> {
    let layout = Layout::new(model, "model.onnx.data".as_ref(), false)?;
    Ok(ByteSize(layout.byte_len()))
}
