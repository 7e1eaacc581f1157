//! What the graph tells about an output's numbers.

use graphlathe_ir::{BlockId, Dim, Graph, Op, ValueId};
use itertools::Itertools;

/// How many nodes are followed back from an output.
const MAX_STEPS: usize = 12;
/// An output with more axes is an image or a cache, whose last axis does not count classes.
const MAX_LOGIT_AXES: usize = 3;

/// The default is that of an output of which nothing is known.
#[derive(Clone, Debug, Default)]
pub(crate) struct Kind {
    /// Whether it comes from a Sigmoid or a Softmax.
    pub is_probability: bool,
    /// Whether its name says that it holds logits.
    pub is_called_logits: bool,
    /// Whether it comes from a linear layer or a LogSoftmax, as logits do.
    pub may_be_logits: bool,
    /// Whether it is several values side by side.
    pub is_joined: bool,
    /// Its axes of a fixed size, counted from the last, which is 0.
    pub fixed_axes: Vec<usize>,
}

impl Kind {
    /// One for each output of `graph`.
    pub fn of_outputs(graph: &Graph) -> Vec<Kind> {
        let kind = |output: ValueId, declared_dims: &[Dim]| {
            let mut sources = Vec::new();
            add_sources(graph, output, MAX_STEPS, &mut sources);
            let inferred = graph[output].ty.leaf_dims();
            let dims = if inferred.is_empty() { declared_dims } else { inferred };
            let has_rows = dims.len() <= MAX_LOGIT_AXES;
            Kind {
                is_called_logits: has_rows && graph[output].name.to_lowercase().contains("logit"),
                may_be_logits: has_rows && gives_scores(graph, output, dims.len(), MAX_STEPS),
                is_probability: sources
                    .iter()
                    .all(|op| matches!(op, Op::Concat | Op::Sigmoid | Op::Softmax)),
                is_joined: sources.contains(&Op::Concat),
                fixed_axes: dims.iter().rev().positions(|dim| dim.fixed().is_some()).collect(),
            }
        };
        graph.outputs().iter().map(|port| kind(port.value(), port.declared.leaf_dims())).collect()
    }
}

/// Whether `value` holds the result of a linear layer or a LogSoftmax, in an output of so many `axes`.
fn gives_scores(graph: &Graph, value: ValueId, axes: usize, steps: usize) -> bool {
    let Some(id) = graph.producer(value) else { return false };
    let node = &graph[id];
    let through = |index: usize| {
        steps > 0 && node.input(index).is_some_and(|x| gives_scores(graph, x, axes, steps - 1))
    };
    let is_bias = |index: usize| node.input(index).is_some_and(|x| graph.constant(x).is_some());
    match node.op.id() {
        Op::Gemm | Op::LogSoftmax | Op::MatMul => true,
        // Its channels are last only once they have been flattened.
        Op::Conv => axes == 2,
        Op::Add => (is_bias(1) && through(0)) || (is_bias(0) && through(1)),
        Op::Transpose => false,
        op => (op.moves_data() || op == Op::Cast) && through(op.data_input()),
    }
}

/// Adds the operators that compute the numbers which `value` holds copies or means of, and any
/// Concat on the way.
fn add_sources(graph: &Graph, value: ValueId, steps: usize, sources: &mut Vec<Op>) {
    let Some(id) = graph.producer(value) else { return sources.push(Op::Constant) };
    let node = &graph[id];
    let earlier: Vec<ValueId> = match node.op.id() {
        op if steps == 0 || sources.len() > MAX_STEPS => return sources.push(op),
        Op::Concat => {
            sources.push(Op::Concat);
            node.operands().collect()
        }
        Op::If => {
            let position = node.outputs().iter().position(|&result| result == Some(value));
            let yielded = |block: BlockId| Some(graph[block].outputs().get(position?)?.value());
            node.blocks().filter_map(yielded).collect()
        }
        op if op.moves_data() || matches!(op, Op::Cast | Op::ReduceMax | Op::ReduceMean) => {
            node.input(op.data_input()).into_iter().collect()
        }
        op => return sources.push(op),
    };
    for value in earlier {
        add_sources(graph, value, steps - 1, sources);
    }
}
