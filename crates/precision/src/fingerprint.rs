//! The hash that ties a plan to its model.

use graphlathe_ir::{AttrValue, Model, Tensor, Weight};
use xxhash_rust::xxh3::Xxh3;

pub(super) fn text(hash: &mut Xxh3, text: &str) {
    hash.update(text.as_bytes());
    hash.update(&[0]);
}

fn tensor(hash: &mut Xxh3, tensor: &Tensor) {
    text(hash, &tensor.ty().to_string());
    tensor.strings().into_iter().flatten().for_each(|string| hash.update(string));
    for chunk in tensor.chunks() {
        hash.update(&tensor.read(chunk.clone()));
        tensor.release(chunk);
    }
}

/// A hash of what a model computes: its nodes, their wiring and its weights, however those are stored.
/// Plans hold it, so it must stay the same in every release.
pub fn fingerprint(model: &Model) -> String {
    let hash = &mut Xxh3::new();
    for graph in model.graphs() {
        for block in graph.blocks() {
            for port in graph[block].inputs().iter().chain(graph[block].outputs()) {
                [graph[port.value()].name.as_str(), &port.declared.to_string()]
                    .iter()
                    .for_each(|part| text(hash, part));
            }
            for (value, weight) in graph.weights(block) {
                text(hash, &graph[value].name);
                match weight {
                    Weight::Dense(dense) => tensor(hash, dense),
                    Weight::Sparse(sparse) => {
                        [&sparse.values, &sparse.indices].iter().for_each(|part| tensor(hash, part))
                    }
                }
            }
        }
        for node in graph.walk().into_iter().map(|node| &graph[node]) {
            text(
                hash,
                &format!("{}@{}", node.op, node.op.schema().map_or(0, |schema| schema.since)),
            );
            node.inputs()
                .iter()
                .chain(node.outputs())
                .for_each(|value| text(hash, value.map_or("", |value| &graph[value].name)));
            for attribute in node.attributes() {
                text(hash, &attribute.name);
                match &attribute.value {
                    AttrValue::Float(x) => hash.update(&x.to_le_bytes()),
                    AttrValue::Int(x) => hash.update(&x.to_le_bytes()),
                    AttrValue::String(x) => hash.update(x),
                    AttrValue::Floats(x) => tensor(hash, &Tensor::vector(x)),
                    AttrValue::Ints(x) => tensor(hash, &Tensor::vector(x)),
                    AttrValue::Strings(x) => x.iter().for_each(|string| hash.update(string)),
                    other => other.tensors().into_iter().for_each(|part| tensor(hash, part)),
                }
            }
        }
    }
    format!("{:032x}", hash.digest128())
}
