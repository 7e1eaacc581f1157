//! A file that a run reads, as it was at the start.

use std::fs::Metadata;
use std::path::{Path, PathBuf};

use crate::{Readers, entries};

/// Tells whether an output would take an input's place, and whether the input is still as it was.
#[derive(Clone, Debug)]
pub struct InputFile {
    path: PathBuf,
    entries: Vec<PathBuf>,
    before: Option<Metadata>,
    readers: Readers,
}

impl InputFile {
    /// The file need not exist.
    pub fn new(path: &Path) -> InputFile {
        InputFile {
            path: path.into(),
            entries: entries(path),
            before: path.metadata().ok(),
            readers: Readers::of(path),
        }
    }

    /// As it was given.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether replacing this [`entry`](crate::entry) would change what is read.
    pub fn is_at(&self, entry: &Path) -> bool {
        self.entries.iter().any(|own| own == entry)
    }

    /// Those who may read all of `inputs`.
    pub fn readers<'a>(inputs: impl IntoIterator<Item = &'a InputFile>) -> Readers {
        inputs.into_iter().map(|input| input.readers).fold(Readers::Everyone, Readers::and)
    }

    /// Whether the file itself has been written to or truncated, which a mapping of it would show.
    /// Replacing or removing it is no such change.
    pub fn has_changed(&self) -> bool {
        let now = self.entries.last().and_then(|real| real.metadata().ok());
        let (Some(before), Some(now)) = (&self.before, now) else { return false };
        let differs = before.len() != now.len() || before.modified().ok() != now.modified().ok();
        differs && is_same_file(before, &now)
    }

    /// Whether its path leads to another file by now.
    pub fn is_replaced(&self) -> bool {
        match (&self.before, self.path.metadata()) {
            (Some(before), Ok(now)) => !is_same_file(before, &now),
            _ => false,
        }
    }
}

/// The time of creation tells a new file from a removed one whose inode it has taken.
fn is_same_file(a: &Metadata, b: &Metadata) -> bool {
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        if a.dev() != b.dev() || a.ino() != b.ino() {
            return false;
        }
    }
    a.created().ok() == b.created().ok()
}
