//! The range of a float tensor, at memory speed.

use std::ops::Range;

use super::Tensor;
use crate::DType;

/// How large the elements of a tensor are.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Magnitudes {
    /// The largest finite magnitude.
    pub peak: f32,
    /// Whether there is an infinity or a NaN.
    pub non_finite: bool,
}

impl Tensor {
    /// Scans an f32 tensor in parallel, and releases its pages.
    pub fn magnitudes(&self) -> Option<Magnitudes> {
        const INFINITY: i32 = f32::INFINITY.to_bits() as i32;
        if self.dtype() != DType::F32 {
            return None;
        }
        // Magnitudes are ordered as their bits are, and integer maxima vectorise.
        let scan = |chunk: Range<usize>| {
            let bytes = self.read(chunk);
            let bits =
                || bytes.as_chunks().0.iter().map(|word| i32::from_le_bytes(*word) & i32::MAX);
            let any = bits().fold(0, i32::max);
            let finite = if any < INFINITY {
                any
            } else {
                bits().filter(|&b| b < INFINITY).fold(0, i32::max)
            };
            (finite, any)
        };
        let (finite, any) =
            self.map_chunks(scan).into_iter().fold((0, 0), |a, b| (a.0.max(b.0), a.1.max(b.1)));
        Some(Magnitudes { peak: f32::from_bits(finite as u32), non_finite: any >= INFINITY })
    }
}
