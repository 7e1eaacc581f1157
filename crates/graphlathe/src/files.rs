//! Models in files. The extension chooses the format: `.glir` is the text form, and the rest is ONNX.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use graphlathe_backend_onnx::{Layout, StagedFile, WriteOptions};
use graphlathe_ir::text::{self, Detail};
use graphlathe_ir::{Bytes, Model};

use crate::Error;

pub(crate) type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Extensions that promise a format which is not written.
const OTHER_FORMATS: [&str; 9] =
    ["circle", "json", "ort", "pt", "pt2", "tflite", "txt", "yaml", "yml"];

/// The files that a model was read from.
#[derive(Clone, Debug)]
pub struct Source {
    path: PathBuf,
    data_files: Vec<PathBuf>,
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Weights are mapped, so the files must not be changed in place while the model is alive.
pub fn load(path: impl AsRef<Path>) -> Result<(Model, Source), Error> {
    let path = path.as_ref();
    let read = || -> Result<_, Cause> {
        if extension(path) == "glir" {
            return Ok((text::parse(&std::fs::read_to_string(path)?)?, Vec::new()));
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
    #[serde(serialize_with = "lossy")]
    pub path: PathBuf,
    /// Whether the weights are beside it, in a file whose name ends in `.data`.
    pub external_data: bool,
    pub bytes: u64,
}

fn lossy<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

/// The folder's real path with the file's own name: what a rename onto `path` replaces.
fn entry(path: &Path) -> std::io::Result<PathBuf> {
    let path = std::path::absolute(path)?;
    Ok(path.parent().unwrap_or(&path).canonicalize()?.join(path.file_name().unwrap_or_default()))
}

impl Destination {
    pub fn new(path: impl AsRef<Path>) -> Result<Destination, Error> {
        let destination = Destination {
            path: path.as_ref().into(),
            options: WriteOptions::default(),
            spared: Vec::new(),
        };
        let path = &destination.path;
        entry(path)
            .map_err(|error| destination.error(format!("its folder cannot be used: {error}")))?;
        if path.is_dir() {
            return Err(destination.error("it is a folder"));
        }
        if OTHER_FORMATS.contains(&extension(path).as_str()) {
            return Err(destination.error("the formats that can be written are .onnx and .glir"));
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

    /// Fails if another file that is written beside the model would replace it or its source.
    pub fn check_companion(&self, path: &Path, source: &Source) -> Result<(), Error> {
        let taken = [&self.path, &source.path]
            .into_iter()
            .chain(&source.data_files)
            .filter_map(|path| entry(path).ok());
        match entry(path).is_ok_and(|own| taken.into_iter().any(|other| other == own)) {
            true => {
                Err(Error::Write { path: path.into(), cause: "that is a file of the model".into() })
            }
            false => Ok(()),
        }
    }

    /// The files appear whole or not at all.
    pub fn save(&self, model: &Model) -> Result<Saved, Error> {
        let written = if extension(&self.path) == "glir" {
            self.save_text(model)
        } else {
            self.save_onnx(model)
        };
        let (bytes, external_data) = written.map_err(|cause| self.error(cause))?;
        Ok(Saved { path: self.path.clone(), external_data, bytes })
    }

    fn save_onnx(&self, model: &Model) -> Result<(u64, bool), Cause> {
        let layout = Layout::new(model, &self.path, self.options)?;
        let (bytes, data) = (layout.byte_len() as u64, layout.data_path());
        data.iter().try_for_each(|data| self.check_spared(data))?;
        layout.write()?;
        Ok((bytes, data.is_some()))
    }

    fn save_text(&self, model: &Model) -> Result<(u64, bool), Cause> {
        let mut staged = StagedFile::new(&self.path, self.options.durable)?;
        let mut writer = BufWriter::new(staged.file());
        write!(writer, "{}", text::print(model, Detail::Complete))?;
        let bytes = writer.into_inner().map_err(|error| error.into_error())?.metadata()?.len();
        staged.commit()?;
        Ok((bytes, false))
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
