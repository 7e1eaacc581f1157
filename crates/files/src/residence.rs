//! Decides which pages of a mapped file leave memory, and when.
//!
//! Readers only say what they are done with, through [`Storage::release`](graphlathe_ir::Storage).
//! This is the one place that acts on it, and that knows the sizes involved.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use memmap2::Mmap;

/// How much of a file is resident at once while it is read from start to end.
pub(crate) const WINDOW: usize = 8 << 20;
/// A file of up to this size costs less to keep in memory than to map again and again.
const STAYS_RESIDENT: usize = 16 << 20;
/// The kernel maps a page's neighbours with it, so pages are released in blocks of this size.
const BLOCK: usize = 2 << 20;
/// Reading this much costs less than mapping it.
const TINY: usize = 4096;
/// In [`Residence::recent`], for a slot that has had no block yet.
const NO_BLOCK: usize = usize::MAX;

/// Whether the pages of a mapping are ever released.
pub(crate) fn is_paged(map: &Mmap) -> bool {
    map.len() > STAYS_RESIDENT
}

/// What is remembered about the pages of one mapping.
pub(crate) struct Residence {
    /// The blocks of the latest tiny ranges. Tiny tensors lie side by side, and each would map its
    /// block again. So from the second one on, a block stays until another takes its slot.
    recent: [AtomicUsize; 4],
}

impl Residence {
    pub fn new() -> Residence {
        Residence { recent: [NO_BLOCK; 4].map(AtomicUsize::new) }
    }

    pub fn release(&self, map: &Mmap, bytes: Range<usize>) {
        if !is_paged(map) {
            return;
        }
        let blocks = bytes.start / BLOCK..bytes.end.div_ceil(BLOCK);
        if bytes.len() <= TINY && blocks.len() == 1 {
            let slot = &self.recent[blocks.start % self.recent.len()];
            let previous = slot.swap(blocks.start, Ordering::Relaxed);
            if previous == blocks.start {
                return;
            }
            if previous != NO_BLOCK {
                drop_pages(map, previous..previous + 1);
            }
        }
        drop_pages(map, blocks);
    }
}

pub(crate) fn evict(map: &Mmap, bytes: Range<usize>) {
    drop_pages(map, bytes.start / BLOCK..bytes.end.div_ceil(BLOCK));
}

#[cfg(not(unix))]
fn drop_pages(_: &Mmap, _: Range<usize>) {}

#[cfg(unix)]
#[allow(unsafe_code)]
fn drop_pages(map: &Mmap, blocks: Range<usize>) {
    let start = blocks.start * BLOCK;
    let end = map.len().min(blocks.end * BLOCK);
    // SAFETY: pages of a read-only file mapping come back unchanged when they are next read.
    // If the advice fails, they only stay resident.
    let _ = unsafe {
        map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, end - start)
    };
}
