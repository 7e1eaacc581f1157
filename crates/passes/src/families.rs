//! Groups of standard operators that several passes treat alike.

use graphlathe_ir::Node;
pub use graphlathe_ir::dialect::is_elementwise;

/// Operators whose float results are copies of elements of their operands, or zero.
pub fn moves_data(op: &str) -> bool {
    matches!(
        op,
        "CenterCropPad"
            | "Compress"
            | "Concat"
            | "ConcatFromSequence"
            | "DepthToSpace"
            | "Expand"
            | "Flatten"
            | "Gather"
            | "GatherElements"
            | "GatherND"
            | "Identity"
            | "Optional"
            | "OptionalGetElement"
            | "Pad"
            | "Reshape"
            | "ReverseSequence"
            | "SequenceAt"
            | "SequenceConstruct"
            | "SequenceErase"
            | "SequenceInsert"
            | "Slice"
            | "SpaceToDepth"
            | "Split"
            | "SplitToSequence"
            | "Squeeze"
            | "Tile"
            | "Transpose"
            | "Trilu"
            | "Unsqueeze"
            | "Where"
    )
}

/// Operators whose float results are among their operands' values, or the negatives of those.
pub fn selects(op: &str) -> bool {
    moves_data(op)
        || matches!(
            op,
            "Abs"
                | "GlobalMaxPool"
                | "Max"
                | "MaxPool"
                | "Min"
                | "Neg"
                | "ReduceMax"
                | "ReduceMin"
                | "Relu"
                | "TopK"
        )
}

/// Operators whose float results are the same to the last digit in every runtime.
pub fn rounds_correctly(op: &str) -> bool {
    selects(op)
        || matches!(
            op,
            "Add"
                | "Cast"
                | "Ceil"
                | "Clip"
                | "ConstantOfShape"
                | "Div"
                | "EyeLike"
                | "Floor"
                | "Mod"
                | "Mul"
                | "OneHot"
                | "Reciprocal"
                | "Round"
                | "ScatterElements"
                | "ScatterND"
                | "Sign"
                | "Sqrt"
                | "Sub"
        )
}

/// Operators whose results lie in -1..=1.
pub fn is_bounded(op: &str) -> bool {
    matches!(
        op,
        "Cos"
            | "Erf"
            | "HardSigmoid"
            | "Hardmax"
            | "Sigmoid"
            | "Sign"
            | "Sin"
            | "Softmax"
            | "Softsign"
            | "Tanh"
    )
}

/// Operators whose result does not depend on the scale of their input.
pub fn normalises(op: &str) -> bool {
    matches!(
        op,
        "GroupNormalization"
            | "InstanceNormalization"
            | "LayerNormalization"
            | "LpNormalization"
            | "MeanVarianceNormalization"
            | "RMSNormalization"
    )
}

/// Whether a node's results differ from run to run.
pub fn is_random(node: &Node) -> bool {
    match node.op.standard_name() {
        "Dropout" => node.input(2).is_some(),
        op => op.starts_with("Random") || matches!(op, "Bernoulli" | "Multinomial"),
    }
}
