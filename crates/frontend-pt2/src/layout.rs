//! How a tensor lies in its storage. That decides whether `reshape` makes a view or a copy.

use graphlathe_ir::Dim;

use crate::program::{SymInt, TensorMeta};

/// A size and a stride for each run of axes that follow one another in memory, innermost first.
/// Two tensors at one offset with the same runs hold the same elements in the same order.
pub fn runs(axes: impl DoubleEndedIterator<Item = (Dim, Dim)>) -> Vec<(Dim, Dim)> {
    let mut runs: Vec<(Dim, Dim)> = Vec::new();
    for (size, stride) in axes.rev().filter(|(size, _)| !size.is(1)) {
        match runs.last_mut() {
            Some((length, step)) if stride.same_as(&(length.clone() * &*step)) => {
                *length = size * &*length;
            }
            _ => runs.push((size, stride)),
        }
    }
    runs
}

/// Whether runs leave no gap and repeat no element.
pub fn is_contiguous(runs: &[(Dim, Dim)]) -> bool {
    matches!(runs, [] | [(_, Dim::Fixed(1))])
}

impl TensorMeta {
    /// Each axis's size and stride, for any sizes of the inputs.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (Dim, Dim)> {
        self.sizes.iter().zip(&self.strides).map(|(size, stride)| (size.dim(), stride.dim()))
    }

    /// Each axis's size and stride with the example inputs, unless one depends on data.
    pub fn example_axes(&self) -> Option<Vec<(Dim, Dim)>> {
        let example = |number: &SymInt| number.example().map(Dim::Fixed);
        let axes = self.sizes.iter().zip(&self.strides);
        axes.map(|(size, stride)| example(size).zip(example(stride))).collect()
    }

    /// Whether this result of an operator that copies only if it must is a view of `source`.
    /// `None` if that cannot be told.
    pub fn is_view_of(&self, source: &TensorMeta) -> Option<bool> {
        if self.dtype != source.dtype || self.device != source.device {
            return Some(false);
        }
        match self.example_axes().zip(source.example_axes()) {
            Some((own, other)) => Some(runs(own.into_iter()) == runs(other.into_iter())),
            None => is_contiguous(&runs(source.axes())).then(|| is_contiguous(&runs(self.axes()))),
        }
    }
}
