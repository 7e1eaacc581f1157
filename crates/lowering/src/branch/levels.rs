//! Fixed scales only suit inputs of the level that they were made for. This keeps a second copy of
//! the model for all others, with the same weights and with its activations in floats.

use graphlathe_ir::{
    BlockId, Graph, NodeBuilder, NodeId, Op, Place, Tensor, Use, ValueId, name, op,
};
use graphlathe_passes::sanitize::dead_code::remove_dead;
use graphlathe_rewrite::matchers::values::is_small_kernel;
use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::body::{Body, add_test};

const NAME: &str = "level";

/// The largest magnitudes that one input may have.
#[derive(Clone, Copy, Debug)]
pub struct Level {
    /// An f32 input of the model.
    pub input: ValueId,
    /// The least and the greatest of them.
    pub peak: [f32; 2],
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
    let [least, greatest] = level.peak.map(f64::from);
    let peak = op!(builder, ReduceMax(op!(builder, Abs(level.input)); keepdims = 0));
    let is_loud_enough = op!(builder, GreaterOrEqual(peak, least));
    op!(builder, And(is_loud_enough, op!(builder, LessOrEqual(peak, greatest))))
}
