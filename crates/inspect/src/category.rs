//! Kinds of operators, for colours and legends. Nothing that is computed may depend on them.

use graphlathe_ir::Op::{self, *};
use graphlathe_ir::Operator;

/// What an operator is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Category {
    /// Matrix products, convolutions and recurrent layers.
    Product,
    /// Fused attention and rotary embeddings.
    Attention,
    /// Layer, batch and other norms.
    Normalization,
    /// Nonlinearities, Softmax among them.
    Activation,
    /// Pooling and reductions.
    Reduction,
    /// Operators that move or select elements.
    Layout,
    /// Casts and quantization.
    Conversion,
    /// If, Loop and Scan.
    Control,
    /// Other operators that a dialect defines.
    Arithmetic,
    /// Custom operators and calls of functions.
    Custom,
}

impl Category {
    /// The category of an operator of any dialect. Those of a registered one are all arithmetic.
    pub fn of(operator: &Operator) -> Category {
        if operator.schema().is_none() {
            return Category::Custom;
        }
        match operator.id() {
            If | Loop | Scan | SequenceMap => Category::Control,
            op if op.is_any_attention() || is_rotary_embedding(op) => Category::Attention,
            op if op.is_any_product() => Category::Product,
            op if is_normalization(op) => Category::Normalization,
            op if is_activation(op) => Category::Activation,
            op if is_pooling_or_reduction(op) => Category::Reduction,
            op if is_conversion(op) => Category::Conversion,
            op if is_layout(op) => Category::Layout,
            _ => Category::Arithmetic,
        }
    }

    /// A word for legends.
    pub fn name(self) -> &'static str {
        self.style().0
    }

    /// A light colour as `#rrggbb`, on which dark text can be read.
    pub fn colour(self) -> &'static str {
        self.style().1
    }

    fn style(self) -> (&'static str, &'static str) {
        match self {
            Category::Product => ("product", "#a9cbf0"),
            Category::Attention => ("attention", "#cdb8f0"),
            Category::Normalization => ("normalization", "#b4e0b8"),
            Category::Activation => ("activation", "#f6b9ae"),
            Category::Reduction => ("reduction", "#a8e0dc"),
            Category::Layout => ("layout", "#e8e2d2"),
            Category::Conversion => ("conversion", "#fbe08f"),
            Category::Control => ("control", "#f5b8dc"),
            Category::Arithmetic => ("arithmetic", "#dde3ea"),
            Category::Custom => ("custom", "#fac690"),
        }
    }
}

fn is_rotary_embedding(op: Op) -> bool {
    matches!(
        op,
        RotaryEmbedding
            | MsGemmaRotaryEmbedding
            | MsMRotaryEmbedding
            | MsRMSNormRotary
            | MsRotaryEmbedding
    )
}

fn is_normalization(op: Op) -> bool {
    op.normalises()
        || matches!(
            op,
            BatchNormalization
                | LRN
                | Normalizer
                | RandomNormal
                | RandomNormalLike
                | SimplifiedLayerNormalization
                | StringNormalizer
                | MsBranchwiseRMSNorm
                | MsEmbedLayerNormalization
                | MsGatedRMSNorm
                | MsGroupNorm
                | MsQEmbedLayerNormalization
                | MsQOrderedLayerNormalization
                | MsSkipGroupNorm
                | MsSkipLayerNormalization
                | MsSkipSimplifiedLayerNormalization
        )
}

fn is_activation(op: Op) -> bool {
    matches!(
        op,
        Celu | Clip
            | Elu
            | Erf
            | Gelu
            | HardSigmoid
            | HardSwish
            | Hardmax
            | LeakyRelu
            | LogSoftmax
            | Mish
            | PRelu
            | Relu
            | Selu
            | Sigmoid
            | Softmax
            | Softplus
            | Softsign
            | Swish
            | Tanh
            | ThresholdedRelu
            | MsBiasGelu
            | MsBiasSplitGelu
            | MsFastGelu
            | MsGelu
            | MsQOrderedGelu
            | MsQuickGelu
    )
}

fn is_pooling_or_reduction(op: Op) -> bool {
    op.is_reduction()
        || matches!(
            op,
            ArgMax
                | ArgMin
                | AveragePool
                | CumSum
                | GlobalAveragePool
                | GlobalLpPool
                | GlobalMaxPool
                | LogCumSumExp
                | LpPool
                | MaxPool
                | MaxRoiPool
                | TopK
                | MsNhwcMaxPool
                | MsQLinearAveragePool
                | MsQLinearGlobalAveragePool
                | MsQLinearReduceMean
                | MsReduceSumInteger
        )
}

fn is_conversion(op: Op) -> bool {
    op.quantizes() || matches!(op, BitCast | Cast | CastLike | CastMap)
}

fn is_layout(op: Op) -> bool {
    if matches!(op, Optional | OptionalGetElement | Where) {
        return false;
    }
    op.moves_data()
        || matches!(
            op,
            Col2Im
                | Constant
                | ConstantOfShape
                | Range
                | Resize
                | Scatter
                | ScatterElements
                | ScatterND
                | SequenceEmpty
                | SequenceLength
                | Shape
                | Size
                | TensorScatter
                | Upsample
                | MsGatherND
                | MsGatherPacked
                | MsPad
                | MsRange
                | MsTrilu
        )
}
