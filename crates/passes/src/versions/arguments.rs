//! Arguments that were attributes in old versions of an operator, and are inputs in newer ones.

use graphlathe_ir::{AttrValue, Graph, Node, Op, Tensor, ValueId};
use graphlathe_rewrite::Matching;

/// An argument that was an attribute before opset `since`, and is an input from then on.
pub struct MovedArgument {
    pub since: i64,
    pub attribute: &'static str,
    pub input: usize,
    kind: Kind,
}

/// What the attribute holds, and what the input makes of that.
#[derive(Clone, Copy)]
enum Kind {
    /// Ints, as a vector.
    Ints,
    /// One int, as a scalar.
    Int,
    /// One int, as a vector.
    IntVector,
    /// One float, as a scalar of the data's type.
    Element,
    /// One float, as an f32 scalar.
    Float,
    /// Floats, as a vector.
    Floats,
}

/// The arguments of `op` that are still attributes in the version that came with `opset`.
pub fn moved_after(op: Op, opset: i64) -> impl Iterator<Item = MovedArgument> {
    use Kind::*;
    let table: &[(i64, &'static str, usize, Kind)] = match op {
        Op::Clip => &[(11, "min", 1, Element), (11, "max", 2, Element)],
        Op::DFT => &[(20, "axis", 2, Int)],
        Op::Dropout => &[(12, "ratio", 1, Float)],
        Op::Pad => &[(11, "pads", 1, Ints), (11, "value", 2, Element)],
        Op::Slice => &[(10, "starts", 1, Ints), (10, "ends", 2, Ints), (10, "axes", 3, Ints)],
        Op::Split => &[(13, "split", 1, Ints)],
        Op::ReduceSum | Op::Squeeze | Op::Unsqueeze => &[(13, "axes", 1, Ints)],
        Op::TopK => &[(10, "k", 1, IntVector)],
        Op::Upsample => &[(9, "scales", 1, Floats)],
        _ if op.is_reduction() => &[(18, "axes", 1, Ints)],
        _ => &[],
    };
    table
        .iter()
        .map(|&(since, attribute, input, kind)| MovedArgument { since, attribute, input, kind })
        .filter(move |argument| opset < argument.since)
}

impl MovedArgument {
    /// The constant input of `node` that stands for the attribute `value`.
    pub fn to_input(&self, graph: &Graph, node: &Node, value: &AttrValue) -> Option<Tensor> {
        match (value, self.kind) {
            (AttrValue::Ints(ints), _) => Some(Tensor::vector(ints)),
            (AttrValue::Floats(floats), _) => Some(Tensor::vector(floats)),
            (AttrValue::Int(int), Kind::IntVector) => Some(Tensor::vector(&[*int])),
            (AttrValue::Int(int), _) => Some(Tensor::scalar(*int)),
            (AttrValue::Float(float), Kind::Element) => {
                let dtype = graph[node.input(0)?].ty.dtype()?;
                Tensor::from_f64s(dtype, &[], [f64::from(*float)])
            }
            (AttrValue::Float(float), _) => Some(Tensor::scalar(*float)),
            _ => None,
        }
    }

    /// The attribute that stands for `input`, if that is a constant which it holds exactly.
    pub fn to_attribute(&self, graph: &Graph, input: ValueId) -> Option<AttrValue> {
        match self.kind {
            Kind::Ints => Some(AttrValue::Ints(graph.known_ints(input)?)),
            Kind::Int | Kind::IntVector => Some(AttrValue::Int(*graph.ints(input)?.first()?)),
            Kind::Element | Kind::Float => {
                let number = graph.item(input)?;
                let is_exact = f64::from(number as f32) == number;
                if is_exact { Some(AttrValue::Float(number as f32)) } else { None }
            }
            Kind::Floats => Some(AttrValue::Floats(graph.constant(input)?.to_vec()?)),
        }
    }
}
