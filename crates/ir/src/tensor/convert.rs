//! Bulk work on float tensors, at memory speed.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::Tensor;
use crate::DType;

/// Elements staged at once: aligned, which `half`'s slice conversions need, and in the L1 cache.
const STAGE: usize = 4096;

/// Converts between f32 and a half type.
pub(super) fn floats(source: &[u8], from: DType, to: DType, out: &mut [u8]) {
    let (mut wide, mut narrow) = ([0f32; STAGE], [0u16; STAGE]);
    let stage = |dtype: DType| STAGE * dtype.bits() / 8;
    for (source, out) in source.chunks(stage(from)).zip(out.chunks_mut(stage(to))) {
        let count = out.len() * 8 / to.bits();
        let (wide, narrow) = (&mut wide[..count], &mut narrow[..count]);
        if to == DType::F32 {
            cast_slice_mut(narrow).copy_from_slice(source);
            match from {
                DType::F16 => cast_slice::<_, f16>(narrow).convert_to_f32_slice(wide),
                _ => cast_slice::<_, bf16>(narrow).convert_to_f32_slice(wide),
            }
            out.copy_from_slice(cast_slice(wide));
        } else {
            cast_slice_mut(wide).copy_from_slice(source);
            match to {
                DType::F16 => cast_slice_mut::<_, f16>(narrow).convert_from_f32_slice(wide),
                _ => cast_slice_mut::<_, bf16>(narrow).convert_from_f32_slice(wide),
            }
            out.copy_from_slice(cast_slice(narrow));
        }
    }
}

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
