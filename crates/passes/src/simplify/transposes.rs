//! Transposes and reshapes among elementwise operators, Concat and Pad, arranged by equality saturation.
//!
//! Whether a transpose should move up or down depends on what it will meet, and some must first be
//! doubled before they cancel, so no order of one-way rules finds the best place. A region is a
//! small tree: a value that is shared is a leaf, which makes the cost of a term that of the graph.

use egg::{CostFunction, EGraph, Extractor, Id, Language, RecExpr};
use graphlathe_ir::{Dim, Graph, NodeId, Op, Operand, ValueId, attrs, op};
use graphlathe_rewrite::matchers::reshapes::{regrouped, reshape_to, with_rank};
use graphlathe_rewrite::matchers::transposes::{compose, permutation};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, Trade, ensure, matches};
use itertools::Itertools;
use smallvec::{SmallVec, smallvec};

pub const RULE: Rule = Rule { name: "move-transposes", roots: &[], rewrite };

const MAX_REGION: usize = 24;
const MAX_JOINED: usize = 8;
const MAX_ROUNDS: usize = 12;
const MAX_TERMS: usize = 2000;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Head {
    Leaf(ValueId),
    Transpose(Vec<i64>),
    Reshape(Vec<Dim>),
    /// This elementwise node, on other values in place of its operands that are not scalars.
    Map(NodeId),
    /// Along this axis.
    Concat(i64),
    /// This node, with these amounts before and after each axis.
    Pad(NodeId, Vec<(i64, i64)>),
}

impl Head {
    fn is_move(&self) -> bool {
        matches!(self, Head::Transpose(_) | Head::Reshape(_))
    }

    /// How many of its operands are terms.
    fn arity(&self) -> usize {
        if matches!(self, Head::Map(_) | Head::Concat(_)) { usize::MAX } else { 1 }
    }

    /// What does the same to operands that have been transposed by `order`.
    fn transposed(&self, order: &[i64]) -> Option<Head> {
        match self {
            Head::Map(_) => Some(self.clone()),
            Head::Concat(axis) => {
                Some(Head::Concat(order.iter().position(|other| other == axis)? as i64))
            }
            Head::Pad(node, pads) => {
                let moved = order.iter().map(|&axis| pads.get(axis as usize).copied());
                Some(Head::Pad(*node, moved.collect::<Option<_>>()?))
            }
            Head::Leaf(_) | Head::Transpose(_) | Head::Reshape(_) => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Term {
    head: Head,
    children: SmallVec<[Id; 2]>,
}

impl Language for Term {
    type Discriminant = Head;

    fn discriminant(&self) -> Head {
        self.head.clone()
    }

    fn matches(&self, other: &Term) -> bool {
        self.head == other.head
    }

    fn children(&self) -> &[Id] {
        &self.children
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.children
    }
}

fn unary(head: Head, child: Id) -> Term {
    Term { head, children: smallvec![child] }
}

/// The positions and values of the operands whose layout matters.
fn tensor_operands(graph: &Graph, node: NodeId) -> impl Iterator<Item = (usize, ValueId)> {
    // Runtimes take a vector of one element as a limit of Clip, but no higher rank.
    let limits_from = if graph[node].kind() == Op::Clip { 1 } else { usize::MAX };
    graph[node]
        .inputs()
        .iter()
        .enumerate()
        .filter_map(|(index, value)| Some((index, (*value)?)))
        .filter(move |&(index, value)| index < limits_from && graph[value].ty.rank() != Some(0))
}

fn head(graph: &Graph, node: NodeId) -> Option<Head> {
    let result = graph[node].output(0).filter(|_| graph[node].outputs().len() == 1)?;
    let shape = graph[result].ty.shape().filter(|shape| !shape.is_empty())?;
    if let Some(order) = permutation(graph, node) {
        return Some(Head::Transpose(order));
    }
    if let Some(x) = regrouped(graph, node) {
        return (graph[x].ty.rank() > Some(0)).then(|| Head::Reshape(shape.to_vec()));
    }
    let aligned = |(_, value): (usize, ValueId)| {
        graph[value].ty.rank() == Some(shape.len()) || graph.constant(value).is_some()
    };
    match graph[node].kind() {
        Op::Concat if graph[node].inputs().len() <= MAX_JOINED && shape.len() > 1 => {
            Some(Head::Concat(graph.axis(result, graph[node].int("axis")?).ok()?))
        }
        Op::Pad => Some(Head::Pad(node, pads_by_axis(graph, node, shape.len())?)),
        op if op.is_elementwise() && tensor_operands(graph, node).all(aligned) => {
            Some(Head::Map(node))
        }
        _ => None,
    }
}

fn pads_by_axis(graph: &Graph, node: NodeId, rank: usize) -> Option<Vec<(i64, i64)>> {
    let pads = graph.constant_ints(node, 1).ok()??;
    let axes = graph.constant_ints(node, 3).ok()?.unwrap_or_else(|| (0..rank as i64).collect());
    let (before, after) = pads.split_at_checked(axes.len())?;
    let mut by_axis = vec![(0, 0); rank];
    for (axis, &before, &after) in itertools::izip!(axes, before, after) {
        *by_axis.get_mut(axis.rem_euclid(rank as i64) as usize)? = (before, after);
    }
    Some(by_axis)
}

/// The node that reads `value` as part of the same region.
fn parent(graph: &Graph, value: ValueId) -> Option<NodeId> {
    let user =
        graph.only_consumer(value).filter(|&user| graph[user].block() == graph[value].block())?;
    (head(graph, user)?.arity() > 1 || graph[user].input(0) == Some(value)).then_some(user)
}

struct Region<'a> {
    graph: &'a Graph,
    terms: EGraph<Term, ()>,
    nodes: Vec<NodeId>,
    /// The region as it stands.
    given: RecExpr<Term>,
}

impl Region<'_> {
    fn add(&mut self, value: ValueId, is_root: bool) -> Id {
        let graph = self.graph;
        let inside = graph.producer(value).filter(|_| {
            is_root || (self.nodes.len() < MAX_REGION && parent(graph, value).is_some())
        });
        let Some((node, head)) = inside.and_then(|node| Some((node, head(graph, node)?))) else {
            return self.given.add(Term { head: Head::Leaf(value), children: smallvec![] });
        };
        self.nodes.push(node);
        let children = tensor_operands(graph, node)
            .take(head.arity())
            .map(|(_, operand)| self.add(operand, false))
            .collect();
        self.given.add(Term { head, children })
    }

    /// The terms that equal `term` by one step.
    fn equals(&mut self, term: &Term) -> Vec<Id> {
        let below = |terms: &EGraph<Term, ()>, child: Id| terms[child].nodes.clone();
        let mut found = Vec::new();
        match &term.head {
            Head::Leaf(_) => {}
            Head::Transpose(order) if order.is_sorted() => found.push(term.children[0]),
            outer @ (Head::Transpose(_) | Head::Reshape(_)) => {
                for inner in below(&self.terms, term.children[0]) {
                    match (outer, &inner.head) {
                        (Head::Transpose(second), Head::Transpose(first)) => {
                            found.push(self.terms.add(unary(
                                Head::Transpose(compose(first, second)),
                                inner.children[0],
                            )));
                        }
                        (Head::Reshape(_), Head::Reshape(_)) => {
                            found.push(self.terms.add(unary(outer.clone(), inner.children[0])))
                        }
                        (Head::Reshape(shape), Head::Leaf(value))
                            if self.graph[*value].ty.shape() == Some(shape) =>
                        {
                            found.push(term.children[0])
                        }
                        (Head::Transpose(order), head) => {
                            let moved = head.transposed(order);
                            found.extend(
                                moved.map(|head| self.on_moved(head, outer, &inner.children)),
                            );
                        }
                        // A reshape would change how several operands broadcast.
                        (Head::Reshape(_), Head::Map(_)) if inner.children.len() == 1 => {
                            found.push(self.on_moved(inner.head, outer, &inner.children));
                        }
                        _ => {}
                    }
                }
            }
            // Out of one operand, at the price of the opposite transpose on the others.
            Head::Map(_) | Head::Concat(_) | Head::Pad(..) => {
                let inner = term.children.iter().flat_map(|&child| below(&self.terms, child));
                let orders = inner.filter_map(|inner| {
                    if let Head::Transpose(order) = inner.head { Some(order) } else { None }
                });
                for order in orders.unique().collect_vec() {
                    let axes = 0..order.len() as i64;
                    let inverse = axes.sorted_by_key(|&axis| order[axis as usize]).collect_vec();
                    let Some(head) = term.head.transposed(&inverse) else { continue };
                    let moved = self.on_moved(head, &Head::Transpose(inverse), &term.children);
                    found.push(self.terms.add(unary(Head::Transpose(order), moved)));
                }
            }
        }
        found
    }

    /// Adds `head` on `operands`, each of which is moved first.
    fn on_moved(&mut self, head: Head, movement: &Head, operands: &[Id]) -> Id {
        let moved =
            operands.iter().map(|&operand| self.terms.add(unary(movement.clone(), operand)));
        let children = moved.collect();
        self.terms.add(Term { head, children })
    }

    fn saturate(&mut self) {
        for _ in 0..MAX_ROUNDS {
            self.terms.rebuild();
            let all = self
                .terms
                .classes()
                .flat_map(|class| class.nodes.iter().map(|term| (class.id, term.clone())))
                .sorted()
                .collect_vec();
            let mut changed = false;
            for (class, term) in all {
                if self.terms.total_size() < MAX_TERMS {
                    changed |= self
                        .equals(&term)
                        .into_iter()
                        .fold(false, |changed, equal| self.terms.union(class, equal) | changed);
                }
            }
            if !changed {
                break;
            }
        }
        self.terms.rebuild();
    }
}

/// Moves of data at run time first, then terms of any kind. Moving a constant is folded away.
struct Moves<'a>(&'a Graph);

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
struct Cost {
    moves: usize,
    terms: usize,
    folds: bool,
}

impl CostFunction<Term> for Moves<'_> {
    type Cost = Cost;

    fn cost<C: FnMut(Id) -> Cost>(&mut self, term: &Term, costs: C) -> Cost {
        let small = |value: ValueId| {
            self.0.constant(value).is_some_and(|tensor| tensor.byte_len() <= Trade::MAX_GROWTH)
        };
        let below: SmallVec<[Cost; 2]> = term.children.iter().copied().map(costs).collect();
        let folds = if let Head::Leaf(value) = term.head {
            small(value)
        } else {
            below.iter().all(|cost| cost.folds)
        };
        let moves = usize::from(!folds && term.head.is_move());
        below.iter().fold(Cost { moves, terms: 1, folds }, |sum, cost| Cost {
            moves: sum.moves + cost.moves,
            terms: sum.terms + cost.terms,
            folds,
        })
    }
}

fn rewrite(patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
    let result = patch.result(root)?;
    matches(
        head(patch, root).is_some()
            && parent(patch, result).is_none()
            && has_two_moves(patch, root),
    )?;
    let mut region = Region {
        graph: patch,
        terms: EGraph::default(),
        nodes: Vec::new(),
        given: RecExpr::default(),
    };
    region.add(result, true);
    let (top, given) = (region.terms.add_expr(&region.given), Moves(patch).cost_rec(&region.given));
    region.saturate();
    let (cost, best) = Extractor::new(&region.terms, Moves(patch)).find_best(top);
    ensure(cost.moves < given.moves, "no arrangement has fewer transposes and reshapes")?;
    region.nodes.into_iter().for_each(|node| patch.absorb(node));
    let built = build(patch, &best)?;
    patch.finish(built)
}

/// A cheap look before the search: one move alone cannot cancel.
fn has_two_moves(graph: &Graph, root: NodeId) -> bool {
    let (mut pending, mut moves) = (vec![root], 0);
    for _ in 0..MAX_REGION {
        let Some(node) = pending.pop() else { break };
        moves +=
            usize::from(graph[node].kind() == Op::Transpose || regrouped(graph, node).is_some());
        let inside = graph[node]
            .operands()
            .filter(|&value| parent(graph, value) == Some(node))
            .filter_map(|value| graph.producer(value));
        pending.extend(inside.filter(|&inner| head(graph, inner).is_some()));
    }
    moves >= 2
}

fn build(patch: &mut Patch<'_>, terms: &RecExpr<Term>) -> Rewrite<ValueId> {
    let mut values: Vec<ValueId> = Vec::new();
    for Term { head, children } in terms.as_ref() {
        let operands = children.iter().map(|&child| values[usize::from(child)]).collect_vec();
        values.push(match head {
            Head::Leaf(value) => *value,
            Head::Reshape(shape) => reshape_to(patch, operands[0], shape)?,
            Head::Transpose(order) => {
                // A constant may lack leading axes.
                let aligned = with_rank(patch, operands[0], order.len() as i64)?;
                op!(patch, Transpose(aligned; perm = order.clone()))
            }
            Head::Concat(axis) => patch.emit(
                Op::Concat,
                operands.into_iter().map(Operand::from).collect(),
                attrs![axis = *axis],
            ),
            Head::Pad(node, pads) => {
                let (before, after): (Vec<i64>, Vec<i64>) = pads.iter().copied().unzip();
                let inputs = vec![
                    operands[0].into(),
                    [before, after].concat().into(),
                    patch[*node].input(2).into(),
                ];
                patch.emit(Op::Pad, inputs, patch[*node].attributes().to_vec())
            }
            Head::Map(node) => {
                let inputs = tensor_operands(patch, *node)
                    .map(|(index, _)| index)
                    .zip(operands)
                    .collect_vec();
                patch.emit_like(*node, &inputs, Vec::new())
            }
        });
    }
    values.pop().or_no_match()
}
