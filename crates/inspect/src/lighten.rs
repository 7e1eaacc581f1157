//! A model without its large weights, and stand-ins for them.
//!
//! A light model is valid ONNX. Each weight that was taken out is an input, and the model's
//! metadata lists those inputs with four statistics of each.

use std::io::Write;

use graphlathe_ir::{DType, Graph, Model, Name, Names, Source, Tensor, ValueId, Weight};
use graphlathe_passes::manager::{Size, run};
use itertools::Itertools;
use rayon::prelude::*;

use crate::Error;
use crate::stats::{Moments, in_calls};

const KEY: &str = "graphlathe.lightened";
const VERSION: u32 = 1;
/// A larger magnitude marks a mask, not something learned.
const LARGEST_LEARNED: f64 = 1e8;
/// The stand-ins of one model may not be larger, so that a small file cannot fill a disk.
const MOST_BYTES: usize = 1 << 40;
/// How many different numbers a stand-in is shuffled from.
const POOL: usize = 1 << 14;

#[derive(serde::Serialize, serde::Deserialize)]
struct Manifest {
    version: u32,
    weights: Vec<Record>,
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
struct Record {
    name: Name,
    /// `min`, `max`, `mean` and `std`; `None` for types that are not plain numbers.
    statistics: Option<[f64; 4]>,
    /// Whether it was the default of an input, and so stays an input.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    input: bool,
}

/// What [`lighten`] did.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Lightened {
    /// How many weights were taken out.
    pub weights: usize,
    /// Their bytes.
    pub removed_bytes: usize,
    /// The bytes of the tensors that are still in the model, as they were.
    pub kept_bytes: usize,
}

/// Takes out each weight of more than `most_bytes`. Masks and tables of indices stay, since the
/// model would not run on stand-ins for them.
pub fn lighten(model: &mut Model, most_bytes: usize) -> Result<Lightened, Error> {
    if model.info.notes.metadata.iter().any(|(key, _)| key == KEY) {
        return Err(Error::Refused("it has been lightened already".into()));
    }
    let in_functions = model.functions.iter().map(|function| &function.body);
    let hidden =
        in_functions.flat_map(|body| body.values().filter_map(|value| body.constant(value)));
    let hidden = hidden.chain(in_calls(model).map(|(_, tensor)| tensor));
    if hidden.map(|tensor| tensor.byte_len()).max() > Some(most_bytes) {
        run(model, "inline-functions,remove-dead")?;
    }
    if model.info.ir_version < 4 {
        run(model, "constants-to-weights")?;
    }
    // Training graphs hold weights too.
    model.info.notes.carried = Default::default();
    let graph = &mut model.graph;
    let describe = |value: ValueId| {
        let tensor = match &graph[value].weight {
            Some(Weight::Dense(tensor)) => tensor.clone(),
            _ => graph.constant(value)?,
        };
        let is_free = graph[value].source() != Source::Input || graph[value].block() == Graph::MAIN;
        (is_free
            && tensor.byte_len() > most_bytes
            && !matches!(tensor.dtype(), DType::Bool | DType::I64 | DType::Str))
        .then_some(())?;
        let moments = Moments::of(&tensor);
        let is_mask = |m: Moments| {
            m.non_finite > 0 || (tensor.dtype().is_float() && m.min < -LARGEST_LEARNED)
        };
        (!moments.is_some_and(is_mask))
            .then(|| (value, tensor, moments.map(|m| [m.min, m.max, m.mean, m.deviation()])))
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
    let manifest =
        Manifest { version: VERSION, weights: records.into_iter().map(record).collect() };
    let json = serde_json::to_vec(&manifest).map_err(|error| Error::Refused(error.to_string()))?;
    model.info.notes.metadata.push((KEY.into(), json.into()));
    let removed_bytes = taken.iter().map(|(_, tensor, _)| tensor.byte_len()).sum();
    Ok(Lightened {
        weights: taken.len(),
        removed_bytes,
        kept_bytes: Size::of(model).constant_bytes,
    })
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

/// Takes the list of weights out of a light model. Each is then to be [placed](StandIn::place).
pub fn stand_ins(model: &mut Model) -> Result<Vec<StandIn>, Error> {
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
    let graph = &model.graph;
    let mut inputs: rustc_hash::FxHashMap<_, _> =
        graph.inputs().iter().map(|port| (&graph[port.value()].name, port)).collect();
    let stand_in = |record: Record| {
        let port = inputs.remove(&record.name);
        let (dtype, shape) =
            port.and_then(|port| port.declared.dtype().zip(port.declared.fixed_shape()))?;
        let byte_len = dtype
            .byte_len(shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size))?)?;
        let is_sound = record.statistics.is_none_or(|[min, max, _, std]| min <= max && std >= 0.0);
        is_sound.then_some(StandIn { value: port?.value(), record, dtype, shape, byte_len })
    };
    let records = serde_json::from_value::<Manifest>(json).map_err(damaged)?.weights;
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
        let count: usize = self.shape.iter().product();
        let encode = |numbers: &[f64]| {
            Tensor::from_f64s(self.dtype, &[numbers.len()], numbers.iter().copied())
                .map(|tensor| tensor.bytes().into_owned())
        };
        let Some(statistics @ [min, max, ..]) =
            self.record.statistics.filter(|_| encode(&[]).is_some() && count > 2)
        else {
            // Clearing each byte's second bit keeps the 8-bit floats small and finite.
            let mask = if self.dtype.is_integer() { 0xff } else { 0xbf };
            return (0..self.byte_len).try_for_each(|_| out.write_all(&[random.u8(..) & mask]));
        };
        let pool = encode(&pool(statistics, count, self.dtype.is_integer(), &mut random))
            .unwrap_or_default();
        let mut pool = pool.chunks(self.dtype.bits() / 8).collect_vec();
        out.write_all(&encode(&[min, max]).unwrap_or_default())?;
        for start in (2..count).step_by(pool.len()) {
            random.shuffle(&mut pool);
            out.write_all(&pool[..pool.len().min(count - start)].concat())?;
        }
        Ok(())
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

/// Normal numbers, clamped to the range, and moved and stretched until a tensor of `count` elements
/// that starts with the two extremes has the wanted moments.
fn pool(
    [min, max, mean, std]: [f64; 4],
    count: usize,
    whole: bool,
    random: &mut fastrand::Rng,
) -> Vec<f64> {
    const ROUNDS: usize = 40;
    let (all, rest) = (count as f64, (count - 2) as f64);
    let wanted_mean = (mean * all - min - max) / rest;
    let of_extremes = (min - mean).powi(2) + (max - mean).powi(2);
    let wanted_std =
        ((std * std * all - of_extremes) / rest - (wanted_mean - mean).powi(2)).max(0.0).sqrt();
    let normal = |_| {
        (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos()
    };
    let normals = (0..POOL.min(count - 2)).map(normal).collect_vec();
    let (mut centre, mut spread, mut numbers) = (wanted_mean, wanted_std, Vec::new());
    for _ in 0..ROUNDS {
        let clamped = normals.iter().map(|z| (centre + spread * z).max(min).min(max));
        numbers = clamped.map(|x| if whole { x.round() } else { x }).collect();
        let got = Moments::of_slice(&numbers);
        if (got.mean - wanted_mean).abs().max((got.deviation() - wanted_std).abs())
            <= 1e-3 * wanted_std
        {
            break;
        }
        let inside =
            numbers.iter().filter(|&&x| min < x && x < max).count() as f64 / numbers.len() as f64;
        centre += (wanted_mean - got.mean) / inside.max(0.25);
        spread *= (wanted_std / got.deviation().max(f64::MIN_POSITIVE)).clamp(0.5, 2.0);
    }
    numbers
}
