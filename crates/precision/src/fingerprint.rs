//! The hash that ties a plan to its model.

use graphlathe_ir::{AttrValue, BlockId, Graph, Model, Node, Tensor, Weight};
use xxhash_rust::xxh3::Xxh3;

/// A hash of what a model computes: its nodes, their wiring and its weights, however those are stored.
/// Plans hold it, so it must stay the same in every release.
pub fn fingerprint(model: &Model) -> String {
    let hash = &mut Xxh3::new();
    for graph in model.graphs() {
        for block in graph.blocks() {
            hash_ports_and_weights(hash, graph, block);
        }
        for node in graph.walk() {
            hash_node(hash, graph, &graph[node]);
        }
    }
    format!("{:032x}", hash.digest128())
}

/// Adds `text` and a terminator, so that adjacent texts cannot run together.
pub(crate) fn hash_text(hash: &mut Xxh3, text: &str) {
    hash.update(text.as_bytes());
    hash.update(&[0]);
}

fn hash_ports_and_weights(hash: &mut Xxh3, graph: &Graph, block: BlockId) {
    for port in graph[block].inputs().iter().chain(graph[block].outputs()) {
        hash_text(hash, &graph[port.value()].name);
        hash_text(hash, &port.declared.to_string());
    }
    for (value, weight) in graph.weights(block) {
        hash_text(hash, &graph[value].name);
        match weight {
            Weight::Dense(dense) => hash_tensor(hash, dense),
            Weight::Sparse(sparse) => {
                hash_tensor(hash, &sparse.values);
                hash_tensor(hash, &sparse.indices);
            }
        }
    }
}

fn hash_node(hash: &mut Xxh3, graph: &Graph, node: &Node) {
    let version = node.op.schema().map_or(0, |schema| schema.since);
    hash_text(hash, &format!("{}@{version}", node.op));
    for value in node.inputs().iter().chain(node.outputs()) {
        hash_text(hash, value.map_or("", |value| &graph[value].name));
    }
    for attribute in node.attributes() {
        hash_text(hash, &attribute.name);
        hash_attribute(hash, &attribute.value);
    }
}

fn hash_attribute(hash: &mut Xxh3, value: &AttrValue) {
    match value {
        AttrValue::Float(number) => hash.update(&number.to_le_bytes()),
        AttrValue::Int(number) => hash.update(&number.to_le_bytes()),
        AttrValue::String(string) => hash.update(string),
        AttrValue::Floats(numbers) => hash_tensor(hash, &Tensor::vector(numbers)),
        AttrValue::Ints(numbers) => hash_tensor(hash, &Tensor::vector(numbers)),
        AttrValue::Strings(strings) => {
            for string in strings.iter() {
                hash.update(string);
            }
        }
        other => {
            for tensor in other.tensors() {
                hash_tensor(hash, tensor);
            }
        }
    }
}

fn hash_tensor(hash: &mut Xxh3, tensor: &Tensor) {
    hash_text(hash, &tensor.ty().to_string());
    for string in tensor.strings().into_iter().flatten() {
        hash.update(string);
    }
    for chunk in tensor.chunks() {
        hash.update(&tensor.read(chunk.clone()));
        tensor.release(chunk);
    }
}
