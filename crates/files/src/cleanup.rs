//! What a program needs in order to end on a signal and leave nothing behind.
//!
//! No signal is handled here, since that is for the program to decide. Until it calls [`enable`],
//! nothing is recorded and no lock is taken, so a host may fork at any time.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::{fs, io};

use crate::InputFile;

#[derive(Default)]
struct Registry {
    temporaries: BTreeSet<PathBuf>,
    mapped: BTreeMap<PathBuf, InputFile>,
    /// How many [`Uninterrupted`] are alive.
    steps: usize,
}

static REGISTRY: OnceLock<Mutex<Registry>> = OnceLock::new();
static STEP_ENDED: Condvar = Condvar::new();

fn registry() -> Option<MutexGuard<'static, Registry>> {
    Some(REGISTRY.get()?.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Starts to record temporary files and mapped inputs.
pub fn enable() {
    REGISTRY.get_or_init(Mutex::default);
}

/// Waits until no output is half replaced, and removes all temporary files. The process must then
/// end: a thread that goes on to read or write a file is blocked for good.
pub fn abandon_outputs() {
    let Some(registry) = registry() else { return };
    let registry = STEP_ENDED
        .wait_while(registry, |registry| registry.steps > 0)
        .unwrap_or_else(PoisonError::into_inner);
    for path in &registry.temporaries {
        // Another thread may still be adding a file to a folder.
        for _ in 0..100 {
            if remove(path).is_ok() {
                break;
            }
        }
    }
    std::mem::forget(registry);
}

/// An input that has been written to since it was first mapped.
pub fn changed_input() -> Option<InputFile> {
    registry()?.mapped.values().find(|input| input.has_changed()).cloned()
}

/// While one is alive, [`abandon_outputs`] waits. No mapped input may be read meanwhile: if that
/// faults, the thread never gets to the end of its step.
pub struct Uninterrupted(());

impl Uninterrupted {
    /// They may nest.
    pub fn begin() -> Uninterrupted {
        if let Some(mut registry) = registry() {
            registry.steps += 1;
        }
        Uninterrupted(())
    }
}

impl Drop for Uninterrupted {
    fn drop(&mut self) {
        if let Some(mut registry) = registry() {
            registry.steps = registry.steps.saturating_sub(1);
            STEP_ENDED.notify_all();
        }
    }
}

pub(crate) fn record_mapping(path: &Path) {
    if let Some(mut registry) = registry() {
        registry.mapped.entry(path.into()).or_insert_with(|| InputFile::new(path));
    }
}

/// A file or a folder that is removed when this is dropped, or by [`abandon_outputs`].
pub struct Temporary(PathBuf);

impl Temporary {
    /// How the name of each starts.
    pub const PREFIX: &str = ".graphlathe-";

    /// A new folder in `parent`, which only its owner can enter.
    pub fn folder(parent: &Path) -> io::Result<Temporary> {
        let create = |path: &Path| crate::access::private_folder().create(path);
        Ok(Temporary::create(parent, create)?.0)
    }

    /// Calls `create` with a free name in `parent`.
    pub(crate) fn create<T>(
        parent: &Path,
        create: impl FnMut(&Path) -> io::Result<T>,
    ) -> io::Result<(Temporary, T)> {
        let _until_recorded = Uninterrupted::begin();
        let mut builder = tempfile::Builder::new();
        builder.prefix(Temporary::PREFIX).disable_cleanup(true);
        let (created, path) = builder.make_in(parent, create)?.into_parts();
        Ok((Temporary::adopt(path.to_path_buf()), created))
    }

    pub(crate) fn adopt(path: PathBuf) -> Temporary {
        if let Some(mut registry) = registry() {
            registry.temporaries.insert(path.clone());
        }
        Temporary(path)
    }

    /// What is renamed from here is no longer removed.
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        let mut registry = registry();
        // Nothing more can be done about a file that will not go.
        let _ = remove(&self.0);
        if let Some(registry) = &mut registry {
            registry.temporaries.remove(&self.0);
        }
    }
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}
