//! Turns f16 and bf16 into f32 throughout a graph: for formats that cannot compute in them, and for
//! the check, which then does the rounding itself.

use graphlathe_ir::{AttrValue, DType, Graph, NodeId, SparseTensor, Tensor, Type, ValueId, Weight};
use graphlathe_rewrite::{Matching, Patch, Rewrite};

/// The attributes of standard operators that hold an element type.
const TYPE_ATTRIBUTES: [&str; 7] = [
    "dtype",
    "output_datatype",
    "output_dtype",
    "precision",
    "softmax_precision",
    "stash_type",
    "to",
];

/// The type of the elements, inside any containers, if that is f16 or bf16.
pub fn half_type(ty: &Type) -> Option<DType> {
    ty.leaf_dtype().filter(|dtype| dtype.is_half())
}

/// Widens values, weights, ports and attributes. Returns how many values had a half type.
pub fn widen(graph: &mut Graph) -> usize {
    for node in graph.walk() {
        widen_attributes(graph, node);
    }
    let is_half = |&value: &ValueId| half_type(&graph[value].ty).is_some();
    let halves: Vec<_> = graph.values().filter(is_half).collect();
    for &value in &halves {
        graph[value].ty = wide_type(&graph[value].ty);
        graph[value].weight = graph[value].weight.as_ref().map(wide_weight);
    }
    for block in graph.blocks() {
        graph.update_ports(block, |declared, _| wide_type(declared));
    }
    halves.len()
}

fn widen_attributes(graph: &mut Graph, node: NodeId) {
    // A custom operator may mean something else by the names in `TYPE_ATTRIBUTES`, so its
    // attributes are only changed if it gives a half type.
    let gives_half = graph[node].results().any(|result| half_type(&graph[result].ty).is_some());
    if graph[node].op.schema().is_none() && !gives_half {
        return;
    }
    let mut attributes = graph[node].attributes().to_vec();
    for attribute in &mut attributes {
        let holds_type = TYPE_ATTRIBUTES.contains(&attribute.name.as_str());
        match &mut attribute.value {
            AttrValue::Tensor(tensor) => *tensor = wide_tensor(tensor),
            AttrValue::Type(ty) => *ty = wide_type(ty),
            AttrValue::Int(code)
                if holds_type && DType::from_code(*code).is_some_and(DType::is_half) =>
            {
                *code = DType::F32.code();
            }
            _ => {}
        }
    }
    graph[node].set_attributes(attributes);
}

fn wide_type(ty: &Type) -> Type {
    if half_type(ty).is_some() { ty.with_dtype(DType::F32) } else { ty.clone() }
}

fn wide_tensor(tensor: &Tensor) -> Tensor {
    if tensor.dtype().is_half()
        && let Some(wide) = tensor.converted(DType::F32)
    {
        return wide;
    }
    tensor.clone()
}

fn wide_weight(weight: &Weight) -> Weight {
    match weight {
        Weight::Dense(tensor) => Weight::Dense(wide_tensor(tensor)),
        Weight::Sparse(sparse) => {
            let values = wide_tensor(&sparse.values);
            Weight::Sparse(SparseTensor { values, ..(**sparse).clone() }.into())
        }
    }
}

/// `x` in f32 if it has a half type. A decomposition that computes in f32 and casts back rounds
/// only once, as the operator that it replaces did.
pub(crate) fn widen_half(patch: &mut Patch<'_>, x: ValueId) -> Rewrite<ValueId> {
    Ok(if patch.dtype(x)?.is_half() { patch.cast(x, DType::F32) } else { x })
}
