//! Results that must stay infinite. ADD, SUB, MUL and DIV clamp theirs to the finite numbers, so a
//! later test for infinity would never hold. That is how a softmax finds fully masked rows, and how
//! a model catches a division by zero.

use graphlathe_ir::{Graph, NodeId, Tensor, ValueId};
use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::emit::{is_f32, leading_to};
use crate::rewrite::{self, Matching, Patch, Rewrite};
use crate::{Context, families, op};

const RULE: &str = "keep-infinities";
/// Larger constants are not searched for an infinity.
const MAX_MASK: usize = 1 << 20;
/// A power of two, by which scaling is exact, and that no model is likely to multiply by itself.
const SHRINK: f64 = 1.0 / (1u64 << 37) as f64;

/// The operators that bring a mask's minus infinity to the scores.
pub fn carries(kind: &str) -> bool {
    kind == "Add" || families::selects(kind)
}

fn clamps(kind: &str) -> bool {
    matches!(kind, "Add" | "Div" | "Mul" | "Sub")
}

pub fn keep(graph: &mut Graph, context: &mut Context<'_>) {
    let (overflowing, masking) = (overflowing(graph), masking(graph));
    for node in graph.nodes(Graph::MAIN).collect_vec() {
        let rewrite = match graph[node].kind() {
            kind if clamps(kind) && overflowing.contains(&node) => unclamped,
            "Add" if masking.contains(&node) => masked_sum,
            _ => continue,
        };
        let done = rewrite::once(graph, &context.target, node, RULE, rewrite);
        context.count(RULE, done.into());
    }
}

/// The value that a node compares with `infinity`.
pub fn tested(graph: &Graph, node: NodeId, infinity: f64) -> Option<ValueId> {
    let mut pairs = graph.commuted(node).filter(|_| graph[node].kind() == "Equal");
    let (x, _) = pairs.find(|&(_, other)| graph.item(other) == Some(infinity))?;
    is_f32(graph, x).then_some(x)
}

fn all_tested(graph: &Graph, infinity: f64) -> Vec<ValueId> {
    graph.nodes(Graph::MAIN).filter_map(|node| tested(graph, node, infinity)).collect()
}

/// The nodes whose infinite result a test would see. The scores of attention are large, and are
/// only tested for a mask, so they are left to [`masking`].
fn overflowing(graph: &Graph) -> FxHashSet<NodeId> {
    let before = |values| leading_to(graph, values, |kind| clamps(kind) || carries(kind));
    let softmaxes = graph.nodes(Graph::MAIN).filter(|&node| graph[node].kind() == "Softmax");
    let scores = before(softmaxes.filter_map(|node| graph[node].input(0)).collect());
    let scores = FxHashSet::from_iter(scores);
    let [above, below] = [f64::INFINITY, f64::NEG_INFINITY].map(|x| before(all_tested(graph, x)));
    above.into_iter().chain(below.into_iter().filter(|node| !scores.contains(node))).collect()
}

/// The nodes that carry a mask to a test for minus infinity, or to an output.
fn masking(graph: &Graph) -> FxHashSet<NodeId> {
    let before_tests = leading_to(graph, all_tested(graph, f64::NEG_INFINITY), carries);
    before_tests.into_iter().chain(masking_outputs(graph)).collect()
}

/// The nodes that carry the minus infinity of a constant to an output.
fn masking_outputs(graph: &Graph) -> FxHashSet<NodeId> {
    let outputs = graph.outputs().iter().map(|port| port.value()).collect();
    let leading: FxHashSet<_> = leading_to(graph, outputs, carries).into_iter().collect();
    let is_mask = |value: ValueId| {
        let elements =
            graph.constant(value).filter(|x| x.len() <= MAX_MASK).and_then(|x| x.to_vec());
        elements.is_some_and(|all| all.contains(&f32::NEG_INFINITY))
    };
    let mut masked = FxHashSet::default();
    for node in graph.nodes(Graph::MAIN).filter(|node| leading.contains(node)) {
        let is_masked =
            |x: ValueId| graph.producer(x).map_or_else(|| is_mask(x), |x| masked.contains(&x));
        if graph[node].operands().any(is_masked) {
            masked.insert(node);
        }
    }
    masked
}

/// The largest number may be a true result too. It is one if the same work on a smaller scale,
/// where nothing is clamped, agrees.
fn unclamped(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let ([a, b], largest) = (patch.operands(node)?, f64::from(f32::MAX));
    let mut shrunk = vec![(0, op!(patch, Mul(a, SHRINK)))];
    if matches!(patch[node].kind(), "Add" | "Sub") {
        shrunk.push((1, op!(patch, Mul(b, SHRINK))));
    }
    let small = patch.emit_like(node, &shrunk, Vec::new());
    let clamped = patch.emit_like(node, &[], Vec::new());
    let is_exact = op!(patch, Equal(op!(patch, Abs(small)), largest * SHRINK));
    let is_largest = op!(patch, Equal(op!(patch, Abs(clamped)), largest));
    let overflows = op!(patch, And(is_largest, op!(patch, Not(is_exact))));
    let [above, below] = [f32::INFINITY, f32::NEG_INFINITY].map(Tensor::scalar);
    let infinity = op!(patch, Where(op!(patch, Greater(clamped, 0.0)), above, below));
    let y = op!(patch, Where(overflows, infinity, clamped));
    patch.finish(y)
}

/// Cheaper than [`unclamped`], for a sum that is infinite only if a term is minus infinity.
fn masked_sum(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [a, b] = patch.operands(node)?;
    let is_infinite = op!(patch, Equal(op!(patch, Min(a, b)), f64::NEG_INFINITY));
    let sum = op!(patch, Where(is_infinite, f64::NEG_INFINITY, op!(patch, Add(a, b))));
    patch.finish(sum)
}
