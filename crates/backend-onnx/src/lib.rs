//! Writes the IR as ONNX. Tensors are streamed.

mod encode;
mod error;
mod messages;
mod rope;
mod types;

use std::fs::File;
use std::io;
use std::path::Path;

use graphlathe_ir::Model;

use encode::{External, encode};
pub use error::{Error, Unsupported};
use rope::Rope;

/// Protobuf readers refuse longer messages.
const MAX_MESSAGE: usize = i32::MAX as usize;

/// A model that is encoded and laid out, but whose tensors have not been read yet.
pub struct Layout {
    message: Rope,
    data: Rope,
}

impl Layout {
    /// The weights go to the file `data`, beside the model, if `external` is set or if the model
    /// would pass 2 GiB. What that file holds does not depend on its name.
    pub fn new(model: &Model, data: &Path, external: bool) -> Result<Layout, Error> {
        if !external {
            let message = encode(model, None)?;
            if message.len() <= MAX_MESSAGE {
                return Ok(Layout { message, data: Rope::default() });
            }
        }
        let location = data.file_name().and_then(|name| name.to_str());
        let location = location.ok_or(Unsupported::DataFileName)?;
        let mut external = External { location, data: Rope::default() };
        let message = within_limit(encode(model, Some(&mut external))?)?;
        Ok(Layout { message, data: external.data })
    }

    /// Whether any weight is left for [`Layout::write_data`].
    pub fn has_data(&self) -> bool {
        self.data.len() > 0
    }

    /// Of both files together.
    pub fn byte_len(&self) -> u64 {
        (self.message.len() + self.data.len()) as u64
    }

    /// Writes the model's own file.
    pub fn write_model(&self, file: &mut File) -> io::Result<()> {
        self.message.write_to(file)
    }

    /// Writes the data file.
    pub fn write_data(&self, file: &mut File) -> io::Result<()> {
        self.data.write_to(file)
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

fn within_limit(message: Rope) -> Result<Rope, Error> {
    if message.len() > MAX_MESSAGE {
        return Err(Unsupported::TooLarge { bytes: message.len() }.into());
    }
    Ok(message)
}
