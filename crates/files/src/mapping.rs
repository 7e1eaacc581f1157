//! A read-only mapping of a file, of which tensors are views.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use graphlathe_ir::Storage;
use memmap2::Mmap;

/// A file of up to this size costs less to keep in memory than to map again and again.
const STAYS_RESIDENT: usize = 16 << 20;

/// The file must not be changed in place while this is alive. Replacing it is safe.
pub struct Mapping(Mmap);

impl Mapping {
    /// Fails unless `path` leads to a regular file that is no [stand-in](stand_in).
    pub fn open(path: &Path) -> io::Result<Arc<Mapping>> {
        // Asked before opening, since opening a pipe would block.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mapping = Mapping::of(&File::open(path)?)?;
        stand_in(&mapping.0).map(io::Error::other).map_or(Ok(mapping), Err)
    }

    /// The whole file as UTF-8, without a byte order mark.
    pub fn text(&self) -> io::Result<&str> {
        match str::from_utf8(&self.0) {
            Ok("") => Err(io::Error::other("the file is empty")),
            Ok(text) => Ok(text.trim_start_matches('\u{feff}')),
            Err(_) => Err(io::Error::other("it is not text in UTF-8")),
        }
    }

    /// Maps a file that is open for reading.
    #[allow(unsafe_code)]
    pub fn of(file: &File) -> io::Result<Arc<Mapping>> {
        // SAFETY: the mapping is read-only, and the type states that the file must not change.
        Ok(Arc::new(Mapping(unsafe { Mmap::map(file) }?)))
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
        let start = part.as_ptr().addr().checked_sub(self.0.as_ptr().addr())?;
        Some(start..start + part.len()).filter(|range| range.end <= self.0.len())
    }

    /// Lets go of the pages that have been read.
    pub fn release_all(&self) {
        self.release(0..self.0.len());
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
        &self.0
    }

    #[cfg(unix)]
    #[allow(unsafe_code)]
    fn release(&self, range: Range<usize>) {
        if self.0.len() <= STAYS_RESIDENT {
            return;
        }
        // The kernel maps a page's neighbours with it, so those are let go too.
        const NEIGHBOURS: usize = 2 << 20;
        let start = range.start - range.start % NEIGHBOURS;
        let end = range.end.next_multiple_of(NEIGHBOURS).min(self.0.len());
        // SAFETY: pages of a read-only file mapping come back unchanged when they are next read.
        // If the advice fails, they only stay resident.
        let _ = unsafe {
            self.0.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, end - start)
        };
    }
}
