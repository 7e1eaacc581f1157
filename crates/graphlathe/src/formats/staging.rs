//! The files of one model on their way to the disk, whatever the format.

use std::io;
use std::path::{Path, PathBuf};

use graphlathe_files::{FolderLock, InputFile, Readers, StagedFile, entry, extension, folder_of};

use crate::error::Cause;
use crate::neighbours::Neighbours;

/// Makes the files, and sees to their names and permissions.
pub(crate) struct Staging<'a> {
    path: &'a Path,
    spared: &'a [InputFile],
    readers: Readers,
    /// Whether to wait for the disk, since the old files are the only copy.
    durable: bool,
    lock: Option<FolderLock>,
    /// What a reader should know about the names.
    pub notes: Vec<String>,
}

/// Files that are complete, and that no longer depend on the model.
pub(crate) struct Staged {
    pub bytes: u64,
    /// Whether weights went to a second file.
    pub external_data: bool,
    pub notes: Vec<String>,
    pub commit: Box<dyn FnOnce() -> io::Result<()>>,
}

impl Staged {
    pub fn single(file: StagedFile) -> io::Result<Staged> {
        let bytes = file.byte_len()?;
        let commit = Box::new(|| file.commit());
        Ok(Staged { bytes, external_data: false, notes: Vec::new(), commit })
    }

    pub fn pair(bytes: u64, commit: impl FnOnce() -> io::Result<()> + 'static) -> Staged {
        Staged { bytes, external_data: true, notes: Vec::new(), commit: Box::new(commit) }
    }
}

impl<'a> Staging<'a> {
    pub fn new(
        path: &'a Path,
        spared: &'a [InputFile],
        readers: Readers,
        durable: bool,
    ) -> Staging<'a> {
        // Weights that move out of a private model stay private.
        let readers = readers.and(Readers::of(path));
        Staging { path, spared, readers, durable, lock: None, notes: Vec::new() }
    }

    /// Of the model's own file.
    pub fn path(&self) -> &'a Path {
        self.path
    }

    pub fn model_file(
        &self,
        write: impl FnOnce(&mut StagedFile) -> io::Result<()>,
    ) -> Result<StagedFile, Cause> {
        self.file(self.path, write)
    }

    /// It goes to `usual`, unless another model needs what is there. The folder is locked from here
    /// on, so that the choice stays right.
    pub fn weights_file(
        &mut self,
        usual: &Path,
        write: impl FnOnce(&mut StagedFile) -> io::Result<()>,
    ) -> Result<StagedFile, Cause> {
        let mut file = self.file(usual, write)?;
        self.lock = Some(FolderLock::acquire(folder_of(self.path))?);
        let neighbours = Neighbours::of(self.path);
        let Some(user) = neighbours.other_user(usual, &[self.path]) else { return Ok(file) };
        if file.changes_nothing()? {
            return Ok(file);
        }
        // A numbered file that no other model needs is reused, so that they do not pile up.
        let is_free = |path: &Path| {
            is_unused(path)
                || (path.is_file() && neighbours.other_user(path, &[self.path]).is_none())
        };
        file.set_target(self.numbered(usual, is_free));
        let [chosen, user, usual] =
            [file.target(), user, usual].map(|path| path.file_name().unwrap_or_default().display());
        self.notes.push(format!("the weights are in {chosen}, since {user} still needs {usual}"));
        Ok(file)
    }

    /// A name like `usual` that no file has.
    pub fn unused_name(&self, usual: &Path) -> PathBuf {
        self.numbered(usual, is_unused)
    }

    /// The lock under which the files are to be committed.
    pub fn into_lock(self) -> io::Result<FolderLock> {
        self.lock.map_or_else(|| FolderLock::acquire(folder_of(self.path)), Ok)
    }

    fn file(
        &self,
        path: &Path,
        write: impl FnOnce(&mut StagedFile) -> io::Result<()>,
    ) -> Result<StagedFile, Cause> {
        check_spared(path, self.spared)?;
        let mut file = StagedFile::new(path, self.readers)?;
        write(&mut file)?;
        if self.durable {
            file.file().sync_all()?;
        }
        Ok(file)
    }

    /// The first of `NAME.1.data`, `NAME.2.data` and so on that is free and is not spared.
    fn numbered(&self, usual: &Path, is_free: impl Fn(&Path) -> bool) -> PathBuf {
        let is_spared =
            |path: &Path| entry(path).is_ok_and(|own| self.spared.iter().any(|x| x.is_at(&own)));
        let mut number = 1;
        loop {
            let path = usual.with_extension(format!("{number}.{}", extension(usual)));
            if is_free(&path) && !is_spared(&path) {
                return path;
            }
            number += 1;
        }
    }
}

fn is_unused(path: &Path) -> bool {
    path.symlink_metadata().is_err()
}

pub(crate) fn check_spared(path: &Path, spared: &[InputFile]) -> Result<(), Cause> {
    let own = entry(path)?;
    if spared.iter().any(|other| other.is_at(&own)) {
        return Err(format!(
            "that would overwrite {}, which is a file of the model, or another input or output; \
            choose another name",
            path.display()
        )
        .into());
    }
    Ok(())
}
