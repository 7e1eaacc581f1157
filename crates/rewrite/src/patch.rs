//! What a rule sees of the graph, and how it says what should change.

use std::ops::Deref;

use graphlathe_ir::infer::infer_node;
use graphlathe_ir::{
    Attribute, Constraints, DType, Dim, Graph, NodeBuilder, NodeId, Op, Operand, Operator, Place,
    Tensor, Use, ValueId, Weight, op,
};
use itertools::Itertools;

use crate::decline::{Declined, Rewrite, ensure};
use crate::edit::Edit;
use crate::growth::{Growth, Trade};
use crate::legality::Legality;
use crate::matching::Matching;
use crate::visibility::{Visibility, Visible};

/// Computes the results of a node whose operands are constants.
pub type Evaluate = fn(&Graph, NodeId) -> Rewrite<Vec<Tensor>>;

/// The change that a rule proposes. It dereferences to the graph, for matching.
///
/// New nodes are typed at once, but nothing that exists changes until the
/// engine has accepted the whole patch. If a node cannot be built, the rule is declined for that.
pub struct Patch<'a> {
    /// What the result may contain; see [`Patch::require`].
    pub legality: &'a Legality,
    builder: NodeBuilder<'a>,
    visibility: &'a Visibility,
    growth: &'a mut Growth,
    edit: Edit,
    /// Set if new nodes are evaluated instead of kept.
    evaluate: Option<Evaluate>,
    /// The first new node that could not be evaluated.
    unfolded: Option<NodeId>,
}

impl Deref for Patch<'_> {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.builder
    }
}

impl<'a> Patch<'a> {
    pub(crate) fn new(
        graph: &'a mut Graph,
        legality: &'a Legality,
        visibility: &'a Visibility,
        growth: &'a mut Growth,
        root: NodeId,
    ) -> Patch<'a> {
        Patch {
            edit: Edit::new(graph, root),
            builder: NodeBuilder::new(graph, Place::Before(root)),
            legality,
            visibility,
            growth,
            evaluate: None,
            unfolded: None,
        }
    }

    /// The edit, if the rule's `outcome` and all checks allow it. Otherwise what the rule has built
    /// is taken back.
    pub(crate) fn conclude(self, outcome: Rewrite) -> Rewrite<Edit> {
        let (graph, added) = self.builder.into_parts();
        let mut edit = self.edit;
        edit.added = added;
        let verdict = match (outcome, self.unfolded) {
            (Err(declined), _) => Err(declined),
            (Ok(()), Some(node)) => {
                Err(Declined::Because(format!("its {} cannot be folded", graph[node].op).into()))
            }
            (Ok(()), None) => edit.check(graph),
        };
        match verdict {
            Ok(()) => Ok(edit),
            Err(declined) => {
                edit.undo(graph);
                Err(declined)
            }
        }
    }

    /// Puts new nodes before `node`, a later node of the match, instead of before the root.
    pub fn build_before(&mut self, node: NodeId) {
        self.edit.anchor = node;
        self.builder.move_to(Place::Before(node));
        self.absorb(node);
    }

    /// Puts new nodes as early in the root's block as `value` allows, for a patch that replaces the
    /// results of several nodes. They may only read `value`, constants and one another.
    pub fn build_after(&mut self, value: ValueId) {
        let block = self[self.edit.anchor].block();
        let is_in_block = self[value].block() == block;
        let place = if is_in_block { self.place_after(value) } else { Place::Start(block) };
        self.builder.move_to(place);
    }

    /// Declines unless the target has the standard operator `op` for `dtype`.
    pub fn require(&self, op: Op, dtype: DType) -> Rewrite {
        self.legality.require(op, dtype)
    }

    /// What is known of the sizes of the inputs where the root runs.
    pub fn known_sizes(&self) -> &Constraints {
        self.constraints(self[self.edit.anchor].block())
    }

    /// Whether later nodes would turn such a small change of `value` into a large one.
    pub fn is_visible(&self, value: ValueId, change: Visible) -> bool {
        self.visibility.is_visible(self, value, change)
    }

    /// For a rewrite that changes the rounding between `operand` and `result`: declines if later
    /// nodes would amplify that change. It is allowed anyway if `operand` comes from trained
    /// weights, since its last digits are then arbitrary.
    pub fn may_round_otherwise(
        &self,
        operand: ValueId,
        result: ValueId,
        change: Visible,
    ) -> Rewrite {
        let is_seen = self.is_visible(result, change) && !self.comes_from_trained_weights(operand);
        ensure(!is_seen, "a later node would see its other rounding")
    }

    /// Whether `value` is a trained weight or is computed from one.
    pub fn comes_from_trained_weights(&self, value: ValueId) -> bool {
        self.visibility.has_arbitrary_digits(self, value)
    }

    /// Declines unless the model has room for `bytes` of new constants, in place of those that only
    /// the absorbed nodes read.
    pub fn afford_fold(&mut self, bytes: usize) -> Rewrite {
        let absorbed = &self.edit.absorbed;
        let is_absorbed = |used: &Use| used.node().is_some_and(|user| absorbed.contains(&user));
        let is_freed = |value: ValueId| self[value].uses().iter().all(is_absorbed);
        let mut trade = Trade { added_bytes: bytes, freed_bytes: 0, removed_nodes: absorbed.len() };
        for value in absorbed.iter().flat_map(|&node| self[node].operands()).unique() {
            if let Some(tensor) = self.constant(value)
                && is_freed(value)
            {
                trade.freed_bytes += tensor.byte_len();
                trade.removed_nodes += self.growth.nodes_folded_into(value);
            }
        }
        self.afford(trade)
    }

    /// Declines unless the model has room for this trade.
    pub fn afford(&mut self, trade: Trade) -> Rewrite {
        self.edit.trade = trade;
        let has_room = self.growth.allows(&self.builder, trade);
        ensure(has_room, "the result would make the file much larger")
    }

    /// Whether a Cast of `weight` to `dtype` has to be left for the run; see
    /// [`Context::settle_weight_types`](crate::Context::settle_weight_types).
    pub fn must_keep_type(&self, weight: &Tensor, dtype: DType) -> bool {
        let Growth { max_narrowed_bytes, min_settled_elements, .. } = *self.growth;
        let is_settled = min_settled_elements.is_some_and(|least| weight.len() >= least);
        match (weight.dtype(), dtype) {
            (DType::F32, to) if to.is_half() => {
                is_settled || max_narrowed_bytes.is_some_and(|most| weight.byte_len() > most)
            }
            (DType::I8, to) => to.is_float() && is_settled,
            (from, DType::F32) => from.is_half() && is_settled,
            _ => false,
        }
    }

    /// Says that the patch takes over the work of `node`. It is declined if one of that node's
    /// results would still be needed.
    pub fn absorb(&mut self, node: NodeId) {
        if !self.edit.absorbed.contains(&node) {
            self.edit.absorbed.push(node);
        }
    }

    /// Whether the patch has added `node`.
    pub fn is_new(&self, node: NodeId) -> bool {
        self.builder.added().nodes.contains(&node)
    }

    /// Says that the root stays, for a patch that only replaces what leads up to it.
    pub fn keep(&mut self, root: NodeId) {
        self.edit.absorbed.retain(|node| *node != root);
    }

    /// Leaves out an optional result of a new node.
    pub fn leave_out(&mut self, result: ValueId) {
        self.builder.graph_mut().remove_value(result);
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
        let old = self.builder[self.edit.anchor].outputs();
        for (&old, &new) in old.iter().zip(new) {
            if let (Some(old), Some(new)) = (old, new) {
                self.edit.replacements.push((old, new));
            }
        }
        Ok(())
    }

    /// Adds an unnamed constant, which is removed again if the patch is declined.
    pub fn add_constant(&mut self, weight: impl Into<Weight>) -> ValueId {
        self.builder.add_constant(weight)
    }

    /// A scalar constant.
    pub fn number(&mut self, dtype: Option<DType>, number: f64) -> ValueId {
        self.builder.number(dtype, number)
    }

    /// `value` as `dtype`, with a Cast only if it has another type.
    pub fn cast(&mut self, value: ValueId, dtype: DType) -> ValueId {
        if self[value].ty.dtype() == Some(dtype) {
            value
        } else {
            op!(self, Cast(value; to = dtype))
        }
    }

    /// Adds a node with one result. [`op!`] is shorter.
    pub fn emit(
        &mut self,
        op: impl Into<Operator>,
        inputs: Vec<Operand>,
        attributes: Vec<Attribute>,
    ) -> ValueId {
        self.emit_results(op, inputs, attributes, 1)[0]
    }

    /// Adds a node with `count` results.
    pub fn emit_results(
        &mut self,
        op: impl Into<Operator>,
        inputs: Vec<Operand>,
        attributes: Vec<Attribute>,
        count: usize,
    ) -> Vec<ValueId> {
        let results = self.builder.emit_results(op, inputs, attributes, count);
        let Some(evaluate) = self.evaluate else { return results };
        let added = self.builder.added();
        if added.failure.is_some() || self.unfolded.is_some() {
            return results;
        }
        let Some(&node) = added.nodes.last() else { return results };
        let Ok(tensors) = evaluate(self, node) else {
            self.unfolded = Some(node);
            return results;
        };
        tensors.into_iter().map(|tensor| self.add_constant(tensor)).collect()
    }

    /// From here on each new node is given to `evaluate`, and its results are constants.
    pub fn fold_new_nodes(&mut self, evaluate: Evaluate) {
        self.evaluate = Some(evaluate);
    }

    /// Infers the results of `node` again, from operands that have become constants.
    pub fn retype(&mut self, node: NodeId) -> Rewrite {
        infer_node(self.builder.graph_mut(), node)
            .map_err(|problem| Declined::Because(problem.into()))
    }

    /// Adds a copy of `node`, and gives its first result. `inputs` replace those at their positions,
    /// and `attributes` those of the same names.
    pub fn emit_like(
        &mut self,
        node: NodeId,
        inputs: &[(usize, ValueId)],
        attributes: Vec<Attribute>,
    ) -> ValueId {
        self.emit_copy(node, inputs, attributes, 1)[0]
    }

    /// Like [`Patch::emit_like`], for a node that the patch removes. The copy takes over its names.
    pub fn rebuild(&mut self, node: NodeId, inputs: &[(usize, ValueId)]) -> ValueId {
        let result = self.emit_like(node, inputs, Vec::new());
        if !self.is_new(node)
            && let Some(copy) = self.producer(result)
        {
            self.edit.rebuilt.push((node, copy));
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
        self.emit_copy(node, inputs, attributes, self[node].outputs().len())
    }

    fn emit_copy(
        &mut self,
        node: NodeId,
        inputs: &[(usize, ValueId)],
        attributes: Vec<Attribute>,
        count: usize,
    ) -> Vec<ValueId> {
        let old = &self[node];
        let mut operands = old.inputs().to_vec();
        for &(index, value) in inputs {
            operands.resize(operands.len().max(index + 1), None);
            operands[index] = Some(value);
        }
        let is_kept = |old: &&Attribute| attributes.iter().all(|new| new.name != old.name);
        let attributes =
            old.attributes().iter().filter(is_kept).chain(&attributes).cloned().collect();
        let op = old.op.clone();
        self.emit_results(op, operands.into_iter().map(Operand::from).collect(), attributes, count)
    }

    /// The size of one axis, as a vector of one element.
    pub fn size(&mut self, x: ValueId, axis: i64) -> ValueId {
        if let Ok(position @ 0..) = self.axis(x, axis) {
            let shape = self[x].ty.shape().unwrap_or_default();
            if let Some(&Dim::Fixed(size)) = shape.get(position as usize) {
                return self.add_constant(Tensor::vector(&[size]));
            }
            let schema = self.legality.schema(Op::Shape);
            let takes_range = schema.is_some_and(|schema| schema.attribute("start").is_some());
            if takes_range {
                return op!(self, Shape(x; start = position, end = position + 1));
            }
        }
        op!(self, Gather(op!(self, Shape(x)), [axis]))
    }
}
