//! Declared types.

use std::sync::Arc;

use graphlathe_ir::{DType, Dim, Name, Notes, TensorType, Type};
use graphlathe_onnx_wire::{DimensionProto, TensorTypeProto, TypeKind, TypeProto, ValueInfoProto};

use crate::error::{Error, invalid};
use crate::notes::{notes, without_blank_denotations};

/// What a graph says of an input, an output or another value.
pub(crate) struct Declaration {
    pub name: String,
    pub ty: Type,
    pub notes: Notes,
}

pub(crate) fn declaration(proto: ValueInfoProto) -> Result<Declaration, Error> {
    let mut notes = notes(proto.doc_string, proto.metadata_props);
    let ty = read(proto.r#type, &mut notes.denotations);
    let ty = ty.map_err(|problem| invalid(format!("value {:?}", proto.name), problem))?;
    Ok(Declaration { name: proto.name, ty, notes: without_blank_denotations(notes) })
}

/// Appends to `denotations` that of each level of the type, and then that of each axis.
pub(crate) fn read(proto: Option<TypeProto>, denotations: &mut Vec<Name>) -> Result<Type, String> {
    let Some(TypeProto { value: Some(kind), denotation }) = proto else { return Ok(Type::Unknown) };
    denotations.push(denotation.into());
    let mut inner =
        |proto: Option<Box<TypeProto>>| read(proto.map(|proto| *proto), denotations).map(Arc::new);
    Ok(match kind {
        TypeKind::Sequence(sequence) => Type::Sequence(inner(sequence.elem_type)?),
        TypeKind::Optional(optional) => Type::Optional(inner(optional.elem_type)?),
        TypeKind::Map(map) => Type::Map(
            dtype(map.key_type)?.ok_or("its map has no key type")?,
            inner(map.value_type)?,
        ),
        TypeKind::Opaque(opaque) => {
            Type::Opaque(Arc::new((opaque.domain.into(), opaque.name.into())))
        }
        TypeKind::Tensor(proto) => Type::Tensor(tensor(proto, denotations)?),
        TypeKind::SparseTensor(proto) => Type::Sparse(tensor(proto, denotations)?),
    })
}

/// The code 0 means that the element type is not stated.
fn dtype(code: i32) -> Result<Option<DType>, String> {
    if code == 0 {
        return Ok(None);
    }
    match DType::from_code(code.into()) {
        Some(dtype) => Ok(Some(dtype)),
        None => Err(format!("its element type {code} is unknown")),
    }
}

fn tensor(proto: TensorTypeProto, denotations: &mut Vec<Name>) -> Result<TensorType, String> {
    let dim = |proto: DimensionProto| {
        denotations.push(proto.denotation.into());
        match (proto.dim_value, proto.dim_param) {
            (Some(size), _) => Dim::Fixed(size),
            (None, Some(name)) if !name.is_empty() => Dim::symbol(name),
            _ => Dim::Unknown,
        }
    };
    let shape = proto.shape.map(|shape| shape.dim.into_iter().map(dim).collect());
    Ok(TensorType { dtype: dtype(proto.elem_type)?, shape, quantization: None })
}
