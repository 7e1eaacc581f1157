//! What one version of an operator takes and gives.

use std::fmt;
use std::hash::{Hash, Hasher};

use super::Dialect;
use crate::{AttrKind, AttrValue, DType, Op, Type};

/// One version of an operator. Each exists once, so `==` compares addresses.
pub struct Schema {
    /// The dialect that defines it.
    pub dialect: &'static Dialect,
    /// Without the domain.
    pub name: &'static str,
    /// Which built-in operator it is a version of.
    pub op: Op,
    /// The opsets `since..=until` mean this version.
    pub since: i64,
    /// The last such opset; `i64::MAX` for the newest version.
    pub until: i64,
    /// A deprecated version may be read, but not written.
    pub deprecated: bool,
    /// The fewest inputs that a node may list.
    pub min_inputs: usize,
    /// The fewest outputs that a node may list.
    pub min_outputs: usize,
    /// In order. The last may stand for several operands.
    pub inputs: Vec<Formal>,
    /// In order. The last may stand for several results.
    pub outputs: Vec<Formal>,
    /// All that a node may have.
    pub attributes: Vec<AttrSchema>,
}

/// An input or output of a schema.
pub struct Formal {
    /// As the operator's specification has it.
    pub name: &'static str,
    /// How many operands it stands for.
    pub arity: Arity,
    /// Formals with one variable have one type, unless they are [`Arity::Mixed`].
    pub variable: usize,
    /// The types that its variable ranges over.
    pub types: TypeSet,
}

/// How many operands a [`Formal`] stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arity {
    /// Exactly one.
    Single,
    /// One, which may be left out.
    Optional,
    /// All the remaining ones, which have one type.
    Variadic,
    /// Variadic, with a type for each operand.
    Mixed,
}

/// An attribute that an operator takes.
pub struct AttrSchema {
    /// As nodes spell it.
    pub name: &'static str,
    /// What it must hold.
    pub kind: AttrKind,
    /// Whether a node without it is invalid.
    pub required: bool,
    /// What it is taken to be if a node leaves it out.
    pub default: Option<AttrValue>,
}

/// For each kind of container, a bit for each element type that is allowed in it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct TypeSet {
    pub(super) tensor: u32,
    pub(super) sequence: u32,
    pub(super) optional_tensor: u32,
    pub(super) optional_sequence: u32,
    /// Maps and sparse tensors, which are not told apart.
    pub(super) other: bool,
}

impl Schema {
    /// Whether no later opset has another version, which makes this the canonical form.
    pub fn is_newest(&self) -> bool {
        self.until == i64::MAX
    }

    /// Every version of this operator, oldest first.
    pub fn versions(&self) -> &'static [Schema] {
        self.dialect.versions(self.name)
    }

    /// The formal of a node's input at `index`; a variadic one covers all from its position on.
    pub fn input(&self, index: usize) -> Option<&Formal> {
        formal(&self.inputs, index)
    }

    /// Like [`Schema::input`], for outputs.
    pub fn output(&self, index: usize) -> Option<&Formal> {
        formal(&self.outputs, index)
    }

    /// `None` if this version has no such attribute.
    pub fn attribute(&self, name: &str) -> Option<&AttrSchema> {
        self.attributes.iter().find(|attribute| attribute.name == name)
    }
}

impl Formal {
    /// Whether it is variadic, with one type or with mixed ones.
    pub fn repeats(&self) -> bool {
        matches!(self.arity, Arity::Variadic | Arity::Mixed)
    }
}

fn formal(formals: &[Formal], index: usize) -> Option<&Formal> {
    formals.get(index).or_else(|| formals.last().filter(|last| last.repeats()))
}

impl TypeSet {
    /// Whether `ty` may be in the set. What is unknown of it does not count against it.
    pub fn allows(&self, ty: &Type) -> bool {
        let mask = match (ty, ty.inner()) {
            (Type::Unknown, _) | (Type::Sequence(_) | Type::Optional(_), Some(Type::Unknown)) => {
                return true;
            }
            (Type::Tensor(_), _) => self.tensor,
            (Type::Sequence(_), Some(Type::Tensor(_))) => self.sequence,
            (Type::Optional(_), Some(Type::Tensor(_))) => self.optional_tensor,
            (Type::Optional(_), Some(Type::Sequence(_))) => self.optional_sequence,
            _ => return self.other,
        };
        ty.leaf_dtype().map_or(mask != 0, |dtype| mask & (1 << dtype.code()) != 0)
    }

    /// The element type, if the set holds tensors of just one.
    pub fn only_dtype(&self) -> Option<DType> {
        let alone = *self == TypeSet { tensor: self.tensor, ..TypeSet::default() };
        if !alone || !self.tensor.is_power_of_two() {
            return None;
        }
        DType::from_code(self.tensor.trailing_zeros().into())
    }
}

impl PartialEq for Schema {
    fn eq(&self, other: &Schema) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Schema {}

impl Hash for Schema {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.name, self.since).hash(state);
    }
}

impl fmt::Debug for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.since)
    }
}
