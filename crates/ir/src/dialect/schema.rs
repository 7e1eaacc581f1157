//! What one version of an operator takes and gives.

use std::fmt;
use std::hash::{Hash, Hasher};

use super::Dialect;
use crate::{AttrKind, AttrValue, DType, Type};

pub struct Schema {
    pub dialect: &'static Dialect,
    pub name: &'static str,
    /// The opsets `since..=until` mean this version.
    pub since: i64,
    pub until: i64,
    /// A deprecated version may be read, but not written.
    pub deprecated: bool,
    pub min_inputs: usize,
    pub min_outputs: usize,
    pub inputs: Vec<Formal>,
    pub outputs: Vec<Formal>,
    pub attributes: Vec<AttrSchema>,
}

/// An input or output of a schema.
pub struct Formal {
    pub name: &'static str,
    pub arity: Arity,
    /// Formals with one variable have one type, unless they are [`Arity::Mixed`].
    pub variable: usize,
    pub types: TypeSet,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arity {
    Single,
    Optional,
    Variadic,
    /// Variadic, with a type for each operand.
    Mixed,
}

pub struct AttrSchema {
    pub name: &'static str,
    pub kind: AttrKind,
    pub required: bool,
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
    pub fn is_newest(&self) -> bool {
        self.until == i64::MAX
    }

    /// Every version of this operator, oldest first.
    pub fn versions(&self) -> &'static [Schema] {
        self.dialect.versions(self.name)
    }

    pub fn input(&self, index: usize) -> Option<&Formal> {
        formal(&self.inputs, index)
    }

    pub fn output(&self, index: usize) -> Option<&Formal> {
        formal(&self.outputs, index)
    }

    pub fn attribute(&self, name: &str) -> Option<&AttrSchema> {
        self.attributes.iter().find(|attribute| attribute.name == name)
    }
}

impl Formal {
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
        DType::from_code(self.tensor.trailing_zeros().into())
            .filter(|_| alone && self.tensor.is_power_of_two())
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
