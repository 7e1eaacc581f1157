//! Computes and stores each thing once.

use std::hash::{BuildHasher, Hash};

use graphlathe_ir::{Attribute, BlockId, Dim, Graph, Model, Node, NodeId, Op, Source, ValueId};
use graphlathe_rewrite::matchers::values::is_small_kernel;
use graphlathe_rewrite::{Context, Error, forward};
use itertools::Itertools;
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use super::tied;

const IDENTICAL_WEIGHT: &str = "identical-weight";
const COMMON_SUBEXPRESSION: &str = "common-subexpression";
/// The rewrites of this pass.
pub const REWRITES: &[&str] = &[IDENTICAL_WEIGHT, tied::RULE, COMMON_SUBEXPRESSION];

/// How many earlier things with the same hash are compared, which keeps the pass linear.
const MAX_CANDIDATES: usize = 8;

/// The pass `share`.
pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    share_weights(&mut model.graph, context);
    tied::store_once(&mut model.graph, context);
    share_nodes(&mut model.graph, context);
    Ok(())
}

/// Things that have been seen, by hash.
struct Seen<T>(FxHashMap<u64, SmallVec<[T; 1]>>);

impl<T: Copy> Seen<T> {
    /// An earlier thing with this key that `is_equal` accepts. If there is none, `item` is added.
    fn find_or_add(&mut self, key: impl Hash, item: T, is_equal: impl Fn(T) -> bool) -> Option<T> {
        let earlier = self.0.entry(FxBuildHasher.hash_one(key)).or_default();
        let equal =
            earlier.iter().rev().take(MAX_CANDIDATES).copied().find(|&other| is_equal(other));
        if equal.is_none() {
            earlier.push(item);
        }
        equal
    }
}

/// Whether what the block `defined` holds can be read in the block `from`.
fn is_in_scope(graph: &Graph, defined: BlockId, from: BlockId) -> bool {
    graph.ancestors(from).contains(&defined)
}

fn share_weights(graph: &mut Graph, context: &mut Context<'_>) {
    let mut seen = Seen(FxHashMap::default());
    for block in graph.blocks() {
        for value in graph.weights(block).map(|(value, _)| value).collect_vec() {
            if graph[value].source() != Source::Constant || graph.is_output(value) {
                continue;
            }
            let Some(tensor) = graph.constant(value) else { continue };
            let stays_in_block = is_small_kernel(graph, value);
            let is_equal = |other: ValueId| {
                is_in_scope(graph, graph[other].block(), block)
                    && !(stays_in_block && graph[other].block() != block)
                    && graph[other].ty == graph[value].ty
                    && graph.constant(other).as_ref() == Some(&tensor)
            };
            if let Some(earlier) = seen.find_or_add(tensor.partial_hash(), value, is_equal)
                && context.permit(IDENTICAL_WEIGHT, || format!("{:?}", graph[value].name))
            {
                graph.replace_uses(value, earlier);
                graph.remove_value(value);
            }
        }
    }
}

fn share_nodes(graph: &mut Graph, context: &mut Context<'_>) {
    let mut by_inputs = Seen(FxHashMap::default());
    let mut by_contents = Seen(FxHashMap::default());
    for id in graph.walk() {
        let node = &graph[id];
        if node.is_removed() || !is_pure(node) {
            continue;
        }
        let earlier = with_same_inputs(graph, id, &mut by_inputs)
            .or_else(|| with_same_contents(graph, id, &mut by_contents));
        let Some(earlier) = earlier else { continue };
        // An output needs a node of its own, so this Identity would only be replaced by another.
        let copies_to_output =
            node.kind() == Op::Identity && node.results().any(|value| graph.is_output(value));
        if copies_to_output || !context.permit(COMMON_SUBEXPRESSION, || graph.describe(id)) {
            continue;
        }
        // Both omit the same results. `forward` goes by position, so those get a placeholder.
        let placeholder = graph[earlier].results().next();
        let outputs = graph[earlier].outputs().iter();
        let results = outputs.filter_map(|output| output.or(placeholder)).collect_vec();
        forward(graph, id, &results, COMMON_SUBEXPRESSION);
    }
}

/// Whether its inputs and attributes alone decide its results. What a custom operator does is
/// unknown: it may draw random numbers or keep state.
fn is_pure(node: &Node) -> bool {
    node.kind().is_standard() && !node.is_random() && node.blocks().next().is_none()
}

/// Whether the results of `earlier` can be read in place of those of `node`. A subgraph keeps its
/// own sizes: ONNX Runtime would compute on the device what follows from those of another graph.
fn is_available(graph: &Graph, earlier: &Node, node: &Node) -> bool {
    if earlier.is_removed() {
        return false;
    }
    if node.results().any(|result| graph[result].contents.is_some()) {
        return earlier.block() == node.block();
    }
    is_in_scope(graph, earlier.block(), node.block())
}

/// An earlier node that applies the same operator to the same inputs.
fn with_same_inputs(graph: &Graph, id: NodeId, seen: &mut Seen<NodeId>) -> Option<NodeId> {
    let node = &graph[id];
    let inputs = ordered_inputs(node);
    seen.find_or_add((&node.op, &inputs), id, |earlier| {
        let earlier = &graph[earlier];
        is_available(graph, earlier, node)
            && earlier.op == node.op
            && ordered_inputs(earlier) == inputs
            && omit_the_same_results(earlier, node)
            && same_attributes(earlier, node)
    })
}

/// An earlier node whose result inference has shown to hold the same sizes.
fn with_same_contents(graph: &Graph, id: NodeId, seen: &mut Seen<NodeId>) -> Option<NodeId> {
    let node = &graph[id];
    let &[Some(result)] = node.outputs() else { return None };
    let sizes = graph[result].contents.as_ref()?;
    if !sizes.iter().all(Dim::is_known) {
        return None;
    }
    let holds_the_same = |other: ValueId| {
        graph[other].ty == graph[result].ty && graph[other].contents.as_ref() == Some(sizes)
    };
    seen.find_or_add(sizes, id, |earlier| {
        let earlier = &graph[earlier];
        is_available(graph, earlier, node) && earlier.output(0).is_some_and(holds_the_same)
    })
}

fn ordered_inputs(node: &Node) -> SmallVec<[Option<ValueId>; 4]> {
    let mut inputs: SmallVec<[_; 4]> = node.inputs().into();
    if node.kind().is_commutative() {
        inputs.sort();
    }
    inputs
}

fn omit_the_same_results(a: &Node, b: &Node) -> bool {
    a.outputs().iter().map(Option::is_some).eq(b.outputs().iter().map(Option::is_some))
}

/// In any order. A float is compared by its bits, since -0 is not 0.
fn same_attributes(a: &Node, b: &Node) -> bool {
    let bits = |node: &Node, name: &str| node.float(name).map(f32::to_bits);
    let agree = |Attribute { name, .. }: &Attribute| {
        a.attribute(name) == b.attribute(name) && bits(a, name) == bits(b, name)
    };
    a.attributes().iter().chain(b.attributes()).all(agree)
}
