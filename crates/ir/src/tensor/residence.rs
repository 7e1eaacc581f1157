//! When the pages behind a mapped tensor leave memory.
//!
//! Reading a mapped weight makes its pages resident, so a model that is read once would end up in
//! memory whole. Readers therefore go through the methods here, which tell the [`Storage`] when
//! they are done with a range. What that frees is up to the storage alone.

use std::ops::Range;

use rayon::prelude::*;

use super::{Data, Tensor};

/// Bytes that tensors view without copying, such as a mapped file.
pub trait Storage: Send + Sync {
    /// All of the bytes, which must be the same on every call.
    fn bytes(&self) -> &[u8];

    /// Says that `range` will not be read again soon, so that it need not stay resident.
    fn release(&self, _range: Range<usize>) {}
}

impl Tensor {
    /// Gives `read` the bytes of a range of elements, and then releases them.
    pub fn read_once<T>(&self, elements: Range<usize>, read: impl FnOnce(&[u8]) -> T) -> T {
        let result = read(&self.read(elements.clone()));
        self.release(elements);
        result
    }

    /// [`Tensor::read_into`], after which the range is released.
    pub fn read_into_once(&self, elements: Range<usize>, out: &mut [u8]) {
        self.read_into(elements.clone(), out);
        self.release(elements);
    }

    /// [`Tensor::read_f64s`], after which the range is released.
    pub fn read_f64s_once(&self, elements: Range<usize>) -> Option<Vec<f64>> {
        let numbers = self.read_f64s(elements.clone());
        self.release(elements);
        numbers
    }

    /// Calls `read`, which may read any elements, and then releases all of them.
    pub fn release_after<T>(&self, read: impl FnOnce() -> T) -> T {
        let result = read();
        self.release(0..self.len());
        result
    }

    /// Calls `read` on each of [`Tensor::chunks`] in parallel, and releases each chunk after its
    /// call. The results are in order, so that a sum of them is the same on every run.
    pub fn map_chunks<T: Send>(&self, read: impl Fn(Range<usize>) -> T + Sync) -> Vec<T> {
        let read_and_release = |chunk: Range<usize>| {
            let result = read(chunk.clone());
            self.release(chunk);
            result
        };
        self.chunks().collect::<Vec<_>>().into_par_iter().map(read_and_release).collect()
    }

    /// Says that a range of elements will not be read again soon. They can still be read.
    ///
    /// This is for a reader that none of the methods above suits, such as one that lends the bytes out.
    pub fn release(&self, elements: Range<usize>) {
        match &self.0.data {
            Data::View(storage, view) => {
                let range = self.byte_range(elements);
                storage.release(view.start + range.start..view.start + range.end);
            }
            Data::Derived(source, recipe) => recipe.release(source, elements),
            Data::Owned(_) | Data::Strings(_) => {}
        }
    }
}
