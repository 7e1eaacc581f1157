//! Writes the IR as ONNX. Tensors are streamed, and files appear whole or not at all.

mod encode;
mod rope;
mod types;

use std::path::{Path, PathBuf};

use graphlathe_files::StagedFile;
use graphlathe_ir::Model;

use encode::{External, encode};
use rope::Rope;

/// Protobuf readers refuse longer messages.
const MAX_MESSAGE: usize = i32::MAX as usize;

/// Why a model was not written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The system refused.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// The model has something that the format lacks, or is too large for it.
    #[error("ONNX cannot hold this model: {0}")]
    Unsupported(String),
}

/// How a model goes into its files.
#[derive(Clone, Copy, Debug, Default)]
pub struct WriteOptions {
    /// Puts the weights in `NAME.data` even if the model is under 2 GiB.
    pub external_data: bool,
    /// Waits for the disk before replacing anything, for when the old file is the only copy.
    pub durable: bool,
}

/// A model that is encoded and laid out, but whose tensors have not been read yet.
pub struct Layout<'a> {
    model: &'a Model,
    path: &'a Path,
    durable: bool,
    message: Rope,
    data: Rope,
}

impl<'a> Layout<'a> {
    /// Moves the weights to a data file if they are asked to go there, or must.
    pub fn new(
        model: &'a Model,
        path: &'a Path,
        options: WriteOptions,
    ) -> Result<Layout<'a>, Error> {
        let inline = (!options.external_data).then(|| encode(model, None)).transpose()?;
        let (message, data) = match inline.filter(|message| message.len() <= MAX_MESSAGE) {
            Some(message) => (message, Rope::default()),
            None => encode_beside(model, &data_path(path))?,
        };
        Ok(Layout { model, path, durable: options.durable, message, data })
    }

    /// The data file that will be written, if any.
    pub fn data_path(&self) -> Option<PathBuf> {
        (self.data.len() > 0).then(|| data_path(self.path))
    }

    /// The size of both files together.
    pub fn byte_len(&self) -> usize {
        self.message.len() + self.data.len()
    }

    /// Reads the tensors, and replaces the files.
    pub fn write(self) -> Result<(), Error> {
        let stage = |rope: &Rope, path: &Path| {
            let mut file = StagedFile::new(path, self.durable)?;
            rope.write_to(file.file()).map(|()| file)
        };
        let message = stage(&self.message, self.path)?;
        if let Some(data_path) = self.data_path() {
            let data = stage(&self.data, &data_path)?;
            if self.path.exists() && data_path.exists() {
                // Two files cannot be replaced at once, and the old model must never meet the new
                // data. So an interim model, which reads the new data under another name, goes first.
                let mut spare = data.second_name()?;
                stage(&encode_beside(self.model, &spare)?.0, self.path)?.commit()?;
                spare.disable_cleanup(true);
                data.commit()?;
                message.commit()?;
                return Ok(spare.close()?);
            }
            data.commit()?;
        }
        Ok(message.commit()?)
    }
}

/// A model of less than 2 GiB that is encoded, but whose tensors have not been read yet.
pub struct Encoded(Rope);

impl Encoded {
    /// Fails if the model is too large, or if ONNX cannot hold it.
    pub fn new(model: &Model) -> Result<Encoded, Error> {
        within_limit(encode(model, None)?).map(Encoded)
    }

    /// How long it is.
    pub fn byte_len(&self) -> usize {
        self.0.len()
    }

    /// Writes it into a buffer of [`Encoded::byte_len`] bytes.
    pub fn fill(&self, buffer: &mut [u8]) {
        self.0.fill(buffer);
    }
}

/// Encodes a model of less than 2 GiB in memory.
pub fn to_bytes(model: &Model) -> Result<Vec<u8>, Error> {
    let encoded = Encoded::new(model)?;
    let mut bytes = vec![0; encoded.byte_len()];
    encoded.fill(&mut bytes);
    Ok(bytes)
}

fn data_path(model: &Path) -> PathBuf {
    model.with_added_extension("data")
}

fn encode_beside(model: &Model, data: &Path) -> Result<(Rope, Rope), Error> {
    let location = data.file_name().and_then(|name| name.to_str());
    let location = location
        .ok_or_else(|| Error::Unsupported("the name of its data file is not UTF-8".into()))?;
    let mut external = External { location, data: Rope::default() };
    Ok((within_limit(encode(model, Some(&mut external))?)?, external.data))
}

fn within_limit(message: Rope) -> Result<Rope, Error> {
    match message.len() {
        ..=MAX_MESSAGE => Ok(message),
        len => Err(Error::Unsupported(format!(
            "{len} bytes must be in one message, and the limit is 2 GiB"
        ))),
    }
}
