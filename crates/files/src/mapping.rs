//! A read-only mapping of a file, of which tensors are views.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use graphlathe_ir::Storage;
use memmap2::Mmap;

use crate::residence::{self, Residence, WINDOW};

/// The file must not be changed in place while this is alive. Replacing it is safe.
pub struct Mapping {
    map: Mmap,
    residence: Residence,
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
        match stand_in(&mapping.map) {
            Some(problem) => Err(io::Error::other(problem)),
            None => Ok(mapping),
        }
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
        Ok(Arc::new(Mapping { map, residence: Residence::new() }))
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
        let end = start + part.len();
        if end <= self.map.len() { Some(start..end) } else { None }
    }

    /// Takes the pages of `bytes` out of memory, however small the file is.
    pub(crate) fn evict(&self, bytes: Range<usize>) {
        residence::evict(&self.map, bytes);
    }

    /// Says that nothing of the file will be read again soon.
    pub fn release_all(&self) {
        self.release(0..self.map.len());
    }

    /// Gives `read` the whole file in pieces, of which only one is resident at a time.
    pub fn read_in_pieces(&self, mut read: impl FnMut(&[u8])) {
        for (index, piece) in self.map.chunks(WINDOW).enumerate() {
            read(piece);
            self.release(index * WINDOW..index * WINDOW + piece.len());
        }
    }

    /// Whether the file is so large that a view of it takes less memory than a copy.
    pub(crate) fn is_paged(&self) -> bool {
        residence::is_paged(&self.map)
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
        self.residence.release(&self.map, range);
    }
}
