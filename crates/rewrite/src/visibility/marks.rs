//! Which changes of each value are visible to later nodes: a backward analysis.

use graphlathe_ir::dialect::ML;
use graphlathe_ir::{Graph, Node, NodeId, Op, Source, ValueId, ValueTable};

use super::change::Visible;
use super::digits::{may_be_float, trained_sample};
use crate::matching::Matching;

/// Adding a constant of at least this size moves a zero of either sign well away from zero.
const LEAST_OFFSET: f64 = 0.01;

pub fn of_graph(graph: &Graph) -> ValueTable<Visible> {
    let mut pending: Vec<(ValueId, Visible)> = Vec::new();
    for node in graph.walk() {
        let changes = amplified_by(graph, node);
        if changes != Visible::NONE {
            let first = first_sensitive_input(&graph[node]);
            let operands = graph[node].inputs().iter().skip(first).flatten();
            pending.extend(operands.map(|&operand| (operand, changes)));
        }
    }
    let mut marks = ValueTable::with_len(graph.value_capacity());
    while let Some((value, changes)) = pending.pop() {
        let new = changes.without(marks[value]);
        if new == Visible::NONE || !may_be_float(graph, value) {
            continue;
        }
        marks[value] = marks[value] | new;
        let Some(node) = defining_node(graph, value) else { continue };
        let passed = new.without(hidden_by(graph, node));
        let ports = graph[node].blocks().flat_map(|block| graph[block].outputs());
        let sources = graph[node].operands().chain(ports.map(|port| port.value()));
        pending.extend(sources.map(|source| (source, passed)));
    }
    marks
}

/// The producer of `value`. For an input of a subgraph it is the node that holds the subgraph, since
/// the input comes from that node's operands or from an earlier iteration.
fn defining_node(graph: &Graph, value: ValueId) -> Option<NodeId> {
    match graph[value].source() {
        Source::Node(node) => Some(node),
        Source::Input => graph[graph[value].block()].owner(),
        _ => None,
    }
}

/// An operator is sensitive to its inputs from this position on: Div only to its divisor, and those
/// that resample only to their coordinates or scales.
fn first_sensitive_input(node: &Node) -> usize {
    match node.op.id() {
        Op::Div | Op::Resize | Op::Upsample => 1,
        Op::GridSample if samples_nearest(node) => 1,
        _ => 0,
    }
}

fn samples_nearest(grid_sample: &Node) -> bool {
    grid_sample.string("mode") == Some("nearest")
}

/// The changes of its [sensitive inputs](first_sensitive_input) that a node amplifies.
fn amplified_by(graph: &Graph, id: NodeId) -> Visible {
    let node = &graph[id];
    let at_pole = Visible::EXTREMES | Visible::ZERO_SIGN;
    let exponent = || graph.item(node.input(1)?);
    match node.op.id() {
        Op::Div => at_pole,
        Op::Reciprocal => at_pole,
        Op::Pow if exponent().is_some_and(|exponent| exponent >= 1.0) => Visible::NONE,
        Op::Pow => at_pole,
        Op::Acos
        | Op::Acosh
        | Op::Asin
        | Op::Atanh
        | Op::IsInf
        | Op::IsNaN
        | Op::Log
        | Op::Log1p
        | Op::LpNormalization
        | Op::ReduceLogSum
        | Op::Sqrt => Visible::EXTREMES,
        Op::Ceil
        | Op::Floor
        | Op::Hardmax
        | Op::Mod
        | Op::Range
        | Op::Round
        | Op::Shrink
        | Op::Sign
        | Op::ThresholdedRelu => Visible::LAST_DIGIT,
        Op::GridSample if samples_nearest(node) => Visible::LAST_DIGIT,
        Op::Resize | Op::Upsample => Visible::LAST_DIGIT,
        Op::DynamicQuantizeLinear | Op::QuantizeLinear => Visible::QUANTIZED,
        Op::BitCast => Visible::ANY,
        Op::If
        | Op::Loop
        | Op::OptionalHasElement
        | Op::Scan
        | Op::SequenceLength
        | Op::Shape
        | Op::Size => Visible::NONE,
        _ if node.op.domain() == ML => Visible::LAST_DIGIT,
        // Comparisons, casts, and choices such as ArgMax.
        _ if node.results().any(|result| !may_be_float(graph, result)) => Visible::LAST_DIGIT,
        _ => Visible::NONE,
    }
}

/// The changes of a node's operands that make no such change in its results.
fn hidden_by(graph: &Graph, id: NodeId) -> Visible {
    let node = &graph[id];
    let is_offset = |value: ValueId| graph.item(value).is_some_and(|number| number >= LEAST_OFFSET);
    match node.op.id() {
        op if op.is_linear_layer() || op.is_recurrent() || op == Op::Einsum => {
            hidden_by_product(graph, id)
        }
        Op::Exp | Op::Sigmoid | Op::Softmax | Op::Softplus => {
            Visible::EXTREMES | Visible::ZERO_SIGN
        }
        Op::Add if node.operands().any(is_offset) => Visible::ZERO_SIGN,
        Op::Mul if node.input(0) == node.input(1) => Visible::ZERO_SIGN,
        Op::Abs | Op::Cos | Op::ReduceL1 | Op::ReduceL2 | Op::ReduceSumSquare => Visible::ZERO_SIGN,
        _ => Visible::NONE,
    }
}

/// A matrix product only hides changes if one of its factors is a trained weight.
fn hidden_by_product(graph: &Graph, id: NodeId) -> Visible {
    let mut factors = graph[id].operands().take(2);
    let Some(weights) = factors.find_map(|factor| trained_sample(graph, factor)) else {
        return Visible::NONE;
    };
    if weights.iter().any(|&weight| weight < 0.0) {
        return Visible::ANY;
    }
    // Without negative weights, as in a filter bank, nothing cancels: tiny terms give a tiny sum.
    Visible::ANY.without(Visible::EXTREMES)
}
