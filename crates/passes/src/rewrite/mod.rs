//! The rewrite engine. A rule matches, checks and builds a [`Patch`]; the engine applies it or
//! takes it back. One worklist drives all rules, so time is linear in the graph.

mod commit;
pub(crate) mod growth;
mod matching;
mod patch;
mod visibility;

use std::borrow::Cow;
use std::collections::VecDeque;

use graphlathe_ir::{Graph, Model, NodeId};
use rustc_hash::FxHashMap;

use crate::manager::Pass;
use crate::{Context, Error, Target};
pub(crate) use commit::Edit;
pub use matching::Matching;
pub use patch::{Operand, Patch};
use visibility::Visibility;
pub use visibility::Visible;
pub(crate) use visibility::is_short;

/// Rules that go on for longer than this are going round in circles.
const MAX_REWRITES_PER_NODE: usize = 200;

/// One rewrite, on canonical nodes.
#[derive(Clone, Copy)]
pub struct Rule {
    /// As reports and traces show it, and as `--skip` takes it.
    pub name: &'static str,
    /// The operators at which it is tried, as [`Op`](graphlathe_ir::Op) displays them; empty for all.
    pub roots: &'static [&'static str],
    /// Matches at the given node and builds the replacement. If it declines, what it built is taken
    /// back.
    pub rewrite: fn(&mut Patch<'_>, NodeId) -> Rewrite,
}

/// Why a rule leaves a node alone.
#[derive(Clone, Debug)]
pub enum Declined {
    /// The node is not what the rule is about.
    NoMatch,
    /// It is, but a precondition fails or cannot be proved.
    Because(Cow<'static, str>),
}

/// The outcome of a rule, or of one of its steps.
pub type Rewrite<T = ()> = Result<T, Declined>;

/// Declines unless `condition` holds.
pub fn ensure(condition: bool, reason: &'static str) -> Rewrite {
    condition.then_some(()).or_decline(reason)
}

/// Ends a match unless `condition` holds.
pub fn matches(condition: bool) -> Rewrite {
    condition.then_some(()).or_no_match()
}

/// Lets a rule end with `?` on an `Option`.
pub trait OrDecline<T> {
    /// `None` is a failed precondition, and a trace shows `reason`.
    fn or_decline(self, reason: &'static str) -> Rewrite<T>;
    /// `None` means that the rule is not about this node, and no trace shows it.
    fn or_no_match(self) -> Rewrite<T>;
}

impl<T> OrDecline<T> for Option<T> {
    fn or_decline(self, reason: &'static str) -> Rewrite<T> {
        self.ok_or(Declined::Because(reason.into()))
    }

    fn or_no_match(self) -> Rewrite<T> {
        self.ok_or(Declined::NoMatch)
    }
}

/// A pass that consists of optional rules.
pub struct Rules(pub Vec<Rule>);

impl Pass for Rules {
    fn run(&self, model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
        let rules: Vec<_> =
            self.0.iter().filter(|rule| !context.skips(rule.name)).copied().collect();
        let declined = apply(&mut model.graph, context, &rules, Need::Optional);
        if context.trace {
            let graph = &model.graph;
            let standing =
                graph.walk().into_iter().filter_map(|node| Some((node, declined.get(&node)?)));
            // What these rules declined in an earlier round is out of date.
            context.findings.trace.retain(|line| {
                !self.0.iter().any(|rule| line.starts_with(&format!("{} declined ", rule.name)))
            });
            context.findings.trace.extend(standing.map(|(node, (rule, reason))| {
                format!("{rule} declined {}: {reason}", graph.describe(node))
            }));
        }
        Ok(())
    }
}

/// Whether a limit on the number of rewrites applies.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Need {
    Optional,
    Essential,
    /// Rewrites are counted, but not made.
    Count,
}

/// For each node that a rule matched but declined: the rule and its reason.
pub(crate) type Declines = FxHashMap<NodeId, (&'static str, Cow<'static, str>)>;

/// Applies `rules` until none matches.
pub(crate) fn apply(
    graph: &mut Graph,
    context: &mut Context<'_>,
    rules: &[Rule],
    need: Need,
) -> Declines {
    let mut work = Worklist::default();
    graph.walk().into_iter().for_each(|node| work.push(node));
    let mut by_operator = FxHashMap::<_, Vec<&Rule>>::default();
    let mut declines = Declines::default();
    let mut allowance = MAX_REWRITES_PER_NODE * (work.queue.len() + 100);
    let mut visibility = Visibility::default();
    context.growth.recount();
    while let Some(node) = work.pop() {
        let op = &graph[node].op;
        let canonical = op.schema().is_some_and(|schema| schema.is_newest());
        if graph[node].is_removed()
            || !canonical
            || (need == Need::Optional && context.rewrites_left == Some(0))
        {
            continue;
        }
        let candidates = by_operator.entry(op.clone()).or_insert_with(|| {
            let name = op.to_string();
            rules
                .iter()
                .filter(|rule| rule.roots.is_empty() || rule.roots.contains(&name.as_str()))
                .collect()
        });
        for rule in candidates.iter() {
            let mut patch =
                Patch::new(graph, &context.target, &visibility, &mut context.growth, node);
            match (rule.rewrite)(&mut patch, node).and_then(|()| patch.check()) {
                Ok(()) => {
                    let edit = patch.into_edit();
                    allowance -= 1;
                    if allowance == 0 {
                        edit.undo(graph);
                        context.note(format!("rewriting was stopped at the rule {}, since rules seem to undo each other", rule.name));
                        return declines;
                    }
                    match need {
                        Need::Optional => drop(context.permit(rule.name, || graph.describe(node))),
                        Need::Essential | Need::Count => context.count(rule.name, 1),
                    }
                    if need == Need::Count {
                        edit.undo(graph);
                        break;
                    }
                    edit.nodes.iter().for_each(|&new| context.target.admit(graph, new));
                    visibility.update(graph, &edit);
                    context.growth.spend(edit.trade, edit.replacements[0].0);
                    edit.commit(graph, rule.name, &mut |node| work.push(node));
                    break;
                }
                Err(declined) => {
                    patch.into_edit().undo(graph);
                    if let Declined::Because(reason) = declined {
                        declines.insert(node, (rule.name, reason));
                    }
                }
            }
        }
    }
    declines
}

/// Tries one essential rewrite at one node, which need not be canonical.
pub(crate) fn once(
    graph: &mut Graph,
    target: &Target,
    node: NodeId,
    name: &str,
    rewrite: impl FnOnce(&mut Patch<'_>, NodeId) -> Rewrite,
) -> bool {
    let (visibility, mut growth) = Default::default();
    let mut patch = Patch::new(graph, target, &visibility, &mut growth, node);
    let accepted = rewrite(&mut patch, node).and_then(|()| patch.check()).is_ok();
    let edit = patch.into_edit();
    if accepted {
        edit.commit(graph, name, &mut drop)
    } else {
        edit.undo(graph)
    }
    accepted
}

#[derive(Default)]
struct Worklist {
    queue: VecDeque<NodeId>,
    queued: Vec<bool>,
}

impl Worklist {
    fn push(&mut self, node: NodeId) {
        self.queued.resize(self.queued.len().max(node.index() + 1), false);
        if !std::mem::replace(&mut self.queued[node.index()], true) {
            self.queue.push_back(node);
        }
    }

    fn pop(&mut self) -> Option<NodeId> {
        self.queue.pop_front().inspect(|node| self.queued[node.index()] = false)
    }
}
