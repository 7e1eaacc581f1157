//! Sets up the samples and the checker of a run, and picks its repair.

use graphlathe_check::{Checker, Envelope, Error as CheckError, with_generated_inputs};
use graphlathe_ir::evaluate::{Feeds, Samples};
use graphlathe_ir::{DType, Model};
use graphlathe_precision::Quantizer;
use graphlathe_rewrite::{Error as PassError, Remedy};

use crate::Error;
use crate::held_out::HeldOut;
use crate::report::Report;

use super::attempt::Run;
use super::quantized;

impl Run<'_, '_> {
    /// Runs the pipeline and, where that is due, checks the result on the samples or on generated inputs.
    pub fn on(mut self, model: Model) -> Result<(Model, Report), Error> {
        let trusts_plan = self.plan.is_some() && self.samples.is_none();
        let is_checked = self.settings.verify || (self.precision.is_some() && !trusts_plan);
        let Run { settings, samples, .. } = self;
        if self.precision.is_none() && !settings.stated()?.is_empty() {
            let why = "limits of inputs and dimensions only apply to a change of precision";
            return Err(PassError::Pipeline(why.into()).into());
        }
        let quantizes = self.precision.as_ref().is_some_and(|x| x.precision.is_quantized());
        let progress = self.progress;
        let quantizer = |fitted: Vec<Feeds>| {
            if quantizes { Some(Quantizer::new(fitted, &quantized::stow, progress)) } else { None }
        };
        if !is_checked {
            return self.run_and_repair(model, None, quantizer(Vec::new()));
        }
        let envelope = self.envelope()?;
        let (evaluator, metric) = (self.evaluator, self.metric.cloned());
        let mut check_on = |samples: &dyn Samples, fitted: Vec<Feeds>| {
            let mut checker = Checker::new(evaluator, &model, samples);
            checker.envelope = envelope.clone();
            checker.metric = metric.clone();
            checker.arithmetic = settings.target_for(&model).arithmetic;
            checker.will_repair = self.precision.is_some() && self.plan.is_none();
            self.run_and_repair(model.clone(), Some(checker), quantizer(fitted))
        };
        if let Some(samples) = samples.filter(|_| !quantizes) {
            return check_on(samples, Vec::new());
        }
        let shaped = settings.with_fixed_shapes(&model)?;
        if let Some(samples) = samples {
            let (held_out, fitted) = HeldOut::split(samples, &shaped.graph)?;
            return check_on(&held_out, fitted);
        }
        envelope.stated.check_names(&shaped.graph)?;
        let outcome = with_generated_inputs(evaluator, &shaped, &envelope.stated, |inputs| {
            check_on(inputs, Vec::new())
        });
        outcome.map_err(|error| match error {
            Error::Check(cause @ CheckError::Evaluation { .. }) => {
                CheckError::OnGeneratedInputs { cause: cause.into() }.into()
            }
            _ => error,
        })
    }

    fn envelope(&self) -> Result<Envelope, Error> {
        let with_low_io = self.precision.as_ref().filter(|options| !options.low_io.is_empty());
        let interface = with_low_io.map(|options| match options.precision {
            precision if precision.is_quantized() => DType::F16,
            precision => precision.dtype(),
        });
        Ok(Envelope { stated: self.settings.stated()?, interface })
    }

    /// Runs the pipeline, and again with a search while a change of precision has too much error.
    /// A result that still misses its tolerance is an error.
    fn run_and_repair<'c>(
        &mut self,
        model: Model,
        mut checker: Option<Checker<'c>>,
        mut quantizer: Option<Quantizer<'c>>,
    ) -> Result<(Model, Report), Error> {
        if self.precision.is_none() || self.plan.is_some() {
            let remedy = if self.plan.is_some() { Some(Remedy::EditPlan) } else { None };
            return self
                .attempt(model, checker.as_mut(), quantizer.as_mut(), None)?
                .unless_it_misses(Vec::new(), remedy);
        }
        if let (Some(quantizer), Some(options)) = (&mut quantizer, self.precision.clone()) {
            return self.quantize_and_repair(&model, &options, checker.as_mut(), quantizer);
        }
        self.convert_and_repair(&model, checker)
    }
}
