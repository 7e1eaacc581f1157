//! The operators that work on quantized tensors, and the types that they do it in.

use graphlathe_ir::{DType, Graph, Node, NodeId, Tensor, ValueId};

use crate::opcode::Opcode;

/// How the parameters of an operator's result depend on its operands'.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// It picks among its operands' elements, or zero, so parameters pass through it both ways.
    Moves,
    /// It computes, but only if the result has the parameters of the operand.
    Averages,
    /// It computes a result with any parameters.
    Rescales,
    /// The same, with weights and a bias.
    Layer,
}

#[derive(Clone, Copy)]
pub struct Kernel {
    pub kind: Kind,
    /// The types that every runtime takes, if any takes them. onert has no kernels for i16.
    pub dtypes: &'static [DType],
}

const ALL: &[DType] = &[DType::U8, DType::I8, DType::I16];
const NO_I16: &[DType] = &[DType::U8, DType::I8];
const NO_I8: &[DType] = &[DType::U8, DType::I16];

/// `None` for a node that works only on real values.
pub fn kernel(graph: &Graph, node: NodeId) -> Option<Kernel> {
    use Opcode::*;
    let (kind, dtypes) = match Opcode::of(&graph[node])? {
        CONCATENATION | PAD | PADV2 | RESHAPE => (Kind::Moves, ALL),
        GATHER | MAX_POOL_2D | SPLIT | STRIDED_SLICE | TRANSPOSE => (Kind::Moves, NO_I8),
        MAXIMUM | MINIMUM if literal(graph, node).is_some() => (Kind::Moves, NO_I8),
        DEPTH_TO_SPACE => (Kind::Moves, NO_I16),
        AVERAGE_POOL_2D | RESIZE_BILINEAR => (Kind::Averages, ALL),
        ADD | MUL | SUB | RELU | RELU6 => (Kind::Rescales, ALL),
        MEAN => (Kind::Rescales, NO_I8),
        CONV_2D | DEPTHWISE_CONV_2D | FULLY_CONNECTED => (Kind::Layer, ALL),
        _ => return None,
    };
    Some(Kernel { kind, dtypes })
}

impl Kernel {
    /// The type to work in for operands of `dtype`: that, or the other one of 8 bits.
    pub fn working_type(self, dtype: DType) -> Option<DType> {
        if self.dtypes.contains(&dtype) {
            return Some(dtype);
        }
        self.dtypes.iter().copied().find(|own| own.bits() == dtype.bits())
    }
}

/// The operands that hold activations, each after its position.
pub fn activations(node: &Node) -> Vec<(usize, ValueId)> {
    let positions = match Opcode::of(node) {
        Some(Opcode::ADD | Opcode::CONCATENATION | Opcode::MUL | Opcode::SUB) => {
            0..node.inputs().len()
        }
        Some(Opcode::SPLIT) => 1..2,
        _ => 0..1,
    };
    positions.filter_map(|index| Some((index, node.input(index)?))).collect()
}

/// The node that makes `value` for one use only, if it has a kernel of a kind that `fits`.
pub fn sole_source(graph: &Graph, value: ValueId, fits: fn(Kind) -> bool) -> Option<NodeId> {
    let node = graph.producer(value)?;
    let has_one_use = graph[node].outputs().len() == 1 && graph.only_consumer(value).is_some();
    if has_one_use && fits(kernel(graph, node)?.kind) { Some(node) } else { None }
}

/// A constant that a node may give in place of its operand's elements: a limit or a fill.
pub struct Literal {
    /// Its position among the node's inputs.
    pub index: usize,
    pub data: Tensor,
}

pub fn literal(graph: &Graph, node: NodeId) -> Option<Literal> {
    let index = match Opcode::of(&graph[node])? {
        Opcode::MAXIMUM | Opcode::MINIMUM => 1,
        Opcode::PADV2 => 2,
        _ => return None,
    };
    Some(Literal { index, data: graph.constant(graph[node].input(index)?)? })
}
