//! What tensors are views of.

use std::ops::Range;

/// Bytes that tensors view without copying, such as a mapped file.
pub trait Storage: Send + Sync {
    /// All of the bytes, which must be the same on every call.
    fn bytes(&self) -> &[u8];

    /// Says that `range` will not be read again soon, so that it need not stay resident.
    fn release(&self, _range: Range<usize>) {}
}
