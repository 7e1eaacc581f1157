//! Declared types.

use std::slice::Iter;

use graphlathe_ir::{Dim, Name, TensorType, Type};
use graphlathe_onnx_wire::{
    ContainerTypeProto, DimensionProto, MapTypeProto, OpaqueTypeProto, TensorShapeProto,
    TensorTypeProto, TypeKind, TypeProto,
};

/// Denotations that no longer fit the type's rank are dropped.
pub(crate) fn encode(ty: &Type, denotations: &[Name]) -> Option<TypeProto> {
    let levels = std::iter::successors(Some(ty), |ty| ty.inner()).count();
    let fitting =
        if denotations.len() == levels + ty.leaf_dims().len() { denotations } else { &[] };
    proto(ty, &mut fitting.iter())
}

fn next(denotations: &mut Iter<'_, Name>) -> String {
    denotations.next().map(Name::to_string).unwrap_or_default()
}

/// Takes one denotation for each level of the type, and then one for each axis.
pub(crate) fn proto(ty: &Type, denotations: &mut Iter<'_, Name>) -> Option<TypeProto> {
    let denotation = next(denotations);
    let mut inner = |ty| proto(ty, denotations).map(Box::new);
    let kind = match ty {
        Type::Unknown => return None,
        Type::Sequence(element) => {
            TypeKind::Sequence(ContainerTypeProto { elem_type: inner(element) })
        }
        Type::Optional(element) => {
            TypeKind::Optional(ContainerTypeProto { elem_type: inner(element) })
        }
        Type::Map(key, value) => {
            TypeKind::Map(MapTypeProto { key_type: *key as i32, value_type: inner(value) })
        }
        Type::Opaque(id) => {
            TypeKind::Opaque(OpaqueTypeProto { domain: id.0.to_string(), name: id.1.to_string() })
        }
        Type::Tensor(ty) => TypeKind::Tensor(tensor(ty, denotations)),
        Type::Sparse(ty) => TypeKind::SparseTensor(tensor(ty, denotations)),
    };
    Some(TypeProto { value: Some(kind), denotation })
}

/// The name of a symbolic size: its symbol, or else its expression as text.
fn dim_param(dim: &Dim) -> Option<String> {
    let Dim::Expr(_) = dim else { return None };
    Some(match dim.as_symbol() {
        Some(symbol) => symbol.to_string(),
        None => dim.to_string(),
    })
}

fn tensor(ty: &TensorType, denotations: &mut Iter<'_, Name>) -> TensorTypeProto {
    let dim = |dim: &Dim| DimensionProto {
        dim_value: dim.fixed(),
        dim_param: dim_param(dim),
        denotation: next(denotations),
    };
    let shape =
        ty.shape.as_ref().map(|shape| TensorShapeProto { dim: shape.iter().map(dim).collect() });
    TensorTypeProto { elem_type: ty.dtype.map_or(0, |dtype| dtype as i32), shape }
}
