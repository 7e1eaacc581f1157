//! A layer's weights as a matrix, which is read a few outputs at a time.

use std::ops::Range;

use faer::Mat;
use graphlathe_ir::{DType, Tensor};

/// Each output is a sum of [`Weights::depth`] terms: for each tap of the kernel in turn, one for
/// each channel of its group. That is the order in which integer kernels add them.
#[derive(Clone, Debug)]
pub struct Weights {
    tensor: Tensor,
    /// How many numbers the layer gives for one row or pixel.
    pub outputs: usize,
    /// How many channels each output reads.
    pub channels: usize,
    /// The size of a convolution's kernel; 1 for any other layer.
    pub taps: usize,
    /// Each has channels and outputs of its own.
    pub groups: usize,
    /// Whether the tensor is `[channels, outputs]`. If not, it is `[outputs, channels, taps]`.
    pub outputs_last: bool,
}

impl Weights {
    /// An f32 tensor whose last axis counts the outputs.
    pub fn outputs_last(tensor: Tensor) -> Option<Weights> {
        let outputs = *tensor.shape().last()?;
        Weights::new(tensor, outputs, 1, 1, true)
    }

    /// An f32 tensor whose last axis is summed over, and whose other axes count the outputs.
    pub fn outputs_first(tensor: Tensor) -> Option<Weights> {
        let outputs = tensor.len().checked_div(*tensor.shape().last()?)?;
        Weights::new(tensor, outputs, 1, 1, false)
    }

    /// The f32 kernel of a convolution.
    pub fn of_kernel(tensor: Tensor, groups: usize) -> Option<Weights> {
        let &[outputs, _, ref kernel @ ..] = tensor.shape() else { return None };
        let taps = kernel.iter().product();
        Weights::new(tensor, outputs, taps, groups, false)
    }

    fn new(
        tensor: Tensor,
        outputs: usize,
        taps: usize,
        groups: usize,
        outputs_last: bool,
    ) -> Option<Weights> {
        if tensor.dtype() != DType::F32 || tensor.is_empty() || !outputs.is_multiple_of(groups) {
            return None;
        }
        let channels = tensor.len() / outputs / taps;
        Some(Weights { tensor, outputs, channels, taps, groups, outputs_last })
    }

    /// As it was given.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// How many terms each output sums.
    pub fn depth(&self) -> usize {
        self.taps * self.channels
    }

    /// Whether it is a convolution in which each channel gives one output by itself.
    pub fn is_depthwise(&self) -> bool {
        self.channels == 1 && self.groups == self.outputs && self.groups > 1
    }

    /// A row for each of `outputs`, and a column for each term.
    pub(crate) fn tile(&self, outputs: Range<usize>) -> Mat<f32> {
        let depth = self.depth();
        let mut tile = Mat::zeros(outputs.len(), depth);
        if self.outputs_last {
            for term in 0..depth {
                let first = term * self.outputs;
                let bytes = self.tensor.read(first + outputs.start..first + outputs.end);
                for (weight, word) in tile.col_as_slice_mut(term).iter_mut().zip(words(&bytes)) {
                    *weight = f32::from_le_bytes(*word);
                }
            }
            return tile;
        }
        let elements = outputs.start * depth..outputs.end * depth;
        self.tensor.read_once(elements, |bytes| {
            for term in 0..depth {
                let offset = term % self.channels * self.taps + term / self.channels;
                let own = words(bytes)[offset..].iter().step_by(depth);
                for (weight, word) in tile.col_as_slice_mut(term).iter_mut().zip(own) {
                    *weight = f32::from_le_bytes(*word);
                }
            }
        });
        tile
    }

    /// Calls `visit` on each element of `tile`, with the number of the channel that it multiplies.
    /// `first` is the tile's first output.
    pub(crate) fn for_each_channel(
        &self,
        tile: &mut Mat<f32>,
        first: usize,
        mut visit: impl FnMut(&mut f32, usize),
    ) {
        let outputs_per_group = self.outputs / self.groups;
        for term in 0..tile.ncols() {
            let channel = term % self.channels;
            let column = tile.col_as_slice_mut(term);
            if self.groups == 1 {
                column.iter_mut().for_each(|weight| visit(weight, channel));
                continue;
            }
            for (output, weight) in (first..).zip(column) {
                visit(weight, output / outputs_per_group * self.channels + channel);
            }
        }
    }

    /// Like a tile of `outputs`, with the entry of `by_channel` that belongs to each element.
    pub(crate) fn spread(&self, outputs: Range<usize>, by_channel: &[f32]) -> Mat<f32> {
        let mut tile = Mat::zeros(outputs.len(), self.depth());
        self.for_each_channel(&mut tile, outputs.start, |x, channel| *x = by_channel[channel]);
        tile
    }
}

/// Mapped data may be misaligned, so it is not cast.
#[inline]
pub(crate) fn words(bytes: &[u8]) -> &[[u8; 4]] {
    bytes.as_chunks().0
}
