//! Models in files. The extension chooses the format, and ONNX is the default.

use std::path::Path;

use graphlathe_files::{Mapping, extension};
use graphlathe_ir::{Bytes, Model, text};

use crate::error::Cause;
use crate::{Destination, Error, Saved, Source};

/// Reads ONNX, a torch.export archive (`.pt2`) or the text form (`.glir`).
///
/// Weights are mapped, so the files must not be changed in place while the model is alive.
pub fn load(path: impl AsRef<Path>) -> Result<(Model, Source), Error> {
    let path = path.as_ref();
    let source = Source::of(path);
    let read = || -> Result<_, Cause> {
        if extension(path) == "glir" {
            return Ok((text::parse(Mapping::open(path)?.text()?)?, Vec::new()));
        }
        if extension(path) == "pt2" {
            return Ok((graphlathe_frontend_pt2::read_file(path)?, Vec::new()));
        }
        let loaded = graphlathe_frontend_onnx::read_file(path)?;
        Ok((loaded.model, loaded.data_files))
    };
    let (model, data_files) = read().map_err(|cause| Error::read(path, cause))?;
    Ok((model, source.with_data_files(&data_files)))
}

/// Decodes an ONNX model that has no external data. Its weights are views of `bytes`.
pub fn load_bytes(bytes: impl Into<Bytes>) -> Result<Model, Error> {
    Ok(graphlathe_frontend_onnx::read_bytes(bytes.into())?)
}

/// Writes a model, whole or not at all, in the format of the path's extension. [`Destination`] has more choices.
pub fn save(model: &Model, path: impl AsRef<Path>) -> Result<Saved, Error> {
    Destination::new(path)?.save(model)
}

/// Encodes a model of less than 2 GiB as ONNX.
pub fn to_bytes(model: &Model) -> Result<Vec<u8>, Error> {
    Ok(graphlathe_backend_onnx::to_bytes(model)?)
}
