//! A bundle that has been opened.

use std::path::{Path, PathBuf};

use graphlathe_bundle::{Manifest, Pipeline};
use graphlathe_files::InputFile;
use graphlathe_ir::Model;
use graphlathe_ir::evaluate::Feeds;

use crate::error::BundleError;

/// A bundle whose checksums and wiring are right.
pub struct Bundle {
    pub(super) path: PathBuf,
    pub(super) manifest: Manifest,
    pub(super) pipeline: Pipeline,
    pub(super) initial: Feeds,
    /// For each stage, its file and, if that is ONNX, its model.
    pub(super) models: Vec<(PathBuf, Option<Model>)>,
    /// Every file that it consists of.
    pub(super) files: Vec<InputFile>,
    pub(super) notes: Vec<String>,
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
    pub(super) fn onnx_models(&self) -> Result<Vec<Model>, BundleError> {
        let mut models = Vec::new();
        for ((name, file), (_, model)) in self.manifest.files().zip(&self.models) {
            let Some(model) = model else {
                let backend = file.backend.clone().unwrap_or_default();
                return Err(BundleError::NotOnnx { model: name.to_string(), backend });
            };
            models.push(model.clone());
        }
        Ok(models)
    }
}
