//! Computes and stores each thing once.

use std::hash::{BuildHasher, Hash};

use graphlathe_ir::{Attribute, BlockId, Dim, Graph, Model, Node, NodeId, Op, Source, ValueId};
use graphlathe_rewrite::{Context, Error, Matching};
use itertools::Itertools;
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

/// How many earlier things with the same hash are compared, which keeps the pass linear.
const MAX_CANDIDATES: usize = 8;

pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    share_weights(&mut model.graph, context);
    super::tied::store_once(&mut model.graph, context);
    share_nodes(&mut model.graph, context);
    Ok(())
}

/// Things that have been seen, by hash.
struct Seen<T>(FxHashMap<u64, SmallVec<[T; 1]>>);

impl<T: Copy> Seen<T> {
    /// An earlier thing that `is_twin` accepts; if there is none, `item` is remembered.
    fn twin(&mut self, key: impl Hash, item: T, is_twin: impl Fn(T) -> bool) -> Option<T> {
        let earlier = self.0.entry(FxBuildHasher.hash_one(key)).or_default();
        let twin = earlier.iter().rev().take(MAX_CANDIDATES).copied().find(|&other| is_twin(other));
        earlier.extend(twin.is_none().then_some(item));
        twin
    }
}

fn is_visible(graph: &Graph, defined: BlockId, from: BlockId) -> bool {
    graph.ancestors(from).contains(&defined)
}

fn share_weights(graph: &mut Graph, context: &mut Context<'_>) {
    let mut seen = Seen(FxHashMap::default());
    for block in graph.blocks() {
        for value in graph.weights(block).map(|(value, _)| value).collect_vec() {
            let Some(tensor) = graph
                .constant(value)
                .filter(|_| graph[value].source() == Source::Constant && !graph.is_output(value))
            else {
                continue;
            };
            let is_twin = |other: ValueId| {
                is_visible(graph, graph[other].block(), block)
                    && graph[other].ty == graph[value].ty
                    && graph.constant(other).as_ref() == Some(&tensor)
            };
            if let Some(twin) = seen.twin(tensor.partial_hash(), value, is_twin).filter(|_| {
                context.permit("identical-weight", || format!("{:?}", graph[value].name))
            }) {
                graph.replace_uses(value, twin);
                graph.remove_value(value);
            }
        }
    }
}

/// In any order. A float is compared by its bits, since -0 is not 0.
fn same_attributes(a: &Node, b: &Node) -> bool {
    let signs = |node: &Node, name: &str| node.float(name).map(f32::to_bits);
    let agree = |Attribute { name, .. }: &Attribute| {
        a.attribute(name) == b.attribute(name) && signs(a, name) == signs(b, name)
    };
    a.attributes().iter().chain(b.attributes()).all(agree)
}

fn ordered_inputs(node: &Node) -> SmallVec<[Option<ValueId>; 4]> {
    let mut inputs: SmallVec<[_; 4]> = node.inputs().into();
    if matches!(node.kind(), Op::Add | Op::And | Op::Equal | Op::Mul | Op::Or) {
        inputs.sort();
    }
    inputs
}

fn share_nodes(graph: &mut Graph, context: &mut Context<'_>) {
    let (mut by_inputs, mut by_contents) = (Seen(FxHashMap::default()), Seen(FxHashMap::default()));
    for id in graph.walk() {
        let node = &graph[id];
        // What a custom operator does is unknown: it may draw random numbers or keep state.
        if node.is_removed()
            || !node.kind().is_standard()
            || node.is_random()
            || node.blocks().next().is_some()
        {
            continue;
        }
        let usable = |other: NodeId| {
            !graph[other].is_removed() && is_visible(graph, graph[other].block(), node.block())
        };
        let inputs = ordered_inputs(node);
        let computes_the_same = |other: NodeId| {
            let twin = &graph[other];
            let same_results = twin
                .outputs()
                .iter()
                .map(Option::is_some)
                .eq(node.outputs().iter().map(Option::is_some));
            usable(other)
                && twin.op == node.op
                && ordered_inputs(twin) == inputs
                && same_results
                && same_attributes(twin, node)
        };
        let contents = graph
            .result(id)
            .ok()
            .filter(|_| node.outputs().len() == 1)
            .and_then(|result| Some((result, graph[result].contents.as_ref()?)));
        let twin = by_inputs.twin((&node.op, &inputs), id, computes_the_same).or_else(|| {
            let (result, sizes) = contents.filter(|(_, sizes)| sizes.iter().all(Dim::is_known))?;
            let holds_the_same = |other: NodeId| {
                usable(other)
                    && graph[other].output(0).is_some_and(|twin| {
                        graph[twin].ty == graph[result].ty
                            && graph[twin].contents.as_ref() == Some(sizes)
                    })
            };
            by_contents.twin(sizes, id, holds_the_same)
        });
        // An output needs a node of its own, and a copy is no cheaper than a copy.
        let twin = twin.filter(|_| {
            node.kind() != Op::Identity || !node.results().any(|value| graph.is_output(value))
        });
        if let Some(twin) =
            twin.filter(|_| context.permit("common-subexpression", || graph.describe(id)))
        {
            let results = graph[twin]
                .outputs()
                .iter()
                .filter_map(|output| output.or(graph[twin].results().next()))
                .collect_vec();
            graphlathe_rewrite::forward(graph, id, &results, "common-subexpression");
        }
    }
}
