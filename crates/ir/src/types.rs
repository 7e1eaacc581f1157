//! The types of values.

use std::fmt;
use std::sync::Arc;

use itertools::Itertools;

use crate::quoting::{Quoted, Word};
use crate::{DType, Dim, Name};

/// Shared, because most values have the shape of one of their operands.
pub type Shape = Arc<[Dim]>;

/// What is known of the values that a graph's value takes at run time.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Type {
    /// Not even whether it is a tensor.
    #[default]
    Unknown,
    /// A dense tensor.
    Tensor(TensorType),
    /// A sparse tensor, with the shape of the dense one that it stands for.
    Sparse(TensorType),
    /// Any number of values of this type.
    Sequence(Arc<Type>),
    /// A value of this type, or nothing.
    Optional(Arc<Type>),
    /// The type of the keys, and that of the values.
    Map(DType, Arc<Type>),
    /// A domain and a name.
    Opaque(Arc<(Name, Name)>),
}

/// The element type and the shape of a tensor, as far as each is known.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TensorType {
    /// `None` if it is unknown.
    pub dtype: Option<DType>,
    /// `None` if not even the rank is known.
    pub shape: Option<Shape>,
    /// What the integers stand for, in formats that put that on the type. ONNX does not.
    pub quantization: Option<Arc<Quantization>>,
}

/// `real = scale * (stored - zero_point)`, for the whole tensor or for each slice along `axis`.
#[derive(Clone, Debug, PartialEq)]
pub struct Quantization {
    /// One for the tensor, or one for each slice.
    pub scales: Vec<f32>,
    /// As many as there are scales.
    pub zero_points: Vec<i64>,
    /// `None` if the whole tensor has one scale.
    pub axis: Option<i64>,
}

impl Type {
    /// A dense tensor whose element type and rank are known.
    pub fn tensor(dtype: DType, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Type {
        Type::of(Some(dtype), Some(shape.into_iter().map(Into::into).collect()))
    }

    /// A dense tensor of rank 0.
    pub fn scalar(dtype: DType) -> Type {
        Type::tensor(dtype, [0; 0])
    }

    /// A tensor, of which either part may be unknown.
    pub fn of(dtype: Option<DType>, shape: Option<Shape>) -> Type {
        Type::Tensor(TensorType { dtype, shape, quantization: None })
    }

    /// `None` for a sparse tensor, and for a container; [`Type::leaf`] looks into those.
    pub fn as_tensor(&self) -> Option<&TensorType> {
        match self {
            Type::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// The element type, if this is a dense tensor.
    pub fn dtype(&self) -> Option<DType> {
        self.as_tensor()?.dtype
    }

    /// The shape, if this is a dense tensor.
    pub fn shape(&self) -> Option<&[Dim]> {
        self.as_tensor()?.shape.as_deref()
    }

    /// The number of axes, if this is a dense tensor.
    pub fn rank(&self) -> Option<usize> {
        Some(self.shape()?.len())
    }

    /// The shape, if every axis is fixed.
    pub fn fixed_shape(&self) -> Option<Vec<usize>> {
        self.shape()?.iter().map(|dim| usize::try_from(dim.fixed()?).ok()).collect()
    }

    /// What a sequence, optional or map holds.
    pub fn inner(&self) -> Option<&Type> {
        match self {
            Type::Sequence(inner) | Type::Optional(inner) | Type::Map(_, inner) => Some(inner),
            _ => None,
        }
    }

    /// The tensor type inside any containers.
    pub fn leaf(&self) -> Option<&TensorType> {
        match self {
            Type::Tensor(tensor) | Type::Sparse(tensor) => Some(tensor),
            _ => self.inner()?.leaf(),
        }
    }

    /// The element type of the tensor type inside any containers.
    pub fn leaf_dtype(&self) -> Option<DType> {
        self.leaf()?.dtype
    }

    /// The same containers around another tensor type.
    pub fn map_leaf(&self, map: impl FnOnce(&TensorType) -> TensorType) -> Type {
        match self {
            Type::Tensor(tensor) => Type::Tensor(map(tensor)),
            Type::Sparse(tensor) => Type::Sparse(map(tensor)),
            Type::Sequence(inner) => Type::Sequence(Arc::new(inner.map_leaf(map))),
            Type::Optional(inner) => Type::Optional(Arc::new(inner.map_leaf(map))),
            Type::Map(key, inner) => Type::Map(*key, Arc::new(inner.map_leaf(map))),
            Type::Unknown | Type::Opaque(_) => self.clone(),
        }
    }

    /// The same containers and shape, with another element type.
    pub fn with_dtype(&self, dtype: DType) -> Type {
        self.map_leaf(|leaf| TensorType { dtype: Some(dtype), ..leaf.clone() })
    }

    /// The same containers and element type, with another shape; `None` forgets the rank.
    pub fn with_shape(&self, shape: Option<Shape>) -> Type {
        self.map_leaf(|leaf| TensorType { shape, ..leaf.clone() })
    }

    /// The same type with each of [`Type::leaf_dims`] mapped.
    pub fn map_dims(&self, map: impl FnMut(&Dim) -> Dim) -> Type {
        let shape = self.leaf().and_then(|leaf| leaf.shape.as_ref());
        self.with_shape(shape.map(|shape| shape.iter().map(map).collect()))
    }

    /// The dimensions of the tensor type inside any containers; none if its rank is unknown.
    pub fn leaf_dims(&self) -> &[Dim] {
        self.leaf().and_then(|leaf| leaf.shape.as_deref()).unwrap_or_default()
    }

    /// Whether no value can have both types, shapes aside.
    pub fn kind_differs(&self, other: &Type) -> bool {
        match (self, other) {
            (Type::Unknown, _) | (_, Type::Unknown) => false,
            (Type::Tensor(a) | Type::Sparse(a), Type::Tensor(b) | Type::Sparse(b)) => {
                matches!((a.dtype, b.dtype), (Some(a), Some(b)) if a != b)
            }
            (Type::Sequence(a), Type::Sequence(b)) | (Type::Optional(a), Type::Optional(b)) => {
                a.kind_differs(b)
            }
            (Type::Map(j, a), Type::Map(k, b)) => j != k || a.kind_differs(b),
            _ => self != other,
        }
    }

    /// Whether no value can have both types.
    pub fn conflicts_with(&self, other: &Type) -> bool {
        if self.kind_differs(other) {
            return true;
        }
        let (Some(a), Some(b)) = (self.shape(), other.shape()) else { return false };
        let differ = |sizes| matches!(sizes, (&Dim::Fixed(a), &Dim::Fixed(b)) if a != b);
        a.len() != b.len() || a.iter().zip(b).any(differ)
    }

    /// The most that is true of a value that has either type.
    pub fn join(&self, other: &Type) -> Type {
        self.join_by(other, |a, b| if a == b { a.clone() } else { Dim::Unknown })
    }

    /// Like [`Type::join`], where `common` says what is true of two axes.
    pub(crate) fn join_by(&self, other: &Type, common: impl Fn(&Dim, &Dim) -> Dim) -> Type {
        let (Some(a), Some(b)) = (self.leaf(), other.leaf()) else {
            let known = if *self == Type::Unknown { other } else { self };
            return known.with_shape(None);
        };
        let shape = match (a.shape.as_deref(), b.shape.as_deref()) {
            (Some(a), Some(b)) if a.len() == b.len() => {
                Some(a.iter().zip(b).map(|(a, b)| common(a, b)).collect())
            }
            _ => None,
        };
        let outer = if matches!(other, Type::Optional(_)) { other } else { self };
        outer.map_leaf(|leaf| TensorType { dtype: a.dtype.or(b.dtype), shape, ..leaf.clone() })
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Type::Unknown => f.write_str("?"),
            Type::Tensor(tensor) => tensor.fmt(f),
            Type::Sparse(tensor) => write!(f, "sparse<{tensor}>"),
            Type::Sequence(inner) => write!(f, "seq<{inner}>"),
            Type::Optional(inner) => write!(f, "optional<{inner}>"),
            Type::Map(key, inner) => write!(f, "map<{key}, {inner}>"),
            Type::Opaque(id) => write!(f, "opaque<{}, {}>", Quoted(id.0.as_bytes()), Word(&id.1)),
        }
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.dtype.map_or("tensor", DType::name))?;
        if let Some(Quantization { scales, zero_points, axis }) = self.quantization.as_deref() {
            write!(f, "<{scales:?}, {zero_points:?}")?;
            if let Some(axis) = axis {
                write!(f, ", {axis}")?;
            }
            f.write_str(">")?;
        }
        match &self.shape {
            Some(shape) => write!(f, "[{}]", shape.iter().format(", ")),
            None => f.write_str("[*]"),
        }
    }
}
