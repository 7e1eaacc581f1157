//! Mapped files, and the rules for finding a model's external data.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use graphlathe_ir::Storage;
use memmap2::Mmap;
use rustc_hash::FxHashMap;

pub(crate) struct Mapping(Mmap);

impl Mapping {
    #[allow(unsafe_code)]
    pub fn open(path: &Path) -> io::Result<Arc<Mapping>> {
        // Asked before opening, since opening a pipe would block.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        // SAFETY: the mapping is read-only, and `read_file` states that the file must not change.
        Ok(Arc::new(Mapping(unsafe { Mmap::map(&File::open(path)?) }?)))
    }

    pub fn shared_bytes(mapping: &Arc<Mapping>) -> Bytes {
        struct Owner(Arc<Mapping>);
        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                self.0.bytes()
            }
        }
        Bytes::from_owner(Owner(Arc::clone(mapping)))
    }

    /// Where `part` lies in the file, if it is a piece of this mapping.
    pub fn range_of(&self, part: &[u8]) -> Option<Range<usize>> {
        let start = part.as_ptr().addr().checked_sub(self.0.as_ptr().addr())?;
        Some(start..start + part.len()).filter(|range| range.end <= self.0.len())
    }

    pub fn release_all(&self) {
        self.release(0..self.0.len());
    }
}

impl Storage for Mapping {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    #[cfg(unix)]
    #[allow(unsafe_code)]
    fn release(&self, range: Range<usize>) {
        // The kernel maps a page's neighbours with it, so those before the range are let go too.
        let start = range.start - range.start % (2 << 20);
        // SAFETY: pages of a read-only file mapping come back unchanged when they are next read.
        // If the advice fails, they only stay resident.
        let _ = unsafe {
            self.0.unchecked_advise_range(
                memmap2::UncheckedAdvice::DontNeed,
                start,
                range.end - start,
            )
        };
    }
}

/// The external data of one model. A model is untrusted, so it may not name files elsewhere.
pub(crate) struct DataFiles {
    folder: PathBuf,
    /// Where the model really lies, if it is a link. A Hugging Face cache keeps all blobs there.
    blobs: PathBuf,
    open: FxHashMap<String, (PathBuf, Arc<Mapping>)>,
}

impl DataFiles {
    pub fn beside(model: &Path) -> io::Result<DataFiles> {
        let parent = |path: PathBuf| path.parent().map_or(path.clone(), Path::to_path_buf);
        let folder = parent(std::path::absolute(model)?).canonicalize()?;
        Ok(DataFiles { folder, blobs: parent(model.canonicalize()?), open: FxHashMap::default() })
    }

    pub fn open(&mut self, location: &str) -> Result<Arc<Mapping>, String> {
        if !self.open.contains_key(location) {
            let failed =
                |error: io::Error| format!("its data file {location:?} cannot be read: {error}");
            let outside = || {
                format!("its data file {location:?} is outside the model's folder; move it inside")
            };
            if !Path::new(location)
                .components()
                .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
            {
                return Err(outside());
            }
            let path = self.folder.join(location).canonicalize().map_err(failed)?;
            if !path.starts_with(&self.folder) && path.parent() != Some(&self.blobs) {
                return Err(outside());
            }
            let mapping = Mapping::open(&path).map_err(failed)?;
            self.open.insert(location.into(), (path, mapping));
        }
        Ok(Arc::clone(&self.open[location].1))
    }

    pub fn into_paths(self) -> Vec<PathBuf> {
        self.open
            .into_iter()
            .flat_map(|(location, (real, _))| [self.folder.join(location), real])
            .collect()
    }
}
