//! Hazards that start where a value is used, and cover the arithmetic that leads there.

use graphlathe_ir::{DType, Graph, NodeId, NodeTable, Op, ValueId};
use graphlathe_rewrite::Matching;

use crate::flow::{Flow, Role, Slot, Unit, UnitId, UnitTable};
use crate::reason::Reason;
use crate::work::is_heavy;

/// How many products and moves may lie between an input and its power spectrum.
const MAX_TRANSFORM_STEPS: usize = 16;

/// The units that turn small errors of an operand into large ones, and the arithmetic that leads
/// to those operands, back to a matrix product or a norm. A unit may be listed more than once.
pub(super) fn sensitive_arithmetic(graph: &Graph, flow: &Flow) -> Vec<(UnitId, Reason)> {
    let mut found = Vec::new();
    let mut pending = Vec::new();
    for (id, unit) in flow.units() {
        if let Some(reason) = sensitivity(graph, unit) {
            found.push((id, reason));
            // The image that these sample from is ordinary data.
            let images =
                if matches!(unit.op(graph), Op::GridSample | Op::RoiAlign) { 1 } else { 0 };
            pending.extend(unit.reads.iter().skip(images).map(|read| (read.value, reason)));
        } else if unit.role == Role::Node {
            // An operand that is f32 even in a low node, such as the scales of a Resize.
            let fixed = unit.reads.iter().filter(|read| read.slot == Slot::Fixed);
            pending.extend(fixed.map(|read| (read.value, Reason::Coordinates)));
        }
    }
    let mut visited = UnitTable::default();
    while let Some((value, reason)) = pending.pop() {
        let Some(writer) = flow.writer(value) else { continue };
        let unit = &flow[writer.unit];
        if is_heavy(graph, unit.node) || !visited.insert(writer.unit) {
            continue;
        }
        found.push((writer.unit, reason));
        if !unit.op(graph).normalises() {
            pending.extend(unit.operands().map(|value| (value, reason)));
        }
    }
    found
}

/// Why small errors in the operands of a unit have large effects, if they do.
fn sensitivity(graph: &Graph, unit: &Unit) -> Option<Reason> {
    if unit.role == Role::State {
        return Some(Reason::LoopState);
    }
    Some(match unit.op(graph) {
        Op::Cos | Op::Sin | Op::Tan => Reason::Angles,
        Op::Ceil | Op::Floor | Op::Mod | Op::Round => Reason::Rounding,
        Op::Cast if graph[unit.node].dtype("to").is_some_and(DType::is_integer) => Reason::Rounding,
        Op::Log => Reason::Logarithm,
        Op::CumSum => Reason::RunningSum,
        Op::AffineGrid | Op::GridSample | Op::Range | Op::RoiAlign => Reason::Coordinates,
        _ => return None,
    })
}

/// All that a shape is computed from: one flipped rounding changes the size of an output.
pub(super) fn shape_arithmetic(graph: &Graph, flow: &Flow) -> Vec<UnitId> {
    let mut pending: Vec<ValueId> =
        graph.walk().into_iter().flat_map(|node| size_operands(graph, node)).collect();
    let mut visited = NodeTable::default();
    let mut found = Vec::new();
    while let Some(value) = pending.pop() {
        if let Some(writer) = flow.writer(value) {
            found.push(writer.unit);
        }
        let Some(node) = graph.producer(value) else { continue };
        if !visited.insert(node) {
            continue;
        }
        // Comparing values, or picking among them, is not arithmetic on them.
        let is_comparison = graph[value].ty.dtype() == Some(DType::Bool);
        if !is_comparison && !gives_indices_or_sizes(graph[node].kind()) {
            pending.extend(graph[node].operands());
        }
    }
    found
}

/// The operands of a node that set the size of its result.
fn size_operands(graph: &Graph, node: NodeId) -> impl Iterator<Item = ValueId> {
    let positions = match graph[node].kind() {
        Op::ConstantOfShape | Op::Range => 0..3,
        Op::Expand | Op::Pad | Op::Reshape | Op::Tile | Op::TopK => 1..2,
        Op::Slice => 1..3,
        Op::Resize => 2..4,
        _ => 0..0,
    };
    positions.filter_map(move |index| graph[node].input(index))
}

fn gives_indices_or_sizes(op: Op) -> bool {
    let gives_indices =
        matches!(op, Op::ArgMax | Op::ArgMin | Op::NonMaxSuppression | Op::NonZero | Op::TopK);
    gives_indices || matches!(op, Op::Shape | Op::Size)
}

/// Each `re² + im²` of an input, and the transform before it.
///
/// A power spectrum grows with the square of the input's level, of which made-up samples say
/// nothing: audio may reach 1 or 32768.
pub(super) fn power_spectra(graph: &Graph, flow: &Flow) -> Vec<UnitId> {
    let mut found = Vec::new();
    for (_, sum) in flow.units().filter(|(_, unit)| unit.op(graph) == Op::Add) {
        if !sum.operands().all(|value| squared_value(graph, value).is_some()) {
            continue;
        }
        for square in sum.operands() {
            if let Some(part) = squared_value(graph, square)
                && let Some(transform) = linear_path_to_input(graph, part)
            {
                let values = transform.into_iter().chain([square]).chain(sum.results());
                found.extend(values.filter_map(|value| flow.writer(value)).map(|by| by.unit));
            }
        }
    }
    found
}

/// `x`, if `square` is `x * x`.
fn squared_value(graph: &Graph, square: ValueId) -> Option<ValueId> {
    let [a, b] = graph.operands_of(square, Op::Mul)?;
    if a == b { Some(a) } else { None }
}

/// The values from `value` back to an input, if only a few products and moves lie between.
fn linear_path_to_input(graph: &Graph, mut value: ValueId) -> Option<Vec<ValueId>> {
    let mut path = Vec::new();
    while let Some(node) = graph.producer(value) {
        let is_linear = is_heavy(graph, node) || graph[node].kind().moves_data();
        if !is_linear || path.len() == MAX_TRANSFORM_STEPS {
            return None;
        }
        path.push(value);
        value = graph[node].operands().find(|&operand| graph.constant(operand).is_none())?;
    }
    Some(path)
}
