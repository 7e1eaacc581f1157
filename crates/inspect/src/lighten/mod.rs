//! A model without its large weights, and stand-ins for them.
//!
//! A light model is valid ONNX. Each weight that was taken out is an input, and the model's
//! metadata lists those inputs with four statistics of each. Large attributes are emptied and listed too.

mod attributes;
mod numbers;
mod trees;

use std::io::Write;

use graphlathe_ir::{
    DType, Graph, Model, Name, Names, Op, Operator, Port, Source, Tensor, ValueId, Weight,
};
use graphlathe_passes::run;
use graphlathe_rewrite::manager::Size;
use itertools::Itertools;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::{Error, LightenError};
use numbers::Statistics;

const KEY: &str = "graphlathe.lightened";
/// Version 2 adds the list of attributes. A model without one is still written as version 1.
const VERSION: u32 = 2;
/// The stand-ins of one model may not be larger, so that a small file cannot fill a disk.
const MOST_BYTES: usize = 1 << 40;

#[derive(serde::Serialize, serde::Deserialize)]
struct Manifest {
    version: u32,
    weights: Vec<Record>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    attributes: Vec<attributes::Record>,
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
struct Record {
    name: Name,
    statistics: Statistics,
    /// Whether it was the default of an input, and so stays an input.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    input: bool,
}

/// What [`lighten`] did.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Lightened {
    /// How many weights were taken out.
    pub weights: usize,
    /// How many attributes were emptied.
    pub attributes: usize,
    /// The bytes of both.
    pub removed_bytes: usize,
    /// The bytes of the tensors, lists and texts that are still in the model, as they were.
    pub kept_bytes: usize,
}

/// Takes out each weight and attribute of more than `most_bytes`. Masks and tables of indices stay, since the
/// model would not run on stand-ins for them.
pub fn lighten(model: &mut Model, most_bytes: usize) -> Result<Lightened, Error> {
    if model.info.notes.metadata.iter().any(|(key, _)| key == KEY) {
        return Err(LightenError::AlreadyLight.into());
    }
    if largest_in_functions(model) > most_bytes {
        run(model, "inline-functions,remove-dead")?;
    }
    if model.info.ir_version < 4 {
        run(model, "constants-to-weights")?;
    }
    // Training graphs hold weights too.
    model.info.notes.carried = Default::default();
    let bytes_before = data_bytes(model, most_bytes);
    let weights = take_weights(model, most_bytes);
    let attributes = attributes::take(&mut model.graph, most_bytes);
    let version = if attributes.is_empty() { 1 } else { VERSION };
    let manifest = Manifest { version, weights, attributes };
    let json = serde_json::to_vec(&manifest).map_err(damaged)?;
    model.info.notes.metadata.push((KEY.into(), json.into()));
    let kept_bytes = data_bytes(model, most_bytes);
    Ok(Lightened {
        weights: manifest.weights.len(),
        attributes: manifest.attributes.len(),
        removed_bytes: bytes_before.saturating_sub(kept_bytes),
        kept_bytes,
    })
}

/// A weight that is to be taken out.
struct Learned {
    value: ValueId,
    tensor: Tensor,
    statistics: Statistics,
    /// Whether it is the default of an input.
    is_input: bool,
}

/// Makes an input of each learned weight of more than `most_bytes`.
fn take_weights(model: &mut Model, most_bytes: usize) -> Vec<Record> {
    let opset = model.opset().unwrap_or(0);
    let graph = &mut model.graph;
    let values = graph.values().collect_vec().into_par_iter();
    let weights: Vec<_> = values.filter_map(|value| as_learned(graph, value, most_bytes)).collect();
    let inputs = weights.iter().map(|weight| make_input(graph, opset, weight)).collect_vec();

    let names = Names::scoped(graph);
    let mut records = Vec::new();
    for (weight, input) in weights.iter().zip(inputs) {
        let name = names[input].clone();
        graph[input].name = name.clone();
        records.push(Record { name, statistics: weight.statistics, input: weight.is_input });
    }
    records
}

fn as_learned(graph: &Graph, value: ValueId, most_bytes: usize) -> Option<Learned> {
    let tensor = match &graph[value].weight {
        Some(Weight::Dense(tensor)) => tensor.clone(),
        _ => graph.constant(value)?,
    };
    let is_input = graph[value].source() == Source::Input;
    let is_subgraph_input = is_input && graph[value].block() != Graph::MAIN;
    if is_subgraph_input || tensor.byte_len() <= most_bytes {
        return None;
    }
    let statistics = numbers::statistics_if_learned(&tensor)?;
    Some(Learned { value, tensor, statistics, is_input })
}

/// Returns the input of the main graph that takes the weight's place.
fn make_input(graph: &mut Graph, opset: i64, weight: &Learned) -> ValueId {
    let value = weight.value;
    if weight.is_input {
        graph[value].weight = None;
        return value;
    }
    let input = graph.add_input(Graph::MAIN, graph[value].name.clone(), weight.tensor.ty());
    let producer = graph.producer(value);
    // A subgraph may not give an outer value as its output.
    if let Some(node) = producer
        && graph.is_output(value)
        && graph[value].block() != Graph::MAIN
    {
        graph[node].op = Operator::at(Op::Identity, opset);
        graph[node].set_attributes(Vec::new());
        graph.set_inputs(node, [Some(input)]);
        return input;
    }
    graph.replace_uses(value, input);
    if let Some(node) = producer {
        graph.remove_node(node);
    }
    graph.remove_value(value);
    input
}

/// The bytes of the largest weight or attribute that a function has, or is called with.
fn largest_in_functions(model: &Model) -> usize {
    let mut largest = 0;
    let mut attributes = Vec::new();
    for function in &model.functions {
        let body = &function.body;
        let weights = body.values().filter_map(|value| body.constant(value));
        largest = weights.map(|tensor| tensor.byte_len()).fold(largest, usize::max);
        attributes.extend(&function.defaults);
        attributes.extend(body.walk().into_iter().flat_map(|node| body[node].attributes()));
    }
    let nodes = model.graph.walk().into_iter().map(|node| &model.graph[node]);
    let calls = nodes.filter(|node| model.function(&node.op).is_some());
    attributes.extend(calls.flat_map(|call| call.attributes()));
    attributes.into_iter().map(|x| attributes::byte_len(&x.value)).fold(largest, usize::max)
}

/// The bytes of all tensors, and of the lists and texts in attributes that are more than settings.
fn data_bytes(model: &Model, most_bytes: usize) -> usize {
    let mut bytes = Size::of(model).constant_bytes;
    for node in model.graphs().flat_map(|graph| graph.walk().into_iter().map(|node| &graph[node])) {
        let is_standard = node.op.id().is_standard();
        let values = node.attributes().iter().map(|attribute| &attribute.value);
        let lengths = values.filter(|value| value.tensors().is_empty()).map(attributes::byte_len);
        bytes += lengths.filter(|&len| !is_standard || len > most_bytes).sum::<usize>();
    }
    bytes
}

/// A weight that is to be made up.
pub struct StandIn {
    value: ValueId,
    record: Record,
    /// Its element type.
    pub dtype: DType,
    /// Its shape.
    pub shape: Vec<usize>,
    /// How many bytes [`StandIn::write`] writes.
    pub byte_len: usize,
}

/// Makes up a light model's attributes, and takes out its list of weights. Each of those is then to
/// be [placed](StandIn::place).
pub fn stand_ins(model: &mut Model, seed: u64) -> Result<Vec<StandIn>, Error> {
    let manifest = take_manifest(model)?;
    attributes::make_up(&mut model.graph, &manifest.attributes, seed)?;
    let graph = &model.graph;
    let mut inputs: FxHashMap<_, _> =
        graph.inputs().iter().map(|port| (&graph[port.value()].name, port)).collect();
    let mut stand_ins = Vec::new();
    let mut bytes = 0usize;
    for record in manifest.weights {
        let input = inputs.remove(&record.name);
        let Some(stand_in) = input.and_then(|input| StandIn::new(input, &record)) else {
            return Err(LightenError::BadWeight { name: record.name }.into());
        };
        bytes = bytes.saturating_add(stand_in.byte_len);
        stand_ins.push(stand_in);
    }
    if bytes > MOST_BYTES {
        return Err(LightenError::WeightsTooLarge.into());
    }
    Ok(stand_ins)
}

/// Removes the list of what was taken out from the model's metadata.
fn take_manifest(model: &mut Model) -> Result<Manifest, LightenError> {
    let metadata = &mut model.info.notes.metadata;
    let position = metadata.iter().position(|(key, _)| key == KEY).ok_or(LightenError::NotLight)?;
    let (_, json) = metadata.remove(position);
    let json: serde_json::Value = serde_json::from_slice(&json).map_err(damaged)?;
    if let Some(version) = json["version"].as_u64()
        && version > VERSION.into()
    {
        return Err(LightenError::TooNew { version, newest: VERSION });
    }
    serde_json::from_value(json).map_err(damaged)
}

fn damaged(cause: serde_json::Error) -> LightenError {
    LightenError::Damaged { key: KEY, cause }
}

impl StandIn {
    /// `None` if the input has no fixed shape, or if no numbers have the recorded statistics.
    fn new(input: &Port, record: &Record) -> Option<StandIn> {
        if !numbers::are_possible(record.statistics) {
            return None;
        }
        let dtype = input.declared.dtype()?;
        let shape = input.declared.fixed_shape()?;
        let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size))?;
        let byte_len = dtype.byte_len(count)?;
        Some(StandIn { value: input.value(), record: record.clone(), dtype, shape, byte_len })
    }

    /// Writes elements with the recorded range, mean and standard deviation.
    pub fn write(&self, seed: u64, out: &mut impl Write) -> std::io::Result<()> {
        let mut random =
            fastrand::Rng::with_seed(seed.wrapping_mul(1 << 32) ^ self.value.index() as u64);
        let count = self.shape.iter().product();
        numbers::write(self.dtype, count, self.record.statistics, &mut random, out)
    }

    /// Makes each of `tensors` the weight of its stand-in.
    pub fn place(model: &mut Model, stand_ins: &[StandIn], tensors: Vec<Tensor>) {
        let graph = &mut model.graph;
        for (stand_in, tensor) in stand_ins.iter().zip(tensors) {
            graph.set_weight(stand_in.value, tensor.into());
        }
        let weights: FxHashSet<_> =
            stand_ins.iter().filter(|own| !own.record.input).map(|own| &own.record.name).collect();
        graph.retain_inputs(Graph::MAIN, |_, input| !weights.contains(&input.name));
    }
}
