//! How a tensor lies in its storage. That decides whether `reshape` makes a view or a copy.

use graphlathe_ir::Dim;

use crate::program::{SymInt, TensorMeta};

/// An axis in memory, or a run of axes that acts as one.
#[derive(Clone, PartialEq)]
pub struct Axis {
    pub size: Dim,
    pub stride: Dim,
}

/// Merges each run of axes that follow one another in memory. The runs come innermost first.
/// Two tensors at one offset with the same runs hold the same elements in the same order.
fn runs(axes: impl DoubleEndedIterator<Item = Axis>) -> Vec<Axis> {
    let mut runs: Vec<Axis> = Vec::new();
    for axis in axes.rev().filter(|axis| !axis.size.is(1)) {
        match runs.last_mut() {
            Some(run) if axis.stride.same_as(&(run.size.clone() * &run.stride)) => {
                run.size = axis.size * &run.size;
            }
            _ => runs.push(axis),
        }
    }
    runs
}

/// Whether the elements lie in order, with no gap and no repeat.
pub fn is_contiguous(axes: impl DoubleEndedIterator<Item = Axis>) -> bool {
    matches!(runs(axes)[..], [] | [Axis { stride: Dim::Fixed(1), .. }])
}

impl TensorMeta {
    /// Its axes, for any sizes of the inputs.
    fn axes(&self) -> impl DoubleEndedIterator<Item = Axis> {
        let axes = self.sizes.iter().zip(&self.strides);
        axes.map(|(size, stride)| Axis { size: size.dim(), stride: stride.dim() })
    }

    /// Its axes with the example inputs, unless one depends on data.
    pub fn example_axes(&self) -> Option<Vec<Axis>> {
        let example = |number: &SymInt| number.example().map(Dim::Fixed);
        let axes = self.sizes.iter().zip(&self.strides);
        axes.map(|(size, stride)| Some(Axis { size: example(size)?, stride: example(stride)? }))
            .collect()
    }

    /// Whether this result of an operator that copies only if it must is a view of `source`.
    /// `None` if that cannot be told.
    pub fn is_view_of(&self, source: &TensorMeta) -> Option<bool> {
        if self.dtype != source.dtype || self.device != source.device {
            return Some(false);
        }
        if let Some(own) = self.example_axes()
            && let Some(other) = source.example_axes()
        {
            return Some(runs(own.into_iter()) == runs(other.into_iter()));
        }
        if is_contiguous(source.axes()) { Some(is_contiguous(self.axes())) } else { None }
    }
}
