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

/// For nodes of B, A's.
pub(super) fn twins(matching: &Matching<'_>) -> FxHashMap<NodeId, NodeId> {
    let (a, b) = (matching.a, matching.b);
    let (mut twins, mut taken) = (FxHashMap::default(), FxHashSet::default());
    for node in nodes(b) {
        // A cast is matched with the value that it casts, but is not that value's node.
        let old = b[node].results().find_map(|value| matching.of(value));
        let old = old.and_then(|old| {
            a.producer(if is_copy(b, node) { old } else { through_copies(a, old) })
        });
        let is_free = |&old: &NodeId| {
            is_copy(a, old) == is_copy(b, node) && a[old].constant().is_none() && taken.insert(old)
        };
        twins.extend(old.filter(is_free).map(|old| (node, old)));
    }
    // Casts that are left over go together if they make one type of one value, or of a weight.
    let key = |graph: &Graph, node: NodeId, source: &dyn Fn(ValueId) -> Option<ValueId>| {
        let result = graph[node].output(0).filter(|_| is_copy(graph, node))?;
        let root = through_copies(graph, result);
        let root = if stored(graph, root).is_some() {
            None
        } else {
            Some(through_copies(a, source(root)?))
        };
        Some((graph[node].op.id(), graph[result].ty.dtype(), root))
    };
    let left = nodes(a)
        .filter(|node| !taken.contains(node))
        .filter_map(|node| Some((key(a, node, &Some)?, node)));
    let mut left = left.collect_vec().into_iter().rev().into_group_map();
    for node in nodes(b).filter(|node| !twins.contains_key(node)).collect_vec() {
        let old =
            key(b, node, &|value| matching.of(value)).and_then(|key| left.get_mut(&key)?.pop());
        twins.extend(old.map(|old| (node, old)));
    }
    twins
}

/// The subgraphs that two nodes hold under one name.
pub(super) fn bodies<'a>(
    old: &'a Node,
    new: &'a Node,
) -> impl Iterator<Item = (&'a Name, BlockId, BlockId)> {
    new.attributes().iter().flat_map(|attribute| {
        let blocks = old
            .given(&attribute.name)
            .into_iter()
            .flat_map(AttrValue::blocks)
            .zip(attribute.value.blocks());
        blocks.map(|(&old, &new)| (&attribute.name, old, new))
    })
}

/// Whether two blocks take and give the same quantities in the same order.
pub(super) fn ports_correspond(matching: &Matching<'_>, old: BlockId, new: BlockId) -> bool {
    let (old, new) = (&matching.a[old], &matching.b[new]);
    let agree = |old: &[Port], new: &[Port]| {
        old.len() == new.len()
            && values(old).zip(values(new)).all(|(old, new)| corresponds(matching, old, new))
    };
    agree(old.inputs(), new.inputs()) && agree(old.outputs(), new.outputs())
}

/// Whether two operands are one quantity, or both weights.
fn corresponds(matching: &Matching<'_>, old: ValueId, new: ValueId) -> bool {
    let (a, b) = (matching.a, matching.b);
    let is_weight =
        |graph: &Graph, value: ValueId| stored(graph, through_copies(graph, value)).is_some();
    (is_weight(a, old) && is_weight(b, new))
        || matching.of(new).is_some_and(|same| match matching.evidence(new) {
            Some(Evidence::Name) => same == old,
            _ => through_copies(a, same) == through_copies(a, old),
        })
}

pub(super) fn node_changes(matching: &Matching<'_>, old: NodeId, new: NodeId) -> Vec<String> {
    let (a, b) = (matching.a, matching.b);
    let (before, after) = (&a[old], &b[new]);
    if (before.op.domain(), before.op.name()) != (after.op.domain(), after.op.name()) {
        return vec![format!("{} -> {}", before.op, after.op)];
    }
    let mut details = Vec::new();
    if !same_operator((a, old), (b, new)) {
        let names = before
            .attributes()
            .iter()
            .chain(after.attributes())
            .map(|attribute| &attribute.name)
            .unique();
        for (name, [old, new]) in
            names.map(|name| (name, [before.attribute(name), after.attribute(name)]))
        {
            let is_body = old.is_some_and(|value| !value.blocks().is_empty());
            details.extend(
                (old != new && !is_body)
                    .then(|| format!("{name} {} -> {}", attribute(old), attribute(new))),
            );
        }
    }
    for index in 0..before.inputs().len().max(after.inputs().len()) {
        let (old, new) = (before.input(index), after.input(index));
        if !old
            .zip(new)
            .map_or(old.is_none() && new.is_none(), |(old, new)| corresponds(matching, old, new))
        {
            let name = |graph: &Graph, value: Option<ValueId>| {
                value.map_or("none".into(), |value| format!("{:?}", graph[value].name))
            };
            details.push(format!("operand {index} {} -> {}", name(a, old), name(b, new)));
        }
    }
    let is_misplaced = |(index, new): (usize, &Option<ValueId>)| match (before.output(index), *new)
    {
        (Some(old), Some(new)) => before.outputs().len() > 1 && matching.of(new) != Some(old),
        (old, new) => old.is_some() != new.is_some(),
    };
    if before.outputs().len() != after.outputs().len()
        || after.outputs().iter().enumerate().any(is_misplaced)
    {
        let names = |graph: &Graph, node: &Node| {
            format!("{:?}", node.results().map(|value| &graph[value].name).collect_vec())
        };
        details.push(format!("results {} -> {}", names(a, before), names(b, after)));
    }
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
    details.iter_mut().take(1).for_each(|first| *first = format!("{}: {first}", after.op));
    details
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
