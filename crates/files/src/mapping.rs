//! A read-only mapping of a file, of which tensors are views.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use graphlathe_ir::Storage;
use memmap2::Mmap;

/// A file of up to this size costs less to keep in memory than to map again and again.
pub(crate) const STAYS_RESIDENT: usize = 16 << 20;
/// The kernel maps a page's neighbours with it, so this much is let go at a time.
const STRETCH: usize = 2 << 20;
/// Reading this much costs less than mapping it.
const TINY: usize = 4096;

/// The file must not be changed in place while this is alive. Replacing it is safe.
pub struct Mapping {
    map: Mmap,
    /// The stretches in which a few bytes were last let go, each as its number plus one.
    recent: [AtomicUsize; 4],
}

impl Mapping {
    /// Fails unless `path` leads to a regular file that is no [stand-in](stand_in).
    pub fn open(path: &Path) -> io::Result<Arc<Mapping>> {
        // Asked before opening, since opening a pipe would block.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        crate::cleanup::record_mapping(path);
        let mapping = Mapping::of(&File::open(path)?)?;
        stand_in(&mapping.map).map(io::Error::other).map_or(Ok(mapping), Err)
    }

    /// The whole file as UTF-8, without a byte order mark.
    pub fn text(&self) -> io::Result<&str> {
        match str::from_utf8(&self.map) {
            Ok("") => Err(io::Error::other("the file is empty")),
            Ok(text) => Ok(text.trim_start_matches('\u{feff}')),
            Err(_) => Err(io::Error::other("it is not text in UTF-8")),
        }
    }

    /// Maps a file that is open for reading.
    #[allow(unsafe_code)]
    pub fn of(file: &File) -> io::Result<Arc<Mapping>> {
        // SAFETY: the mapping is read-only, and the type states that the file must not change.
        let map = unsafe { Mmap::map(file) }?;
        Ok(Arc::new(Mapping { map, recent: Default::default() }))
    }

    /// The whole file, without a copy.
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
        let start = part.as_ptr().addr().checked_sub(self.map.as_ptr().addr())?;
        Some(start..start + part.len()).filter(|range| range.end <= self.map.len())
    }

    /// Lets go of the pages that have been read.
    pub fn release_all(&self) {
        self.release(0..self.map.len());
    }

    #[cfg(not(unix))]
    fn unmap(&self, _: Range<usize>) {}

    #[cfg(unix)]
    #[allow(unsafe_code)]
    fn unmap(&self, stretches: Range<usize>) {
        let (start, end) = (stretches.start * STRETCH, self.map.len().min(stretches.end * STRETCH));
        // SAFETY: pages of a read-only file mapping come back unchanged when they are next read.
        // If the advice fails, they only stay resident.
        let _ = unsafe {
            self.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, end - start)
        };
    }
}

/// Says what these bytes are, if a failed download or checkout leaves such in a file's place.
pub fn stand_in(bytes: &[u8]) -> Option<&'static str> {
    let start = bytes[..bytes.len().min(512)].trim_ascii_start().to_ascii_lowercase();
    let starts = |magic: &str| start.starts_with(magic.as_bytes());
    if starts("version https://git-lfs") {
        Some("it is a Git LFS pointer; run `git lfs pull` to fetch the file")
    } else if ["<!doctype", "<!-- ", "<html"].into_iter().any(starts) {
        Some("it is a web page (HTML); download the file from its direct link")
    } else {
        None
    }
}

impl Storage for Mapping {
    fn bytes(&self) -> &[u8] {
        &self.map
    }

    fn release(&self, range: Range<usize>) {
        if self.map.len() <= STAYS_RESIDENT {
            return;
        }
        let stretches = range.start / STRETCH..range.end.div_ceil(STRETCH);
        // Tiny neighbours would each map their stretch again, so it stays until the reader moves on.
        if range.len() <= TINY && stretches.len() == 1 {
            let slot = &self.recent[stretches.start % self.recent.len()];
            match slot.swap(stretches.end, Ordering::Relaxed) {
                0 => {}
                last if last == stretches.end => return,
                last => self.unmap(last - 1..last),
            }
        }
        self.unmap(stretches);
    }
}
