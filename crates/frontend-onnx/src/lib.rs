//! Reads ONNX into the IR, losing nothing and optimising nothing. Weights are mapped, not copied.

mod diagnose;
mod error;
mod files;
mod graph;
mod locations;
mod model;
mod notes;
mod releasing;
mod tensor;
mod types;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use graphlathe_files::{InputFile, Mapping};
use graphlathe_ir::Model;

pub use error::Error;
use files::DataFiles;
pub use locations::data_locations;
use tensor::TensorReader;

/// A model, and the files beside it that its weights are views of.
pub struct Loaded {
    /// The model.
    pub model: Model,
    /// Each data file, by the path that the model names and by its path with links resolved.
    pub data_files: Vec<PathBuf>,
}

/// Reads the model at `path`, with its external data.
///
/// The files must not be changed in place while the model is alive. Replacing them is safe.
pub fn read_file(path: &Path) -> Result<Loaded, Error> {
    const RETRIES: usize = 10;
    for _ in 0..RETRIES {
        let before = InputFile::new(path);
        let loaded = read_once(path);
        // A writer replaces a model before its data. So if the model has not been replaced, the
        // data that was read belongs to it.
        if !before.is_replaced() {
            return loaded;
        }
    }
    read_once(path)
}

fn read_once(path: &Path) -> Result<Loaded, Error> {
    let mapping = Mapping::open(path)?;
    let bytes = Mapping::shared_bytes(&mapping);
    let mut tensors = TensorReader::new(Some(Arc::clone(&mapping)), Some(DataFiles::beside(path)?));
    let model = model::read(bytes, &mut tensors)?;
    mapping.release_all();
    Ok(Loaded { model, data_files: tensors.files.map(DataFiles::into_paths).unwrap_or_default() })
}

/// Reads a model that has no external data.
pub fn read_bytes(bytes: Bytes) -> Result<Model, Error> {
    model::read(bytes, &mut TensorReader::new(None, None))
}
