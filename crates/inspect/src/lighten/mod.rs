//! A model without its large weights, and stand-ins for them.
//!
//! A light model is valid ONNX. Each weight that was taken out is an input, and the model's
//! metadata lists those inputs with four statistics of each. Large attributes are emptied and listed too.

mod attributes;
mod numbers;
mod trees;

use std::io::Write;

use graphlathe_ir::{DType, Graph, Model, Name, Names, Source, Tensor, ValueId, Weight};
use graphlathe_passes::run;
use graphlathe_rewrite::manager::Size;
use itertools::Itertools;
use rayon::prelude::*;

use crate::Error;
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
        return Err(Error::Refused("it has been lightened already".into()));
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
    let graph = &mut model.graph;
    let describe = |value: ValueId| {
        let tensor = match &graph[value].weight {
            Some(Weight::Dense(tensor)) => tensor.clone(),
            _ => graph.constant(value)?,
        };
        let is_free = graph[value].source() != Source::Input || graph[value].block() == Graph::MAIN;
        if !is_free || tensor.byte_len() <= most_bytes {
            return None;
        }
        let statistics = numbers::statistics_if_learned(&tensor)?;
        Some((value, tensor, statistics))
    };
    let taken: Vec<_> = graph.values().collect_vec().into_par_iter().filter_map(describe).collect();
    let mut records = Vec::new();
    for (value, tensor, statistics) in &taken {
        let input = graph[*value].source() == Source::Input;
        let stand_in = if input {
            *value
        } else {
            graph.add_input(Graph::MAIN, graph[*value].name.clone(), tensor.ty())
        };
        graph[stand_in].weight = None;
        match graph.producer(*value) {
            _ if input => {}
            // A subgraph may not give an outer value as its output.
            Some(node) if graph.is_output(*value) && graph[*value].block() != Graph::MAIN => {
                graph[node].op = model.opsets.resolve("", "Identity");
                graph[node].set_attributes(Vec::new());
                graph.set_inputs(node, [Some(stand_in)]);
            }
            producer => {
                graph.replace_uses(*value, stand_in);
                producer.into_iter().for_each(|node| graph.remove_node(node));
                graph.remove_value(*value);
            }
        }
        records.push((stand_in, *statistics, input));
    }
    let names = Names::scoped(graph);
    let record = |(value, statistics, input): (ValueId, _, _)| {
        graph[value].name = names[value].clone();
        Record { name: names[value].clone(), statistics, input }
    };
    let weights = records.into_iter().map(record).collect();
    let attributes = attributes::take(graph, most_bytes);
    let version = if attributes.is_empty() { 1 } else { VERSION };
    let manifest = Manifest { version, weights, attributes };
    let json = serde_json::to_vec(&manifest).map_err(|error| Error::Refused(error.to_string()))?;
    model.info.notes.metadata.push((KEY.into(), json.into()));
    let kept_bytes = data_bytes(model, most_bytes);
    Ok(Lightened {
        weights: manifest.weights.len(),
        attributes: manifest.attributes.len(),
        removed_bytes: bytes_before.saturating_sub(kept_bytes),
        kept_bytes,
    })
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
    let refuse = |message: String| Error::Refused(message);
    let metadata = &mut model.info.notes.metadata;
    let position = metadata.iter().position(|(key, _)| key == KEY);
    let (_, json) = metadata
        .remove(position.ok_or_else(|| refuse("it was not made by `graphlathe lighten`".into()))?);
    let damaged =
        |error: serde_json::Error| refuse(format!("its metadata {KEY:?} is damaged: {error}"));
    let json: serde_json::Value = serde_json::from_slice(&json).map_err(damaged)?;
    if json["version"].as_u64() > Some(VERSION.into()) {
        return Err(refuse(format!(
            "its list of weights has version {}, and the newest known is {VERSION}",
            json["version"]
        )));
    }
    let manifest: Manifest = serde_json::from_value(json).map_err(damaged)?;
    attributes::make_up(&mut model.graph, &manifest.attributes, seed)?;
    let graph = &model.graph;
    let mut inputs: rustc_hash::FxHashMap<_, _> =
        graph.inputs().iter().map(|port| (&graph[port.value()].name, port)).collect();
    let stand_in = |record: Record| {
        let port = inputs.remove(&record.name);
        let (dtype, shape) =
            port.and_then(|port| port.declared.dtype().zip(port.declared.fixed_shape()))?;
        let byte_len = dtype
            .byte_len(shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size))?)?;
        let is_sound = numbers::are_possible(record.statistics);
        is_sound.then_some(StandIn { value: port?.value(), record, dtype, shape, byte_len })
    };
    let records = manifest.weights;
    let stand_ins: Vec<StandIn> = (records.iter().cloned().map(stand_in).zip(&records))
        .map(|(stand_in, record)| stand_in.ok_or_else(|| refuse(format!("its listed weight {:?} is no input of a fixed shape, or has impossible statistics", record.name))))
        .try_collect()?;
    match stand_ins.iter().fold(0usize, |sum, stand_in| sum.saturating_add(stand_in.byte_len)) {
        ..=MOST_BYTES => Ok(stand_ins),
        _ => Err(refuse("its weights would take more than the limit of 1 TiB".into())),
    }
}

impl StandIn {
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
        stand_ins
            .iter()
            .zip(tensors)
            .for_each(|(stand_in, tensor)| graph.set_weight(stand_in.value, tensor.into()));
        let weights: rustc_hash::FxHashSet<_> =
            stand_ins.iter().filter(|own| !own.record.input).map(|own| &own.record.name).collect();
        graph.retain_inputs(Graph::MAIN, |_, input| !weights.contains(&input.name));
    }
}
