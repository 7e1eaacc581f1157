//! How two models differ in structure and in weights.

use std::fmt;

use graphlathe_ir::{AttrValue, Graph, Model, Name, NodeId, Tensor, ValueId};
use itertools::{EitherOrBoth, Itertools};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::interface::{Entry, Interface};
use crate::matching::{Matching, is_copy, same_operator, through_copies};
use crate::sbs::{Criterion, Deviation};
use crate::stats::stored;
use crate::table::figure;
use crate::text::printable;

/// The differences from A to B. Names of inner values, the order of nodes and doc strings are none.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct Diff {
    /// Whether there is no change.
    pub same: bool,
    /// How many nodes the two share unchanged, their weights aside.
    pub unchanged_nodes: usize,
    /// The interface first, then nodes and weights in B's order, then what only A has.
    pub changes: Vec<Change>,
}

/// One difference.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Change {
    /// `added`, `removed` or `changed`.
    pub change: &'static str,
    /// `input`, `output`, `model`, `metadata`, `function`, `node` or `weight`.
    pub part: &'static str,
    /// The name of the part.
    pub name: Name,
    /// What it is, or how it changed.
    pub detail: String,
    /// For a weight of the same shape: the largest difference.
    pub abs_error: Option<f64>,
    /// And the relative L2 difference.
    pub rel_error: Option<f64>,
}

impl Diff {
    /// Types should have been inferred, for casts to be seen through.
    pub fn between(a: &Model, b: &Model) -> Diff {
        let mut diff = Diff::default();
        diff.interfaces(&Interface::of(a), &Interface::of(b));
        diff.graphs(&a.graph, &b.graph);
        for function in &b.functions {
            match a.function(&function.op) {
                Some(old) => {
                    let defaults =
                        [old, function].map(|function| format!("{:?}", function.defaults));
                    let changed =
                        (old.defaults != function.defaults).then(|| defaults.join(" -> "));
                    changed.into_iter().for_each(|detail| {
                        diff.push("changed", "function", &function.op.to_string(), detail)
                    });
                    diff.graphs(&old.body, &function.body);
                }
                None => diff.push("added", "function", &function.op.to_string(), String::new()),
            }
        }
        for function in a.functions.iter().filter(|function| b.function(&function.op).is_none()) {
            diff.push("removed", "function", &function.op.to_string(), String::new());
        }
        diff.same = diff.changes.is_empty();
        diff
    }

    fn push(&mut self, change: &'static str, part: &'static str, name: &str, detail: String) {
        self.changes.push(Change {
            change,
            part,
            name: name.into(),
            detail,
            abs_error: None,
            rel_error: None,
        });
    }

    /// Compares two lists of names with descriptions.
    fn lists(&mut self, part: &'static str, a: Vec<(String, String)>, b: Vec<(String, String)>) {
        let [a, b] = [a, b].map(|list| list.into_iter().sorted());
        for pair in a.merge_join_by(b, |a, b| a.0.cmp(&b.0)) {
            match pair {
                EitherOrBoth::Left((name, what)) => self.push("removed", part, &name, what),
                EitherOrBoth::Right((name, what)) => self.push("added", part, &name, what),
                EitherOrBoth::Both((name, old), (_, new)) if old != new => {
                    self.push("changed", part, &name, format!("{old} -> {new}"))
                }
                EitherOrBoth::Both(..) => {}
            }
        }
    }

    fn interfaces(&mut self, a: &Interface, b: &Interface) {
        let ports = |entries: &[Entry]| {
            let port = |(position, entry): (usize, &Entry)| {
                (entry.name.to_string(), format!("{} at position {position}", entry.ty))
            };
            entries.iter().enumerate().map(port).collect()
        };
        self.lists("input", ports(&a.inputs), ports(&b.inputs));
        self.lists("output", ports(&a.outputs), ports(&b.outputs));
        let versions = |of: &Interface| {
            vec![
                ("opsets".into(), of.opset_list()),
                ("IR version".into(), of.ir_version.to_string()),
            ]
        };
        self.lists("model", versions(a), versions(b));
        self.lists(
            "metadata",
            a.metadata.clone().into_iter().collect(),
            b.metadata.clone().into_iter().collect(),
        );
    }

    fn graphs(&mut self, a: &Graph, b: &Graph) {
        let mut matching = Matching::new(a, b);
        matching.guess_the_rest();
        let is_node = |graph: &Graph, node: NodeId| graph[node].constant().is_none();
        let (mut kept, mut compared) = (FxHashSet::default(), FxHashSet::default());
        let mut twins = FxHashMap::default();
        for node in b.walk().into_iter().filter(|&node| is_node(b, node)) {
            // A cast is matched with the value that it casts, but is not that value's node.
            let old = b[node].results().find_map(|value| matching.of(value));
            let old = old.and_then(|old| {
                a.producer(if is_copy(b, node) { old } else { through_copies(a, old) })
            });
            match old.filter(|&old| {
                is_copy(a, old) == is_copy(b, node) && is_node(a, old) && kept.insert(old)
            }) {
                Some(old) => drop(twins.insert(node, old)),
                None => self.push("added", "node", b.label(node), b[node].op.to_string()),
            }
            let Some(&old) = twins.get(&node) else { continue };
            match node_changes(&matching, old, node).as_slice() {
                [] => self.unchanged_nodes += 1,
                details => self.push("changed", "node", b.label(node), details.join("; ")),
            }
            if a[old].op.name() == b[node].op.name() {
                let operands = a[old]
                    .inputs()
                    .iter()
                    .zip(b[node].inputs())
                    .filter_map(|(old, new)| old.zip(*new));
                operands
                    .filter(|&pair| compared.insert(pair))
                    .for_each(|(old, new)| self.weights((a, old), (b, new)));
            }
        }
        let results = b.blocks().into_iter().filter_map(|block| {
            let Some(owner) = b[block].owner() else { return Some((Graph::MAIN, block)) };
            Some((
                a[*twins.get(&owner)?]
                    .blocks()
                    .nth(b[owner].blocks().position(|own| own == block)?)?,
                block,
            ))
        });
        for (old, new) in
            results.flat_map(|(old, new)| a[old].outputs().iter().zip(b[new].outputs()))
        {
            let (old, new) = (old.value(), new.value());
            if !corresponds(&matching, old, new) && !b.is_interface(new) {
                self.push(
                    "changed",
                    "output",
                    &b[new].name,
                    format!("a subgraph gives it in place of {:?}", a[old].name),
                );
            } else if compared.insert((old, new)) {
                self.weights((a, old), (b, new));
            }
        }
        for node in a.walk().into_iter().filter(|&node| is_node(a, node) && !kept.contains(&node)) {
            self.push("removed", "node", a.label(node), a[node].op.to_string());
        }
    }

    fn weights(&mut self, (a, old): (&Graph, ValueId), (b, new): (&Graph, ValueId)) {
        let (old, new) = (through_copies(a, old), through_copies(b, new));
        let Some((before, after)) = stored(a, old).zip(stored(b, new)) else { return };
        if before == after
            && a[old]
                .weight
                .as_ref()
                .zip(b[new].weight.as_ref())
                .is_none_or(|(old, new)| is_dense(old) || old == new)
        {
            return;
        }
        let exactly = Criterion::Elementwise { atol: 0.0, rtol: 0.0 };
        let deviation =
            (before.shape() == after.shape()).then(|| Deviation::between(&before, &after, exactly));
        after.release(0..after.len());
        let retyped =
            (before.ty() != after.ty()).then(|| format!("{} -> {}", before.ty(), after.ty()));
        let moved = deviation.map(|deviation| match (before.item(), after.item()) {
            (Some(before), Some(after)) => format!("{before:?} -> {after:?}"),
            _ => format!(
                "{} of {} elements differ, by at most {}",
                deviation.differing(),
                after.len(),
                figure(deviation.largest)
            ),
        });
        self.changes.push(Change {
            change: "changed",
            part: "weight",
            name: b[new].name.clone(),
            detail: retyped.into_iter().chain(moved).join("; "),
            abs_error: deviation.map(|deviation| deviation.largest),
            rel_error: deviation.as_ref().map(Deviation::relative),
        });
    }
}

fn is_dense(weight: &graphlathe_ir::Weight) -> bool {
    matches!(weight, graphlathe_ir::Weight::Dense(_))
}

/// Whether two operands are one quantity, or both weights.
fn corresponds(matching: &Matching<'_>, old: ValueId, new: ValueId) -> bool {
    let (a, b) = (matching.a, matching.b);
    let is_weight =
        |graph: &Graph, value: ValueId| stored(graph, through_copies(graph, value)).is_some();
    (is_weight(a, old) && is_weight(b, new))
        || matching.of(new).is_some_and(|same| through_copies(a, same) == through_copies(a, old))
}

fn node_changes(matching: &Matching<'_>, old: NodeId, new: NodeId) -> Vec<String> {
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

impl fmt::Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Change { change, part, name, detail, .. } in &self.changes {
            let sign = match *change {
                "added" => '+',
                "removed" => '-',
                _ => '~',
            };
            writeln!(f, "{sign} {part:<8} {name:?}  {}", printable(detail))?;
        }
        let counts = self.changes.iter().map(|change| (change.part, change.change)).counts();
        let counts = counts
            .into_iter()
            .sorted()
            .map(|((part, change), count)| format!("{part}s {change} {count}"));
        match self.same {
            true => {
                writeln!(f, "the same structure and weights, in {} nodes", self.unchanged_nodes)
            }
            false => {
                writeln!(f, "nodes unchanged {}, {}", self.unchanged_nodes, counts.format(", "))
            }
        }
    }
}
