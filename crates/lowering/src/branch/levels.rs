//! Fixed scales only suit inputs of the level that they were made for. This keeps a second copy of
//! the model for all others, with the same weights and with its activations in floats.

use graphlathe_ir::{
    BlockId, DType, Graph, NodeBuilder, NodeId, Op, Place, Tensor, Use, ValueId, name, op,
};
use graphlathe_passes::sanitize::dead_code::remove_dead;
use graphlathe_rewrite::matchers::values::is_small_kernel;
use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::body::{Body, add_test};

const NAME: &str = "level";

/// The numbers that one input usually has.
#[derive(Clone, Copy, Debug)]
pub struct Level {
    /// An input of the model, of floats or of integers that f32 holds.
    pub input: ValueId,
    /// All of them lie within this.
    pub range: [f32; 2],
    /// The largest magnitude among them is at least this.
    pub least_peak: f32,
}

/// Whether [`branch_on_levels`] can copy this graph.
pub fn can_branch_on_levels(graph: &Graph) -> bool {
    Body::of_block(graph, Graph::MAIN, &FxHashSet::default()).is_some()
}

/// How the copy for other levels differs.
#[derive(Default)]
pub struct Unrounded {
    /// The second node of each gives just what the first one reads.
    pub roundings: Vec<[NodeId; 2]>,
    /// Each of these layers has this bias, or none. Its own makes up for errors at the usual level.
    pub biases: Vec<(NodeId, Option<Tensor>)>,
}

/// Has the model run as it is if each input is at its level, and otherwise as a copy that is `unrounded`.
pub fn branch_on_levels(graph: &mut Graph, levels: &[Level], unrounded: &Unrounded) {
    let Some(body) = Body::of_block(graph, Graph::MAIN, &FxHashSet::default()) else { return };
    let all_hold = |builder: &mut NodeBuilder<'_>| {
        let tests: Vec<_> = levels.iter().map(|level| holds(builder, level)).collect();
        tests.into_iter().reduce(|a, b| op!(builder, And(a, b)))
    };
    let Some(condition) = add_test(graph, Place::End(Graph::MAIN), NAME, all_hold) else { return };

    let usual = body.copy(graph, "usual_level");
    let other = body.copy(graph, "other_level");
    for &[first, last] in &unrounded.roundings {
        if let Some(exact) = other.of(first).and_then(|node| graph[node].input(0))
            && let Some(rounded) = other.of(last).and_then(|node| graph[node].output(0))
        {
            graph.replace_uses(rounded, exact);
        }
    }
    for (layer, bias) in &unrounded.biases {
        let Some(layer) = other.of(*layer) else { continue };
        let name = name!("{}/bias", graph[layer].name);
        let bias = bias.clone().map(|bias| graph.add_constant(other.block, name, bias));
        let inputs = graph[layer].operands().take(2).chain(bias).map(Some).collect_vec();
        graph.set_inputs(layer, inputs);
    }
    own_small_kernels(graph, usual.block);
    body.replace(graph, condition, [usual.block, other.block], NAME);
    remove_dead(graph);
}

fn own_small_kernels(graph: &mut Graph, block: BlockId) {
    let convolutions = graph.nodes(block).filter(|&node| graph[node].kind() == Op::Conv);
    for node in convolutions.collect_vec() {
        for (index, operand) in graph[node].operands().enumerate().collect_vec() {
            if let Some(constant) = graph.constant(operand)
                && is_small_kernel(graph, operand)
            {
                let name = name!("{}/{}", graph[block].name, graph[operand].name);
                let copy = graph.add_constant(block, name, constant);
                graph.set_use(Use::by_node(node, index), copy);
            }
        }
    }
}

fn holds(builder: &mut NodeBuilder<'_>, level: &Level) -> ValueId {
    let mut x = level.input;
    if builder[x].ty.dtype() != Some(DType::F32) {
        x = op!(builder, Cast(x; to = DType::F32));
    }
    let lowest = op!(builder, ReduceMin(x; keepdims = 0));
    let highest = op!(builder, ReduceMax(x; keepdims = 0));
    let peak = op!(builder, Max(highest, op!(builder, Neg(lowest))));
    let [low, high] = level.range.map(f64::from);
    let fits_below = op!(builder, GreaterOrEqual(lowest, low));
    let fits = op!(builder, And(fits_below, op!(builder, LessOrEqual(highest, high))));
    op!(builder, And(fits, op!(builder, GreaterOrEqual(peak, f64::from(level.least_peak)))))
}
