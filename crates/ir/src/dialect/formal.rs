//! The parts of a schema: its inputs, outputs and attributes, and the types that they allow.

use crate::{AttrKind, AttrValue, DType, Type};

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

impl Formal {
    /// Whether it is variadic, with one type or with mixed ones.
    pub fn repeats(&self) -> bool {
        matches!(self.arity, Arity::Variadic | Arity::Mixed)
    }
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
