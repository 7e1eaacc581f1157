//! Arrays in files, as the inputs of a pipeline.

use std::path::Path;

use graphlathe_bundle::Pipeline;
use graphlathe_files::samples::{self, Batching};
use graphlathe_ir::Graph;
use graphlathe_ir::evaluate::{Feeds, Samples};

use crate::error::{BundleError, Error};

/// The pipeline's inputs on each step, from arrays named `MODEL/PORT` with the steps along their
/// first axis. An array of the port's own shape serves for all steps.
pub fn read_sequence(path: &Path, pipeline: &Pipeline) -> Result<Vec<Feeds>, Error> {
    read_arrays(path, &pipeline.signature(pipeline.inputs().iter().copied()))
}

pub(super) fn read_arrays(path: &Path, signature: &Graph) -> Result<Vec<Feeds>, Error> {
    let samples = samples::read(path, signature, Batching::Whole)?;
    Ok(samples.batches().collect::<Result<_, _>>().map_err(BundleError::Values)?)
}
