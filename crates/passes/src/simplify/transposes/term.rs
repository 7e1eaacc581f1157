//! The terms of the e-graph: how a node is read as one, and how one is built as a node.

use egg::{Id, Language, RecExpr};
use graphlathe_ir::{Dim, Graph, NodeId, Op, Operand, ValueId, attrs, op};
use graphlathe_rewrite::matchers::reshapes::{reshape_to, reshaped_operand, with_rank};
use graphlathe_rewrite::matchers::transposes::permutation;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite};
use itertools::{Itertools, izip};
use smallvec::{SmallVec, smallvec};

/// A Concat of more operands than this is a leaf.
const MAX_JOINED: usize = 8;

/// An operation on the results of other terms.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Term {
    pub head: Head,
    pub children: SmallVec<[Id; 2]>,
}

/// The operation of a [`Term`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Head {
    /// A value from outside the region.
    Leaf(ValueId),
    /// With this order of axes.
    Transpose(Vec<i64>),
    /// To this shape.
    Reshape(Vec<Dim>),
    /// This node, with the term's children in place of its [`tensor_operands`].
    Elementwise(NodeId),
    /// Along this axis.
    Concat(i64),
    /// This node, with this padding of each axis.
    Pad(NodeId, Vec<Padding>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Padding {
    before: i64,
    after: i64,
}

impl Term {
    pub fn unary(head: Head, child: Id) -> Term {
        Term { head, children: smallvec![child] }
    }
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

impl Head {
    /// `None` if transposes cannot be moved through `node`.
    pub fn of(graph: &Graph, node: NodeId) -> Option<Head> {
        let &[Some(result)] = graph[node].outputs() else { return None };
        let shape = graph[result].ty.shape()?;
        if shape.is_empty() {
            return None;
        }
        if let Some(order) = permutation(graph, node) {
            return Some(Head::Transpose(order));
        }
        if let Some(x) = reshaped_operand(graph, node) {
            let has_axes = graph[x].ty.rank()? > 0;
            return if has_axes { Some(Head::Reshape(shape.to_vec())) } else { None };
        }
        // A constant can be given the leading axes that it lacks at no cost.
        let can_be_transposed = |value: ValueId| {
            graph[value].ty.rank() == Some(shape.len()) || graph.constant(value).is_some()
        };
        match graph[node].kind() {
            Op::Concat if graph[node].inputs().len() <= MAX_JOINED && shape.len() > 1 => {
                Some(Head::Concat(graph.axis(result, graph[node].int("axis")?).ok()?))
            }
            Op::Pad => Some(Head::Pad(node, padding_by_axis(graph, node, shape.len())?)),
            op if op.is_elementwise()
                && tensor_operands(graph, node).all(|(_, value)| can_be_transposed(value)) =>
            {
                Some(Head::Elementwise(node))
            }
            _ => None,
        }
    }

    /// Whether it is one of the operations of which there should be as few as possible.
    pub fn is_move(&self) -> bool {
        matches!(self, Head::Transpose(_) | Head::Reshape(_))
    }

    /// Whether only the first input of its node is a child. The others are then sizes or a filler.
    pub fn is_unary(&self) -> bool {
        !matches!(self, Head::Elementwise(_) | Head::Concat(_))
    }

    /// What does the same to operands that have been transposed by `order`.
    pub fn transposed(&self, order: &[i64]) -> Option<Head> {
        match self {
            Head::Elementwise(_) => Some(self.clone()),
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

    /// Adds the node that does this to `operands`.
    fn emit(&self, patch: &mut Patch<'_>, operands: Vec<ValueId>) -> Rewrite<ValueId> {
        Ok(match self {
            Head::Leaf(value) => *value,
            Head::Reshape(shape) => reshape_to(patch, operands[0], shape)?,
            Head::Transpose(order) => {
                // A constant may lack leading axes.
                let x = with_rank(patch, operands[0], order.len() as i64)?;
                op!(patch, Transpose(x; perm = order.clone()))
            }
            Head::Concat(axis) => {
                let parts = operands.into_iter().map(Operand::from).collect();
                patch.emit(Op::Concat, parts, attrs![axis = *axis])
            }
            Head::Pad(node, padding) => {
                let before = padding.iter().map(|axis| axis.before);
                let pads = before.chain(padding.iter().map(|axis| axis.after)).collect_vec();
                let inputs = vec![operands[0].into(), pads.into(), patch[*node].input(2).into()];
                patch.emit(Op::Pad, inputs, patch[*node].attributes().to_vec())
            }
            Head::Elementwise(node) => {
                let positions = tensor_operands(patch, *node).map(|(position, _)| position);
                let inputs = positions.zip(operands).collect_vec();
                patch.emit_like(*node, &inputs, Vec::new())
            }
        })
    }
}

/// Adds the nodes of `expression`, and gives its result.
pub fn build(patch: &mut Patch<'_>, expression: &RecExpr<Term>) -> Rewrite<ValueId> {
    let mut values: Vec<ValueId> = Vec::new();
    for Term { head, children } in expression.as_ref() {
        let operands = children.iter().map(|&child| values[usize::from(child)]).collect();
        values.push(head.emit(patch, operands)?);
    }
    values.pop().or_no_match()
}

/// The positions and values of the operands whose layout matters, which that of a scalar does not.
pub fn tensor_operands(graph: &Graph, node: NodeId) -> impl Iterator<Item = (usize, ValueId)> {
    // Runtimes take a vector of one element as a limit of Clip, but no higher rank.
    let count = if graph[node].kind() == Op::Clip { 1 } else { usize::MAX };
    let inputs = graph[node].inputs().iter().take(count).enumerate();
    inputs
        .filter_map(|(position, input)| Some((position, (*input)?)))
        .filter(|&(_, value)| graph[value].ty.rank() != Some(0))
}

fn padding_by_axis(graph: &Graph, pad: NodeId, rank: usize) -> Option<Vec<Padding>> {
    let pads = graph.constant_ints(pad, 1).ok()??;
    let axes = graph.constant_ints(pad, 3).ok()?.unwrap_or_else(|| (0..rank as i64).collect());
    let (before, after) = pads.split_at_checked(axes.len())?;
    let mut by_axis = vec![Padding::default(); rank];
    for (axis, &before, &after) in izip!(axes, before, after) {
        by_axis[axis.rem_euclid(rank as i64) as usize] = Padding { before, after };
    }
    Some(by_axis)
}
