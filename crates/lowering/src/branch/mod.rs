//! Tests at run time for what a fast kernel needs and inference cannot prove.
//!
//! Flash attention takes no mask, and most batches need none. Fused kernels also have a largest
//! batch. The nodes are therefore put in an If, in up to three copies that share the weights:
//!
//! | Copy | Runs if | Has |
//! | --- | --- | --- |
//! | `unmasked` | each mask is all ones or causal | attention without masks |
//! | `masked` or `fused` | the batch is within the limit | the nodes as they were |
//! | `spelled` | otherwise | no kernel that has a limit |

mod batch;
mod body;
pub mod levels;
mod masks;
mod plain_masks;

use graphlathe_ir::{BlockId, DType, Graph, Model, NodeId, Place, ValueId, op};
use graphlathe_rewrite::{Context, Error};
use itertools::Itertools;
use rustc_hash::FxHashSet;

pub use batch::ON_BATCH;
use body::{Body, add_test, gives_sizes};
use masks::Masks;

pub const ON_MASK: &str = "branch-on-mask";

/// The pass `branch-on-mask`.
pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let graph = &mut model.graph;
    for block in graph.blocks() {
        branch_in(graph, block, context);
    }
    graphlathe_passes::sanitize::dead_code::remove_dead(graph);
    Ok(())
}

fn branch_in(graph: &mut Graph, block: BlockId, context: &mut Context<'_>) {
    let subject = || "the main graph".to_owned();
    let mut limited = batch::limited_nodes(graph, block, context.legality.target());
    if !limited.is_empty() && !context.permit(ON_BATCH, subject) {
        limited.clear();
    }
    let mut masks = None;
    if block == Graph::MAIN {
        masks = Masks::find(graph, &context.legality.target().flash_head_sizes);
    }
    if masks.is_none() && limited.is_empty() {
        return;
    }

    let mut shared = masks.as_ref().map(|masks| masks.nodes(graph)).unwrap_or_default();
    add_arithmetic_on_sizes(graph, block, &mut shared);
    let Some(body) = Body::of_block(graph, block, &shared) else {
        return branch_at_each(graph, &limited, context);
    };
    let (inside, mut alone): (Vec<_>, Vec<_>) =
        limited.into_iter().partition(|node| !shared.contains(node));
    let is_beyond = batch::test_inputs(graph, block, &inside, context.legality.target());
    if is_beyond.is_none() {
        alone.extend(inside);
    }
    let masks = masks.filter(|_| context.permit(ON_MASK, subject));
    let copies = match (masks, is_beyond) {
        (Some(masks), _) => {
            context.findings.branching_masks = masks.inputs(graph);
            branch_on_masks(graph, &body, &masks, is_beyond, context)
        }
        (None, Some(is_beyond)) => {
            let fused = body.copy(graph, "fused");
            let spelled = batch::spelled_copy(graph, &body, &context.legality);
            body.replace(graph, is_beyond, [spelled, fused.block], ON_BATCH);
            vec![fused]
        }
        (None, None) => Vec::new(),
    };
    // What has been copied is dead now, and each copy needs the test instead.
    let in_copies = |node: NodeId| match copies.iter().filter_map(|x| x.of(node)).collect_vec() {
        none if none.is_empty() => vec![node],
        some => some,
    };
    let alone = alone.into_iter().flat_map(in_copies).collect_vec();
    branch_at_each(graph, &alone, context);
}

/// Adds the nodes that compute sizes from shared values. A runtime keeps those on the CPU only if
/// it sees that they start from a Shape, which in a subgraph it may not.
fn add_arithmetic_on_sizes(graph: &Graph, block: BlockId, shared: &mut FxHashSet<NodeId>) {
    for node in graph.nodes(block) {
        let is_outside = |value: ValueId| {
            graph.producer(value).is_none_or(|x| graph[x].block() != block || shared.contains(&x))
        };
        if gives_sizes(graph, node) && graph[node].operands().all(is_outside) {
            shared.insert(node);
        }
    }
}

/// Gives the copies that have fused kernels. The unmasked one is behind a single If.
fn branch_on_masks(
    graph: &mut Graph,
    body: &Body,
    masks: &Masks,
    is_beyond: Option<ValueId>,
    context: &Context<'_>,
) -> Vec<body::Copy> {
    let is_slow = add_test(graph, Place::End(Graph::MAIN), ON_MASK, |builder| {
        let mut count = masks.count_mismatches(builder);
        if let Some(is_beyond) = is_beyond {
            count = op!(builder, Add(count, op!(builder, Cast(is_beyond; to = DType::F32))));
        }
        Some(op!(builder, Cast(count; to = DType::Bool)))
    });
    let Some(is_slow) = is_slow else { return Vec::new() };
    let masked = body.copy(graph, "masked");
    let unmasked = body.copy(graph, "unmasked");
    masks.drop_from(graph, &unmasked);
    let mut slow = masked.block;
    if let Some(is_beyond) = is_beyond {
        let spelled = batch::spelled_copy(graph, body, &context.legality);
        slow = body.choice(graph, is_beyond, [spelled, masked.block], ON_BATCH);
    }
    body.replace(graph, is_slow, [slow, unmasked.block], ON_MASK);
    vec![masked, unmasked]
}

/// An If around each node alone, where its batch does not follow from the inputs' shapes or its
/// neighbours cannot be copied.
fn branch_at_each(graph: &mut Graph, nodes: &[NodeId], context: &Context<'_>) {
    for &node in nodes {
        let Some(is_beyond) = batch::test_operand(graph, node, context.legality.target()) else {
            continue;
        };
        let body = Body::of_node(graph, node);
        let fused = body.copy(graph, "fused");
        let spelled = batch::spelled_copy(graph, &body, &context.legality);
        body.replace(graph, is_beyond, [spelled, fused.block], ON_BATCH);
    }
}
