//! Which nodes of two graphs are one another's, and how those differ.

use graphlathe_ir::{AttrValue, BlockId, Graph, Name, Node, NodeId, Port, Tensor, ValueId};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::matching::{Evidence, Matching, is_copy, same_operator, through_copies};
use crate::stats::stored;

/// All but Constant nodes, which count as weights.
pub(super) fn nodes(graph: &Graph) -> impl Iterator<Item = NodeId> {
    graph.walk().into_iter().filter(|&node| graph[node].constant().is_none())
}

pub(super) fn values(ports: &[Port]) -> impl Iterator<Item = ValueId> {
    ports.iter().map(Port::value)
}

/// For each node of B that has one, the node of A that it stands for.
pub(super) fn pair_nodes(matching: &Matching<'_>) -> FxHashMap<NodeId, NodeId> {
    let Matching { a, b, .. } = *matching;
    let mut pairs = FxHashMap::default();
    let mut taken = FxHashSet::default();
    for node in nodes(b) {
        let Some(value) = b[node].results().find_map(|value| matching.of(value)) else { continue };
        // A cast is matched with the value that it casts, but is not that value's node.
        let value = if is_copy(b, node) { value } else { through_copies(a, value) };
        if let Some(old) = a.producer(value)
            && is_copy(a, old) == is_copy(b, node)
            && a[old].constant().is_none()
            && taken.insert(old)
        {
            pairs.insert(node, old);
        }
    }
    // Casts that are left over go together if they make one type of one value, or of a weight.
    let key = |graph: &Graph, node: NodeId, in_a: &dyn Fn(ValueId) -> Option<ValueId>| {
        if !is_copy(graph, node) {
            return None;
        }
        let result = graph[node].output(0)?;
        let root = through_copies(graph, result);
        let is_weight = stored(graph, root).is_some();
        let root = if is_weight { None } else { Some(through_copies(a, in_a(root)?)) };
        Some((graph[node].op.id(), graph[result].ty.dtype(), root))
    };
    let left = nodes(a)
        .filter(|node| !taken.contains(node))
        .filter_map(|node| Some((key(a, node, &Some)?, node)));
    let mut left = left.collect_vec().into_iter().rev().into_group_map();
    for node in nodes(b) {
        if !pairs.contains_key(&node)
            && let Some(key) = key(b, node, &|value| matching.of(value))
            && let Some(old) = left.get_mut(&key).and_then(Vec::pop)
        {
            pairs.insert(node, old);
        }
    }
    pairs
}

/// The subgraphs that two nodes hold under one name.
fn bodies<'a>(old: &'a Node, new: &'a Node) -> impl Iterator<Item = (&'a Name, BlockId, BlockId)> {
    new.attributes().iter().flat_map(|attribute| {
        let blocks = old
            .given(&attribute.name)
            .into_iter()
            .flat_map(AttrValue::blocks)
            .zip(attribute.value.blocks());
        blocks.map(|(&old, &new)| (&attribute.name, old, new))
    })
}

/// What two nodes read, and what their subgraphs give, position by position.
pub(super) fn operand_pairs(
    matching: &Matching<'_>,
    old: NodeId,
    new: NodeId,
) -> Vec<(ValueId, ValueId)> {
    let Matching { a, b, .. } = *matching;
    let mut pairs = Vec::new();
    for operands in a[old].inputs().iter().zip(b[new].inputs()) {
        if let (&Some(old), &Some(new)) = operands {
            pairs.push((old, new));
        }
    }
    for (_, old, new) in bodies(&a[old], &b[new]) {
        pairs.extend(values(a[old].outputs()).zip(values(b[new].outputs())));
    }
    pairs
}

/// Whether two blocks take and give the same quantities in the same order.
pub(super) fn ports_correspond(matching: &Matching<'_>, old: BlockId, new: BlockId) -> bool {
    let old = &matching.a[old];
    let new = &matching.b[new];
    let agree = |old: &[Port], new: &[Port]| {
        old.len() == new.len()
            && values(old).zip(values(new)).all(|(old, new)| corresponds(matching, old, new))
    };
    agree(old.inputs(), new.inputs()) && agree(old.outputs(), new.outputs())
}

/// Whether two operands are one quantity, or both weights.
fn corresponds(matching: &Matching<'_>, old: ValueId, new: ValueId) -> bool {
    let Matching { a, b, .. } = *matching;
    let is_weight =
        |graph: &Graph, value: ValueId| stored(graph, through_copies(graph, value)).is_some();
    (is_weight(a, old) && is_weight(b, new))
        || matching.of(new).is_some_and(|same| match matching.evidence(new) {
            Some(Evidence::Name) => same == old,
            _ => through_copies(a, same) == through_copies(a, old),
        })
}

/// How two nodes differ, as phrases. Their weights are compared elsewhere.
pub(super) fn node_changes(matching: &Matching<'_>, old: NodeId, new: NodeId) -> Vec<String> {
    let Matching { a, b, .. } = *matching;
    let before = &a[old];
    let after = &b[new];
    if (before.op.domain(), before.op.name()) != (after.op.domain(), after.op.name()) {
        return vec![format!("{} -> {}", before.op, after.op)];
    }
    let mut details = Vec::new();
    if !same_operator(before, after) {
        details = attribute_changes(before, after);
    }
    details.extend(operand_changes(matching, before, after));
    details.extend(change_of_results(matching, before, after));
    let others =
        bodies(before, after).filter(|&(_, old, new)| !ports_correspond(matching, old, new));
    details.extend(others.map(|(name, ..)| format!("its {name} takes or gives other values")));
    let dtypes = before
        .results()
        .zip(after.results())
        .filter_map(|(old, new)| a[old].ty.dtype().zip(b[new].ty.dtype()));
    details.extend(
        dtypes.filter(|(old, new)| old != new).map(|(old, new)| format!("{old} -> {new}")).dedup(),
    );
    if let Some(first) = details.first_mut() {
        *first = format!("{}: {first}", after.op);
    }
    details
}

fn attribute_changes(before: &Node, after: &Node) -> Vec<String> {
    let mut details = Vec::new();
    let attributes = before.attributes().iter().chain(after.attributes());
    for name in attributes.map(|attribute| &attribute.name).unique() {
        let old = before.attribute(name);
        let new = after.attribute(name);
        let is_body = old.is_some_and(|value| !value.blocks().is_empty());
        if old != new && !is_body {
            details.push(format!("{name} {} -> {}", attribute(old), attribute(new)));
        }
    }
    details
}

fn operand_changes(matching: &Matching<'_>, before: &Node, after: &Node) -> Vec<String> {
    let Matching { a, b, .. } = *matching;
    let mut details = Vec::new();
    for index in 0..before.inputs().len().max(after.inputs().len()) {
        let old = before.input(index);
        let new = after.input(index);
        let is_same = match (old, new) {
            (Some(old), Some(new)) => corresponds(matching, old, new),
            _ => old.is_none() && new.is_none(),
        };
        if !is_same {
            let name = |graph: &Graph, value: Option<ValueId>| {
                value.map_or("none".into(), |value| format!("{:?}", graph[value].name))
            };
            details.push(format!("operand {index} {} -> {}", name(a, old), name(b, new)));
        }
    }
    details
}

/// `None` if the results correspond, position by position.
fn change_of_results(matching: &Matching<'_>, before: &Node, after: &Node) -> Option<String> {
    let is_misplaced = |index: usize| match (before.output(index), after.output(index)) {
        (Some(old), Some(new)) => before.outputs().len() > 1 && matching.of(new) != Some(old),
        (old, new) => old.is_some() != new.is_some(),
    };
    let count = after.outputs().len();
    if before.outputs().len() == count && !(0..count).any(is_misplaced) {
        return None;
    }
    let names = |graph: &Graph, node: &Node| {
        format!("{:?}", node.results().map(|value| &graph[value].name).collect_vec())
    };
    Some(format!("results {} -> {}", names(matching.a, before), names(matching.b, after)))
}

fn attribute(value: Option<&AttrValue>) -> String {
    match value {
        None => "none".into(),
        Some(AttrValue::Int(x)) => x.to_string(),
        Some(AttrValue::Float(x)) => format!("{x:?}"),
        Some(AttrValue::String(x)) => format!("{:?}", String::from_utf8_lossy(x)),
        Some(AttrValue::Ints(x)) if x.len() <= 16 => format!("{x:?}"),
        Some(AttrValue::Floats(x)) if x.len() <= 16 => format!("{x:?}"),
        Some(AttrValue::Tensor(x)) => {
            Tensor::item(x).map_or(x.ty().to_string(), |item| format!("{} {item}", x.ty()))
        }
        Some(other) => format!("some {}", other.kind().name()),
    }
}
