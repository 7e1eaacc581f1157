//! Replaces several files of one folder in a single step.
//!
//! A rename replaces only one name. So each name first becomes a symbolic link to what it holds
//! already, by way of one shared link. Renaming that link switches all of them to the new contents,
//! and then the new files take the links' places:
//!
//! ```text
//! model.mdf.json -> model.mdf.json.XXXXXX/current/model.mdf.json
//! model.mdf.npz  -> model.mdf.json.XXXXXX/current/model.mdf.npz
//! model.mdf.json.XXXXXX/current -> old, and then new
//! ```
//!
//! A kill can leave that folder behind with the names leading into it, so it is not hidden.

use std::path::{Path, PathBuf};
use std::{fs, io};

use tempfile::TempDir;

use crate::cleanup::{Temporary, Uninterrupted};
use crate::folder_of;

/// A file, and the path that it is to have.
pub(crate) type Rename = (PathBuf, PathBuf);

/// The last of `renames` is of the main file, which leads a reader to the others.
pub(crate) fn rename_together(renames: &[Rename]) -> io::Result<()> {
    let _whole = Uninterrupted::begin();
    let Some(((_, main), others)) = renames.split_last() else { return Ok(()) };
    let could_mix = main.exists() && others.iter().any(|(_, target)| target.exists());
    if !could_mix {
        return rename_each(renames);
    }
    // Windows and some file systems have no links.
    let Ok(switch) = prepare_switch(main, renames) else {
        return rename_while_absent(main, renames);
    };
    // From here on the files depend on the folder, so a failure must leave it.
    let switch = switch.keep();
    for (_, target) in renames {
        fs::rename(switch.join("links").join(name_of(target)), target)?;
    }
    fs::rename(switch.join("next"), switch.join("current"))?;
    rename_each(renames)?;
    fs::remove_dir_all(switch)
}

fn rename_each(renames: &[Rename]) -> io::Result<()> {
    renames.iter().try_for_each(|(file, target)| fs::rename(file, target))
}

/// Without links, a kill leaves no main file, rather than one beside the wrong files.
fn rename_while_absent(main: &Path, renames: &[Rename]) -> io::Result<()> {
    let (aside, ()) = Temporary::create(folder_of(main), |aside| fs::rename(main, aside))?;
    let renamed = rename_each(renames);
    if renamed.is_err() {
        fs::rename(aside.path(), main)?;
    }
    renamed
}

/// Makes the folder with all its links, and changes nothing outside it.
fn prepare_switch(main: &Path, renames: &[Rename]) -> io::Result<TempDir> {
    let prefix = format!("{}.", name_of(main).display());
    let switch = tempfile::Builder::new().prefix(&prefix).tempdir_in(folder_of(main))?;
    let inside = |name: &str| switch.path().join(name);
    for folder in ["old", "new", "links"] {
        fs::create_dir(inside(folder))?;
    }
    symlink("old", inside("current"))?;
    symlink("new", inside("next"))?;
    let current = name_of(switch.path()).join("current");
    for (file, target) in renames {
        let name = name_of(target);
        if target.exists() {
            fs::hard_link(target.canonicalize()?, inside("old").join(name))?;
        }
        fs::hard_link(file, inside("new").join(name))?;
        symlink(current.join(name), inside("links").join(name))?;
    }
    Ok(switch)
}

fn name_of(path: &Path) -> &Path {
    Path::new(path.file_name().unwrap_or_default())
}

#[cfg(unix)]
use std::os::unix::fs::symlink;

#[cfg(not(unix))]
fn symlink(_: impl AsRef<Path>, _: PathBuf) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
