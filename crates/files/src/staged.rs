//! A file that takes the place of another only once it is complete.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Seek};
use std::path::{Path, PathBuf};

use crate::cleanup::{Temporary, Uninterrupted};
use crate::together::rename_together;
use crate::{Readers, folder_of};

/// Dropping it without [`StagedFile::commit`] leaves the folder as it was.
pub struct StagedFile {
    file: File,
    /// None while the file has no name, so that not even a kill leaves it behind.
    name: Option<Temporary>,
    target: PathBuf,
}

impl StagedFile {
    /// It gets the permissions of the file at `target`, if there is one, for `readers` at most.
    pub fn new(target: &Path, readers: Readers) -> io::Result<StagedFile> {
        let replaced = target.metadata().ok();
        if replaced.as_ref().is_some_and(|replaced| !replaced.is_file()) {
            return Err(io::Error::other("it exists, and is not a regular file"));
        }
        if crate::entries(target).iter().any(|entry| is_descriptor(entry)) {
            return Err(io::Error::other("it stands for an open file, which cannot be replaced"));
        }
        let mut options = readers.and(Readers::of(target)).open_options();
        options.read(true).write(true);
        let staged = match unnamed::create(folder_of(target), options.clone()) {
            Some(file) => StagedFile { file, name: None, target: target.into() },
            None => {
                let create = |path: &Path| options.create_new(true).open(path);
                let (name, file) = Temporary::create(folder_of(target), create)?;
                StagedFile { file, name: Some(name), target: target.into() }
            }
        };
        readers.apply(&staged.file, replaced.as_ref());
        Ok(staged)
    }

    /// The open file.
    pub fn file(&mut self) -> &mut File {
        &mut self.file
    }

    /// Writes it through a buffer.
    pub fn fill(
        &mut self,
        write: impl FnOnce(&mut BufWriter<&mut File>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut out = BufWriter::new(&mut self.file);
        write(&mut out)?;
        out.into_inner().map_err(io::IntoInnerError::into_error)?;
        Ok(())
    }

    /// How much has been written.
    pub fn byte_len(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    /// Where it will be.
    pub fn target(&self) -> &Path {
        &self.target
    }

    /// Gives it another name in the same folder.
    pub fn set_target(&mut self, target: PathBuf) {
        self.target = target;
    }

    /// Whether the file at its target has the same bytes already.
    pub fn changes_nothing(&self) -> io::Result<bool> {
        have_same_bytes(&self.file, &File::open(&self.target)?)
    }

    /// A symbolic link at the target is replaced, not followed: it may lead into a shared cache.
    pub fn commit(self) -> io::Result<()> {
        StagedFile::commit_together(vec![self])
    }

    /// Commits files of one folder that only make sense together, so that even after a kill a reader
    /// does not find old ones beside new ones. The last is the one that leads to the others.
    pub fn commit_together(files: Vec<StagedFile>) -> io::Result<()> {
        let _whole = Uninterrupted::begin();
        let mut names = Vec::new();
        let mut renames = Vec::new();
        for StagedFile { file, name, target } in files {
            let name = match name {
                Some(name) => name,
                None => give_name(&file, folder_of(&target))?,
            };
            renames.push((name.path().to_path_buf(), target));
            names.push(name);
        }
        rename_together(&renames)
    }

    /// A file for `target` with the bytes of `source`, which are not copied if they can be shared.
    pub fn copy_of(source: &Path, target: &Path) -> io::Result<StagedFile> {
        let mut original = File::open(source)?;
        if let Ok((name, ())) =
            Temporary::create(folder_of(target), |path| fs::hard_link(source, path))
        {
            return Ok(StagedFile { file: original, name: Some(name), target: target.into() });
        }
        let mut copy = StagedFile::new(target, Readers::of(source))?;
        io::copy(&mut original, &mut copy.file)?;
        copy.file.sync_all()?;
        Ok(copy)
    }
}

/// Such as `/proc/7/fd/1`, to which `/dev/stdout` leads.
fn is_descriptor(entry: &Path) -> bool {
    entry.starts_with("/proc") || entry.starts_with("/dev/fd")
}

/// Where links are forbidden, as in some sandboxes, the name is that of a copy.
fn give_name(mut file: &File, folder: &Path) -> io::Result<Temporary> {
    if let Ok((name, ())) = Temporary::create(folder, |path| unnamed::link(file, path)) {
        return Ok(name);
    }
    let create =
        |path: &Path| Readers::Owner.open_options().write(true).create_new(true).open(path);
    let (name, mut copy) = Temporary::create(folder, create)?;
    Readers::Everyone.apply(&copy, Some(&file.metadata()?));
    file.rewind()?;
    io::copy(&mut file, &mut copy)?;
    copy.sync_all()?;
    Ok(name)
}

pub(crate) fn have_same_bytes(mut a: &File, mut b: &File) -> io::Result<bool> {
    if a.metadata()?.len() != b.metadata()?.len() {
        return Ok(false);
    }
    a.rewind()?;
    b.rewind()?;
    let [mut a, mut b] = [a, b].map(|file| BufReader::with_capacity(1 << 20, file));
    loop {
        let of_a = a.fill_buf()?;
        let of_b = b.fill_buf()?;
        let len = of_a.len().min(of_b.len());
        if len == 0 || of_a[..len] != of_b[..len] {
            return Ok(of_a.is_empty() && of_b.is_empty());
        }
        a.consume(len);
        b.consume(len);
    }
}

/// Files that get their first name when they are complete.
#[cfg(target_os = "linux")]
mod unnamed {
    use std::fs::{File, OpenOptions};
    use std::io;
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::OpenOptionsExt;
    use std::path::{Path, PathBuf};

    use rustix::fs::{AtFlags, CWD, OFlags, linkat};

    /// `None` if the file system has no such files, or if /proc is not there to name one later.
    pub fn create(folder: &Path, mut options: OpenOptions) -> Option<File> {
        // Nobody can open it yet, so it may start with all that the umask allows.
        options.mode(0o666);
        let file = options.custom_flags(OFlags::TMPFILE.bits().cast_signed()).open(folder).ok()?;
        if in_proc(&file).exists() { Some(file) } else { None }
    }

    pub fn link(file: &File, path: &Path) -> io::Result<()> {
        Ok(linkat(CWD, in_proc(file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }

    fn in_proc(file: &File) -> PathBuf {
        format!("/proc/self/fd/{}", file.as_raw_fd()).into()
    }
}

/// Only Linux has files without a name.
#[cfg(not(target_os = "linux"))]
mod unnamed {
    use std::fs::{File, OpenOptions};
    use std::io;
    use std::path::Path;

    pub fn create(_: &Path, _: OpenOptions) -> Option<File> {
        None
    }

    pub fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
