//! Which rule each standard operator has.

use super::{
    attention, elementwise, generate, index, layout, linear, reduce, reshape, sequence, signal,
    spatial,
};
use crate::Op::*;
use crate::infer::outcome::{Outcome, Stop};
use crate::infer::site::Site;

pub fn standard(site: &mut Site<'_>) -> Outcome {
    let rule = match site.schema.op {
        // ONNX Runtime also broadcasts the input to the slope. Before opset 7 a slope went by channel.
        PRelu if site.schema.since >= 7 => {
            |site: &mut Site<'_>| elementwise::broadcast_inputs(site, 0..2)
        }
        PRelu => |site: &mut Site<'_>| site.copy_shape(0, 0),
        Abs | Ceil | Floor | Neg | Not | Relu | Round | Sign => elementwise::unary,
        Acos
        | Acosh
        | Asin
        | Asinh
        | Atan
        | Atanh
        | BitwiseNot
        | Celu
        | Clip
        | Cos
        | Cosh
        | CumProd
        | CumSum
        | Elu
        | Erf
        | Exp
        | Expm1
        | GeGLU
        | Gelu
        | GroupNormalization
        | HardSigmoid
        | HardSwish
        | InstanceNormalization
        | IsInf
        | IsNaN
        | LRN
        | LeakyRelu
        | Log
        | Log1p
        | LogCumSumExp
        | LpNormalization
        | MeanVarianceNormalization
        | Mish
        | Reciprocal
        | RegexFullMatch
        | ReverseSequence
        | RotaryEmbedding
        | Scatter
        | ScatterElements
        | ScatterND
        | Selu
        | Shrink
        | Sigmoid
        | Sin
        | Sinh
        | Softplus
        | Softsign
        | Sqrt
        | SwiGLU
        | Swish
        | Tan
        | Tanh
        | TensorScatter
        | ThresholdedRelu
        | Trilu
        | Dropout => elementwise::same_shape,
        Hardmax | LogSoftmax | Softmax | RMSNormalization => elementwise::along_axis,
        Add | And | BitShift | BitwiseAnd | BitwiseOr | BitwiseXor | Div | Equal | Greater
        | GreaterOrEqual | Less | LessOrEqual | Max | Mean | Min | Mod | Mul | Or | Pow
        | StringConcat | Sub | Sum | Where | Xor => elementwise::broadcasting,
        Cast | CastLike | BitCast => elementwise::cast,
        Identity => elementwise::identity,
        QuantizeLinear | DequantizeLinear | DynamicQuantizeLinear => elementwise::quantization,

        Constant => generate::constant,
        ConstantOfShape => generate::constant_of_shape,
        Shape | Size => generate::shape,
        Range => generate::range,
        Bernoulli | EyeLike | RandomNormalLike | RandomUniformLike => generate::like,
        RandomNormal | RandomUniform | DequantizePacked => generate::from_attributes,
        Multinomial => generate::multinomial,
        OneHot => generate::one_hot,
        ImageDecoder => generate::image,

        Reshape => reshape::reshape,
        Flatten => reshape::flatten,
        Squeeze => reshape::squeeze,
        Unsqueeze => reshape::unsqueeze,
        Transpose => layout::transpose,
        Expand => layout::expand,
        Tile => layout::tile,
        Concat => layout::concat,
        Split => layout::split,
        Pad => layout::pad,
        CenterCropPad => layout::center_crop_pad,
        DepthToSpace | SpaceToDepth => layout::depth_and_space,
        Pack | Unpack => layout::packing,

        Slice => index::slice,
        Gather => index::gather,
        GatherElements => index::gather_elements,
        GatherND => index::gather_nd,
        Compress => index::compress,
        NonZero => index::non_zero,
        Unique => index::unique,
        TopK => index::top_k,
        NonMaxSuppression => index::non_max_suppression,

        ArgMax | ArgMin => reduce::reduce,
        op if op.is_reduction() => reduce::reduce,
        LayerNormalization => reduce::layer_norm,
        BatchNormalization => reduce::batch_norm,
        NegativeLogLikelihoodLoss | SoftmaxCrossEntropyLoss => reduce::loss,

        MatMul | MatMulInteger => |site: &mut Site<'_>| linear::matmul(site, 1),
        QLinearMatMul => |site: &mut Site<'_>| linear::matmul(site, 3),
        Gemm => |site: &mut Site<'_>| linear::gemm(site, 1),
        GroupedMatMul => linear::grouped_matmul,
        Einsum => linear::einsum,
        Det => linear::det,
        op if op.is_recurrent() => linear::recurrent,

        Conv | ConvInteger | DeformConv => |site: &mut Site<'_>| spatial::conv(site, 1),
        QLinearConv => |site: &mut Site<'_>| spatial::conv(site, 3),
        ConvTranspose => spatial::conv_transpose,
        AveragePool | LpPool | MaxPool => spatial::pool,
        GlobalAveragePool | GlobalLpPool | GlobalMaxPool => spatial::global_pool,
        MaxUnpool => spatial::unpool,
        MaxRoiPool | RoiAlign => spatial::regions,
        Resize | Upsample => spatial::resize,
        GridSample => spatial::grid_sample,
        AffineGrid => spatial::affine_grid,
        Col2Im => spatial::col2im,

        Attention => attention::attention,
        LinearAttention => attention::linear_attention,
        CausalConvWithState => attention::causal_conv,

        BlackmanWindow | HammingWindow | HannWindow => signal::window,
        MelWeightMatrix => signal::mel_weights,
        DFT => signal::dft,
        STFT => signal::stft,
        StringNormalizer => signal::normalize_strings,
        StringSplit => signal::split_strings,
        TfIdfVectorizer => signal::tf_idf,

        SequenceEmpty | SequenceConstruct | SequenceInsert | SequenceErase => sequence::build,
        SequenceAt | OptionalGetElement => sequence::element,
        SequenceLength | OptionalHasElement => |site: &mut Site<'_>| site.set_shape(0, []),
        SplitToSequence => sequence::split,
        ConcatFromSequence => sequence::concat,
        Optional => sequence::optional,
        _ => return Err(Stop::NoRule),
    };
    rule(site)
}

/// For the [legacy](crate::dialect::legacy) operators: enough to type the nodes that replace them,
/// from which the exact shapes then follow.
pub fn legacy(site: &mut Site<'_>) -> Outcome {
    match site.schema.op {
        Crop | DynamicSlice | GivenTensorFill => Ok(()),
        _ => site.copy_shape(0, 0),
    }
}
