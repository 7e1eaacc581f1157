//! Conversion between float types, at memory speed.

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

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
