//! The files that a run reads.

use std::io;
use std::path::{Path, PathBuf};

use graphlathe_files::{InputFile, extension, samples};

use crate::Error;

/// The files that a model was read from.
#[derive(Clone, Debug)]
pub struct Source {
    pub(crate) model: InputFile,
    pub(crate) data_files: Vec<InputFile>,
    /// Whether the model's weights are views of the files.
    is_mapped: bool,
}

impl Source {
    /// To be called before the file is read.
    pub(crate) fn of(path: &Path) -> Source {
        let is_mapped = extension(path) != "glir";
        Source { model: InputFile::new(path), data_files: Vec::new(), is_mapped }
    }

    pub(crate) fn with_data_files(self, paths: &[PathBuf]) -> Source {
        Source { data_files: paths.iter().map(|path| InputFile::new(path)).collect(), ..self }
    }

    /// The model's own file.
    pub fn path(&self) -> &Path {
        self.model.path()
    }

    /// That file, and those of its weights.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.inputs().map(InputFile::path)
    }

    /// The same files, for a copy of the model that is no view of them.
    pub fn unmapped(&self) -> Source {
        Source { is_mapped: false, ..self.clone() }
    }

    /// Fails if a mapped file has been written to since it was read. The model then has other
    /// weights, and reading one past the file's new end would end the process.
    pub fn check_unchanged(&self) -> Result<(), Error> {
        if self.is_mapped { check_unchanged(self.inputs()) } else { Ok(()) }
    }

    pub(crate) fn inputs(&self) -> impl Iterator<Item = &InputFile> {
        std::iter::once(&self.model).chain(&self.data_files)
    }
}

/// The files at `paths`, where a folder stands for the samples in it.
pub(crate) fn input_files<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Vec<InputFile> {
    let files = paths.into_iter().flat_map(|path| samples::files(path).unwrap_or_default());
    files.map(|file| InputFile::new(&file)).collect()
}

pub(crate) fn check_unchanged<'a>(
    inputs: impl IntoIterator<Item = &'a InputFile>,
) -> Result<(), Error> {
    match inputs.into_iter().find(|input| input.has_changed()) {
        Some(input) => Err(changed(input)),
        None => Ok(()),
    }
}

pub(crate) fn changed(input: &InputFile) -> Error {
    let cause = io::Error::other("it was truncated or changed while it was in use");
    Error::read(input.path(), cause)
}
