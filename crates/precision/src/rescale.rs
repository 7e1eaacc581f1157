//! Shrinks a residual stream that would overflow fp16.
//!
//! If a stream is read only through normalisations, its scale does not matter: its writers can be
//! multiplied by 2^-k and the epsilons of the norms by 4^-k. Powers of two make that exact.

use graphlathe_ir::{DType, Graph, NodeId, Op, Tensor, Use, ValueId, name};
use graphlathe_passes::sanitize::dead_code::remove_dead;
use graphlathe_rewrite::{Context, Matching, Trade};
use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::apply::add_after;
use super::options::PrecisionOptions;
use super::ranges::Ranges;

const RULE: &str = "rescale-stream";
/// Beyond this the small values of the stream, and its writers' weights, lose their precision.
const MAX_SHIFT: i32 = 12;

/// Values that are sums and rearrangements of one another, and that only norms read.
#[derive(Default)]
struct Stream {
    members: Vec<ValueId>,
    /// The places where other values enter it.
    entries: Vec<Use>,
    norms: Vec<NodeId>,
}

fn is_norm(graph: &Graph, node: NodeId) -> bool {
    let normalises = matches!(
        graph[node].kind(),
        Op::GroupNormalization
            | Op::InstanceNormalization
            | Op::LayerNormalization
            | Op::RMSNormalization
    );
    normalises && (1..graph[node].outputs().len()).all(|index| !graph.uses_result(node, index))
}

/// The inputs of a node whose result scales with them.
fn carried_inputs(graph: &Graph, node: NodeId) -> std::ops::Range<usize> {
    match graph[node].kind() {
        Op::Add | Op::Concat | Op::Sub | Op::Sum => 0..graph[node].inputs().len(),
        Op::Gather if graph[node].input(0).is_some_and(|table| graph.constant(table).is_some()) => {
            0..0
        }
        Op::Flatten
        | Op::Gather
        | Op::Identity
        | Op::Reshape
        | Op::Slice
        | Op::Squeeze
        | Op::Transpose
        | Op::Unsqueeze => 0..1,
        _ => 0..0,
    }
}

/// For each value, whether all that reads it is a norm or passes it on to one.
fn scale_free(graph: &Graph) -> Vec<bool> {
    let mut free = vec![false; graph.value_capacity()];
    for node in graph.walk().into_iter().rev() {
        let Some(value) = graph[node].output(0).filter(|&value| {
            graph[node].outputs().len() == 1 && graph[value].ty.dtype() == Some(DType::F32)
        }) else {
            continue;
        };
        let ignores_scale = |used: &Use| {
            let Some(user) = used.node() else { return false };
            let passes_on = carried_inputs(graph, user).contains(&(used.index as usize))
                && graph[user].results().all(|result| free[result.index()]);
            passes_on
                || (used.index == 0 && (is_norm(graph, user) || graph[user].kind() == Op::Shape))
        };
        free[value.index()] = graph[value].uses().iter().all(ignores_scale);
    }
    free
}

/// The whole stream that `start` is part of.
fn stream(graph: &Graph, start: ValueId, free: &[bool], seen: &mut FxHashSet<ValueId>) -> Stream {
    let (mut stream, mut pending) = (Stream::default(), vec![start]);
    while let Some(value) = pending.pop() {
        let Some(node) = graph.producer(value).filter(|_| seen.insert(value)) else { continue };
        stream.members.push(value);
        for used in carried_inputs(graph, node).map(|index| Use::by_node(node, index)) {
            match graph.used(used) {
                Some(operand) if free[operand.index()] => pending.push(operand),
                _ => stream.entries.push(used),
            }
        }
        for user in graph.consumers(value).filter(|&user| graph[user].kind() != Op::Shape) {
            if is_norm(graph, user) {
                stream.norms.push(user)
            } else {
                pending.extend(graph[user].results())
            }
        }
    }
    stream
}

pub(super) fn shrink_streams(
    graph: &mut Graph,
    ranges: &mut Ranges,
    options: &PrecisionOptions,
    context: &mut Context<'_>,
) {
    let (free, mut seen, room) = (scale_free(graph), FxHashSet::default(), options.stream_limit());
    let overflows = |value: &ValueId| {
        free[value.index()] && ranges.peak(*value) > room && ranges.peak(*value).is_finite()
    };
    let streams = graph
        .values()
        .filter(overflows)
        .map(|start| stream(graph, start, &free, &mut seen))
        .collect_vec();
    for stream in streams.into_iter().filter(|stream| !stream.norms.is_empty()) {
        let peak = stream.members.iter().map(|&value| ranges.peak(value)).fold(0.0, f32::max);
        let shift = ((peak / room).log2().ceil() as i32).clamp(1, MAX_SHIFT);
        if context.permit(RULE, || graph.describe(stream.norms[0])) {
            shrink(graph, ranges, &stream, 0.5f32.powi(shift));
            context.note(format!("a residual stream that reaches {peak:.0} was scaled by 2^-{shift}, exactly, to fit fp16"));
        }
    }
    remove_dead(graph);
}

fn shrink(graph: &mut Graph, ranges: &mut Ranges, stream: &Stream, factor: f32) {
    for &norm in &stream.norms {
        let epsilon = graph[norm].float("epsilon").unwrap_or(0.0) * factor * factor;
        graph[norm].set_attribute("epsilon", epsilon);
    }
    stream.entries.iter().for_each(|&used| scale_use(graph, ranges, used, factor));
    for &value in &stream.members {
        let Some(node) = graph.producer(value) else { continue };
        // The inputs that a writer is linear in. Scaling its weights keeps its own result in range.
        let is_own = |input: usize| {
            let weight =
                graph[node].input(input).and_then(|weight| Some((weight, graph.constant(weight)?)));
            weight.is_some_and(|(weight, tensor)| {
                graph.only_consumer(weight).is_some() || tensor.byte_len() <= Trade::MAX_GROWTH
            })
        };
        let linear: &[usize] = match graph[node].kind() {
            _ if !carried_inputs(graph, node).is_empty() => &[],
            Op::Conv | Op::ConvTranspose | Op::Gemm | Op::MatMul | Op::Mul if is_own(1) => &[1, 2],
            Op::Conv | Op::ConvTranspose | Op::Gemm | Op::MatMul => &[0, 2],
            _ => {
                let uses = graph[value].uses().to_vec();
                let scaled = scaled(graph, ranges, value, factor);
                uses.into_iter().for_each(|used| graph.set_use(used, scaled));
                continue;
            }
        };
        linear
            .iter()
            .for_each(|&input| scale_use(graph, ranges, Use::by_node(node, input), factor));
        ranges.scale(value, value, factor);
        // It is another quantity now, and must not be matched with the original's by name.
        graph[value].name = name!("{}_scaled", graph[value].name);
    }
}

fn scale_use(graph: &mut Graph, ranges: &mut Ranges, used: Use, factor: f32) {
    if let Some(value) = graph.used(used) {
        let scaled = scaled(graph, ranges, value, factor);
        graph.set_use(used, scaled);
    }
}

fn scaled(graph: &mut Graph, ranges: &mut Ranges, value: ValueId, factor: f32) -> ValueId {
    let (name, block) = (name!("{}_scaled", graph[value].name), graph[value].block());
    let scaled =
        match graph.constant(value).and_then(|tensor| tensor.scaled(&[factor], tensor.len())) {
            Some(tensor) => graph.add_constant(block, name, tensor),
            None => {
                let number =
                    graph.add_constant(block, name!("{name}/constant"), Tensor::scalar(factor));
                ranges.set_bound(number, factor);
                let result = (name, graph[value].ty.clone());
                add_after(graph, RULE, Op::Mul, &[value, number], Vec::new(), result)
            }
        };
    ranges.scale(value, scaled, factor);
    scaled
}
