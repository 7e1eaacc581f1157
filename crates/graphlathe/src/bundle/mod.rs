//! Pipelines of models with state, in LEAPP's format.
//!
//! ```no_run
//! use graphlathe::bundle::{self, Bundle};
//! use graphlathe::runtime::{OnnxRuntime, RuntimeOptions};
//!
//! let bundle = Bundle::open("policy/bundle.yaml")?;
//! let runtime = OnnxRuntime::new(RuntimeOptions::default());
//! let mut stepper = bundle.start(&runtime)?;
//! for inputs in bundle::read_sequence("episode.npz".as_ref(), bundle.pipeline())? {
//!     let outputs = stepper.step(&inputs)?;
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod create;
mod open;
mod optimize;
mod run;
mod write;

use std::path::{Path, PathBuf};

use graphlathe_bundle::Manifest;
use graphlathe_ir::Model;
use graphlathe_ir::evaluate::Feeds;
use graphlathe_passes as passes;

use crate::Error;
pub use create::{Recipe, create};
pub use graphlathe_bundle::{Pipeline, Stepper, Wiring};
pub use open::{Verification, verify};
pub use optimize::{ModelReport, Optimization, Optimized};
pub use run::{Run, Sessions, read_sequence};

/// A bundle whose checksums and wiring are right.
pub struct Bundle {
    path: PathBuf,
    manifest: Manifest,
    pipeline: Pipeline,
    initial: Feeds,
    /// For each stage, its file and, if that is ONNX, its model.
    models: Vec<(PathBuf, Option<Model>)>,
    /// Every file that it consists of.
    files: Vec<PathBuf>,
    notes: Vec<String>,
}

/// A pipeline in brief, with each port as `MODEL/PORT`.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Outline {
    /// In the order in which they run.
    pub models: Vec<String>,
    /// What the caller feeds on each step.
    pub inputs: Vec<String>,
    /// What the caller gets from each step.
    pub outputs: Vec<String>,
    /// The inputs that feedback leads to.
    pub state: Vec<String>,
}

impl Outline {
    /// The names in a pipeline.
    pub fn of(pipeline: &Pipeline) -> Outline {
        Outline {
            models: pipeline.stages().iter().map(|stage| stage.name.clone()).collect(),
            inputs: pipeline.inputs().iter().map(|&id| pipeline.input_key(id)).collect(),
            outputs: pipeline.outputs().iter().map(|&id| pipeline.output_key(id)).collect(),
            state: pipeline.state().map(|id| pipeline.input_key(id)).collect(),
        }
    }
}

impl Bundle {
    /// Its models and their wiring.
    pub fn pipeline(&self) -> &Pipeline {
        &self.pipeline
    }

    /// Fails unless every model is ONNX.
    fn onnx_models(&self) -> Result<Vec<Model>, Error> {
        let files = self.manifest.files();
        let model = |((name, file), (_, model)): (
            (&str, &graphlathe_bundle::ModelFile),
            &(_, Option<Model>),
        )| {
            model.clone().ok_or_else(|| {
                let backend = file.backend.as_deref().unwrap_or_default();
                refused(format!(
                    "the model {name:?} is for the backend {backend:?}; export it with LEAPP as ONNX"
                ))
            })
        };
        files.zip(&self.models).map(model).collect()
    }
}

fn refused(why: impl ToString) -> Error {
    passes::Error::Refused(why.to_string()).into()
}

fn unreadable(path: &Path, cause: impl Into<crate::files::Cause>) -> Error {
    Error::Read { path: path.into(), cause: cause.into() }
}

fn unwritable(path: &Path, cause: impl Into<crate::files::Cause>) -> Error {
    Error::Write { path: path.into(), cause: cause.into() }
}
