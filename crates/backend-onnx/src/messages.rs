//! The small messages, which are built whole in memory.

use bytes::Bytes;
use graphlathe_ir::{AttrValue, Attribute, Name, Notes, Opsets, SparseTensor, Tensor};
use graphlathe_onnx_wire::{
    AttributeProto, OperatorSetIdProto, SparseTensorProto, StringStringEntryProto, TensorProto,
};

use crate::types;

pub(crate) fn imports(opsets: &Opsets) -> Vec<OperatorSetIdProto> {
    let import = |(domain, version): &(Name, i64)| OperatorSetIdProto {
        domain: Some(domain.to_string()),
        version: Some(*version),
    };
    opsets.0.iter().map(import).collect()
}

pub(crate) fn entry(key: impl Into<Bytes>, value: impl Into<Bytes>) -> StringStringEntryProto {
    StringStringEntryProto { key: Some(key.into()), value: Some(value.into()) }
}

pub(crate) fn metadata(notes: Option<&Notes>) -> Vec<StringStringEntryProto> {
    notes
        .iter()
        .flat_map(|notes| &notes.metadata)
        .map(|(key, value)| entry(key.clone(), value.clone()))
        .collect()
}

pub(crate) fn doc(notes: Option<&Notes>) -> Bytes {
    notes.map(|notes| notes.doc.clone()).unwrap_or_default()
}

pub(crate) fn denotations(notes: Option<&Notes>) -> &[Name] {
    match notes {
        Some(notes) => &notes.denotations,
        None => &[],
    }
}

/// Everything of a tensor but its raw data. `name` is `None` where the tensor's label gives it.
pub(crate) fn tensor_header(tensor: &Tensor, name: Option<&str>) -> TensorProto {
    let label = tensor.label().map(|(label, _)| label.as_str());
    let notes = tensor.label().map(|(_, notes)| notes);
    TensorProto {
        dims: tensor.shape().iter().map(|&size| size as i64).collect(),
        data_type: tensor.dtype() as i32,
        name: name.or(label).unwrap_or_default().into(),
        string_data: tensor.strings().unwrap_or_default().to_vec(),
        doc_string: doc(notes),
        metadata_props: metadata(notes),
        ..TensorProto::default()
    }
}

/// For the rare places that hold tensors which are never large.
fn whole_tensor(tensor: &Tensor, name: Option<&str>) -> TensorProto {
    let raw_data = match tensor.strings() {
        Some(_) => None,
        None => Some(tensor.bytes().into_owned().into()),
    };
    TensorProto { raw_data, ..tensor_header(tensor, name) }
}

pub(crate) fn sparse_tensor(sparse: &SparseTensor, name: Option<&str>) -> SparseTensorProto {
    SparseTensorProto {
        values: Some(whole_tensor(&sparse.values, name)),
        indices: Some(whole_tensor(&sparse.indices, None)),
        dims: sparse.shape.iter().map(|&size| size as i64).collect(),
    }
}

/// An attribute without its subgraphs, which only a streaming encoder writes.
pub(crate) fn attribute(attribute: &Attribute) -> AttributeProto {
    let mut proto = attribute_header(attribute);
    let mut denotations = denotations(attribute.notes.as_deref()).iter();
    match &attribute.value {
        AttrValue::Float(x) => proto.f = Some(*x),
        AttrValue::Int(x) => proto.i = Some(*x),
        AttrValue::String(x) => proto.s = Some(x.clone()),
        AttrValue::Tensor(x) => proto.t = Some(Box::new(whole_tensor(x, None))),
        AttrValue::Sparse(x) => proto.sparse_tensor = Some(Box::new(sparse_tensor(x, None))),
        AttrValue::Type(x) => {
            proto.tp = Some(Box::new(types::proto(x, &mut denotations).unwrap_or_default()))
        }
        AttrValue::Floats(x) => proto.floats.clone_from(x),
        AttrValue::Ints(x) => proto.ints.clone_from(x),
        AttrValue::Strings(x) => proto.strings.clone_from(x),
        AttrValue::Tensors(x) => proto.tensors = x.iter().map(|x| whole_tensor(x, None)).collect(),
        AttrValue::Sparses(x) => {
            proto.sparse_tensors = x.iter().map(|x| sparse_tensor(x, None)).collect()
        }
        AttrValue::Types(x) => {
            proto.type_protos =
                x.iter().map(|x| types::proto(x, &mut denotations).unwrap_or_default()).collect()
        }
        AttrValue::Reference(name, _) => proto.ref_attr_name = name.to_string(),
        AttrValue::Graph(_) | AttrValue::Graphs(_) => {}
    }
    proto
}

/// Everything of an attribute but its value.
pub(crate) fn attribute_header(attribute: &Attribute) -> AttributeProto {
    AttributeProto {
        name: attribute.name.to_string(),
        r#type: attribute.value.kind() as i32,
        doc_string: doc(attribute.notes.as_deref()),
        ..AttributeProto::default()
    }
}
