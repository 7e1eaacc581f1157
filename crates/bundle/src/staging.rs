//! A bundle's files appear only once all have been written.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use tempfile::{Builder, TempDir};

/// A temporary folder. Dropping it without [`StagedFolder::commit`] leaves nothing behind.
pub struct StagedFolder {
    staging: TempDir,
    target: PathBuf,
}

impl StagedFolder {
    /// `target` need not exist, but the folder above it must.
    pub fn new(target: &Path) -> io::Result<StagedFolder> {
        let target = std::path::absolute(target)?;
        if target.exists() && !target.is_dir() {
            return Err(io::Error::other("it exists, and is not a folder"));
        }
        let home = if target.is_dir() { &target } else { target.parent().unwrap_or(&target) };
        Ok(StagedFolder {
            staging: Builder::new().prefix(".graphlathe-").tempdir_in(home)?,
            target,
        })
    }

    /// Where to write the file `name`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.staging.path().join(name)
    }

    /// A new folder appears at once. In one that exists, other files stay and `manifest` is replaced
    /// last: until then, the old one's checksums refuse the new files. Nothing is replaced if that
    /// would change one of `spared`. Gives the size of all files.
    pub fn commit(self, manifest: &str, spared: &[PathBuf]) -> io::Result<u64> {
        let mut entries = self.staging.path().read_dir()?.collect::<io::Result<Vec<_>>>()?;
        let bytes =
            entries.iter().map(|entry| Ok(entry.metadata()?.len())).sum::<io::Result<_>>()?;
        if !self.target.exists() {
            fs::rename(self.staging.path(), &self.target)?;
            return Ok(bytes);
        }
        entries.sort_by_key(|entry| (entry.file_name() == manifest, entry.file_name()));
        let spared: Vec<_> = spared.iter().filter_map(|path| path.canonicalize().ok()).collect();
        for entry in &entries {
            let old = self.target.join(entry.file_name());
            if old.is_dir() {
                return Err(io::Error::other(format!("{} is a folder", old.display())));
            }
            let is_spared = old.canonicalize().is_ok_and(|real| spared.contains(&real));
            if is_spared && crate::Checksums::of(&old)? != crate::Checksums::of(&entry.path())? {
                return Err(io::Error::other(format!(
                    "that would overwrite {}, which is an input; choose another folder",
                    old.display()
                )));
            }
        }
        for entry in &entries {
            fs::rename(entry.path(), self.target.join(entry.file_name()))?;
        }
        Ok(bytes)
    }
}
