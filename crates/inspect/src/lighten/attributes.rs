//! Learned numbers in attributes, as tree ensembles, linear models and custom operators hold them.
//!
//! An attribute cannot become an input. It stays on its node with a single zero, and so keeps its
//! type. ONNX's shape inference would take an empty list for a missing one.

use graphlathe_ir::dialect::ML;
use graphlathe_ir::{
    AttrValue, Attribute, Bytes, DType, Graph, Name, Names, Node, NodeId, Op, Tensor,
};
use rustc_hash::FxHashMap;

use super::numbers::{self, Statistics};
use super::trees;
use crate::error::LightenError;
use crate::stats::Moments;

/// Attributes are made up in memory, so a small file may not ask for more elements than this.
const MOST_ELEMENTS: usize = 1 << 28;

/// An attribute that was emptied.
#[derive(serde::Serialize, serde::Deserialize)]
pub(super) struct Record {
    /// The first result of its node, since nodes need no names.
    result: Name,
    name: Name,
    shape: Vec<usize>,
    statistics: Statistics,
}

/// The bytes of the lists, texts and tensors in an attribute.
pub(super) fn byte_len(value: &AttrValue) -> usize {
    match value {
        AttrValue::Floats(list) => size_of_val(list.as_slice()),
        AttrValue::Ints(list) => size_of_val(list.as_slice()),
        AttrValue::String(text) => text.len(),
        AttrValue::Strings(list) => list.iter().map(Bytes::len).sum(),
        other => other.tensors().into_iter().map(Tensor::byte_len).sum(),
    }
}

/// Empties each attribute of more than `most_bytes` that holds learned numbers, and all that
/// describe the trees of an ensemble if one of those is as large.
pub(super) fn take(graph: &mut Graph, most_bytes: usize) -> Vec<Record> {
    let names = Names::unique(graph);
    let mut records = Vec::new();
    for id in graph.walk() {
        let node = &graph[id];
        // The attributes of other standard operators are settings. Constant is treated as a weight.
        if node.op.id().is_standard() && !node.op.is(Op::TfIdfVectorizer) {
            continue;
        }
        let Some(result) = node.results().next() else { continue };
        let is_large = |attribute: &Attribute| byte_len(&attribute.value) > most_bytes;
        let of_trees = |attribute: &Attribute| trees::describes_trees(node, &attribute.name);
        let has_large_trees = node.attributes().iter().any(|x| of_trees(x) && is_large(x));

        let mut emptied = Vec::new();
        for attribute in node.attributes() {
            let Some(tensor) = as_tensor(&attribute.value) else { continue };
            let statistics = if has_large_trees && of_trees(attribute) {
                numbers::statistics(Moments::of(&tensor))
            } else if is_large(attribute)
                && let Some(statistics) = numbers::statistics_if_learned(&tensor)
            {
                statistics
            } else {
                continue;
            };
            let name = attribute.name.clone();
            let shape = tensor.shape().to_vec();
            let left = if length_is_checked(node, &name) { shape.as_slice() } else { &[1] };
            let Some(blank) = zeros(tensor.dtype(), left) else { continue };
            emptied.push((name.clone(), like(&attribute.value, blank)));
            records.push(Record { result: names[result].clone(), name, shape, statistics });
        }
        for (name, value) in emptied {
            graph[id].set_attribute(&name, value);
            graph[result].name = names[result].clone();
        }
    }
    records
}

/// ONNX's shape inference compares the lengths of these with other lists or the result, so each element needs a zero.
fn length_is_checked(node: &Node, attribute: &str) -> bool {
    node.op.is(Op::LabelEncoder) || (node.op.domain() == ML && attribute == "intercepts")
}

/// Fills the attributes again, with made-up numbers and trees.
pub(super) fn make_up(
    graph: &mut Graph,
    records: &[Record],
    seed: u64,
) -> Result<(), LightenError> {
    let count = |record: &Record| record.shape.iter().copied().fold(1, usize::saturating_mul);
    if records.iter().map(count).fold(0, usize::saturating_add) > MOST_ELEMENTS {
        return Err(LightenError::AttributesTooLarge);
    }
    let names = Names::unique(graph);
    let by_result = |node: NodeId| Some((&names[graph[node].results().next()?], node));
    let nodes: FxHashMap<_, _> = graph.walk().into_iter().filter_map(by_result).collect();
    let mut random = fastrand::Rng::with_seed(seed);
    for of_node in records.chunk_by(|a, b| a.result == b.result) {
        let damaged = |record: &Record| LightenError::BadAttribute {
            name: record.name.clone(),
            result: record.result.clone(),
        };
        let node =
            &mut graph[*nodes.get(&of_node[0].result).ok_or_else(|| damaged(&of_node[0]))?];
        for record in of_node {
            let value = node.given(&record.name).and_then(|x| made_up(x, record, &mut random));
            node.set_attribute(&record.name, value.ok_or_else(|| damaged(record))?);
        }
        if of_node.iter().any(|record| trees::describes_trees(node, &record.name)) {
            trees::balance(node);
        }
    }
    Ok(())
}

fn made_up(blank: &AttrValue, record: &Record, random: &mut fastrand::Rng) -> Option<AttrValue> {
    let dtype = as_tensor(blank)?.dtype();
    let zeros = zeros(dtype, &record.shape)?;
    if dtype == DType::Str {
        return Some(like(blank, zeros));
    }
    if !numbers::are_possible(record.statistics) {
        return None;
    }
    let mut bytes = Vec::new();
    numbers::write(dtype, zeros.len(), record.statistics, random, &mut bytes).ok()?;
    Some(like(blank, Tensor::from_bytes(dtype, &record.shape, bytes.into()).ok()?))
}

fn zeros(dtype: DType, shape: &[usize]) -> Option<Tensor> {
    let count = shape.iter().try_fold(1, |count: usize, &size| count.checked_mul(size))?;
    match dtype {
        DType::Str => Tensor::from_strings(shape, vec![Bytes::new(); count]).ok(),
        _ => Tensor::from_bytes(dtype, shape, vec![0; dtype.byte_len(count)?].into()).ok(),
    }
}

fn as_tensor(value: &AttrValue) -> Option<Tensor> {
    match value {
        AttrValue::Tensor(tensor) => Some(tensor.clone()),
        AttrValue::Floats(list) => Some(Tensor::vector(list)),
        AttrValue::Ints(list) => Some(Tensor::vector(list)),
        AttrValue::Strings(list) => Tensor::from_strings(&[list.len()], list.clone()).ok(),
        _ => None,
    }
}

/// The inverse of [`as_tensor`], for an attribute of the kind of `old`.
fn like(old: &AttrValue, tensor: Tensor) -> AttrValue {
    match old {
        AttrValue::Floats(_) => AttrValue::Floats(tensor.to_vec().unwrap_or_default()),
        AttrValue::Ints(_) => AttrValue::Ints(tensor.to_vec().unwrap_or_default()),
        AttrValue::Strings(_) => AttrValue::Strings(tensor.strings().unwrap_or_default().to_vec()),
        _ => AttrValue::Tensor(tensor),
    }
}
