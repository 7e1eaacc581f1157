//! Circle's operators, as far as the passes make them.

use std::fmt;

use graphlathe_ir::{Graph, Node, NodeId, Operator, ValueId};

/// The domain of Circle's operators, which have the names of its opcodes.
pub const DOMAIN: &str = "circle";
/// The only version of that domain.
pub const DOMAIN_VERSION: i64 = 1;

/// The attribute `activation` of an operator that applies none. Otherwise the attribute holds the
/// name of the activation's own operator.
pub const NO_ACTIVATION: &str = "NONE";
/// The attribute `padding` of an operator that pads its input so that a stride of 1 keeps the size.
pub const SAME: &str = "SAME";
/// The attribute `padding` of an operator that does not pad.
pub const VALID: &str = "VALID";

macro_rules! opcodes {
    ($($name:ident = $code:literal,)*) => {
        /// One of Circle's operators, with the number that it has in a file.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(non_camel_case_types, clippy::upper_case_acronyms, reason = "the names are Circle's")]
        pub enum Opcode {
            $($name = $code,)*
        }

        impl Opcode {
            #[cfg(test)]
            pub const ALL: &[Opcode] = &[$(Opcode::$name),*];

            pub fn named(name: &str) -> Option<Opcode> {
                match name {
                    $(stringify!($name) => Some(Opcode::$name),)*
                    _ => None,
                }
            }

            pub const fn name(self) -> &'static str {
                match self {
                    $(Opcode::$name => stringify!($name),)*
                }
            }
        }
    };
}

// Each has its inputs, attributes and types in `passes/operators.tsv`.
opcodes! {
    ADD = 0,
    AVERAGE_POOL_2D = 1,
    CONCATENATION = 2,
    CONV_2D = 3,
    DEPTHWISE_CONV_2D = 4,
    DEPTH_TO_SPACE = 5,
    DEQUANTIZE = 6,
    FLOOR = 8,
    FULLY_CONNECTED = 9,
    LOGISTIC = 14,
    MAX_POOL_2D = 17,
    MUL = 18,
    RELU = 19,
    RELU6 = 21,
    RESHAPE = 22,
    RESIZE_BILINEAR = 23,
    SOFTMAX = 25,
    TANH = 28,
    PAD = 34,
    GATHER = 36,
    TRANSPOSE = 39,
    MEAN = 40,
    SUB = 41,
    DIV = 42,
    STRIDED_SLICE = 45,
    EXP = 47,
    TOPK_V2 = 48,
    SPLIT = 49,
    LOG_SOFTMAX = 50,
    CAST = 53,
    MAXIMUM = 55,
    ARG_MAX = 56,
    MINIMUM = 57,
    LESS = 58,
    NEG = 59,
    PADV2 = 60,
    GREATER = 61,
    GREATER_EQUAL = 62,
    LESS_EQUAL = 63,
    SIN = 66,
    TILE = 69,
    EQUAL = 71,
    LOG = 73,
    SUM = 74,
    SQRT = 75,
    RSQRT = 76,
    POW = 78,
    ARG_MIN = 79,
    REDUCE_PROD = 81,
    REDUCE_MAX = 82,
    LOGICAL_OR = 84,
    LOGICAL_AND = 86,
    LOGICAL_NOT = 87,
    FLOOR_DIV = 90,
    FLOOR_MOD = 95,
    LEAKY_RELU = 98,
    ABS = 101,
    COS = 108,
    ELU = 111,
    QUANTIZE = 114,
    ROUND = 116,
    SELECT_V2 = 123,
    BATCH_MATMUL = 126,
    BROADCAST_TO = 130,
    GELU = 150,
}

impl Opcode {
    /// `None` for a node of another dialect.
    pub fn of(node: &Node) -> Option<Opcode> {
        if node.op.domain() == DOMAIN { Opcode::named(node.op.name()) } else { None }
    }

    /// The node that makes `value`, if it is of this operator.
    pub fn producing(self, graph: &Graph, value: ValueId) -> Option<NodeId> {
        graph.producer(value).filter(|&node| Opcode::of(&graph[node]) == Some(self))
    }

    /// The position of the input whose element type it computes in.
    pub fn data_input(self) -> usize {
        if matches!(self, Opcode::SELECT_V2 | Opcode::SPLIT) { 1 } else { 0 }
    }
}

impl From<Opcode> for Operator {
    fn from(opcode: Opcode) -> Operator {
        Operator::resolve(DOMAIN, opcode.name(), DOMAIN_VERSION)
    }
}

impl fmt::Display for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
