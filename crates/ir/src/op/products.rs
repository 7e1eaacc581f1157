//! The operators whose work is products of matrices.
//!
//! [`Op::is_matrix_product`] has those on floats that passes know how to treat. The families after
//! it also have the quantized and the rare ones, for counting work and for following data.

use super::Op::{self, *};

impl Op {
    /// It multiplies its first input by a weight in its second, and may add a bias in its third.
    pub fn is_linear_layer(self) -> bool {
        matches!(self, Conv | ConvTranspose | Gemm | MatMul)
    }

    /// It is a whole recurrent layer.
    pub fn is_recurrent(self) -> bool {
        matches!(self, GRU | LSTM | RNN)
    }

    /// It is a whole attention.
    pub fn is_attention(self) -> bool {
        matches!(self, Attention | MsAttention | MsGroupQueryAttention | MsMultiHeadAttention)
    }

    /// Its work is products of float matrices, which is where a model's time goes.
    pub fn is_matrix_product(self) -> bool {
        self.is_linear_layer()
            || self.is_recurrent()
            || self.is_attention()
            || matches!(
                self,
                DeformConv | Einsum | GroupedMatMul | MsFusedConv | MsFusedGemm | MsFusedMatMul
            )
    }

    /// It is a form of MatMul, whose second input may be quantized or packed. Its work is counted
    /// along the last axis of its first input.
    pub fn is_matmul(self) -> bool {
        matches!(
            self,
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

    /// It is a matrix product, a convolution or a recurrent layer, of any element type. Attention is not.
    pub fn is_any_product(self) -> bool {
        self.is_matmul()
            || (self.is_matrix_product() && !self.is_attention())
            || matches!(
                self,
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
    pub fn is_any_attention(self) -> bool {
        self.is_attention()
            || matches!(
                self,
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
}
