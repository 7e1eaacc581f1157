//! Permissions of outputs: nobody may read one who could not read what it was made from.
//!
//! On Windows a file takes its folder's access rules, and [`Readers`] is always `Everyone`.

use std::fs::{DirBuilder, File, Metadata, OpenOptions};
#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

/// Who may read a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Readers {
    /// Only its owner.
    Owner,
    /// Also the group with this id.
    Group(u32),
    /// Anyone who can reach it.
    #[default]
    Everyone,
}

impl Readers {
    /// Those of the file at `path`. One that does not exist sets no limit.
    pub fn of(path: &Path) -> Readers {
        path.metadata().map_or(Readers::Everyone, |found| Readers::from_metadata(&found))
    }

    /// Those who are among both.
    pub fn and(self, other: Readers) -> Readers {
        match (self, other) {
            (Readers::Everyone, fewer) | (fewer, Readers::Everyone) => fewer,
            _ if self == other => self,
            _ => Readers::Owner,
        }
    }
}

#[cfg(unix)]
impl Readers {
    fn from_metadata(file: &Metadata) -> Readers {
        if file.mode() & 0o004 != 0 {
            Readers::Everyone
        } else if file.mode() & 0o040 != 0 {
            Readers::Group(file.gid())
        } else {
            Readers::Owner
        }
    }

    /// Options for a new file that no one else can open before [`Readers::apply`] has been called.
    pub(crate) fn open_options(self) -> OpenOptions {
        let mut options = File::options();
        options.mode(if self == Readers::Everyone { 0o666 } else { 0o600 });
        options
    }

    /// Gives `file` the owner and the mode of the one that it replaces, for these readers at most.
    /// Failures are ignored: only root may give a file away, and some file systems have no modes.
    pub(crate) fn apply(self, file: &File, replaced: Option<&Metadata>) {
        let readers = self.and(replaced.map_or(Readers::Everyone, Readers::from_metadata));
        if let Some(replaced) = replaced {
            let _ = fchown(file, None, Some(replaced.gid()));
        }
        let allowed = match readers {
            Readers::Everyone if replaced.is_none() => return,
            Readers::Everyone => 0o777,
            Readers::Group(group) if fchown(file, None, Some(group)).is_ok() => 0o770,
            _ => 0o700,
        };
        let as_created = file.metadata().map_or(0o600, |own| own.mode());
        let mode = replaced.map_or(as_created, Metadata::mode) & allowed;
        let _ = file.set_permissions(PermissionsExt::from_mode(mode));
        if let Some(replaced) = replaced {
            let _ = fchown(file, Some(replaced.uid()), None);
        }
    }
}

#[cfg(not(unix))]
impl Readers {
    fn from_metadata(_: &Metadata) -> Readers {
        Readers::Everyone
    }

    pub(crate) fn open_options(self) -> OpenOptions {
        File::options()
    }

    pub(crate) fn apply(self, file: &File, replaced: Option<&Metadata>) {
        if let Some(replaced) = replaced {
            let _ = file.set_permissions(replaced.permissions());
        }
    }
}

#[cfg(unix)]
pub(crate) fn private_folder() -> DirBuilder {
    let mut builder = DirBuilder::new();
    builder.mode(0o700);
    builder
}

#[cfg(not(unix))]
pub(crate) fn private_folder() -> DirBuilder {
    DirBuilder::new()
}
