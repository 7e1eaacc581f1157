//! How two models differ in structure and in weights.

mod nodes;

use std::fmt;

use graphlathe_ir::{Graph, Model, Name, ValueId, Weight};
use itertools::{EitherOrBoth, Itertools};
use rustc_hash::FxHashSet;

use crate::interface::{Entry, Interface};
use crate::matching::{Matching, through_copies};
use crate::sbs::{Criterion, Deviation, Masks};
use crate::stats::stored;
use crate::table::figure;
use crate::text::printable;
use nodes::{bodies, node_changes, nodes, ports_correspond, twins, values};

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
        diff.graphs(&a.graph, &b.graph, None);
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
                    diff.graphs(&old.body, &function.body, Some(&function.op.to_string()));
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

    /// The ports of the main graph go by name, and are left to the caller; those of a function go by position.
    fn graphs(&mut self, a: &Graph, b: &Graph, function: Option<&str>) {
        let mut matching = Matching::new(a, b);
        matching.guess_the_rest();
        let twins = twins(&matching);
        let mut weights = Vec::new();
        for node in nodes(b) {
            let Some(&old) = twins.get(&node) else {
                self.push("added", "node", b.label(node), b[node].op.to_string());
                continue;
            };
            match node_changes(&matching, old, node).as_slice() {
                [] => self.unchanged_nodes += 1,
                details => self.push("changed", "node", b.label(node), details.join("; ")),
            }
            if a[old].op.name() == b[node].op.name() {
                weights.extend(
                    a[old]
                        .inputs()
                        .iter()
                        .zip(b[node].inputs())
                        .filter_map(|(old, new)| old.zip(*new)),
                );
                weights.extend(bodies(&a[old], &b[node]).flat_map(|(_, old, new)| {
                    values(a[old].outputs()).zip(values(b[new].outputs()))
                }));
            }
        }
        if let Some(name) = function {
            weights.extend(values(a.outputs()).zip(values(b.outputs())));
            if !ports_correspond(&matching, Graph::MAIN, Graph::MAIN) {
                self.push("changed", "function", name, "its inputs or outputs differ".into());
            }
        } else {
            for (old, new) in values(b.inputs())
                .chain(values(b.outputs()))
                .filter_map(|new| Some((matching.of(new)?, new)))
            {
                weights.push((old, new));
                if stored(a, old).is_some() != stored(b, new).is_some() {
                    self.push(
                        "changed",
                        "weight",
                        &b[new].name,
                        "only one of the two has a constant here".into(),
                    );
                }
            }
        }
        let weights =
            weights.into_iter().map(|(old, new)| (through_copies(a, old), through_copies(b, new)));
        weights.unique().for_each(|(old, new)| self.weights((a, old), (b, new)));
        let kept: FxHashSet<_> = twins.values().collect();
        for node in nodes(a).filter(|node| !kept.contains(node)) {
            self.push("removed", "node", a.label(node), a[node].op.to_string());
        }
    }

    fn weights(&mut self, (a, old): (&Graph, ValueId), (b, new): (&Graph, ValueId)) {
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
        let deviation = (before.shape() == after.shape())
            .then(|| Deviation::between(&before, &after, exactly, Masks::Count));
        after.release(0..after.len());
        let retyped =
            (before.ty() != after.ty()).then(|| format!("{} -> {}", before.ty(), after.ty()));
        let moved = deviation.map(|deviation| match (before.item(), after.item()) {
            (Some(before), Some(after)) if before != after => format!("{before:?} -> {after:?}"),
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

fn is_dense(weight: &Weight) -> bool {
    matches!(weight, Weight::Dense(_))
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
