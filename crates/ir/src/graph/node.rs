//! One application of an operator.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::dialect::Schema;
use crate::{
    AttrValue, Attribute, BlockId, DType, Name, Notes, Op, Operator, Origin, Tensor, Type, ValueId,
};

/// One application of an operator. Its operands change only through the graph's methods.
#[derive(Clone, Debug)]
pub struct Node {
    /// The operator, at the version that this node means.
    pub op: Operator,
    /// A label. It may be empty or repeated; see [`Graph::label`](crate::Graph::label).
    pub name: Name,
    /// What the file says about it.
    pub notes: Option<Box<Notes>>,
    /// `None` for a node that was read from a file that gives no source lines.
    pub origin: Option<Arc<Origin>>,
    pub(super) attributes: Vec<Attribute>,
    /// `None` is an optional operand that is left out.
    pub(super) inputs: SmallVec<[Option<ValueId>; 4]>,
    /// For each input, its position among that value's uses, so that edits take constant time.
    pub(super) slots: SmallVec<[u32; 4]>,
    pub(super) outputs: SmallVec<[Option<ValueId>; 4]>,
    pub(super) block: BlockId,
    pub(super) removed: bool,
}

impl Node {
    /// What rules match on: the operator if the node is in canonical form, and else [`Op::Other`].
    pub fn kind(&self) -> Op {
        match self.op.schema() {
            Some(schema) if schema.is_newest() => schema.op,
            _ => Op::Other,
        }
    }

    /// Whether its results may differ from run to run.
    pub fn is_random(&self) -> bool {
        let may_train = self.op.is(Op::Dropout) && self.input(2).is_some();
        may_train || self.op.id().is_random()
    }

    /// The block that holds it.
    pub fn block(&self) -> BlockId {
        self.block
    }

    /// A removed node keeps its id, but has no inputs, outputs or attributes.
    pub fn is_removed(&self) -> bool {
        self.removed
    }

    /// By position; `None` is an optional input that is left out.
    pub fn inputs(&self) -> &[Option<ValueId>] {
        &self.inputs
    }

    /// By position; `None` is an optional output that is left out.
    pub fn outputs(&self) -> &[Option<ValueId>] {
        &self.outputs
    }

    /// `None` if it is left out, or past the end.
    pub fn input(&self, index: usize) -> Option<ValueId> {
        *self.inputs.get(index)?
    }

    /// `None` if it is left out, or past the end.
    pub fn output(&self, index: usize) -> Option<ValueId> {
        *self.outputs.get(index)?
    }

    /// The inputs that are present.
    pub fn operands(&self) -> impl DoubleEndedIterator<Item = ValueId> + Clone {
        self.inputs.iter().flatten().copied()
    }

    /// The outputs that are present.
    pub fn results(&self) -> impl DoubleEndedIterator<Item = ValueId> + Clone {
        self.outputs.iter().flatten().copied()
    }

    /// The attributes that are spelled out.
    pub fn attributes(&self) -> &[Attribute] {
        &self.attributes
    }

    /// The subgraphs in its attributes.
    pub fn blocks(&self) -> impl Iterator<Item = BlockId> {
        self.attributes.iter().flat_map(|attribute| attribute.value.blocks()).copied()
    }

    /// An attribute that is spelled out.
    pub fn given(&self, name: &str) -> Option<&AttrValue> {
        self.attributes.iter().find(|attribute| attribute.name == name).map(|a| &a.value)
    }

    /// An attribute, or the schema's default for it. So are the typed getters below.
    pub fn attribute(&self, name: &str) -> Option<&AttrValue> {
        self.given(name).or_else(|| self.op.schema()?.attribute(name)?.default.as_ref())
    }

    /// An int attribute.
    pub fn int(&self, name: &str) -> Option<i64> {
        if let AttrValue::Int(x) = self.attribute(name)? { Some(*x) } else { None }
    }

    /// Whether an int attribute is nonzero.
    pub fn flag(&self, name: &str) -> bool {
        self.int(name).is_some_and(|x| x != 0)
    }

    /// An int attribute that holds the code of an element type.
    pub fn dtype(&self, name: &str) -> Option<DType> {
        DType::from_code(self.int(name)?)
    }

    /// A float attribute.
    pub fn float(&self, name: &str) -> Option<f32> {
        if let AttrValue::Float(x) = self.attribute(name)? { Some(*x) } else { None }
    }

    /// An attribute that is a list of ints.
    pub fn ints(&self, name: &str) -> Option<&[i64]> {
        if let AttrValue::Ints(x) = self.attribute(name)? { Some(x) } else { None }
    }

    /// An attribute that is a list of floats.
    pub fn floats(&self, name: &str) -> Option<&[f32]> {
        if let AttrValue::Floats(x) = self.attribute(name)? { Some(x) } else { None }
    }

    /// A string attribute, if it is UTF-8.
    pub fn string(&self, name: &str) -> Option<&str> {
        if let AttrValue::String(x) = self.attribute(name)? { str::from_utf8(x).ok() } else { None }
    }

    /// An attribute that is a dense tensor.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        if let AttrValue::Tensor(x) = self.attribute(name)? { Some(x) } else { None }
    }

    /// An attribute that is a subgraph.
    pub fn body(&self, name: &str) -> Option<BlockId> {
        if let AttrValue::Graph(x) = self.attribute(name)? { Some(*x) } else { None }
    }

    /// Sets an attribute that holds no subgraph.
    pub fn set_attribute(&mut self, name: &str, value: impl Into<AttrValue>) {
        let value = value.into();
        debug_assert!(value.blocks().is_empty(), "subgraphs are given when a node is added");
        match self.attributes.iter_mut().find(|attribute| attribute.name == name) {
            Some(attribute) => attribute.value = value,
            None => self.attributes.push(Attribute::new(name, value)),
        }
    }

    /// Replaces all attributes. The new ones must hold the same subgraphs.
    pub fn set_attributes(&mut self, attributes: Vec<Attribute>) {
        debug_assert!(self.blocks().eq(attributes.iter().flat_map(|a| a.value.blocks()).copied()));
        self.attributes = attributes;
    }

    /// The dense tensor that a Constant node gives.
    pub fn constant(&self) -> Option<Tensor> {
        if self.op.id() != Op::Constant {
            return None;
        }
        match &self.attributes.first()?.value {
            AttrValue::Tensor(tensor) => Some(tensor.clone()),
            AttrValue::Float(x) => Some(Tensor::scalar(*x)),
            AttrValue::Floats(x) => Some(Tensor::vector(x)),
            AttrValue::Int(x) => Some(Tensor::scalar(*x)),
            AttrValue::Ints(x) => Some(Tensor::vector(x)),
            AttrValue::String(x) => Tensor::from_strings(&[], vec![x.clone()]).ok(),
            AttrValue::Strings(x) => Tensor::from_strings(&[x.len()], x.clone()).ok(),
            _ => None,
        }
    }
}

impl Schema {
    /// Like [`Schema::check`], with the types that `type_of` gives the values of `node`.
    pub fn check_node<'a>(
        &self,
        node: &Node,
        type_of: impl Fn(ValueId) -> &'a Type,
    ) -> Result<(), String> {
        let types =
            |values: &[Option<ValueId>]| values.iter().map(|value| value.map(&type_of)).collect();
        self.check(&types(node.inputs()), &types(node.outputs()), node.attributes())
    }
}
