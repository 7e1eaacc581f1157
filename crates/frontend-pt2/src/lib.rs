//! Reads torch.export archives (`.pt2`) into the graphlathe IR, as standard ONNX operators.
//!
//! No Python runs and nothing is unpickled. `archive`, `program` and `weights` read the file;
//! `translate` walks the program and resolves its in-place operators; `ops` holds one rule for each
//! PyTorch operator, written with the helpers in `build`.

mod archive;
mod build;
mod call;
mod error;
mod layout;
mod ops;
mod program;
mod source;
mod sympy;
mod translate;
mod weights;

use std::path::Path;
use std::sync::Arc;

use graphlathe_files::Mapping;
use graphlathe_ir::{Bytes, Model, Storage};

use archive::Archive;
pub use error::{Error, Unsupported};

/// Reads the archive at `path`. Weights are views of the mapped file, which must not be changed in
/// place while the model is alive.
pub fn read_file(path: &Path) -> Result<Model, Error> {
    read(Mapping::open(path)?)
}

/// Reads an archive that is in memory. Weights are views of `bytes`.
pub fn read_bytes(bytes: Bytes) -> Result<Model, Error> {
    read(Arc::new(archive::InMemory(bytes)))
}

fn read(storage: Arc<dyn Storage>) -> Result<Model, Error> {
    let mut archive = Archive::open(&storage)?;
    let program = archive.program()?;
    let weights = weights::read(&mut archive, &program)?;
    translate::model(&program, &weights)
}
