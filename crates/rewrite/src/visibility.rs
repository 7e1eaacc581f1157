//! Where a change of rounding is more than a change of rounding.
//!
//! The mean of 25 ones is 1, and a comparison with 1 sees it if a rewrite makes it 0.99999994. So
//! the nodes that can see a last digit, a tiny number or the sign of a zero mark their operands, and
//! the marks travel back through the graph. They end at a product with trained weights: its last
//! digits are arbitrary, and differ between runtimes already.

use std::cell::OnceCell;
use std::ops::BitOr;

use graphlathe_ir::dialect::ML;
use graphlathe_ir::{DType, Graph, NodeId, Op, Source, ValueId, Weight};
use itertools::Itertools;

use crate::edit::Edit;
use crate::matching::Matching;

/// Small changes of a float value that later nodes would turn into large ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Visible(u8);

impl Visible {
    /// Its last digit, to a comparison, a rounding or a cast to integers.
    pub const LAST_DIGIT: Visible = Visible(1);
    /// Its last digit, to a quantizer.
    pub const QUANTIZED: Visible = Visible(2);
    /// Whether it is tiny or zero, huge or infinite: to a logarithm, a division or a test for that.
    pub const EXTREMES: Visible = Visible(4);
    /// The sign of a zero, to a division.
    pub const ZERO_SIGN: Visible = Visible(8);
    /// All of these.
    pub const ANY: Visible = Visible(15);
    const NONE: Visible = Visible(0);

    fn without(self, other: Visible) -> Visible {
        Visible(self.0 & !other.0)
    }
}

impl BitOr for Visible {
    type Output = Visible;

    fn bitor(self, other: Visible) -> Visible {
        Visible(self.0 | other.0)
    }
}

/// Both tables are by value, and are worked out when a rule first asks.
#[derive(Default)]
pub(crate) struct Visibility {
    marks: OnceCell<Vec<Visible>>,
    arbitrary: OnceCell<Vec<bool>>,
}

impl Visibility {
    pub fn sees(&self, graph: &Graph, value: ValueId, change: Visible) -> bool {
        let marks = self.marks.get_or_init(|| marks(graph));
        marks.get(value.index()).is_some_and(|mark| mark.0 & change.0 != 0)
    }

    pub fn has_arbitrary_digits(&self, graph: &Graph, value: ValueId) -> bool {
        let table = self.arbitrary.get_or_init(|| {
            let mut table = vec![false; graph.value_capacity()];
            graph.walk().into_iter().for_each(|node| spread_digits(graph, node, &mut table));
            table
        });
        table.get(value.index()) == Some(&true) || is_trained(graph, value)
    }

    /// Carries what is known over to the values of a patch that is about to be applied.
    pub fn update(&mut self, graph: &Graph, edit: &Edit) {
        if let Some(marks) = self.marks.get_mut() {
            marks.resize(graph.value_capacity(), Visible::NONE);
            let replaced = edit.replacements.iter().map(|(old, _)| marks[old.index()]);
            let mark = replaced.fold(Visible::NONE, Visible::bitor);
            let results = edit.added.nodes.iter().flat_map(|&node| graph[node].results());
            for value in results.chain(edit.replacements.iter().map(|(_, new)| *new)) {
                marks[value.index()] = marks[value.index()] | mark;
            }
        }
        if let Some(table) = self.arbitrary.get_mut() {
            table.resize(graph.value_capacity(), false);
            edit.added.nodes.iter().for_each(|&node| spread_digits(graph, node, table));
        }
    }
}

fn may_be_float(graph: &Graph, value: ValueId) -> bool {
    graph[value].ty.leaf_dtype().is_none_or(DType::is_float)
}

fn marks(graph: &Graph) -> Vec<Visible> {
    let mut marks = vec![Visible::NONE; graph.value_capacity()];
    let mut pending: Vec<(ValueId, Visible)> = Vec::new();
    for node in graph.walk() {
        let (first_input, seen) = seen_by(graph, node);
        if seen != Visible::NONE {
            let operands = graph[node].inputs().iter().skip(first_input).flatten();
            pending.extend(operands.map(|&operand| (operand, seen)));
        }
    }
    while let Some((value, seen)) = pending.pop() {
        let new = seen.without(marks[value.index()]);
        if new == Visible::NONE || !may_be_float(graph, value) {
            continue;
        }
        marks[value.index()] = marks[value.index()] | new;
        // An input of a subgraph comes from its node's operands, or from an earlier trip.
        let source = match graph[value].source() {
            Source::Node(node) => Some(node),
            Source::Input => graph[graph[value].block()].owner(),
            _ => None,
        };
        let Some(node) = source else { continue };
        let passed = new.without(hidden_by(graph, node));
        let ports = graph[node].blocks().flat_map(|block| graph[block].outputs());
        let sources = graph[node].operands().chain(ports.map(|port| port.value()));
        pending.extend(sources.map(|source| (source, passed)));
    }
    marks
}

/// What a node can see of its operands, from the given position on.
fn seen_by(graph: &Graph, id: NodeId) -> (usize, Visible) {
    let node = &graph[id];
    let poles = Visible::EXTREMES | Visible::ZERO_SIGN;
    let exponent = || graph.item(node.input(1)?);
    match node.op.id() {
        Op::Div => (1, poles),
        Op::Reciprocal => (0, poles),
        Op::Pow if exponent().is_some_and(|exponent| exponent >= 1.0) => (0, Visible::NONE),
        Op::Pow => (0, poles),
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
        | Op::Sqrt => (0, Visible::EXTREMES),
        Op::Ceil
        | Op::Floor
        | Op::Hardmax
        | Op::Mod
        | Op::Range
        | Op::Round
        | Op::Shrink
        | Op::Sign
        | Op::ThresholdedRelu => (0, Visible::LAST_DIGIT),
        Op::GridSample if node.string("mode") == Some("nearest") => (1, Visible::LAST_DIGIT),
        Op::Resize | Op::Upsample => (1, Visible::LAST_DIGIT),
        Op::DynamicQuantizeLinear | Op::QuantizeLinear => (0, Visible::QUANTIZED),
        Op::BitCast => (0, Visible::ANY),
        Op::If
        | Op::Loop
        | Op::OptionalHasElement
        | Op::Scan
        | Op::SequenceLength
        | Op::Shape
        | Op::Size => (0, Visible::NONE),
        _ if node.op.domain() == ML => (0, Visible::LAST_DIGIT),
        // Comparisons, casts, and choices such as ArgMax.
        _ if node.results().any(|result| !may_be_float(graph, result)) => (0, Visible::LAST_DIGIT),
        _ => (0, Visible::NONE),
    }
}

/// What of a node's operands does not show in its results.
fn hidden_by(graph: &Graph, id: NodeId) -> Visible {
    let node = &graph[id];
    let is_offset = |value: ValueId| graph.item(value).is_some_and(|number| number >= 0.01);
    match node.op.id() {
        Op::Conv
        | Op::ConvTranspose
        | Op::Einsum
        | Op::GRU
        | Op::Gemm
        | Op::LSTM
        | Op::MatMul
        | Op::RNN => {
            match node.operands().take(2).find_map(|operand| trained_sample(graph, operand)) {
                Some(weights) if weights.iter().any(|&weight| weight < 0.0) => Visible::ANY,
                // Nothing cancels in a filter bank, so a sum of tiny terms is tiny and exact.
                Some(_) => Visible::ANY.without(Visible::EXTREMES),
                None => Visible::NONE,
            }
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

/// Notes whether the results of a node have arbitrary digits, so that they meet no threshold exactly.
fn spread_digits(graph: &Graph, id: NodeId, table: &mut [bool]) {
    let node = &graph[id];
    let op = node.op.id();
    let is_arbitrary = |value: ValueId| table[value.index()] || is_trained(graph, value);
    let mut floats = node.operands().filter(|&value| may_be_float(graph, value));
    let saturates = op.is_bounded()
        || matches!(
            op,
            Op::Ceil | Op::Celu | Op::Clip | Op::Elu | Op::Exp | Op::Floor | Op::Round | Op::Selu
        );
    let inherits = if saturates || !op.is_standard() || node.blocks().next().is_some() {
        false
    } else if op.selects() {
        floats.clone().next().is_some() && floats.all(is_arbitrary)
    } else {
        floats.any(is_arbitrary)
    };
    for result in node.results() {
        table[result.index()] = inherits && may_be_float(graph, result);
    }
}

/// Whether `value` is a weight that looks learnt, and not designed as a filter or a scale is.
fn is_trained(graph: &Graph, value: ValueId) -> bool {
    trained_sample(graph, value).is_some()
}

/// Some elements of such a weight.
fn trained_sample(graph: &Graph, mut value: ValueId) -> Option<Vec<f64>> {
    const SAMPLE: usize = 64;
    const FEWEST_DISTINCT: usize = 24;
    let stores = |node: &NodeId| {
        matches!(graph[*node].op.id(), Op::Cast | Op::DequantizeLinear | Op::Transpose)
    };
    for _ in 0..3 {
        let stored = graph.producer(value).filter(stores).and_then(|node| graph[node].input(0));
        value = stored.unwrap_or(value);
    }
    let Some(Weight::Dense(tensor)) = &graph[value].weight else { return None };
    if tensor.len() < FEWEST_DISTINCT {
        return None;
    }
    // From the middle, since a table often starts with a row of zeros. It must start on a byte.
    let start = tensor.len().saturating_sub(SAMPLE) / 16 * 8;
    let sample = start..tensor.len().min(start + SAMPLE);
    let numbers = tensor.read_f64s(sample.clone()).unwrap_or_default();
    tensor.release(sample);
    let is_quantized = tensor.dtype().bits() <= 8;
    let long = numbers.iter().copied().filter(|&number| is_quantized || !is_short(number));
    let distinct = long.map(f64::to_bits).sorted_unstable().dedup().count();
    if distinct >= FEWEST_DISTINCT { Some(numbers) } else { None }
}

/// Whether a number has so few binary digits that sums and products of such are exact.
pub fn is_short(number: f64) -> bool {
    (number * 256.0).fract() == 0.0
}
