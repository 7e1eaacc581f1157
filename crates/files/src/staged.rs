//! A file that takes the place of another only once it is complete.

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

use tempfile::{Builder, NamedTempFile, TempPath};

const PREFIX: &str = ".graphlathe-";

/// Dropping it without [`StagedFile::commit`] leaves the folder as it was.
pub struct StagedFile {
    file: NamedTempFile,
    target: PathBuf,
    durable: bool,
}

impl StagedFile {
    /// If `durable`, the commit waits until the contents are on the disk.
    pub fn new(target: &Path, durable: bool) -> io::Result<StagedFile> {
        let existing = target.metadata().ok();
        if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
            return Err(io::Error::other("it exists, and is not a regular file"));
        }
        let create = |path: &Path| File::options().write(true).create_new(true).open(path);
        let file = Builder::new().prefix(PREFIX).make_in(folder(target), create)?;
        if let Some(existing) = existing {
            file.as_file().set_permissions(existing.permissions())?;
        }
        Ok(StagedFile { file, target: target.into(), durable })
    }

    /// A staged file with what `fill` writes, which is buffered.
    pub fn written<E: From<io::Error>>(
        target: &Path,
        fill: impl FnOnce(&mut BufWriter<&mut File>) -> Result<(), E>,
    ) -> Result<StagedFile, E> {
        let mut staged = StagedFile::new(target, false)?;
        let mut writer = BufWriter::new(staged.file());
        fill(&mut writer)?;
        writer.into_inner().map_err(io::IntoInnerError::into_error)?;
        Ok(staged)
    }

    /// The open file, under its temporary name.
    pub fn file(&mut self) -> &mut File {
        self.file.as_file_mut()
    }

    /// Another temporary name for the same contents.
    pub fn second_name(&self) -> io::Result<TempPath> {
        self.sync()?;
        let source = self.file.path();
        let link = |path: &Path| match fs::hard_link(source, path) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                fs::copy(source, path).map(drop)
            }
            linked => linked,
        };
        Ok(Builder::new().prefix(PREFIX).make_in(folder(&self.target), link)?.into_temp_path())
    }

    /// A symbolic link at the target is replaced, not followed: it may lead into a shared cache.
    pub fn commit(self) -> io::Result<()> {
        self.sync()?;
        self.file.persist(&self.target).map(drop).map_err(|failure| failure.error)
    }

    fn sync(&self) -> io::Result<()> {
        if self.durable { self.file.as_file().sync_all() } else { Ok(()) }
    }
}

fn folder(target: &Path) -> &Path {
    target.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
