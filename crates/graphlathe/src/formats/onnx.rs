//! Writes ONNX, with its weights inside or in a data file.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use graphlathe_backend_onnx::Layout;
use graphlathe_files::StagedFile;
use graphlathe_ir::Model;

use super::{Staged, Staging};
use crate::error::Cause;

pub(crate) fn data_path(model: &Path) -> PathBuf {
    model.with_added_extension("data")
}

pub(crate) fn stage(
    model: &Model,
    external_data: bool,
    staging: &mut Staging<'_>,
) -> Result<Staged, Cause> {
    let usual_path = data_path(staging.path());
    let mut layout = Layout::new(model, &usual_path, external_data)?;
    if !layout.has_data() {
        return Ok(Staged::single(staging.model_file(|file| layout.write_model(file.file()))?)?);
    }
    let data = staging.weights_file(&usual_path, |file| layout.write_data(file.file()))?;
    if data.target() != usual_path {
        layout = Layout::new(model, data.target(), true)?;
    }
    let message = staging.model_file(|file| layout.write_model(file.file()))?;
    let bytes = data.byte_len()? + message.byte_len()?;
    if !(message.target().exists() && data.target().exists()) {
        return Ok(Staged::pair(bytes, || StagedFile::commit_together(vec![data, message])));
    }
    let spare = staging.unused_name(&usual_path);
    let layout = Layout::new(model, &spare, true)?;
    let interim = staging.model_file(|file| layout.write_model(file.file()))?;
    Ok(Staged::pair(bytes, move || replace_pair(message, data, interim, &spare)))
}

/// The old model must never meet the new data. So `interim`, which reads the new data under the
/// name `spare`, goes first. Unlike [`StagedFile::commit_together`], this needs no symbolic links,
/// so the model is whole at every moment on any system.
fn replace_pair(
    message: StagedFile,
    mut data: StagedFile,
    interim: StagedFile,
    spare: &Path,
) -> io::Result<()> {
    let data_path = data.target().to_path_buf();
    data.set_target(spare.into());
    data.commit()?;
    if let Err(error) = interim.commit() {
        fs::remove_file(spare)?;
        return Err(error);
    }
    StagedFile::copy_of(spare, &data_path)?.commit()?;
    message.commit()?;
    fs::remove_file(spare)
}
