//! When the pages behind a mapped tensor leave memory.
//!
//! Reading a mapped weight makes its pages resident, so a model that is read once would end up in
//! memory whole. Readers therefore go through the methods here, which tell the [`Storage`](super::Storage) when
//! they are done with a range. What that frees is up to the storage alone.

use std::ops::Range;

use rayon::prelude::*;

use super::Tensor;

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
}
