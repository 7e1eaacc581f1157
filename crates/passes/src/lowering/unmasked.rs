//! Flash attention takes no mask, and most batches need none. The model is therefore put in an If
//! that compares each mask with what it is without padding: all ones, or causal. One branch is the
//! model as it was, and the other has no masks. They share the weights.
//!
//! Whether a mask is expected to be causal is a guess, and a wrong one only costs time.

use graphlathe_ir::infer::infer_node;
use graphlathe_ir::{
    AttrValue, Attribute, BlockId, DType, Graph, Model, NodeId, Op, Operator, Place, Source,
    Tensor, Type, ValueId, attrs, name,
};
use graphlathe_rewrite::matchers::masks::{absorbing_bias, mask_as_given, row_maximum_of};
use graphlathe_rewrite::{Context, Error, Matching};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::attention::has_fast_heads;
use crate::sanitize::dead_code::remove_dead;

const PASS: &str = "branch-on-mask";

/// A mask before its dead rows were mask_as_given, and what it is expected to be.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Mask {
    value: ValueId,
    causal: bool,
}

pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let graph = &mut model.graph;
    let fast = |&node: &NodeId| {
        graph[node].kind() == Op::Attention
            && has_fast_heads(graph, node, &context.legality.target().flash_head_sizes)
    };
    let mut guesses = FxHashMap::default();
    let mut masked: Vec<(NodeId, Mask)> = graph
        .nodes(Graph::MAIN)
        .filter(fast)
        .filter_map(|node| Some((node, droppable_mask(graph, node, &mut guesses)?)))
        .collect();
    let masks = masked
        .iter()
        .flat_map(|&(node, mask)| conditions(graph, node, mask))
        .unique()
        .collect_vec();
    let before = ancestors(graph, masks.iter().map(|mask| mask.value), true);
    masked.retain(|(node, _)| !before.contains(node));
    let body = graph.nodes(Graph::MAIN).filter(|node| !before.contains(node)).collect_vec();
    let is_flat = body.iter().all(|&node| graph[node].blocks().next().is_none());
    if masked.is_empty() || !is_flat || !context.permit(PASS, || "the main graph".into()) {
        return Ok(());
    }
    context.findings.branching_masks = mask_inputs(graph, &masks);

    let counts = masks.iter().map(|&mask| count_surprises(graph, mask)).collect_vec();
    let total = counts.into_iter().reduce(|a, b| append(graph, Op::Add, &[a, b], Vec::new()));
    let Some(total) = total else { return Ok(()) };
    let is_padded = append(graph, Op::Cast, &[total], attrs![to = DType::Bool]);
    let outputs = graph.outputs().iter().map(|port| port.value()).unique();
    let results = outputs
        .filter(|&value| graph.producer(value).is_some_and(|node| !before.contains(&node)))
        .collect_vec();
    let (padded, _) = copy_into_block(graph, "masked", &body, &results);
    let (plain, copies) = copy_into_block(graph, "unmasked", &body, &results);
    for (node, mask) in masked {
        drop_mask(graph, copies[&node], mask.causal, live_rows(graph, node).is_some());
    }
    let branches =
        attrs![then_branch = AttrValue::Graph(padded), else_branch = AttrValue::Graph(plain)];
    let outputs = results.into_iter().map(Some);
    let branch = graph.add_node(
        Place::End(Graph::MAIN),
        Op::If.into(),
        [Some(is_padded)],
        branches,
        outputs,
    );
    graph[branch].name = PASS.into();
    remove_dead(graph);
    Ok(())
}

fn droppable_mask(
    graph: &Graph,
    id: NodeId,
    guesses: &mut FxHashMap<ValueId, bool>,
) -> Option<Mask> {
    let node = &graph[id];
    let [q, k, _, mask] = graph.operands(id).ok()?;
    let value = mask_as_given(graph, mask).unwrap_or(mask);
    let length = |x: ValueId| graph[x].ty.shape()?.iter().rev().nth(1);
    let shape = graph[value].ty.shape()?;
    // One for each head holds positions, and is never plain. A short one is padded by the operator.
    let per_head = shape.len() == 4 && !shape[1].is(1);
    let covers_keys =
        value != mask || (node.input(4).is_none() && shape.last()?.same_as(length(k)?));
    let [rows, _] = shape.last_chunk()?;
    let is_square = node.input(4).is_none() && !rows.is(1) && length(q)?.same_as(length(k)?);
    let causal = is_square && *guesses.entry(value).or_insert_with(|| looks_causal(graph, value));
    let is_half = graph[q].ty.dtype()?.is_half()
        && [Some(DType::Bool), graph[q].ty.dtype()].contains(&graph[value].ty.dtype());
    let has_more = node.inputs().len() > 6 || graph.uses_result(id, 3) || node.flag("is_causal");
    (is_half && !per_head && covers_keys && !has_more).then_some(Mask { value, causal })
}

/// The nodes that `values` need, with or without those that only give a shape.
fn ancestors(
    graph: &Graph,
    values: impl Iterator<Item = ValueId>,
    for_shapes: bool,
) -> FxHashSet<NodeId> {
    let (mut found, mut pending) = (FxHashSet::default(), values.collect_vec());
    while let Some(value) = pending.pop() {
        let needed = |&node: &NodeId| for_shapes || graph[node].kind() != Op::Shape;
        if let Some(node) = graph.producer(value).filter(needed).filter(|&node| found.insert(node))
        {
            pending.extend(graph.dependencies(node));
        }
    }
    found
}

/// Whether positions are compared with positions on the way, or a constant square is read.
fn looks_causal(graph: &Graph, mask: ValueId) -> bool {
    let is_square = |value: ValueId| {
        let shape = graph.constant(value).and_then(|tensor| tensor.shape().last_chunk().copied());
        shape.is_some_and(|[rows, columns]| rows == columns && rows > 1)
    };
    let orders = |node: NodeId| match graph[node].kind() {
        Op::Greater | Op::GreaterOrEqual | Op::Less | Op::LessOrEqual => {
            graph[node].operands().all(|x| graph.item(x).is_none())
        }
        op => op == Op::Trilu || graph[node].operands().any(is_square),
    };
    is_square(mask) || ancestors(graph, [mask].into_iter(), false).into_iter().any(orders)
}

/// The names of the integer inputs, with a batch and a length, whose contents the masks are made of.
fn mask_inputs(graph: &Graph, masks: &[Mask]) -> Vec<graphlathe_ir::Name> {
    let nodes = ancestors(graph, masks.iter().map(|mask| mask.value), false);
    let is_read = |value: ValueId| {
        masks.iter().any(|mask| mask.value == value)
            || graph.consumers(value).any(|node| nodes.contains(&node))
    };
    let inputs = graph.inputs().iter().map(|port| port.value());
    inputs
        .filter(|&value| graph[value].source() == Source::Input && is_read(value))
        .filter(|&value| {
            graph[value].ty.rank() == Some(2)
                && graph[value].ty.dtype().is_some_and(|dtype| !dtype.is_float())
        })
        .map(|value| graph[value].name.clone())
        .collect()
}

fn append(graph: &mut Graph, op: Op, inputs: &[ValueId], attributes: Vec<Attribute>) -> ValueId {
    let result = (name!("{PASS}/{op}"), Type::Unknown);
    let value =
        graph.add_op(Place::End(Graph::MAIN), Operator::from(op), inputs, attributes, result);
    // A value without a type is still a legal one.
    let _ = graph.producer(value).map(|node| infer_node(graph, node));
    value
}

/// How many elements of the mask are not as expected, as an f32 scalar.
fn count_surprises(graph: &mut Graph, Mask { value, causal }: Mask) -> ValueId {
    let dtype = graph[value].ty.dtype().unwrap_or(DType::Bool);
    let constant = |graph: &mut Graph, tensor: Tensor| {
        graph.add_constant(Graph::MAIN, name!("{PASS}/constant"), tensor)
    };
    let plain =
        |graph: &mut Graph, op: Op, inputs: &[ValueId]| append(graph, op, inputs, Vec::new());
    let (mut visible, mut is_broadcast) = (None, None);
    if causal {
        let [zero, one, last] = [0i64, 1, -1].map(|number| constant(graph, Tensor::scalar(number)));
        let shape = plain(graph, Op::Shape, &[value]);
        let length = plain(graph, Op::Gather, &[shape, last]);
        let keys = plain(graph, Op::Range, &[zero, length, one]);
        let axes = constant(graph, Tensor::vector(&[1i64]));
        let queries = plain(graph, Op::Unsqueeze, &[keys, axes]);
        visible = Some(plain(graph, Op::LessOrEqual, &[keys, queries]));
        // A mask of one element looks causal, but may stand for a longer one that is not.
        is_broadcast = Some(plain(graph, Op::Equal, &[length, one]));
    }
    let limit = Tensor::from_f64s(dtype, &[], [absorbing_bias(dtype)]).filter(|_| dtype.is_float());
    let surprises = match (limit, visible) {
        (None, None) => plain(graph, Op::Not, &[value]),
        (None, Some(visible)) => plain(graph, Op::Xor, &[value, visible]),
        (Some(limit), visible) => {
            let nonzero = append(graph, Op::Cast, &[value], attrs![to = DType::Bool]);
            visible.map_or(nonzero, |visible| {
                let limit = constant(graph, limit);
                let hidden = plain(graph, Op::LessOrEqual, &[value, limit]);
                let expected = plain(graph, Op::Or, &[visible, hidden]);
                let (leaks, shifts) = (
                    plain(graph, Op::Not, &[expected]),
                    plain(graph, Op::And, &[visible, nonzero]),
                );
                plain(graph, Op::Or, &[leaks, shifts])
            })
        }
    };
    let surprises = is_broadcast.map_or(surprises, |flag| plain(graph, Op::Or, &[surprises, flag]));
    let ones = append(graph, Op::Cast, &[surprises], attrs![to = DType::F32]);
    append(graph, Op::ReduceSum, &[ones], attrs![keepdims = 0])
}

/// A block with a copy of `nodes`, which gives `results`; and the copy of each node.
fn copy_into_block(
    graph: &mut Graph,
    name: &str,
    nodes: &[NodeId],
    results: &[ValueId],
) -> (BlockId, FxHashMap<NodeId, NodeId>) {
    let block = graph.add_block(name);
    let (mut values, mut copies) = (FxHashMap::default(), FxHashMap::default());
    for &id in nodes {
        let node = graph[id].clone();
        for value in node.results() {
            let copy = graph.add_value(
                block,
                name!("{name}/{}", graph[value].name),
                graph[value].ty.clone(),
            );
            graph[copy].contents = graph[value].contents.clone();
            values.insert(value, copy);
        }
        let mapped =
            |value: &Option<ValueId>| value.map(|value| *values.get(&value).unwrap_or(&value));
        let (inputs, outputs) =
            (node.inputs().iter().map(mapped), node.outputs().iter().map(mapped));
        let copy = graph.add_node(
            Place::End(block),
            node.op.clone(),
            inputs,
            node.attributes().to_vec(),
            outputs,
        );
        (graph[copy].name, graph[copy].origin) =
            (name!("{name}/{}", node.name), node.origin.clone());
        copies.insert(id, copy);
    }
    for result in results {
        graph.add_output(block, values[result], graph[*result].ty.clone());
    }
    (block, copies)
}

/// For a mask that is as expected, and so has no dead rows.
fn drop_mask(graph: &mut Graph, node: NodeId, causal: bool, zeroes: bool) {
    let mut inputs = graph[node].inputs().to_vec();
    if let Some(product) = inputs[0].and_then(|q| graph.producer(q)).filter(|_| zeroes) {
        inputs[0] = graph[product].input(0);
    }
    inputs[3] = None;
    while inputs.pop_if(|input| input.is_none()).is_some() {}
    graph.set_inputs(node, inputs);
    if causal {
        graph[node].set_attribute("is_causal", 1);
    }
}

/// The flags of the live rows, if the queries of an attention are multiplied by such.
fn live_rows(graph: &Graph, attention: NodeId) -> Option<ValueId> {
    let q = graph[attention].input(0)?;
    let [x, mut alive] = graph.operands(graph.made_by(q, Op::Mul)?).ok()?;
    while graph[alive].ty.dtype() != Some(DType::Bool) {
        let node =
            [Op::Cast, Op::Reshape, Op::Squeeze].iter().find_map(|&op| graph.made_by(alive, op))?;
        alive = graph[node].input(0)?;
    }
    graph.same_shape(x, q).then_some(alive)
}

/// What must be as expected for the attention to lose its mask and the zeroing of its queries.
fn conditions(graph: &Graph, attention: NodeId, mask: Mask) -> impl Iterator<Item = Mask> {
    let is_implied = |alive: &ValueId| row_maximum_of(graph, *alive) == Some(mask.value);
    let alive = live_rows(graph, attention).filter(|alive| !is_implied(alive));
    std::iter::once(mask).chain(alive.map(|value| Mask { value, causal: false }))
}
