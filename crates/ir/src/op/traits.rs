//! What is true of whole families of operators. Matrix products are in `products.rs`.

use super::Op::{self, *};

impl Op {
    /// Each element is computed from the elements at the same place, with broadcasting.
    /// These are the common ones, which rules move other operators through.
    pub fn is_elementwise(self) -> bool {
        matches!(
            self,
            Abs | Add
                | And
                | Cast
                | Ceil
                | Clip
                | Cos
                | Div
                | Elu
                | Equal
                | Erf
                | Exp
                | Floor
                | Gelu
                | Greater
                | HardSigmoid
                | HardSwish
                | LeakyRelu
                | Less
                | Log
                | Max
                | Min
                | Mish
                | Mul
                | Neg
                | Not
                | Or
                | PRelu
                | Pow
                | Reciprocal
                | Relu
                | Round
                | Selu
                | Sigmoid
                | Sign
                | Sin
                | Softplus
                | Sqrt
                | Sub
                | Sum
                | Swish
                | Tanh
                | Where
        )
    }

    /// It reduces over the axes in its second input: ReduceSum and its siblings.
    pub fn is_reduction(self) -> bool {
        matches!(
            self,
            ReduceL1
                | ReduceL2
                | ReduceLogSum
                | ReduceLogSumExp
                | ReduceMax
                | ReduceMean
                | ReduceMin
                | ReduceProd
                | ReduceSum
                | ReduceSumSquare
        )
    }

    /// Its float results are copies of elements of its operands, or zero.
    pub fn moves_data(self) -> bool {
        matches!(
            self,
            CenterCropPad
                | Compress
                | Concat
                | ConcatFromSequence
                | DepthToSpace
                | Expand
                | Flatten
                | Gather
                | GatherElements
                | GatherND
                | Identity
                | Optional
                | OptionalGetElement
                | Pad
                | Reshape
                | ReverseSequence
                | SequenceAt
                | SequenceConstruct
                | SequenceErase
                | SequenceInsert
                | Slice
                | SpaceToDepth
                | Split
                | SplitToSequence
                | Squeeze
                | Tile
                | Transpose
                | Trilu
                | Unsqueeze
                | Where
        )
    }

    /// Its float results are among its operands' values, or the negatives of those.
    pub fn selects(self) -> bool {
        self.moves_data()
            || matches!(
                self,
                Abs | GlobalMaxPool
                    | Max
                    | MaxPool
                    | Min
                    | Neg
                    | ReduceMax
                    | ReduceMin
                    | Relu
                    | TopK
            )
    }

    /// Its float results are the same to the last digit in every runtime.
    pub fn rounds_correctly(self) -> bool {
        self.selects()
            || matches!(
                self,
                Add | Cast
                    | Ceil
                    | Clip
                    | ConstantOfShape
                    | Div
                    | EyeLike
                    | Floor
                    | Mod
                    | Mul
                    | OneHot
                    | Reciprocal
                    | Round
                    | ScatterElements
                    | ScatterND
                    | Sign
                    | Sqrt
                    | Sub
            )
    }

    /// Its results lie in -1..=1.
    pub fn is_bounded(self) -> bool {
        matches!(
            self,
            Cos | Erf | HardSigmoid | Hardmax | Sigmoid | Sign | Sin | Softmax | Softsign | Tanh
        )
    }

    /// Its result does not depend on the scale of its input.
    pub fn normalises(self) -> bool {
        matches!(
            self,
            GroupNormalization
                | InstanceNormalization
                | LayerNormalization
                | LpNormalization
                | MeanVarianceNormalization
                | RMSNormalization
        )
    }

    /// Its results always differ from run to run. See also [`Node::is_random`](crate::Node::is_random).
    pub fn is_random(self) -> bool {
        matches!(
            self,
            Bernoulli
                | Multinomial
                | RandomNormal
                | RandomNormalLike
                | RandomUniform
                | RandomUniformLike
        )
    }

    /// It turns floats into quantized numbers, or back, or reads quantized weights as floats.
    pub fn quantizes(self) -> bool {
        self.quantizes_dynamically()
            || matches!(
                self,
                DequantizeLinear
                    | DequantizePacked
                    | QuantizeLinear
                    | MsDequantizeBFP
                    | MsDequantizeLinear
                    | MsDequantizeWithOrder
                    | MsGatherBlockQuantized
                    | MsMatMulBlockQuantizedFp4Weight
                    | MsMatMulBlockQuantizedFp8Weight
                    | MsQuantizeBFP
                    | MsQuantizeLinear
                    | MsQuantizeWithOrder
            )
    }

    /// It quantizes with a scale that it works out at run time.
    pub fn quantizes_dynamically(self) -> bool {
        matches!(self, DynamicQuantizeLinear | MsDynamicQuantizeLSTM | MsDynamicQuantizeMatMul)
    }

    /// It has two operands, and rules may swap them.
    pub fn is_commutative(self) -> bool {
        matches!(self, Add | And | Equal | Mul | Or)
    }

    /// The position of the input whose element type it computes in.
    pub fn data_input(self) -> usize {
        if self == Where { 1 } else { 0 }
    }
}
