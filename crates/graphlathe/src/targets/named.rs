//! What each named target takes and prefers. Its runtime is the source: `scripts/target_tables/`
//! writes the tables by probing it, and the tests hold the rest against it.

use graphlathe_ir::dialect::STANDARD;
use graphlathe_ir::{DType, Op};
use graphlathe_rewrite::RareOption::*;
use graphlathe_rewrite::Restriction::Without;
use graphlathe_rewrite::{
    Arithmetic, Contrib, Gap, Limits, LowSum, QuantizedActivations, QuantizedKernels, Restriction,
    Target,
};

const TRANSFORMER: [Op; 5] =
    [Op::Attention, Op::Gelu, Op::LayerNormalization, Op::RMSNormalization, Op::RotaryEmbedding];
/// A tensor core adds this many products at once.
const TENSOR_CORE_TERMS: i64 = 16;

/// On a GPU, ONNX Runtime only gains from quantized weights.
const ORT_GPU_KERNELS: QuantizedKernels = QuantizedKernels {
    activations: QuantizedActivations::Never,
    has_ort_weights: true,
    block_size: 32,
    has_fp8: false,
    may_saturate: false,
    rest_in_fp16: true,
};

pub(super) fn ort_cpu() -> Target {
    Target {
        preferred: TRANSFORMER.into(),
        missing: gaps(include_str!("ort-cpu.tsv")),
        arithmetic: Arithmetic { only_stores_halves: true, ..Arithmetic::default() },
        quantization: QuantizedKernels {
            activations: QuantizedActivations::Dynamic,
            has_ort_weights: true,
            has_fp8: false,
            ..QuantizedKernels::default()
        },
        restrictions: vec![Restriction::SeparateLayerNorms],
        ..Target::default()
    }
}

pub(super) fn ort_cuda() -> Target {
    let low_sums = on_tensor_cores(&[Op::MsAttention, Op::MsMultiHeadAttention]);
    Target {
        preferred: [&TRANSFORMER[..], &[Op::HardSwish]].concat(),
        decomposed: vec![Op::Swish],
        missing: gaps(include_str!("ort-cuda.tsv")),
        has_fallback: true,
        contrib: Contrib::Prefers(vec![
            Op::MsAttention,
            Op::MsBiasGelu,
            Op::MsFastGelu,
            Op::MsMultiHeadAttention,
            Op::MsQuickGelu,
            Op::MsSkipLayerNormalization,
            Op::MsSkipSimplifiedLayerNormalization,
        ]),
        flash_head_sizes: (8..=256).step_by(8).collect(),
        arithmetic: Arithmetic { low_sums, ..Arithmetic::default() },
        quantization: ORT_GPU_KERNELS,
        limits: Limits {
            fused_batch: Some(65_535),
            cached_head_multiple: Some(4),
            ..Limits::default()
        },
        restrictions: vec![Restriction::SeparateLayerNorms, Without(BatchStatistics)],
        ..Target::default()
    }
}

pub(super) fn ort_webgpu() -> Target {
    // Past this, fp16 cannot tell a multiple of the stride from its neighbours.
    let mut arithmetic = Arithmetic { fp16_coordinates: Some(1024), ..Arithmetic::default() };
    for (op, terms) in rows(include_str!("ort-webgpu-arithmetic.tsv")) {
        match terms.parse() {
            Ok(terms_per_rounding) => arithmetic.low_sums.push(LowSum { op, terms_per_rounding }),
            Err(_) => arithmetic.inexact_in_fp16.push(op),
        }
    }
    // The table is of the types that WebGPU computes in.
    let mut missing = gaps(include_str!("ort-webgpu.tsv"));
    for op in [Op::Einsum, Op::Gemm, Op::MatMul] {
        let gap = |dtype| Gap { op, version: None, dtype: Some(dtype) };
        missing.extend([DType::F64, DType::I32, DType::I64].map(gap));
    }
    Target {
        // From opset 22 on, most activations and pools have no kernel.
        max_opset: 21,
        min_opset: 11,
        preferred: vec![Op::Gelu, Op::HardSwish, Op::LayerNormalization],
        missing,
        missing_types: vec![DType::BF16],
        has_fallback: true,
        contrib: Contrib::Lacks(vec![
            // These have kernels, with the faults of Conv and LayerNormalization.
            Op::MsFusedConv,
            Op::MsSkipLayerNormalization,
            // What ONNX Runtime's optimizer and quantizer make for the CPU.
            Op::MsDynamicQuantizeLSTM,
            Op::MsDynamicQuantizeMatMul,
            Op::MsFusedGemm,
            Op::MsFusedMatMul,
            Op::MsMatMulIntegerToFloat,
            Op::MsQAttention,
            Op::MsQGemm,
            Op::MsQLinearConv,
        ]),
        arithmetic,
        quantization: ORT_GPU_KERNELS,
        // The default of maxStorageBufferBindingSize.
        limits: Limits { buffer_bytes: Some(128 << 20), ..Limits::default() },
        restrictions: vec![
            Restriction::ProductsOnDevice,
            Restriction::PlainConvolutions,
            Restriction::ShiftedStatistics,
            Without(Antialiasing),
            Without(BatchStatistics),
            Without(CroppingWrap),
            Without(GateVariants),
            Without(PoolIndices),
            Without(ScalarBias),
        ],
        ..Target::default()
    }
}

pub(super) fn tensorrt() -> Target {
    use DType::*;
    // Its builder may pick a kernel that sums in fp16, unless the operands are cast to fp32.
    let products = [Op::Conv, Op::ConvTranspose, Op::Einsum, Op::Gemm, Op::MatMul];
    let low_sums = on_tensor_cores(&[&products[..], &[Op::GRU, Op::LSTM, Op::RNN]].concat());
    Target {
        max_opset: 24,
        min_opset: 11,
        preferred: TRANSFORMER.into(),
        missing: gaps(include_str!("tensorrt.tsv")),
        missing_types: vec![I16, U16, U32, U64, U4, F8E4M3FNUZ, F8E5M2, F8E5M2FNUZ, C64, C128, Str],
        optional: vec![Op::DeformConv, Op::NonMaxSuppression, Op::NonZero, Op::RoiAlign],
        contrib: Contrib::Avoids,
        arithmetic: Arithmetic { low_sums, narrows_fp64: true, ..Arithmetic::default() },
        quantization: QuantizedKernels {
            activations: QuantizedActivations::FixedOperands,
            block_size: 64,
            may_saturate: false,
            rest_in_fp16: true,
            ..QuantizedKernels::default()
        },
        limits: Limits { rank: Some(8), top_k: Some(3840), ..Limits::default() },
        restrictions: vec![
            Restriction::PlainAttention,
            Restriction::SymmetricQuantization,
            Restriction::NoByteArithmetic,
            Restriction::ConstantArguments,
            Restriction::EnoughAxes,
            Restriction::RegularControlFlow,
            Restriction::TrueDimensionNames,
            Without(ActiveDropout),
            Without(Antialiasing),
            Without(BatchStatistics),
            Without(CastWithLengths),
            Without(ComplexSignal),
            Without(DynamicEye),
            Without(HalfLengths),
            Without(NormStatistics),
            Without(PoolIndices),
            Without(PoolShapes),
            Without(RecurrentVariants),
            Without(SamplingModes),
            Without(ScatterReduction),
            Without(WideWindow),
        ],
        ..Target::default()
    }
}

fn on_tensor_cores(ops: &[Op]) -> Vec<LowSum> {
    ops.iter().map(|&op| LowSum { op, terms_per_rounding: TENSOR_CORE_TERMS }).collect()
}

/// The operator of each row of a table, and the rest of the row.
fn rows(table: &'static str) -> impl Iterator<Item = (Op, &'static str)> {
    let rows = table.lines().filter_map(|line| line.split_once('\t'));
    rows.map(|(name, rest)| (Op::named(STANDARD, name), rest))
}

/// Reads rows of an operator, versions and element types. `*` stands for all.
fn gaps(table: &'static str) -> Vec<Gap> {
    let mut gaps = Vec::new();
    for (op, rest) in rows(table) {
        let (versions, dtypes) = rest.split_once('\t').unwrap_or_default();
        for version in versions.split(',').map(|version| version.parse().ok()) {
            gaps.extend(dtypes.split(',').map(|name| Gap {
                op,
                version,
                dtype: DType::from_name(name),
            }));
        }
    }
    gaps
}

#[cfg(test)]
mod tests {
    use graphlathe_ir::dialect;

    use super::*;

    #[test]
    fn every_gap_names_a_version_and_a_type_that_exist() {
        let webgpu = gaps(include_str!("ort-webgpu.tsv"));
        for missing in [ort_cpu().missing, ort_cuda().missing, webgpu] {
            assert!(missing.len() > 100);
            for gap in missing {
                let schema = dialect::schema(STANDARD, gap.op.name(), gap.version.unwrap());
                assert_eq!(schema.map(|schema| schema.since), gap.version, "{gap:?}");
                assert!(gap.dtype.is_some(), "{gap:?}");
            }
        }
        assert!(tensorrt().missing.iter().all(|gap| gap.op.is_standard()));
    }
}
