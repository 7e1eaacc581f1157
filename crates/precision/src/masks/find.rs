//! Finds the values that are masks, by following each huge constant through the graph.

use graphlathe_ir::{DType, Graph, NodeId, Op, Tensor, ValueId};
use graphlathe_rewrite::matchers::masks::original_bias;
use rustc_hash::FxHashMap;

use crate::ranges::Ranges;

/// A score that is added to a number from here down is lost in its rounding, even in fp32.
const HUGE: f32 = -1e9;

/// A value whose elements are either one huge negative number or moderate.
#[derive(Clone, Copy)]
pub(super) struct Mask {
    /// The huge number, which may be minus infinity.
    pub huge: f32,
    /// The peak of the moderate elements.
    pub moderate: f32,
}

pub(super) type Masks = FxHashMap<ValueId, Mask>;

pub(super) fn find_masks(graph: &Graph, ranges: &Ranges) -> Masks {
    let mut masks = Masks::default();
    for value in graph.values() {
        let may_be_mask = ranges.peak(value) >= HUGE.abs() || ranges.holds_non_finite(value);
        if may_be_mask
            && let Some(tensor) = graph.constant(value)
            && let Some(mask) = mask_in_tensor(&tensor)
        {
            masks.insert(value, mask);
        }
    }
    for node in graph.walk() {
        if let Some(mask) = mask_in_results(graph, ranges, &masks, node) {
            masks.extend(graph[node].results().map(|value| (value, mask)));
        }
    }
    masks
}

fn mask_in_tensor(tensor: &Tensor) -> Option<Mask> {
    let elements = tensor.to_vec::<f32>()?;
    let huge = elements.iter().copied().find(|&element| element <= HUGE)?;
    let others = elements.into_iter().filter(|&element| element != huge);
    Some(Mask { huge, moderate: others.map(f32::abs).fold(0.0, f32::max) })
}

/// The mask that the results of a node are, given the `masks` among its operands.
fn mask_in_results(graph: &Graph, ranges: &Ranges, masks: &Masks, id: NodeId) -> Option<Mask> {
    let node = &graph[id];
    if node.kind() == Op::ConstantOfShape {
        return mask_in_tensor(node.tensor("value")?);
    }
    let floats = || node.operands().filter(|&value| graph[value].ty.dtype() == Some(DType::F32));
    let operand_masks = || floats().filter_map(|value| masks.get(&value));
    let other_peaks =
        || floats().filter(|value| !masks.contains_key(value)).map(|value| ranges.peak(value));
    let mask = *operand_masks().next()?;
    let is_only_mask = operand_masks().count() == 1;
    match node.kind() {
        Op::Add if is_only_mask => {
            Some(Mask { moderate: mask.moderate + other_peaks().sum::<f32>(), ..mask })
        }
        Op::Sub if original_bias(graph, node.output(0)?).is_some() => Some(mask),
        // The usual (1 - keep) * huge. With an infinity, that would give NaN.
        Op::Mul if is_only_mask => {
            let is_finite_or_zero = mask.huge.is_finite() && mask.moderate == 0.0;
            let only_switches = other_peaks().all(|peak| peak <= 1.0);
            if is_finite_or_zero && only_switches { Some(mask) } else { None }
        }
        op if op.moves_data() && operand_masks().all(|other| other.huge == mask.huge) => {
            let peaks = operand_masks().map(|other| other.moderate).chain(other_peaks());
            Some(Mask { moderate: peaks.fold(0.0, f32::max), ..mask })
        }
        _ => None,
    }
}
