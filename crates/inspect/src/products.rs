//! The operators whose work is products of matrices, of any element type.
//!
//! These families are wider than [`Op::is_matrix_product`], which has only the operators on floats
//! that passes know how to treat.

use graphlathe_ir::Op::{self, *};

/// It is a form of MatMul, whose second input may be quantized or packed. Its work is counted
/// along the last axis of its first input.
pub(crate) fn is_matmul(op: Op) -> bool {
    matches!(
        op,
        GroupedMatMul
            | MatMul
            | MatMulInteger
            | QLinearMatMul
            | MsDynamicQuantizeMatMul
            | MsFusedMatMulActivation
            | MsMatMulBlockQuantizedFp4Weight
            | MsMatMulBlockQuantizedFp8Weight
            | MsMatMulBnb4
            | MsMatMulFpQ4
            | MsMatMulInteger16
            | MsMatMulIntegerToFloat
            | MsMatMulNBits
            | MsMatMulNBitsMlp
            | MsMatMulNBitsQLoRA
            | MsMatMulNBitsQkv
            | MsMatMulPacked
            | MsQOrderedMatMul
            | MsSparseToDenseMatMul
            | MsTransposeMatMul
    )
}

/// It is a matrix product, a convolution or a recurrent layer.
pub(crate) fn is_product(op: Op) -> bool {
    is_matmul(op)
        || (op.is_matrix_product() && !op.is_attention())
        || matches!(
            op,
            CausalConvWithState
                | ConvInteger
                | GRUUnit
                | QLinearConv
                | MsAttnLSTM
                | MsCausalConvWithState
                | MsConvStateReplay
                | MsConvTransposeWithDynamicPads
                | MsDynamicQuantizeLSTM
                | MsGemmFastGelu
                | MsGemmFloat8
                | MsNhwcConv
                | MsNhwcFusedConv
                | MsQGemm
                | MsQLinearConv
                | MsVarlenCausalConvWithState
                | MsWordConvEmbedding
        )
}

/// It is some form of attention.
pub(crate) fn is_any_attention(op: Op) -> bool {
    op.is_attention()
        || matches!(
            op,
            LinearAttention
                | MsDecoderAttention
                | MsDecoderMaskedMultiHeadAttention
                | MsDecoderMaskedSelfAttention
                | MsDynamicSparseAttention
                | MsLinearAttention
                | MsLinearAttentionGate
                | MsLongformerAttention
                | MsPackedAttention
                | MsPackedMultiHeadAttention
                | MsPackedSparseAttentionIndexer
                | MsPackedSparseAttentionIndexerMerge
                | MsPagedAttention
                | MsQAttention
                | MsQOrderedAttention
                | MsQOrderedLongformerAttention
                | MsSparseAttention
                | MsSparseAttentionIndexer
                | MsSparsePagedAttention
        )
}
