//! Stepping a bundle on ONNX Runtime.

use std::path::Path;
use std::time::Instant;

use graphlathe_bundle::{Device, Stepper, stack};
use graphlathe_files::npz;
use graphlathe_ir::Tensor;
use graphlathe_ir::evaluate::{EvalError, Evaluator, Feeds};
use graphlathe_runtime::OnnxRuntime;
use graphlathe_runtime::binding::{BoundSession, Held};
use itertools::Itertools;

use super::{Bundle, Outline, Run};
use crate::error::BundleError;
use crate::{Error, ReportFile};

/// A session for each model. Only the pipeline's inputs and outputs pass through the host.
pub struct Sessions(Vec<BoundSession>);

impl Device for Sessions {
    type Value = Held;

    fn put(&self, tensor: &Tensor) -> Result<Held, EvalError> {
        Held::new(tensor)
    }

    fn get(&self, value: &Held) -> Result<Tensor, EvalError> {
        value.to_tensor()
    }

    fn run(&mut self, stage: usize, inputs: &[Held]) -> Result<Vec<Held>, EvalError> {
        self.0[stage].run(inputs)
    }
}

impl Run {
    /// Writes the outputs as an npz.
    pub fn save(&self, path: &Path) -> Result<(), Error> {
        self.write(&ReportFile::new(path, &[], [])?)
    }

    /// Like [`Run::save`], to a file that spares the run's inputs.
    pub fn write(&self, file: &ReportFile) -> Result<(), Error> {
        let arrays = self.outputs.iter().map(|(key, tensor)| (key.as_str(), tensor));
        file.commit(file.stage_with(|out| npz::write(out, arrays))?)
    }
}

impl Bundle {
    /// Loads the models, with the state at its initial values.
    pub fn start(&self, runtime: &OnnxRuntime) -> Result<Stepper<'_, Sessions>, Error> {
        self.onnx_models()?;
        let mut sessions = Vec::new();
        for (stage, (path, _)) in self.models.iter().enumerate() {
            let outputs = self.pipeline.outputs().iter().filter(|id| id.stage == stage);
            let session = runtime.bind(path, &outputs.map(|id| id.index).collect_vec());
            sessions.push(session.map_err(|error| match error {
                EvalError::Load(_) => BundleError::Load { path: path.clone(), error }.into(),
                _ => Error::Check(graphlathe_check::Error::Runtime(error)),
            })?);
        }
        let stepper = Stepper::new(&self.pipeline, Sessions(sessions), &self.initial);
        Ok(stepper.map_err(BundleError::Values)?)
    }

    /// Takes one step for each item of `sequence`, which holds the pipeline's inputs in order.
    pub fn run<'a>(
        &self,
        runtime: &OnnxRuntime,
        sequence: impl IntoIterator<Item = &'a Feeds>,
    ) -> Result<Run, Error> {
        let mut stepper = self.start(runtime)?;
        let (mut results, mut times) = (Vec::new(), Vec::new());
        for (step, inputs) in sequence.into_iter().enumerate() {
            let start = Instant::now();
            let outputs = stepper.step(inputs);
            times.push(start.elapsed().as_secs_f64() * 1e6);
            results.push(outputs.map_err(|error| BundleError::Step { step, error })?);
        }
        times.sort_by(f64::total_cmp);
        let quantile = |share: f64| times.get((times.len() as f64 * share) as usize).copied();
        let keys = Outline::of(&self.pipeline).outputs.into_iter().map(Into::into);
        Ok(Run {
            evaluator: runtime.describe(),
            steps: times.len(),
            median_step: quantile(0.5).unwrap_or_default(),
            slow_step: quantile(0.99).unwrap_or_default(),
            outputs: keys.zip(stack(&results).map_err(BundleError::Values)?).collect(),
        })
    }
}
