//! Models in files. The extension chooses the format, and ONNX is the default.

use std::fmt;
use std::io::Write;
use std::path::{Path, PathBuf};

use graphlathe_backend_onnx::{Layout, WriteOptions};
pub(crate) use graphlathe_files::extension;
use graphlathe_files::{Mapping, StagedFile};
use graphlathe_inspect::{ByteCount, printable};
use graphlathe_ir::text::{self, Detail};
use graphlathe_ir::{Bytes, Model};

use crate::Error;
use crate::formats::{Written, circle, fill, mdf};

pub(crate) type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Extensions that promise a format which is not written.
const OTHER_FORMATS: [&str; 8] = ["json", "ort", "pt", "pt2", "tflite", "txt", "yaml", "yml"];

/// The files that a model was read from.
#[derive(Clone, Debug)]
pub struct Source {
    path: PathBuf,
    pub(crate) data_files: Vec<PathBuf>,
}

impl Source {
    pub(crate) fn of(path: &Path) -> Source {
        Source { path: path.into(), data_files: Vec::new() }
    }

    /// The model's own file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// That file, and those of its weights.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        std::iter::once(&self.path).chain(&self.data_files).map(PathBuf::as_path)
    }
}

/// Reads ONNX, a torch.export archive (`.pt2`) or the text form (`.glir`).
///
/// Weights are mapped, so the files must not be changed in place while the model is alive.
pub fn load(path: impl AsRef<Path>) -> Result<(Model, Source), Error> {
    let path = path.as_ref();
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
    let (model, data_files) = read().map_err(|cause| Error::Read { path: path.into(), cause })?;
    Ok((model, Source { path: path.into(), data_files }))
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

/// Where a model will be saved. Making one checks the path, so that a mistake costs no work.
#[derive(Clone, Debug)]
pub struct Destination {
    path: PathBuf,
    options: WriteOptions,
    /// Files that another model needs.
    spared: Vec<PathBuf>,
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

/// The folder's real path with the file's own name: what a rename onto `path` replaces.
pub(crate) fn entry(path: &Path) -> std::io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    let unusable = |error: std::io::Error| {
        std::io::Error::new(error.kind(), format!("its folder cannot be used: {error}"))
    };
    Ok(path
        .parent()
        .unwrap_or(&path)
        .canonicalize()
        .map_err(unusable)?
        .join(path.file_name().unwrap_or_default()))
}

impl Destination {
    /// Fails if the folder is missing, if `path` is a folder, or if its extension names a format
    /// that is not written.
    pub fn new(path: impl AsRef<Path>) -> Result<Destination, Error> {
        let destination = Destination {
            path: path.as_ref().into(),
            options: WriteOptions::default(),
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
        Ok(destination)
    }

    /// Puts the weights in `NAME.data` even if the model is under 2 GiB.
    pub fn external_data(mut self, external: bool) -> Destination {
        self.options.external_data = external;
        self
    }

    /// Keeps the files of `source` from being overwritten, unless this is the model's own path.
    pub fn sparing(mut self, source: &Source) -> Result<Destination, Error> {
        let own = entry(&self.path).map_err(|error| self.error(error))?;
        let model = [entry(&source.path), source.path.canonicalize()]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>();
        self.options.durable = model.contains(&own);
        if !self.options.durable {
            self.spared = [model, source.data_files.clone()].concat();
        }
        self.check_spared(&self.path).map_err(|cause| self.error(cause))?;
        Ok(self)
    }

    /// Its file and the one that its weights may go to.
    pub(crate) fn files(&self) -> [PathBuf; 2] {
        [self.path.clone(), self.path.with_added_extension("data")]
    }

    /// The files appear whole or not at all.
    pub fn save(&self, model: &Model) -> Result<Saved, Error> {
        let written = match extension(&self.path).as_str() {
            "glir" => self.save_text(model),
            "circle" => circle::save(model, self),
            _ if mdf::is_named(&self.path) => mdf::save(model, self),
            _ => self.save_onnx(model),
        };
        let Written { bytes, external_data, notes } = written.map_err(|cause| self.error(cause))?;
        Ok(Saved { path: self.path.clone(), external_data, bytes, notes })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Starts the model's file or one beside it, unless that would overwrite a file of the source.
    pub(crate) fn stage(&self, path: &Path) -> Result<StagedFile, Cause> {
        self.check_spared(path)?;
        Ok(StagedFile::new(path, self.options.durable)?)
    }

    fn save_onnx(&self, model: &Model) -> Result<Written, Cause> {
        let layout = Layout::new(model, &self.path, self.options)?;
        let (bytes, data) = (layout.byte_len() as u64, layout.data_path());
        data.iter().try_for_each(|data| self.check_spared(data))?;
        layout.write()?;
        Ok(Written { bytes, external_data: data.is_some(), notes: Vec::new() })
    }

    fn save_text(&self, model: &Model) -> Result<Written, Cause> {
        let mut staged = self.stage(&self.path)?;
        let text = text::print(model, Detail::Complete);
        let bytes = fill(&mut staged, |out| write!(out, "{text}"))?;
        staged.commit()?;
        Ok(Written { bytes, external_data: false, notes: Vec::new() })
    }

    fn check_spared(&self, path: &Path) -> Result<(), Cause> {
        match self.spared.contains(&entry(path)?) {
            true => Err(format!(
                "that would overwrite {}, which the input model needs; choose another name",
                path.display()
            )
            .into()),
            false => Ok(()),
        }
    }

    fn error(&self, cause: impl Into<Cause>) -> Error {
        Error::Write { path: self.path.clone(), cause: cause.into() }
    }
}
