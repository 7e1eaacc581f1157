//! Kinds of operators, for colouring.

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

const ACTIVATIONS: &str = "Celu Clip Elu Erf HardSigmoid HardSwish Hardmax LeakyRelu LogSoftmax Mish \
    PRelu Relu Selu Sigmoid Softmax Softplus Softsign Swish Tanh ThresholdedRelu";
const LAYOUT: &str = "CenterCropPad Col2Im Compress Concat Constant ConstantOfShape DepthToSpace \
    Expand Flatten Identity Pad Range Reshape Resize Shape Size Slice SpaceToDepth Split Squeeze \
    Tile Transpose Trilu Unsqueeze Upsample";

impl Category {
    /// The category of an operator of any dialect.
    pub fn of(op: &Operator) -> Category {
        let name = op.name();
        let holds = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        let is_in = |list: &str| list.split(' ').any(|listed| listed == name);
        match name {
            _ if op.schema().is_none() => Category::Custom,
            "If" | "Loop" | "Scan" | "SequenceMap" => Category::Control,
            _ if holds(&["Attention", "Rotary"]) => Category::Attention,
            _ if holds(&["MatMul", "Gemm", "Conv", "Einsum", "LSTM", "GRU", "RNN"]) => {
                Category::Product
            }
            _ if holds(&["Norm", "LRN"]) => Category::Normalization,
            _ if holds(&["Gelu"]) || is_in(ACTIVATIONS) => Category::Activation,
            _ if holds(&["Pool", "Reduce", "ArgM", "TopK", "CumSum"]) => Category::Reduction,
            _ if holds(&["Cast", "uantize"]) => Category::Conversion,
            _ if holds(&["Gather", "Scatter", "Sequence"]) || is_in(LAYOUT) => Category::Layout,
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
