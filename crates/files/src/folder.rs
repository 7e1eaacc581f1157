//! A folder whose files appear only once all have been written.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::cleanup::{Temporary, Uninterrupted};
use crate::staged::have_same_bytes;
use crate::together::rename_together;
use crate::{FolderLock, InputFile, Readers, folder_of};

/// Dropping it without a commit leaves nothing behind.
pub struct StagedFolder {
    /// Keeps others out until the files have their permissions. `contents` is inside it.
    _scratch: Temporary,
    contents: PathBuf,
    target: PathBuf,
}

impl StagedFolder {
    /// For [`StagedFolder::commit`]. The folder above `target` must exist.
    pub fn new(target: &Path) -> io::Result<StagedFolder> {
        let target = crate::entry(target)?;
        StagedFolder::within(folder_of(&target), &target)
    }

    /// For [`StagedFolder::merge`]. `target` need not exist, but the folder above it must.
    pub fn for_merging(target: &Path) -> io::Result<StagedFolder> {
        match target.metadata() {
            Ok(found) if found.is_dir() => StagedFolder::within(target, target),
            Ok(_) => Err(io::Error::other("it exists, and is not a folder")),
            Err(_) => StagedFolder::new(target),
        }
    }

    fn within(parent: &Path, target: &Path) -> io::Result<StagedFolder> {
        let scratch = Temporary::folder(parent)?;
        let contents = scratch.path().join("contents");
        fs::create_dir(&contents)?;
        Ok(StagedFolder { _scratch: scratch, contents, target: target.into() })
    }

    /// Where to write the file `name`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.contents.join(name)
    }

    /// The target must be new or empty. Its files are for `readers` at most.
    pub fn commit(self, readers: Readers) -> io::Result<()> {
        set_permissions(&self.contents, &self.target, readers)?;
        let _whole = Uninterrupted::begin();
        if let Ok(empty) = self.target.metadata() {
            fs::set_permissions(&self.contents, empty.permissions())?;
            // Windows renames nothing onto a folder.
            fs::remove_dir(&self.target)?;
        }
        fs::rename(&self.contents, &self.target)
    }

    /// A new folder appears at once. In one that exists, other files stay, and ours are replaced
    /// together with `main`, which leads to them. Nothing is replaced if that would change one of
    /// `inputs`, whose readers the files get at most. Gives the size of all files.
    pub fn merge(self, main: &str, inputs: &[InputFile]) -> io::Result<u64> {
        set_permissions(&self.contents, &self.target, InputFile::readers(inputs))?;
        let mut files = self.contents.read_dir()?.collect::<io::Result<Vec<_>>>()?;
        files.sort_by_key(|file| (file.file_name() == main, file.file_name()));
        let bytes = files.iter().map(|file| Ok(file.metadata()?.len())).sum::<io::Result<_>>()?;
        if !self.target.exists() {
            let _whole = Uninterrupted::begin();
            match fs::rename(&self.contents, &self.target) {
                // Another run has made it meanwhile.
                Err(_) if self.target.is_dir() => {}
                renamed => return renamed.map(|()| bytes),
            }
        }
        let _lock = FolderLock::acquire(&self.target)?;
        let mut renames = Vec::new();
        for file in files {
            let new = file.path();
            let old = self.target.join(file.file_name());
            if old.is_dir() {
                return Err(io::Error::other(format!("{} is a folder", old.display())));
            }
            let is_input = crate::entries(&old)
                .iter()
                .any(|entry| inputs.iter().any(|input| input.is_at(entry)));
            if !is_input {
                renames.push((new, old));
            } else if !have_same_bytes(&File::open(&new)?, &File::open(&old)?)? {
                return Err(io::Error::other(format!(
                    "that would overwrite {}, which is an input; choose another folder",
                    old.display()
                )));
            }
        }
        rename_together(&renames)?;
        Ok(bytes)
    }
}

/// Of each file at or below `staged`, which is to become `target`.
fn set_permissions(staged: &Path, target: &Path, readers: Readers) -> io::Result<()> {
    if staged.is_file() {
        readers.apply(&File::open(staged)?, target.metadata().ok().as_ref());
        return Ok(());
    }
    for inner in staged.read_dir()? {
        let name = inner?.file_name();
        set_permissions(&staged.join(&name), &target.join(&name), readers)?;
    }
    Ok(())
}
