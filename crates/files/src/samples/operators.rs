//! How operators treat the axes of their operands, as far as that tells whether rows stay apart.

use graphlathe_ir::dialect::ML;
use graphlathe_ir::{Graph, NodeId, Op};

/// When a node keeps the rows apart, given that its result has as many, along one axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    /// Always: if it worked across the rows, the result's shape would show that.
    Plain,
    /// Always, and it may take a shape to repeat its operand to.
    Repeating,
    /// Always: it takes only a shape.
    Filling,
    /// If only one operand has rows.
    Indexing,
    /// If the elements' order lets it.
    Reshaping,
    /// If the rows are along the first axis.
    Leading,
    /// If the rows are along the first axis. It may take the shape of its result.
    Resizing,
    /// If the rows come before this axis, along which it works, as it may along later ones.
    WorkingFrom(i64),
    /// If the rows are not its time steps.
    Recurrent { batch_axis: usize },
    /// Nothing is known.
    Other,
}

impl Kind {
    pub fn of(graph: &Graph, node: NodeId) -> Kind {
        let node = &graph[node];
        if node.op.domain() == ML {
            return Kind::Leading;
        }
        // An operator without a schema may have any name.
        if node.op.schema().is_none() {
            return Kind::Other;
        }
        // A list that older opsets have as an attribute. An absent one is empty.
        let list = |input: usize, attribute: &str| match node.input(input) {
            Some(value) => graph.ints(value),
            None => Some(node.ints(attribute).unwrap_or_default().to_vec()),
        };
        let all_from = |least: i64, list: Option<Vec<i64>>| {
            list.is_some_and(|list| list.iter().all(|&x| x >= least))
        };
        match node.op.id().namesake() {
            op if op.is_elementwise() || op.is_reduction() => Kind::Plain,
            Op::Acos
            | Op::Acosh
            | Op::Asin
            | Op::Asinh
            | Op::Atan
            | Op::Atanh
            | Op::MsBiasGelu
            | Op::CastLike
            | Op::Celu
            | Op::Cosh
            | Op::DequantizeLinear
            | Op::Dropout
            | Op::MsFastGelu
            | Op::GreaterOrEqual
            | Op::Identity
            | Op::IsInf
            | Op::IsNaN
            | Op::LessOrEqual
            | Op::Mean
            | Op::Mod
            | Op::QuantizeLinear
            | Op::MsQuickGelu
            | Op::Shrink
            | Op::Sinh
            | Op::Softsign
            | Op::Tan
            | Op::ThresholdedRelu
            | Op::Xor => Kind::Plain,
            Op::ArgMax
            | Op::ArgMin
            | Op::Concat
            | Op::Gemm
            | Op::MatMul
            | Op::MatMulInteger
            | Op::MsMatMulNBits
            | Op::QLinearMatMul
            | Op::Split
            | Op::Transpose => Kind::Plain,
            // Otherwise they could reverse or shift the rows.
            Op::Slice if all_from(1, list(4, "steps")) => Kind::Plain,
            Op::Pad if all_from(0, list(1, "pads")) => Kind::Plain,
            Op::ConstantOfShape => Kind::Filling,
            Op::Expand | Op::Tile => Kind::Repeating,
            Op::Einsum | Op::Gather | Op::OneHot => Kind::Indexing,
            Op::Flatten | Op::Reshape | Op::Squeeze | Op::Unsqueeze => Kind::Reshaping,
            Op::BatchNormalization if node.flag("training_mode") || node.results().count() > 1 => {
                Kind::WorkingFrom(0)
            }
            Op::Attention
            | Op::AveragePool
            | Op::BatchNormalization
            | Op::Conv
            | Op::ConvInteger
            | Op::ConvTranspose
            | Op::DepthToSpace
            | Op::GlobalAveragePool
            | Op::GlobalLpPool
            | Op::GlobalMaxPool
            | Op::GridSample
            | Op::GroupNormalization
            | Op::InstanceNormalization
            | Op::LRN
            | Op::LpPool
            | Op::MaxPool
            | Op::MsMultiHeadAttention
            | Op::QLinearConv
            | Op::RotaryEmbedding
            | Op::MsSkipLayerNormalization
            | Op::SpaceToDepth => Kind::Leading,
            Op::Resize | Op::Upsample => Kind::Resizing,
            Op::Hardmax
            | Op::LayerNormalization
            | Op::LogSoftmax
            | Op::LpNormalization
            | Op::RMSNormalization
            | Op::Softmax
            | Op::TopK => node.int("axis").map_or(Kind::Other, Kind::WorkingFrom),
            Op::CumSum => match list(1, "axis").as_deref() {
                Some(&[axis]) => Kind::WorkingFrom(axis),
                _ => Kind::Other,
            },
            Op::MeanVarianceNormalization => {
                let first = node.ints("axes").and_then(|axes| axes.iter().min());
                Kind::WorkingFrom(first.map_or(0, |&axis| axis.max(0)))
            }
            Op::Trilu => Kind::WorkingFrom(-2),
            op if op.is_recurrent() => {
                Kind::Recurrent { batch_axis: if node.flag("layout") { 0 } else { 1 } }
            }
            _ => Kind::Other,
        }
    }

    /// Whether the operand at `position` only says what shape the result has.
    pub fn takes_shape_at(self, position: usize) -> bool {
        match self {
            Kind::Filling => true,
            Kind::Repeating | Kind::Reshaping | Kind::Resizing => position > 0,
            _ => false,
        }
    }
}
