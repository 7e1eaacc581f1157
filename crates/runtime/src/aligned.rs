//! Tensors in the form in which the runtime can read them in place.

use std::io;
use std::ops::Range;

use graphlathe_ir::evaluate::Feeds;
use graphlathe_ir::{Name, Tensor};
use memmap2::MmapMut;
use rayon::prelude::*;

const ALIGNMENT: usize = 64;

/// Tensors whose bytes exist and are aligned. Those that were so already are not copied.
pub(crate) struct AlignedTensors {
    entries: Vec<Entry>,
    copies: MmapMut,
}

struct Entry {
    name: Name,
    tensor: Tensor,
    /// Where it lies in the copies. `None` if its own bytes serve.
    copy: Option<Range<usize>>,
}

/// One tensor, with its aligned bytes.
pub(crate) struct Aligned<'a> {
    pub name: &'a Name,
    pub tensor: &'a Tensor,
    pub bytes: &'a [u8],
}

/// Whether its bytes are misaligned, or have yet to be computed. Strings are passed in another way.
fn needs_copy(tensor: &Tensor) -> bool {
    let width = tensor.dtype().bits().div_ceil(8);
    width > 0 && tensor.as_bytes().is_none_or(|bytes| bytes.as_ptr().addr() % width != 0)
}

impl AlignedTensors {
    pub fn new(tensors: Feeds) -> io::Result<AlignedTensors> {
        let mut entries = Vec::with_capacity(tensors.len());
        let mut end = 0;
        for (name, tensor) in tensors {
            let mut copy = None;
            if needs_copy(&tensor) {
                copy = Some(end..end + tensor.byte_len());
                end += tensor.byte_len().next_multiple_of(ALIGNMENT);
            }
            entries.push(Entry { name, tensor, copy });
        }
        let mut copies = MmapMut::map_anon(end.max(1))?;
        // Only advice: with small pages, faults take longer than the copy itself.
        #[cfg(target_os = "linux")]
        let _ = copies.advise(memmap2::Advice::HugePage);

        let mut rest = &mut copies[..];
        let mut jobs = Vec::new();
        for Entry { tensor, .. } in entries.iter().filter(|entry| entry.copy.is_some()) {
            let (padded, later) = rest.split_at_mut(tensor.byte_len().next_multiple_of(ALIGNMENT));
            let pieces =
                padded[..tensor.byte_len()].chunks_mut(Tensor::CHUNK * tensor.dtype().bits() / 8);
            jobs.extend(tensor.chunks().zip(pieces).map(|(chunk, piece)| (tensor, chunk, piece)));
            rest = later;
        }
        jobs.into_par_iter().for_each(|(tensor, chunk, piece)| tensor.read_into_once(chunk, piece));
        Ok(AlignedTensors { entries, copies })
    }

    pub fn iter(&self) -> impl Iterator<Item = Aligned<'_>> {
        self.entries.iter().map(|Entry { name, tensor, copy }| {
            let bytes = match copy {
                Some(copy) => &self.copies[copy.clone()],
                None => tensor.as_bytes().unwrap_or_default(),
            };
            Aligned { name, tensor, bytes }
        })
    }
}

/// The runtime has read the uncopied tensors in place, and is done with them now.
impl Drop for AlignedTensors {
    fn drop(&mut self) {
        for Entry { tensor, .. } in self.entries.iter().filter(|entry| entry.copy.is_none()) {
            tensor.release(0..tensor.len());
        }
    }
}
