//! Where a model is saved, and what must not be lost by that.

use std::fmt;
use std::io::Write;
use std::path::{Path, PathBuf};

use graphlathe_files::cleanup::Uninterrupted;
use graphlathe_files::{FolderLock, InputFile, entry, extension};
use graphlathe_inspect::{ByteCount, printable};
use graphlathe_ir::Model;
use graphlathe_ir::text::{self, Detail};

use crate::error::Cause;
use crate::formats::{Staged, Staging, check_spared, circle, mdf, onnx};
use crate::neighbours::check_holds_no_weights;
use crate::source::input_files;
use crate::{Error, Source};

/// Extensions that promise a format which is not written.
const OTHER_FORMATS: [&str; 10] =
    ["json", "npy", "npz", "ort", "pt", "pt2", "tflite", "txt", "yaml", "yml"];

/// Where a model will be saved. Making one checks the path, so that a mistake costs no work.
#[derive(Clone, Debug)]
pub struct Destination {
    path: PathBuf,
    external_data: bool,
    /// What the model was read from.
    sources: Vec<Source>,
    /// Whether one of those is replaced.
    is_in_place: bool,
    spared: Vec<InputFile>,
}

/// What was written.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Saved {
    /// The model's own file.
    #[serde(serialize_with = "lossy")]
    pub path: PathBuf,
    /// Whether the weights are beside it, in a file of their own.
    pub external_data: bool,
    /// The size of what was written.
    pub bytes: u64,
    /// What had to be done to fit the model to the format, as sentences.
    pub notes: Vec<String>,
}

impl fmt::Display for Saved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.notes.iter().try_for_each(|note| writeln!(f, "note       {}", printable(note)))?;
        let data = if self.external_data { " and its data file" } else { "" };
        writeln!(f, "wrote      {}{data} ({})", self.path.display(), ByteCount(self.bytes))
    }
}

fn lossy<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

impl Destination {
    /// Fails if the folder is missing, if `path` is a folder or holds some model's weights, or if
    /// its extension names a format that is not written.
    pub fn new(path: impl AsRef<Path>) -> Result<Destination, Error> {
        let destination = Destination {
            path: path.as_ref().into(),
            external_data: false,
            sources: Vec::new(),
            is_in_place: false,
            spared: Vec::new(),
        };
        let path = &destination.path;
        entry(path).map_err(|error| destination.error(error))?;
        if path.is_dir() {
            return Err(destination.error("it is a folder"));
        }
        if OTHER_FORMATS.contains(&extension(path).as_str()) && !mdf::is_named(path) {
            return Err(destination.error("the formats that can be written are .onnx, .glir, .circle, .mdf.json and .mdf.yaml"));
        }
        check_holds_no_weights(path).map_err(|cause| destination.error(cause))?;
        Ok(destination)
    }

    /// Puts the weights in `NAME.data` even if the model is under 2 GiB.
    pub fn external_data(mut self, external: bool) -> Destination {
        self.external_data = external;
        self
    }

    /// Keeps the files of `source` from being overwritten, unless this is the model's own path.
    /// Nobody may read the result who may not read those files, and saving fails if they have changed.
    pub fn sparing(mut self, source: &Source) -> Result<Destination, Error> {
        self.sources.push(source.clone());
        if source.model.is_at(&entry(&self.path).map_err(|error| self.error(error))?) {
            self.is_in_place = true;
            return Ok(self);
        }
        self.spare(source.inputs().cloned())
    }

    /// Keeps other files from being overwritten, such as samples or a folder of them.
    pub fn sparing_files<'a>(
        self,
        paths: impl IntoIterator<Item = &'a Path>,
    ) -> Result<Destination, Error> {
        self.spare(input_files(paths))
    }

    fn spare(mut self, files: impl IntoIterator<Item = InputFile>) -> Result<Destination, Error> {
        self.spared.extend(files);
        check_spared(&self.path, &self.spared).map_err(|cause| self.error(cause))?;
        Ok(self)
    }

    /// The files appear whole or not at all.
    ///
    /// Windows cannot replace a file that the model is a view of. There, [`Destination::save_and_drop`] can.
    pub fn save(&self, model: &Model) -> Result<Saved, Error> {
        Ok(self.stage(model)?.commit()?.0)
    }

    /// Like [`Destination::save`], but lets go of the model before any file is replaced.
    pub fn save_and_drop(&self, model: Model) -> Result<Saved, Error> {
        let pending = self.stage(&model)?;
        drop(model);
        Ok(pending.commit()?.0)
    }

    /// Its file and the one that its weights usually go to.
    pub(crate) fn files(&self) -> [PathBuf; 2] {
        let weights_path = if mdf::is_named(&self.path) { mdf::npz_path } else { onnx::data_path };
        [self.path.clone(), weights_path(&self.path)]
    }

    pub(crate) fn is_in_place(&self) -> bool {
        self.is_in_place
    }

    /// Writes the files, and replaces nothing yet.
    pub(crate) fn stage(&self, model: &Model) -> Result<Pending<'_>, Error> {
        let check_sources = || self.sources.iter().try_for_each(Source::check_unchanged);
        check_sources()?;
        let readers = InputFile::readers(self.sources.iter().flat_map(Source::inputs));
        let mut staging = Staging::new(&self.path, &self.spared, readers, self.is_in_place);
        let staged = match extension(&self.path).as_str() {
            "glir" => stage_text(model, &staging),
            "circle" => circle::stage(model, &staging),
            _ if mdf::is_named(&self.path) => mdf::stage(model, &mut staging),
            _ => onnx::stage(model, self.external_data, &mut staging),
        };
        // A change spoils what was written, and explains a failure to write.
        check_sources()?;
        let mut staged = staged.map_err(|cause| self.error(cause))?;
        staged.notes.append(&mut staging.notes);
        let lock = staging.into_lock().map_err(|error| self.error(error))?;
        Ok(Pending { destination: self, staged, lock })
    }

    fn error(&self, cause: impl Into<Cause>) -> Error {
        Error::Write { path: self.path.clone(), cause: cause.into() }
    }
}

fn stage_text(model: &Model, staging: &Staging<'_>) -> Result<Staged, Cause> {
    let text = text::print(model, Detail::Complete);
    Ok(Staged::single(staging.model_file(|file| file.fill(|out| write!(out, "{text}")))?)?)
}

/// A model's files, ready to take their places.
pub(crate) struct Pending<'a> {
    destination: &'a Destination,
    staged: Staged,
    lock: FolderLock,
}

impl Pending<'_> {
    /// Until the lock is dropped, no other run replaces the files.
    pub fn commit(self) -> Result<(Saved, FolderLock), Error> {
        let Staged { bytes, external_data, notes, commit } = self.staged;
        let _whole = Uninterrupted::begin();
        commit().map_err(|error| self.destination.error(error))?;
        Ok((Saved { path: self.destination.path.clone(), external_data, bytes, notes }, self.lock))
    }
}
