//! MDF's engine cannot give an f16 or bf16 result, so such a model is computed in f32.

use graphlathe_ir::{AttrValue, DType, Model, Tensor, Type, Weight};

use crate::{Context, Error};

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

pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let graph = &mut model.graph;
    let halves: Vec<_> = graph.values().filter(|&value| is_half(&graph[value].ty)).collect();
    for &value in &halves {
        graph[value].ty = widened(&graph[value].ty);
        if let Some(Weight::Dense(tensor)) = &mut graph[value].weight {
            widen(tensor);
        }
    }
    for block in graph.blocks() {
        graph.update_ports(block, |declared, _| widened(declared));
    }
    for node in graph.walk() {
        let is_known = graph[node].op.schema().is_some();
        let mut attributes = graph[node].attributes().to_vec();
        for attribute in attributes.iter_mut().filter(|_| is_known) {
            let holds_type = TYPE_ATTRIBUTES.contains(&attribute.name.as_str());
            match &mut attribute.value {
                AttrValue::Tensor(tensor) => widen(tensor),
                AttrValue::Type(ty) => *ty = widened(ty),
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
    context.count("widen-halves", halves.len());
    if !halves.is_empty() {
        context.note("f16 and bf16 values have become f32, inputs and outputs too".into());
    }
    Ok(())
}

fn is_half(ty: &Type) -> bool {
    ty.leaf_dtype().is_some_and(DType::is_half)
}

fn widened(ty: &Type) -> Type {
    if is_half(ty) { ty.with_dtype(DType::F32) } else { ty.clone() }
}

fn widen(tensor: &mut Tensor) {
    if let Some(wide) = tensor.converted(DType::F32) {
        *tensor = wide;
    }
}
