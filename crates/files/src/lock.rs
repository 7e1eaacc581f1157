//! Lets one run at a time replace files in a folder.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use same_file::Handle;

use crate::cleanup::{Temporary, Uninterrupted};

const RETRY_AFTER: Duration = Duration::from_millis(2);
/// The file cannot be opened for a moment while Windows removes it, or another user's run makes it.
const MAX_REFUSALS: usize = 500;

/// Keeps other processes and other threads out until it is dropped. Its file is then removed.
pub struct FolderLock {
    name: Option<Temporary>,
    file: File,
}

impl FolderLock {
    /// Waits for the lock. The system releases that of a process that has died.
    pub fn acquire(folder: &Path) -> io::Result<FolderLock> {
        let path = std::path::absolute(folder.join(format!("{}lock", Temporary::PREFIX)))?;
        let mut refusals = 0;
        loop {
            match FolderLock::try_acquire(&path) {
                Ok(Some(lock)) => return Ok(lock),
                Ok(None) => {}
                Err(error)
                    if error.kind() == ErrorKind::PermissionDenied && refusals < MAX_REFUSALS =>
                {
                    refusals += 1;
                }
                Err(error) => return Err(error),
            }
            std::thread::sleep(RETRY_AFTER);
        }
    }

    fn try_acquire(path: &Path) -> io::Result<Option<FolderLock>> {
        let _until_recorded = Uninterrupted::begin();
        let file = match create(path) {
            Ok(file) => file,
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            Err(_) => match open_existing(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                opened => opened?,
            },
        };
        // Any other error is from a file system without locks, which must still be written to.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Ok(None);
        }
        // The last holder may have removed this file, and a third run may have made a new one.
        let locked = Handle::from_file(file.try_clone()?)?;
        if !Handle::from_path(path).is_ok_and(|current| current == locked) {
            return Ok(None);
        }
        Ok(Some(FolderLock { name: Some(Temporary::adopt(path.into())), file }))
    }
}

fn create(path: &Path) -> io::Result<File> {
    let file = File::create_new(path)?;
    // Whatever the umask, other users who write to the folder must be able to wait for it.
    #[cfg(unix)]
    let _ = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644));
    Ok(file)
}

fn open_existing(path: &Path) -> io::Result<File> {
    let unusable = |why: &dyn std::fmt::Display| {
        format!("the lock {} cannot be used: {why}; remove it if no run is writing", path.display())
    };
    if !path.symlink_metadata()?.is_file() {
        return Err(io::Error::other(unusable(&"it is not a regular file")));
    }
    // NFS locks only a file that is open for writing, but another user's may only be readable.
    let opened = File::options().write(true).open(path).or_else(|_| File::open(path));
    opened.map_err(|error| io::Error::new(error.kind(), unusable(&error)))
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        // Removed while it is still held, so that it is nobody else's yet.
        self.name = None;
        // Closing would not be enough if the host has forked meanwhile.
        let _ = self.file.unlock();
    }
}
