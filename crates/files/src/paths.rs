//! What a path means to a rename.

use std::io;
use std::path::{Path, PathBuf};

/// As many links in a row as Linux follows.
const MAX_LINKS: usize = 40;

/// In lower case, and empty if there is none.
pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// The folder that holds `path`.
pub fn folder_of(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if parent != "" => parent,
        _ => Path::new("."),
    }
}

/// The folder's real path with the file's own name: what a rename onto `path` replaces.
pub fn entry(path: &Path) -> io::Result<PathBuf> {
    // Where the file system ignores case, this also gives the name's own spelling.
    if !path.is_symlink()
        && let Ok(real) = path.canonicalize()
    {
        return Ok(real);
    }
    let folder = folder_of(path).canonicalize().map_err(|error| {
        io::Error::new(error.kind(), format!("its folder cannot be used: {error}"))
    })?;
    Ok(folder.join(path.file_name().unwrap_or_default()))
}

/// The [`entry`] of `path` and, if that is a link, of all that it leads through. Replacing any of
/// them changes what is read at `path`.
pub fn entries(path: &Path) -> Vec<PathBuf> {
    let follow = |link: &PathBuf| entry(&folder_of(link).join(link.read_link().ok()?)).ok();
    std::iter::successors(entry(path).ok(), follow).take(MAX_LINKS).collect()
}
