//! Declared types.

use std::sync::Arc;

use graphlathe_ir::{DType, Dim, Name, Notes, TensorType, Type};
use graphlathe_onnx_wire::{DimensionProto, TensorTypeProto, TypeKind, TypeProto, ValueInfoProto};

use crate::{Error, invalid, notes};

pub(crate) fn value_info(proto: ValueInfoProto) -> Result<(String, Type, Notes), Error> {
    let mut notes = notes(proto.doc_string, proto.metadata_props);
    let ty = read(proto.r#type, &mut notes.denotations);
    let ty = ty.map_err(|problem| invalid(format!("value {:?}", proto.name), problem))?;
    Ok((proto.name, ty, without_blank_denotations(notes)))
}

pub(crate) fn without_blank_denotations(notes: Notes) -> Notes {
    if notes.denotations.iter().all(Name::is_empty) {
        Notes { denotations: Vec::new(), ..notes }
    } else {
        notes
    }
}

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

fn dtype(code: i32) -> Result<Option<DType>, String> {
    let known = || {
        DType::from_code(code.into()).ok_or_else(|| format!("its element type {code} is unknown"))
    };
    (code != 0).then(known).transpose()
}

fn tensor(proto: TensorTypeProto, denotations: &mut Vec<Name>) -> Result<TensorType, String> {
    let dim = |proto: DimensionProto| {
        denotations.push(proto.denotation.into());
        let symbol = proto.dim_param.filter(|name| !name.is_empty()).map(Dim::symbol);
        proto.dim_value.map(Dim::Fixed).or(symbol).unwrap_or(Dim::Unknown)
    };
    let shape = proto.shape.map(|shape| shape.dim.into_iter().map(dim).collect());
    Ok(TensorType { dtype: dtype(proto.elem_type)?, shape, quantization: None })
}
