//! Retypes values and inserts casts. A value gets at most one twin, which all readers share.

use graphlathe_ir::{
    Attribute, DType, Graph, Name, Op, Operator, Origin, Tensor, Type, Use, ValueId, Weight, attrs,
    name,
};

use super::flow::{Flow, Slot, is_f32};
use super::options::{FP16_MAX, PrecisionOptions};
use super::ranges::Ranges;

pub(super) fn apply(
    graph: &mut Graph,
    flow: &Flow,
    ranges: &Ranges,
    is_low: &[bool],
    options: &PrecisionOptions,
) {
    let low = options.precision.dtype();
    let follows_low =
        |place: Option<(usize, Slot)>| matches!(place, Some((unit, Slot::Follows)) if is_low[unit]);

    for value in graph.values().filter(|&value| is_f32(graph, value)).collect::<Vec<_>>() {
        let constant = graph.constant(value).filter(|tensor| {
            graph.producer(value).is_none()
                && options.weight_bytes_max.is_none_or(|most| tensor.byte_len() <= most)
        });
        let indifferent =
            |used: &Use| constant.is_none() && matches!(flow.reader(*used), Some((_, Slot::Any)));
        let uses = graph[value].uses().iter().copied().filter(|used| !indifferent(used));
        let (low_uses, wide_uses): (Vec<Use>, Vec<Use>) =
            uses.partition(|&used| follows_low(flow.reader(used)));
        let twin_name =
            name!("{}_{}", graph[value].name, if low == DType::F16 { "fp16" } else { "bf16" });
        if follows_low(flow.writer(value)) {
            retype(graph, value, low);
            if !wide_uses.is_empty() {
                // The f32 form keeps the name, as it may be an output.
                let name = std::mem::replace(&mut graph[value].name, twin_name);
                cast(graph, value, DType::F32, name, &wide_uses);
            }
        } else if low_uses.is_empty() {
            continue;
        } else if let Some(tensor) = constant {
            let narrow = Weight::Dense(narrowed(&tensor, ranges.peak(value), low));
            if wide_uses.is_empty() {
                graph.set_weight(value, narrow);
            } else {
                let twin = graph.add_constant(graph[value].block(), twin_name, narrow);
                low_uses.into_iter().for_each(|used| graph.set_use(used, twin));
            }
        } else {
            cast(graph, value, low, twin_name, &low_uses);
        }
    }
    for block in graph.blocks().into_iter().skip(1) {
        graph.update_ports(block, |declared, ty| {
            ty.leaf_dtype().map_or(declared.clone(), |dtype| declared.with_dtype(dtype))
        });
    }
}

fn retype(graph: &mut Graph, value: ValueId, low: DType) {
    graph[value].ty = graph[value].ty.with_dtype(low);
    let Some(node) = graph.producer(value) else { return };
    let node = &mut graph[node];
    match node.kind() {
        Op::Cast => node.set_attribute("to", low),
        Op::SequenceEmpty => node.set_attribute("dtype", low),
        Op::ConstantOfShape => {
            let filler = node.tensor("value").cloned().unwrap_or_else(|| Tensor::vector(&[0f32]));
            node.set_attribute("value", narrowed(&filler, f32::INFINITY, low));
        }
        _ => {}
    }
}

fn cast(graph: &mut Graph, value: ValueId, to: DType, name: Name, uses: &[Use]) {
    let result = (name, graph[value].ty.with_dtype(to));
    let twin = add_after(graph, super::PASS, Op::Cast, &[value], attrs![to = to], result);
    uses.iter().for_each(|&used| graph.set_use(used, twin));
}

/// Adds a node right after its first input, from whose producer it takes its origin.
pub(super) fn add_after(
    graph: &mut Graph,
    rule: &str,
    op: Op,
    inputs: &[ValueId],
    attributes: Vec<Attribute>,
    result: (Name, Type),
) -> ValueId {
    let name = name!("{}/{op}", result.0);
    let origin = Origin::merge(rule, graph.producer(inputs[0]).map(|source| graph.origin(source)));
    let value =
        graph.add_op(graph.place_after(inputs[0]), Operator::from(op), inputs, attributes, result);
    if let Some(node) = graph.producer(value) {
        (graph[node].name, graph[node].origin) = (name, Some(origin.into()));
    }
    value
}

/// Finite numbers stay finite, and a lone number stays nonzero; otherwise the conversion is deferred.
fn narrowed(tensor: &Tensor, peak: f32, low: DType) -> Tensor {
    let (least, most) = if low == DType::F16 {
        (2f32.powi(-24), FP16_MAX)
    } else {
        (f32::MIN_POSITIVE, f32::from_bits(0x7f7f_0000))
    };
    let out_of_range = peak > most || (tensor.len() == 1 && peak < least);
    let saturated = out_of_range.then(|| tensor.to_vec::<f32>()).flatten().map(|elements| {
        let clamp = |x: f32| {
            if x == 0.0 || !x.is_finite() { x } else { x.abs().clamp(least, most).copysign(x) }
        };
        Tensor::new(tensor.shape(), elements.into_iter().map(clamp))
    });
    let source = saturated.as_ref().unwrap_or(tensor);
    source.converted(low).unwrap_or_else(|| source.clone())
}
