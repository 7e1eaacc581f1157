//! Pipelines of models with state, in LEAPP's format.
//!
//! ```no_run
//! # #[cfg(feature = "runtime")] {
//! use graphlathe::bundle::{self, Bundle};
//! use graphlathe::runtime::{OnnxRuntime, RuntimeOptions};
//!
//! let bundle = Bundle::open("policy/bundle.yaml")?;
//! let runtime = OnnxRuntime::new(RuntimeOptions::default());
//! let mut stepper = bundle.start(&runtime)?;
//! for inputs in bundle::read_sequence("episode.npz".as_ref(), bundle.pipeline())? {
//!     let outputs = stepper.step(&inputs)?;
//! }
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod create;
mod open;
mod optimize;
mod report;
#[cfg(feature = "runtime")]
mod run;
mod write;

use std::path::{Path, PathBuf};

use graphlathe_bundle::Manifest;
use graphlathe_files::InputFile;
use graphlathe_files::samples::{self, Batching};
use graphlathe_ir::evaluate::{Feeds, Samples};
use graphlathe_ir::{Graph, Model};
use graphlathe_rewrite as passes;
use itertools::Itertools;

use crate::Error;
pub use create::{Recipe, create};
pub use graphlathe_bundle::{Pipeline, Stepper, Wiring};
pub use open::verify;
pub use optimize::Optimization;
pub use report::{Created, ModelReport, Optimized, Outline, Run, Verification};
#[cfg(feature = "runtime")]
pub use run::Sessions;

/// A bundle whose checksums and wiring are right.
pub struct Bundle {
    path: PathBuf,
    manifest: Manifest,
    pipeline: Pipeline,
    initial: Feeds,
    /// For each stage, its file and, if that is ONNX, its model.
    models: Vec<(PathBuf, Option<Model>)>,
    /// Every file that it consists of.
    files: Vec<InputFile>,
    notes: Vec<String>,
}

impl Bundle {
    /// Its models and their wiring.
    pub fn pipeline(&self) -> &Pipeline {
        &self.pipeline
    }

    /// Every file that it consists of.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(InputFile::path)
    }

    /// Fails unless every model is ONNX.
    fn onnx_models(&self) -> Result<Vec<Model>, Error> {
        let mut models = Vec::new();
        for ((name, file), (_, model)) in self.manifest.files().zip(&self.models) {
            let backend = file.backend.as_deref().unwrap_or_default();
            let why = || format!("{name:?} is for LEAPP's backend {backend:?}; export it as ONNX");
            models.push(model.clone().ok_or_else(|| refused(why()))?);
        }
        Ok(models)
    }
}

fn refused(why: impl ToString) -> Error {
    passes::Error::Refused(why.to_string()).into()
}

fn unreadable(path: &Path, cause: impl Into<crate::error::Cause>) -> Error {
    Error::Read { path: path.into(), cause: cause.into() }
}

fn unwritable(path: &Path, cause: impl Into<crate::error::Cause>) -> Error {
    Error::Write { path: path.into(), cause: cause.into() }
}

/// The pipeline's inputs on each step, from arrays named `MODEL/PORT` with the steps along their
/// first axis. An array of the port's own shape serves for all steps.
pub fn read_sequence(path: &Path, pipeline: &Pipeline) -> Result<Vec<Feeds>, Error> {
    read_arrays(path, &pipeline.signature(pipeline.inputs().iter().copied()))
}

fn read_arrays(path: &Path, signature: &Graph) -> Result<Vec<Feeds>, Error> {
    samples::read(path, signature, Batching::Whole)?.batches().try_collect().map_err(refused)
}
