//! How operators treat the axes of their operands, as far as that tells whether rows stay apart.

use graphlathe_ir::dialect::{ML, is_elementwise};
use graphlathe_ir::{Graph, NodeId};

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
        match node.op.name() {
            op if is_elementwise(op) => Kind::Plain,
            "Acos" | "Acosh" | "Asin" | "Asinh" | "Atan" | "Atanh" | "BiasGelu" | "CastLike"
            | "Celu" | "Cosh" | "DequantizeLinear" | "Dropout" | "FastGelu" | "GreaterOrEqual"
            | "Identity" | "IsInf" | "IsNaN" | "LessOrEqual" | "Mean" | "Mod"
            | "QuantizeLinear" | "QuickGelu" | "Shrink" | "Sinh" | "Softsign" | "Tan"
            | "ThresholdedRelu" | "Xor" => Kind::Plain,
            "ArgMax" | "ArgMin" | "Concat" | "Gemm" | "MatMul" | "MatMulInteger"
            | "MatMulNBits" | "QLinearMatMul" | "ReduceL1" | "ReduceL2" | "ReduceLogSum"
            | "ReduceLogSumExp" | "ReduceMax" | "ReduceMean" | "ReduceMin" | "ReduceProd"
            | "ReduceSum" | "ReduceSumSquare" | "Split" | "Transpose" => Kind::Plain,
            // Otherwise they could reverse or shift the rows.
            "Slice" if all_from(1, list(4, "steps")) => Kind::Plain,
            "Pad" if all_from(0, list(1, "pads")) => Kind::Plain,
            "ConstantOfShape" => Kind::Filling,
            "Expand" | "Tile" => Kind::Repeating,
            "Einsum" | "Gather" | "OneHot" => Kind::Indexing,
            "Flatten" | "Reshape" | "Squeeze" | "Unsqueeze" => Kind::Reshaping,
            "BatchNormalization" if node.flag("training_mode") || node.results().count() > 1 => {
                Kind::WorkingFrom(0)
            }
            "Attention"
            | "AveragePool"
            | "BatchNormalization"
            | "Conv"
            | "ConvInteger"
            | "ConvTranspose"
            | "DepthToSpace"
            | "GlobalAveragePool"
            | "GlobalLpPool"
            | "GlobalMaxPool"
            | "GridSample"
            | "GroupNormalization"
            | "InstanceNormalization"
            | "LRN"
            | "LpPool"
            | "MaxPool"
            | "MultiHeadAttention"
            | "QLinearConv"
            | "RotaryEmbedding"
            | "SkipLayerNormalization"
            | "SpaceToDepth" => Kind::Leading,
            "Resize" | "Upsample" => Kind::Resizing,
            "Hardmax" | "LayerNormalization" | "LogSoftmax" | "LpNormalization"
            | "RMSNormalization" | "Softmax" | "TopK" => {
                node.int("axis").map_or(Kind::Other, Kind::WorkingFrom)
            }
            "CumSum" => match list(1, "axis").as_deref() {
                Some(&[axis]) => Kind::WorkingFrom(axis),
                _ => Kind::Other,
            },
            "MeanVarianceNormalization" => {
                let first = node.ints("axes").and_then(|axes| axes.iter().min());
                Kind::WorkingFrom(first.map_or(0, |&axis| axis.max(0)))
            }
            "Trilu" => Kind::WorkingFrom(-2),
            "GRU" | "LSTM" | "RNN" => {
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
