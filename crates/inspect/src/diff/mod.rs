//! How two models differ in structure and in weights.

mod nodes;

use std::fmt;

use graphlathe_check::measure::{Criterion, Deviation, Masks};
use graphlathe_ir::{Graph, Model, Name, ValueId, Weight};
use itertools::{EitherOrBoth, Itertools};
use rustc_hash::FxHashSet;

use crate::interface::{Entry, Interface};
use crate::matching::{Matching, through_copies};
use crate::stats::stored;
use crate::table::figure;
use crate::text::printable;
use nodes::{node_changes, nodes, operand_pairs, pair_nodes, ports_correspond, values};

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
                    let name = function.op.to_string();
                    if old.defaults != function.defaults {
                        let detail = format!("{:?} -> {:?}", old.defaults, function.defaults);
                        diff.push("changed", "function", &name, detail);
                    }
                    diff.graphs(&old.body, &function.body, Some(&name));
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
        let counterparts = pair_nodes(&matching);
        let mut weights = Vec::new();
        for node in nodes(b) {
            let Some(&old) = counterparts.get(&node) else {
                self.push("added", "node", b.label(node), b[node].op.to_string());
                continue;
            };
            match node_changes(&matching, old, node).as_slice() {
                [] => self.unchanged_nodes += 1,
                details => self.push("changed", "node", b.label(node), details.join("; ")),
            }
            if a[old].op.name() == b[node].op.name() {
                weights.extend(operand_pairs(&matching, old, node));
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
        for (old, new) in weights.unique() {
            self.weights(&matching, old, new);
        }
        let kept: FxHashSet<_> = counterparts.values().collect();
        for node in nodes(a).filter(|node| !kept.contains(node)) {
            self.push("removed", "node", a.label(node), a[node].op.to_string());
        }
    }

    fn weights(&mut self, matching: &Matching<'_>, old: ValueId, new: ValueId) {
        let Matching { a, b, .. } = *matching;
        let (Some(before), Some(after)) = (stored(a, old), stored(b, new)) else { return };
        // What a sparse weight stores is only its values, so its indices are compared here.
        let has_same_indices = match (&a[old].weight, &b[new].weight) {
            (Some(old @ Weight::Sparse(_)), Some(new)) => old == new,
            _ => true,
        };
        if before == after && has_same_indices {
            return;
        }
        let mut details = Vec::new();
        if before.ty() != after.ty() {
            details.push(format!("{} -> {}", before.ty(), after.ty()));
        }
        let mut deviation = None;
        if before.shape() == after.shape() {
            let exactly = Criterion::Elementwise { atol: 0.0, rtol: 0.0 };
            let measured =
                after.release_after(|| Deviation::between(&before, &after, exactly, Masks::Count));
            details.push(match (before.item(), after.item()) {
                (Some(before), Some(after)) if before != after => {
                    format!("{before:?} -> {after:?}")
                }
                _ => format!(
                    "{} of {} elements differ, by at most {}",
                    measured.differing(),
                    after.len(),
                    figure(measured.largest)
                ),
            });
            deviation = Some(measured);
        }
        self.changes.push(Change {
            change: "changed",
            part: "weight",
            name: b[new].name.clone(),
            detail: details.join("; "),
            abs_error: deviation.map(|deviation| deviation.largest),
            rel_error: deviation.as_ref().map(Deviation::relative),
        });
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
        if self.same {
            writeln!(f, "the same structure and weights, in {} nodes", self.unchanged_nodes)
        } else {
            writeln!(f, "nodes unchanged {}, {}", self.unchanged_nodes, counts.format(", "))
        }
    }
}
