//! Finds the arrangement of a region that has the fewest transposes and reshapes.

use egg::{CostFunction, EGraph, Extractor, Id, RecExpr};
use graphlathe_ir::Graph;
use graphlathe_rewrite::Trade;
use graphlathe_rewrite::matchers::transposes::compose;
use itertools::Itertools;

use super::term::{Head, Term};

const MAX_ROUNDS: usize = 12;
const MAX_TERMS: usize = 2000;

/// The cheapest expression that equals `given`, if that has fewer moves.
pub fn with_fewer_moves(graph: &Graph, given: &RecExpr<Term>) -> Option<RecExpr<Term>> {
    let mut search = Search { graph, terms: EGraph::default() };
    let root = search.terms.add_expr(given);
    search.saturate();
    let (cost, best) = Extractor::new(&search.terms, Moves(graph)).find_best(root);
    if cost.moves < Moves(graph).cost_rec(given).moves { Some(best) } else { None }
}

struct Search<'a> {
    graph: &'a Graph,
    terms: EGraph<Term, ()>,
}

impl Search<'_> {
    fn saturate(&mut self) {
        for _ in 0..MAX_ROUNDS {
            self.terms.rebuild();
            if !self.round() {
                break;
            }
        }
        self.terms.rebuild();
    }

    /// Rewrites each term once, and says whether that showed anything new to be equal.
    fn round(&mut self) -> bool {
        let mut all = Vec::new();
        for class in self.terms.classes() {
            all.extend(class.nodes.iter().map(|term| (class.id, term.clone())));
        }
        // The result must not depend on the order of a hash map.
        all.sort();
        let mut changed = false;
        for (class, term) in all {
            if self.terms.total_size() >= MAX_TERMS {
                break;
            }
            for equal in self.rewrites_of(&term) {
                changed |= self.terms.union(class, equal);
            }
        }
        changed
    }

    /// Adds the terms that equal `term` by one step.
    fn rewrites_of(&mut self, term: &Term) -> Vec<Id> {
        match &term.head {
            Head::Leaf(_) => Vec::new(),
            Head::Transpose(order) if order.is_sorted() => vec![term.children[0]],
            Head::Transpose(_) | Head::Reshape(_) => {
                let child = term.children[0];
                let operands = self.terms[child].nodes.clone().into_iter();
                operands.filter_map(|inner| self.push_in(&term.head, child, inner)).collect()
            }
            Head::Elementwise(_) | Head::Concat(_) | Head::Pad(..) => {
                let orders = self.transposes_among(&term.children);
                orders.into_iter().filter_map(|order| self.pull_out(term, order)).collect()
            }
        }
    }

    /// Merges the move `outer` with `inner`, a term of its operand `class`, or applies it to the
    /// operands of `inner` instead.
    fn push_in(&mut self, outer: &Head, class: Id, inner: Term) -> Option<Id> {
        Some(match (outer, &inner.head) {
            (Head::Transpose(second), Head::Transpose(first)) => {
                let both = Head::Transpose(compose(first, second));
                self.terms.add(Term::unary(both, inner.children[0]))
            }
            (Head::Transpose(order), head) => {
                self.add_on_moved(head.transposed(order)?, outer, &inner.children)
            }
            (Head::Reshape(_), Head::Reshape(_)) => {
                self.terms.add(Term::unary(outer.clone(), inner.children[0]))
            }
            (Head::Reshape(shape), Head::Leaf(x)) if self.graph[*x].ty.shape() == Some(shape) => {
                class
            }
            // A reshape would change how several operands broadcast.
            (Head::Reshape(_), Head::Elementwise(_)) if inner.children.len() == 1 => {
                self.add_on_moved(inner.head, outer, &inner.children)
            }
            _ => return None,
        })
    }

    /// Applies the transpose `order` after `term`, and its inverse to each operand. On an operand
    /// that is itself transposed by `order`, the two then cancel.
    fn pull_out(&mut self, term: &Term, order: Vec<i64>) -> Option<Id> {
        let axes = 0..order.len() as i64;
        let inverse = axes.sorted_by_key(|&axis| order[axis as usize]).collect_vec();
        let head = term.head.transposed(&inverse)?;
        let moved = self.add_on_moved(head, &Head::Transpose(inverse), &term.children);
        Some(self.terms.add(Term::unary(Head::Transpose(order), moved)))
    }

    /// The distinct orders of the transposes in these classes.
    fn transposes_among(&self, classes: &[Id]) -> Vec<Vec<i64>> {
        let terms = classes.iter().flat_map(|&class| &self.terms[class].nodes);
        let orders = terms.filter_map(|term| match &term.head {
            Head::Transpose(order) => Some(order),
            _ => None,
        });
        orders.unique().cloned().collect()
    }

    /// Adds `head` on `operands`, each of which is moved first.
    fn add_on_moved(&mut self, head: Head, movement: &Head, operands: &[Id]) -> Id {
        let moved =
            operands.iter().map(|&operand| self.terms.add(Term::unary(movement.clone(), operand)));
        let children = moved.collect();
        self.terms.add(Term { head, children })
    }
}

/// Costs compare by their fields, in order.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
struct Cost {
    /// The transposes and reshapes that remain at run time.
    moves: usize,
    terms: usize,
    /// Whether constant folding will compute the whole term, with any moves in it.
    folds: bool,
}

struct Moves<'a>(&'a Graph);

impl CostFunction<Term> for Moves<'_> {
    type Cost = Cost;

    fn cost<C: FnMut(Id) -> Cost>(&mut self, term: &Term, mut cost_of: C) -> Cost {
        let mut cost = Cost { moves: 0, terms: 1, folds: true };
        if let Head::Leaf(value) = term.head {
            let constant = self.0.constant(value);
            cost.folds = constant.is_some_and(|tensor| tensor.byte_len() <= Trade::MAX_GROWTH);
        }
        for &child in &term.children {
            let child = cost_of(child);
            cost.moves += child.moves;
            cost.terms += child.terms;
            cost.folds &= child.folds;
        }
        if term.head.is_move() && !cost.folds {
            cost.moves += 1;
        }
        cost
    }
}
