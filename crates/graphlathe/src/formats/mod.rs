//! The formats that a model has to be legalized for before a back end can write it.

pub(crate) mod circle;
pub(crate) mod mdf;

use std::fs::File;
use std::io::{self, BufWriter, Write};

use graphlathe_files::StagedFile;

pub(crate) struct Written {
    pub bytes: u64,
    /// Whether weights went to a second file.
    pub external_data: bool,
    pub notes: Vec<String>,
}

/// Writes a staged file through a buffer, and gives its length.
pub(crate) fn fill(
    staged: &mut StagedFile,
    write: impl FnOnce(&mut BufWriter<&mut File>) -> io::Result<()>,
) -> io::Result<u64> {
    let mut out = BufWriter::new(staged.file());
    write(&mut out)?;
    out.flush()?;
    Ok(out.get_ref().metadata()?.len())
}
