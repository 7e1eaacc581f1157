//! The rewrite engine. A rule matches, checks and builds a [`Patch`]; the engine applies it or
//! takes it back. One worklist drives all rules, so time is linear in the graph.

use std::borrow::Cow;
use std::collections::VecDeque;

use graphlathe_ir::{Graph, NodeId, NodeTable, Op};
use rustc_hash::FxHashMap;

use crate::context::Context;
use crate::decline::{Declined, Rewrite};
use crate::edit::Edit;
use crate::growth::Growth;
use crate::legality::Legality;
use crate::patch::Patch;
use crate::visibility::Visibility;

/// Rules that go on for longer than this are going round in circles.
const MAX_REWRITES_PER_NODE: usize = 200;

/// One rewrite, on canonical nodes.
#[derive(Clone, Copy)]
pub struct Rule {
    /// As reports and traces show it, and as it is skipped.
    pub name: &'static str,
    /// The operators at which it is tried; empty for all. [`Op::Other`] stands for those of
    /// registered dialects.
    pub roots: &'static [Op],
    /// Matches at the given node and builds the replacement. If it declines, what it built is taken
    /// back.
    pub rewrite: fn(&mut Patch<'_>, NodeId) -> Rewrite,
}

/// What the engine does with a rewrite that a rule offers.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// It is made, unless a limit on the number of rewrites has been reached.
    Optional,
    /// It is always made.
    Essential,
    /// It is counted, but not made.
    Count,
}

/// For each node that a rule matched but declined: the rule and its reason.
pub type Declines = FxHashMap<NodeId, (&'static str, Cow<'static, str>)>;

/// Applies `rules` until none matches. At each node the first that accepts is taken.
pub fn apply(graph: &mut Graph, context: &mut Context<'_>, rules: &[Rule], need: Need) -> Declines {
    let mut work = Worklist::default();
    for node in graph.walk() {
        work.push(node);
    }
    let mut allowance = MAX_REWRITES_PER_NODE * (work.queue.len() + 100);
    let mut by_root = FxHashMap::<Op, Vec<&Rule>>::default();
    let mut declines = Declines::default();
    let mut visibility = Visibility::default();
    context.growth.recount();
    while let Some(node) = work.pop() {
        if need == Need::Optional && context.rewrites_left == Some(0) {
            break;
        }
        let is_canonical = graph[node].op.schema().is_some_and(|schema| schema.is_newest());
        if graph[node].is_removed() || !is_canonical {
            continue;
        }
        let root = graph[node].kind();
        let candidates = by_root.entry(root).or_insert_with(|| rules_at(root, rules));
        let accepted = first_accepted(graph, context, &visibility, candidates, node, &mut declines);
        let Some((rule, edit)) = accepted else { continue };

        allowance -= 1;
        if allowance == 0 {
            edit.undo(graph);
            context.note(format!(
                "rewriting was stopped at the rule {rule}, since rules seem to undo each other"
            ));
            break;
        }
        if need == Need::Optional {
            context.permit(rule, || graph.describe(node));
        } else {
            context.count(rule, 1);
        }
        if need == Need::Count {
            edit.undo(graph);
            continue;
        }
        for &new in &edit.added.nodes {
            context.legality.admit(graph, new);
        }
        visibility.update(graph, &edit);
        context.growth.spend(edit.trade, edit.replacements[0].0);
        edit.commit(graph, rule, &mut |node| work.push(node));
    }
    declines
}

fn rules_at(root: Op, rules: &[Rule]) -> Vec<&Rule> {
    rules.iter().filter(|rule| rule.roots.is_empty() || rule.roots.contains(&root)).collect()
}

/// The first rule whose patch passes all checks, and that patch.
fn first_accepted(
    graph: &mut Graph,
    context: &mut Context<'_>,
    visibility: &Visibility,
    rules: &[&Rule],
    node: NodeId,
    declines: &mut Declines,
) -> Option<(&'static str, Edit)> {
    for rule in rules {
        let mut patch = Patch::new(graph, &context.legality, visibility, &mut context.growth, node);
        let outcome = (rule.rewrite)(&mut patch, node);
        match patch.conclude(outcome) {
            Ok(edit) => return Some((rule.name, edit)),
            Err(Declined::Because(reason)) => drop(declines.insert(node, (rule.name, reason))),
            Err(Declined::NoMatch) => {}
        }
    }
    None
}

/// Tries one essential rewrite at one node, which need not be canonical. Says whether it was made.
pub fn once(
    graph: &mut Graph,
    legality: &Legality,
    node: NodeId,
    name: &str,
    rewrite: impl FnOnce(&mut Patch<'_>, NodeId) -> Rewrite,
) -> bool {
    let visibility = Visibility::default();
    let mut growth = Growth::default();
    let mut patch = Patch::new(graph, legality, &visibility, &mut growth, node);
    let outcome = rewrite(&mut patch, node);
    let Ok(edit) = patch.conclude(outcome) else { return false };
    edit.commit(graph, name, &mut drop);
    true
}

/// The nodes at which rules are still to be tried, each at most once.
#[derive(Default)]
struct Worklist {
    queue: VecDeque<NodeId>,
    is_queued: NodeTable<bool>,
}

impl Worklist {
    fn push(&mut self, node: NodeId) {
        if self.is_queued.insert(node) {
            self.queue.push_back(node);
        }
    }

    fn pop(&mut self) -> Option<NodeId> {
        let node = self.queue.pop_front()?;
        self.is_queued[node] = false;
        Some(node)
    }
}
