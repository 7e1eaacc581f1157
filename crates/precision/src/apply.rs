//! Gives each unit its form: retypes values and inserts casts.
//!
//! A value that is needed in both types gets one *twin* of the other type, which all readers share.
//! The twin of a weight is a Cast too, unless the weight is small, so that none is stored twice.

use graphlathe_ir::{DType, Graph, Name, Op, Tensor, Use, ValueId, Weight, attrs, name};
use itertools::Itertools;

use crate::PASS;
use crate::flow::{Access, Flow, Slot, UnitTable, is_f32};
use crate::form::Form;
use crate::insert::Derived;
use crate::limits::FP16_MAX;
use crate::options::PrecisionOptions;
use crate::precision::LowPrecision;
use crate::ranges::Ranges;
use crate::weights::{self, MIN_STORED_ELEMENTS};

/// The smallest positive value of fp16, which is subnormal.
const FP16_MIN: f32 = 1.0 / (1 << 24) as f32;
/// The largest finite value of bf16.
const BF16_MAX: f32 = f32::from_bits(0x7f7f_0000);

pub(crate) fn apply(
    graph: &mut Graph,
    flow: &Flow,
    ranges: &Ranges,
    forms: &UnitTable<Form>,
    options: &PrecisionOptions,
) {
    let applier = Applier { flow, ranges, forms, options };
    for value in graph.values().filter(|&value| is_f32(graph, value)).collect_vec() {
        applier.convert(graph, value);
    }
    // The ports of subgraphs declare the types that their values now have.
    for block in graph.blocks().into_iter().filter(|&block| block != Graph::MAIN) {
        graph.update_ports(block, |declared, ty| match ty.leaf_dtype() {
            Some(dtype) => declared.with_dtype(dtype),
            None => declared.clone(),
        });
    }
}

struct Applier<'a> {
    flow: &'a Flow,
    ranges: &'a Ranges,
    forms: &'a UnitTable<Form>,
    options: &'a PrecisionOptions,
}

impl Applier<'_> {
    /// Gives an f32 value the type that its writer has, and each reader the type that it needs.
    fn convert(&self, graph: &mut Graph, value: ValueId) {
        let precision = self.options.precision;
        let weight = self.weight_to_narrow(graph, value);
        let mut low_uses = Vec::new();
        let mut fp32_uses = Vec::new();
        let mut needs_exact_weight = false;
        for &used in graph[value].uses() {
            let reader = self.flow.reader(used);
            let takes_any_type = reader.is_some_and(|reader| reader.slot == Slot::Any);
            if self.is_low(reader) {
                low_uses.push(used);
            } else if !takes_any_type || weight.is_some() {
                // A Cast of a weight keeps reading the exact numbers.
                fp32_uses.push(used);
                needs_exact_weight |= !self.stores_low(graph, reader, value);
            }
        }

        let low_name = name!("{}_{precision}", graph[value].name);
        if self.is_low(self.flow.writer(value)) {
            retype(graph, value, precision);
            if !fp32_uses.is_empty() {
                // The f32 twin takes the name, as it may be an output.
                let name = std::mem::replace(&mut graph[value].name, low_name);
                cast(graph, value, DType::F32, name, &fp32_uses);
            }
            return;
        }
        if low_uses.is_empty() && (fp32_uses.is_empty() || needs_exact_weight) {
            return;
        }
        let is_small = |weight: &Tensor| weight.len() < MIN_STORED_ELEMENTS;
        let Some(weight) = weight.filter(|weight| !needs_exact_weight || is_small(weight)) else {
            if !low_uses.is_empty() {
                cast(graph, value, precision.dtype(), low_name, &low_uses);
            }
            return;
        };
        let narrow = Weight::Dense(narrowed(&weight, self.ranges.peak(value), precision));
        if needs_exact_weight {
            let twin = graph.add_constant(graph[value].block(), low_name, narrow);
            for used in low_uses {
                graph.set_use(used, twin);
            }
            return;
        }
        graph.set_weight(value, narrow);
        if !fp32_uses.is_empty() {
            let name = name!("{}_fp32", graph[value].name);
            cast(graph, value, DType::F32, name, &fp32_uses);
        }
    }

    /// Whether an fp32 reader of `value` lets it be stored in the low type.
    fn stores_low(&self, graph: &Graph, reader: Option<Access>, value: ValueId) -> bool {
        let Some(Access { unit, slot: Slot::Follows }) = reader else { return false };
        let storable = || weights::storable(graph, self.ranges, self.options, &self.flow[unit]);
        self.forms[unit] == Form::Stored && storable().contains(&value)
    }

    /// Whether a read or a write happens in the low type.
    fn is_low(&self, access: Option<Access>) -> bool {
        let Some(Access { unit, slot }) = access else { return false };
        slot == Slot::Follows && self.forms[unit] == Form::Low
    }

    /// The tensor of `value`, if that is a weight which may be stored in the low type.
    fn weight_to_narrow(&self, graph: &Graph, value: ValueId) -> Option<Tensor> {
        if graph.producer(value).is_some() {
            return None;
        }
        let tensor = graph.constant(value)?;
        let is_too_large = self.options.weight_bytes_max.is_some_and(|max| tensor.byte_len() > max);
        if is_too_large { None } else { Some(tensor) }
    }
}

/// Changes the type of a value, and the attribute by which its producer states that type.
fn retype(graph: &mut Graph, value: ValueId, precision: LowPrecision) {
    let low = precision.dtype();
    graph[value].ty = graph[value].ty.with_dtype(low);
    let Some(node) = graph.producer(value) else { return };
    let node = &mut graph[node];
    match node.kind() {
        Op::Cast => node.set_attribute("to", low),
        Op::SequenceEmpty => node.set_attribute("dtype", low),
        Op::DequantizeLinear if node.given("output_dtype").is_some() => {
            node.set_attribute("output_dtype", low);
        }
        Op::ConstantOfShape => {
            let filler = node.tensor("value").cloned().unwrap_or_else(|| Tensor::vector(&[0f32]));
            node.set_attribute("value", narrowed(&filler, f32::INFINITY, precision));
        }
        _ => {}
    }
}

/// Has `uses` read a Cast of `value`, whose result is called `name`.
fn cast(graph: &mut Graph, value: ValueId, to: DType, name: Name, uses: &[Use]) {
    let ty = graph[value].ty.with_dtype(to);
    let attributes = attrs![to = to];
    let twin =
        Derived { rule: PASS, op: Op::Cast, inputs: &[value], attributes, name, ty }.insert(graph);
    for &used in uses {
        graph.set_use(used, twin);
    }
}

/// `tensor` in the low type. Finite numbers stay finite, and a lone number stays nonzero.
///
/// `peak` bounds its magnitudes. If that shows that all fit, the elements are not read until the
/// result is written.
fn narrowed(tensor: &Tensor, peak: f32, precision: LowPrecision) -> Tensor {
    let (min, max) = match precision {
        LowPrecision::Fp16 => (FP16_MIN, FP16_MAX),
        _ => (f32::MIN_POSITIVE, BF16_MAX),
    };
    let convert =
        |tensor: &Tensor| tensor.converted(precision.dtype()).unwrap_or_else(|| tensor.clone());
    let may_overflow = peak > max;
    let may_vanish = tensor.len() == 1 && peak < min;
    if (may_overflow || may_vanish)
        && let Some(elements) = tensor.to_vec::<f32>()
    {
        let saturate = |x: f32| {
            if x == 0.0 || !x.is_finite() { x } else { x.abs().clamp(min, max).copysign(x) }
        };
        return convert(&Tensor::new(tensor.shape(), elements.into_iter().map(saturate)));
    }
    convert(tensor)
}
