//! What a rule sees of the graph, and how it says what should change.

use std::ops::Deref;

use graphlathe_ir::infer::infer_node;
use graphlathe_ir::{
    Attribute, Constraints, DType, Graph, NodeId, Op, Place, Tensor, Type, ValueId, Weight,
};
use itertools::Itertools;

use super::commit::Edit;
use super::growth::{Growth, Trade};
use super::visibility::{Visibility, Visible};
use super::{Declined, Matching, Rewrite, ensure};
use crate::Target;

/// Reads like the graph. New nodes are typed at once, but nothing that exists changes until the
/// engine has accepted the whole patch. If a node cannot be built, the rule is declined for that.
pub struct Patch<'a> {
    /// What the result may contain; see [`Patch::require`].
    pub target: &'a Target,
    graph: &'a mut Graph,
    visibility: &'a Visibility,
    growth: &'a mut Growth,
    edit: Edit,
    failure: Option<String>,
    /// Whether new nodes are evaluated instead of kept.
    folds: bool,
    /// Where the next node goes, if not before the anchor.
    place: Option<Place>,
}

/// An input of a new node.
pub enum Operand {
    /// A value of the graph, or the result of a new node.
    Value(ValueId),
    /// An optional input that is left out.
    Absent,
    /// A new constant. In [`op!`](crate::op), an `i64` or a list of them becomes one.
    Constant(Tensor),
    /// A scalar of the type that the operator's other operands imply.
    Number(f64),
}

/// Adds a standard node to a patch and gives its result:
/// `op!(patch, Concat(a, op!(patch, Mul(b, 0.5)); axis = -1))`. See [`Operand`] for the inputs.
#[macro_export]
macro_rules! op {
    ($patch:expr, $name:ident($($input:expr),* $(; $($key:ident = $value:expr),*)?)) => {{
        let inputs = vec![$($crate::rewrite::Operand::from($input)),*];
        let attributes = $crate::ir::attrs![$($($key = $value),*)?];
        $patch.emit(stringify!($name), inputs, attributes)
    }};
}

impl Deref for Patch<'_> {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        self.graph
    }
}

impl<'a> Patch<'a> {
    pub(super) fn new(
        graph: &'a mut Graph,
        target: &'a Target,
        visibility: &'a Visibility,
        growth: &'a mut Growth,
        root: NodeId,
    ) -> Patch<'a> {
        Patch {
            edit: Edit::new(graph, root),
            graph,
            target,
            visibility,
            growth,
            failure: None,
            folds: false,
            place: None,
        }
    }

    /// Puts new nodes before `node`, a later node of the match, instead of before the root.
    pub fn build_before(&mut self, node: NodeId) {
        self.edit.anchor = node;
        self.absorb(node);
    }

    /// Puts new nodes as early in the root's block as `value` allows, for a patch that replaces the
    /// results of several nodes. They may only read `value`, constants and one another.
    pub fn build_after(&mut self, value: ValueId) {
        let block = self.graph[self.edit.anchor].block();
        self.place = Some(if self.graph[value].block() == block {
            self.graph.place_after(value)
        } else {
            Place::Start(block)
        });
    }

    /// Declines unless the target has the standard operator `op` for `dtype`.
    pub fn require(&self, op: &str, dtype: DType) -> Rewrite {
        let since = Op::standard(op)
            .schema()
            .and_then(|schema| schema.versions().iter().find(|version| !version.deprecated));
        match since.map(|schema| schema.since) {
            _ if self.target.allows(op, dtype) => Ok(()),
            Some(since) if since > self.target.opset => {
                Err(Declined::Because(format!("{op} needs opset {since}").into()))
            }
            _ => Err(Declined::Because(format!("the target has no {op} for {dtype}").into())),
        }
    }

    /// What is known of the sizes of the inputs where the root runs.
    pub fn known_sizes(&self) -> &Constraints {
        self.graph.constraints(self.graph[self.edit.anchor].block())
    }

    /// Whether later nodes would make much of such a small change of `value`.
    pub fn is_visible(&self, value: ValueId, change: Visible) -> bool {
        self.visibility.sees(self.graph, value, change)
    }

    /// Declines a rewrite that rounds otherwise on the way from `operand` to `result`, where later
    /// nodes see that. They cannot if the operand comes from trained weights, and so has arbitrary digits.
    pub fn may_round_otherwise(
        &self,
        operand: ValueId,
        result: ValueId,
        change: Visible,
    ) -> Rewrite {
        let is_seen = self.is_visible(result, change)
            && !self.visibility.has_arbitrary_digits(self.graph, operand);
        ensure(!is_seen, "a later node would see its other rounding")
    }

    /// Declines unless the model has room for `bytes` of new constants, in place of those that only
    /// the absorbed nodes read.
    pub(crate) fn afford_fold(&mut self, bytes: usize) -> Rewrite {
        let (graph, absorbed) = (&*self.graph, &self.edit.absorbed);
        let is_freed = |&value: &ValueId| {
            let mut users = graph[value].uses().iter().map(|used| used.node());
            users.all(|user| user.is_some_and(|user| absorbed.contains(&user)))
        };
        let mut trade = Trade { added_bytes: bytes, freed_bytes: 0, removed_nodes: absorbed.len() };
        for value in absorbed.iter().flat_map(|&node| graph[node].operands()).unique() {
            if let Some(tensor) = graph.constant(value)
                && is_freed(&value)
            {
                trade.freed_bytes += tensor.byte_len();
                trade.removed_nodes += self.growth.nodes_folded_into(value);
            }
        }
        self.afford(trade)
    }

    /// Declines unless the model has room for this trade.
    pub(crate) fn afford(&mut self, trade: Trade) -> Rewrite {
        self.edit.trade = trade;
        ensure(self.growth.allows(self.graph, trade), "the result would make the file much larger")
    }

    /// Says that the patch takes over the work of `node`. It is declined if one of that node's
    /// results would still be needed.
    pub fn absorb(&mut self, node: NodeId) {
        if !self.edit.absorbed.contains(&node) {
            self.edit.absorbed.push(node);
        }
    }

    /// Whether the patch has added `node`.
    pub(crate) fn is_new(&self, node: NodeId) -> bool {
        self.edit.nodes.contains(&node)
    }

    /// Says that the root stays, for a patch that only replaces what leads up to it.
    pub fn keep(&mut self, root: NodeId) {
        self.edit.absorbed.retain(|node| *node != root);
    }

    /// Leaves out an optional result of a new node.
    pub fn leave_out(&mut self, result: ValueId) {
        self.graph.remove_value(result);
    }

    /// Says that `new` equals `old`, a result of the root or of an absorbed node.
    pub fn replace(&mut self, old: ValueId, new: ValueId) -> Rewrite {
        self.edit.replacements.push((old, new));
        Ok(())
    }

    /// Replaces the first result of the root, or of the node given to [`Patch::build_before`].
    pub fn finish(&mut self, new: ValueId) -> Rewrite {
        self.finish_all(&[Some(new)])
    }

    /// Like [`Patch::finish`], for each result in order.
    pub fn finish_all(&mut self, new: &[Option<ValueId>]) -> Rewrite {
        let old = self.graph[self.edit.anchor].outputs();
        self.edit.replacements.extend(old.iter().zip(new).filter_map(|(old, new)| old.zip(*new)));
        Ok(())
    }

    /// Adds an unnamed constant, which goes again if the patch is declined.
    pub fn add_constant(&mut self, weight: impl Into<Weight>) -> ValueId {
        let value = self.graph.add_constant(self.graph[self.edit.anchor].block(), "", weight);
        self.edit.constants.push(value);
        value
    }

    /// A scalar constant.
    pub fn number(&mut self, dtype: Option<DType>, number: f64) -> ValueId {
        let tensor = dtype.and_then(|dtype| Tensor::from_f64s(dtype, &[], [number]));
        if tensor.is_none() {
            self.failure.get_or_insert("the element type is unknown, or has no constants".into());
        }
        self.add_constant(tensor.unwrap_or(Tensor::scalar(number)))
    }

    /// `value` as `dtype`, with a Cast only if it has another type.
    pub fn cast(&mut self, value: ValueId, dtype: DType) -> ValueId {
        if self[value].ty.dtype() == Some(dtype) {
            value
        } else {
            op!(self, Cast(value; to = dtype))
        }
    }

    /// Adds a standard node with one result. [`op!`] is shorter.
    pub fn emit(
        &mut self,
        name: &str,
        inputs: Vec<Operand>,
        attributes: Vec<Attribute>,
    ) -> ValueId {
        self.emit_results(Op::standard(name), inputs, attributes, 1)[0]
    }

    /// Adds a node of any operator, with `count` results.
    pub fn emit_results(
        &mut self,
        op: Op,
        inputs: Vec<Operand>,
        attributes: Vec<Attribute>,
        count: usize,
    ) -> Vec<ValueId> {
        let variable = |index: usize| Some(op.schema()?.input(index)?.variable);
        let known = inputs.iter().enumerate().filter_map(|(index, input)| match input {
            Operand::Value(value) => Some((variable(index), self.graph[*value].ty.dtype()?)),
            _ => None,
        });
        let known: Vec<_> = known.collect();
        let mut operands = Vec::with_capacity(inputs.len());
        for (index, input) in inputs.into_iter().enumerate() {
            let peer =
                || known.iter().find(|(other, _)| *other == variable(index)).or(known.first());
            operands.push(match input {
                Operand::Value(value) => Some(value),
                Operand::Absent => None,
                Operand::Constant(tensor) => Some(self.add_constant(tensor)),
                Operand::Number(number) => {
                    Some(self.number(peer().map(|(_, dtype)| *dtype), number))
                }
            });
        }
        while operands.pop_if(|operand| operand.is_none()).is_some() {}
        let block = self.graph[self.edit.anchor].block();
        let results: Vec<_> =
            (0..count).map(|_| self.graph.add_value(block, "", Type::Unknown)).collect();
        let place = self.place.unwrap_or(Place::Before(self.edit.anchor));
        let node =
            self.graph.add_node(place, op, operands, attributes, results.iter().copied().map(Some));
        self.edit.nodes.push(node);
        self.place = self.place.map(|_| Place::After(node));
        if let Err(problem) = self.type_node(node) {
            self.failure.get_or_insert(format!(
                "its replacement's {} would be invalid: {problem}",
                self.graph[node].op
            ));
        }
        if !self.folds || self.failure.is_some() {
            return results;
        }
        match crate::fold::evaluate(self.graph, node) {
            Ok(tensors) => tensors.into_iter().map(|tensor| self.add_constant(tensor)).collect(),
            Err(_) => {
                self.failure = Some(format!("its {} cannot be folded", self.graph[node].op));
                results
            }
        }
    }

    /// From here on each new node is evaluated, and its results are constants.
    pub(crate) fn fold_new_nodes(&mut self) {
        self.folds = true;
    }

    /// Infers the root's results again, from operands that have become constants.
    pub(crate) fn retype(&mut self, node: NodeId) -> Rewrite {
        infer_node(self.graph, node).map_err(|problem| Declined::Because(problem.into()))
    }

    /// A copy of `node` with some of its inputs and attributes changed; gives its first result.
    pub fn emit_like(
        &mut self,
        node: NodeId,
        inputs: &[(usize, ValueId)],
        attributes: Vec<Attribute>,
    ) -> ValueId {
        self.emit_copy(node, inputs, attributes, 1)[0]
    }

    /// Like [`Patch::emit_like`], for a node that goes and whose copy keeps its names.
    pub(crate) fn rebuild(&mut self, node: NodeId, inputs: &[(usize, ValueId)]) -> ValueId {
        let result = self.emit_like(node, inputs, Vec::new());
        if !self.is_new(node) {
            self.edit.rebuilt.extend(self.graph.producer(result).map(|copy| (node, copy)));
        }
        result
    }

    /// Like [`Patch::emit_like`], with as many results as `node` has.
    pub fn emit_like_all(
        &mut self,
        node: NodeId,
        inputs: &[(usize, ValueId)],
        attributes: Vec<Attribute>,
    ) -> Vec<ValueId> {
        self.emit_copy(node, inputs, attributes, self.graph[node].outputs().len())
    }

    fn emit_copy(
        &mut self,
        node: NodeId,
        inputs: &[(usize, ValueId)],
        attributes: Vec<Attribute>,
        count: usize,
    ) -> Vec<ValueId> {
        let old = &self.graph[node];
        let mut operands = old.inputs().to_vec();
        for &(index, value) in inputs {
            operands.resize(operands.len().max(index + 1), None);
            operands[index] = Some(value);
        }
        let kept =
            old.attributes().iter().filter(|old| attributes.iter().all(|new| new.name != old.name));
        let (op, attributes) = (old.op.clone(), kept.chain(&attributes).cloned().collect());
        self.emit_results(op, operands.into_iter().map(Operand::from).collect(), attributes, count)
    }

    /// The size of one axis, as a vector of one element.
    pub fn size(&mut self, x: ValueId, axis: i64) -> ValueId {
        let position = self.axis(x, axis).ok().and_then(|axis| usize::try_from(axis).ok());
        let size = position.and_then(|position| self[x].ty.shape()?.get(position)?.fixed());
        let takes_range =
            self.target.schema("Shape").is_some_and(|s| s.attribute("start").is_some());
        match (size, position) {
            (Some(size), _) => self.add_constant(Tensor::vector(&[size])),
            (_, Some(start)) if takes_range => {
                op!(self, Shape(x; start = start as i64, end = start as i64 + 1))
            }
            _ => op!(self, Gather(op!(self, Shape(x)), [axis])),
        }
    }

    fn type_node(&mut self, node: NodeId) -> Result<(), String> {
        let Some(schema) = self.graph[node].op.schema() else { return Ok(()) };
        infer_node(self.graph, node)?;
        schema.check_node(&self.graph[node], |value| &self.graph[value].ty)
    }

    /// The checks that every rewrite must pass.
    pub(super) fn check(&mut self) -> Rewrite {
        match self.failure.take() {
            Some(failure) => Err(Declined::Because(failure.into())),
            None => self.edit.check(self.graph),
        }
    }

    pub(super) fn into_edit(self) -> Edit {
        self.edit
    }
}

macro_rules! operands {
    ($($from:ty => |$x:ident| $operand:expr,)*) => {
        $(impl From<$from> for Operand {
            fn from($x: $from) -> Operand { $operand }
        })*
    };
}

operands! {
    ValueId => |x| Operand::Value(x),
    Option<ValueId> => |x| x.map_or(Operand::Absent, Operand::Value),
    Tensor => |x| Operand::Constant(x),
    f64 => |x| Operand::Number(x),
    i64 => |x| Operand::Constant(Tensor::scalar(x)),
    Vec<i64> => |x| Operand::Constant(Tensor::vector(&x)),
}

impl<const N: usize> From<[i64; N]> for Operand {
    fn from(values: [i64; N]) -> Operand {
        Operand::Constant(Tensor::vector(&values))
    }
}
