//! What the rules for Circle build with. All shapes are fixed here.

use graphlathe_ir::{DType, Graph, NodeId, Op, Operand, Tensor, ValueId, attrs, op};
use graphlathe_rewrite::matchers::transposes::{compose, transposed};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure};
use itertools::Itertools;
use rustc_hash::FxHashSet;

pub use graphlathe_rewrite::bounds::is_weight;

/// The most entries of a table of indices or factors that a rule works out.
const MAX_TABLE: i64 = 1 << 24;

/// Like [`op!`], for one of Circle's operators.
macro_rules! circle {
    ($patch:expr, $name:ident($($input:expr),* $(; $($key:ident = $value:expr),*)?)) => {{
        let inputs = vec![$(graphlathe_ir::Operand::from($input)),*];
        let attributes = graphlathe_ir::attrs![$($($key = $value),*)?];
        let op = $crate::passes::dialect::op(stringify!($name));
        $patch.emit_results(op, inputs, attributes, 1)[0]
    }};
}

/// The shape of a value that Circle can hold.
pub fn sizes(graph: &Graph, value: ValueId) -> Rewrite<Vec<i64>> {
    let shape = graph[value].ty.fixed_shape().or_decline("a shape is not fixed")?;
    ensure(!shape.contains(&0), "a tensor is empty")?;
    let count = shape.iter().try_fold(1, |count: i32, &n| count.checked_mul(n.try_into().ok()?));
    count.or_decline("a tensor has 2^31 elements or more")?;
    Ok(shape.into_iter().map(|size| size as i64).collect())
}

/// The attribute `axis` of a node, as a position among the axes of its first operand.
pub fn axis_of(graph: &Graph, node: NodeId) -> Rewrite<usize> {
    let [x] = graph.operands(node)?;
    let (axis, rank) = (graph.axis(x, graph[node].int("axis").unwrap_or(0))?, graph.rank(x)?);
    (0..rank).contains(&axis).then_some(axis as usize).or_decline("its axis is out of range")
}

pub fn count(sizes: &[i64]) -> i64 {
    sizes.iter().product()
}

/// Declines to work out a table of so many entries, if they are too many.
pub fn affordable(entries: i64) -> Rewrite {
    ensure(entries <= MAX_TABLE, "it would need a table of over 2^24 entries")
}

/// A vector in the integer type of Circle's arguments.
pub fn int32s(values: &[i64]) -> Tensor {
    Tensor::new(&[values.len()], values.iter().map(|&value| value as i32))
}

/// An f32 constant that varies along `axis` of a tensor of `rank`.
pub fn along(axis: usize, rank: usize, values: &[f64]) -> Tensor {
    let mut shape = vec![1; rank];
    shape[axis] = values.len();
    Tensor::new(&shape, values.iter().map(|&value| value as f32))
}

pub fn reshape(patch: &mut Patch<'_>, x: ValueId, to: &[i64]) -> ValueId {
    if sizes(patch, x).is_ok_and(|own| own == to) { x } else { op!(patch, Reshape(x, to.to_vec())) }
}

/// `x` with its axes in `order`. If `x` is transposed already, the two are merged or cancel.
pub fn transpose(patch: &mut Patch<'_>, x: ValueId, order: &[i64]) -> ValueId {
    let merged = transposed(patch, x).map(|(source, first)| (source, compose(&first, order)));
    let (x, order) = merged.unwrap_or((x, order.to_vec()));
    if order.is_sorted() { x } else { op!(patch, Transpose(x; perm = order)) }
}

/// The order that undoes `order`.
pub fn inverse(order: &[i64]) -> Vec<i64> {
    (0..order.len() as i64).sorted_by_key(|&axis| order[axis as usize]).collect()
}

/// The order that moves one axis behind all others.
pub fn to_last(axis: usize, rank: usize) -> Vec<i64> {
    (0..rank).filter(|&other| other != axis).chain([axis]).map(|axis| axis as i64).collect()
}

/// Applies `apply` to `x` with one axis moved to the end, and moves that axis of the result back.
pub fn on_last_axis(
    patch: &mut Patch<'_>,
    x: ValueId,
    axis: usize,
    apply: impl FnOnce(&mut Patch<'_>, ValueId) -> Rewrite<ValueId>,
) -> Rewrite<ValueId> {
    let order = to_last(axis, sizes(patch, x)?.len());
    let moved = transpose(patch, x, &order);
    let y = apply(patch, moved)?;
    Ok(transpose(patch, y, &inverse(&order)))
}

/// `length` elements of one axis, from `start` and `step` apart.
pub fn slice(patch: &mut Patch<'_>, x: ValueId, axis: usize, run: Run) -> ValueId {
    let Run { start, length, step } = run;
    if sizes(patch, x).is_ok_and(|own| own.get(axis) == Some(&length)) && step > 0 {
        return x;
    }
    // A negative end would count from the back.
    let end = Some(start + (length - 1) * step + step.signum()).filter(|&end| end >= 0);
    op!(patch, Slice(x, [start], [end.unwrap_or(i64::MIN)], [axis as i64], [step]))
}

/// Evenly spaced positions along an axis.
#[derive(Clone, Copy, PartialEq)]
pub struct Run {
    pub start: i64,
    pub length: i64,
    pub step: i64,
}

impl Run {
    pub fn of(start: i64, length: i64) -> Run {
        Run { start, length, step: 1 }
    }

    pub fn positions(self) -> impl Iterator<Item = i64> {
        (0..self.length).map(move |index| self.start + index * self.step)
    }
}

/// The elements at constant positions of one axis.
pub fn take(patch: &mut Patch<'_>, x: ValueId, axis: usize, positions: &[i64]) -> ValueId {
    op!(patch, Gather(x, int32s(positions); axis = axis as i64))
}

pub fn concat(patch: &mut Patch<'_>, parts: Vec<ValueId>, axis: usize) -> ValueId {
    match parts[..] {
        [only] => only,
        _ => {
            let parts = parts.into_iter().map(Operand::from).collect();
            patch.emit(Op::Concat, parts, attrs![axis = axis as i64])
        }
    }
}

/// `x` with `fill` before and after each axis, so many times.
pub fn pad(patch: &mut Patch<'_>, x: ValueId, pads: &[[i64; 2]], fill: f64) -> ValueId {
    let pads = [0, 1].iter().flat_map(|&side| pads.iter().map(move |pad| pad[side])).collect_vec();
    if pads.iter().all(|&pad| pad == 0) { x } else { op!(patch, Pad(x, pads, fill)) }
}

/// Pads for one axis of a tensor of `rank`.
pub fn pads_on(axis: usize, rank: usize, pads: [i64; 2]) -> Vec<[i64; 2]> {
    (0..rank).map(|other| if other == axis { pads } else { [0, 0] }).collect()
}

pub fn sum(patch: &mut Patch<'_>, terms: Vec<ValueId>) -> Rewrite<ValueId> {
    terms.into_iter().reduce(|a, b| op!(patch, Add(a, b))).or_no_match()
}

pub fn is_f32(graph: &Graph, value: ValueId) -> bool {
    graph[value].ty.dtype() == Some(DType::F32)
}

/// The nodes that make the floats in `pending` and, in turn, their float operands, as long as they
/// are of a kind that `carries` what is being traced.
pub fn leading_to(
    graph: &Graph,
    mut pending: Vec<ValueId>,
    carries: fn(Op) -> bool,
) -> Vec<NodeId> {
    let (mut seen, mut found) = (FxHashSet::default(), Vec::new());
    while let Some(value) = pending.pop() {
        let is_float = graph[value].ty.dtype().is_some_and(DType::is_float);
        let node = graph.producer(value).filter(|&node| is_float && carries(graph[node].kind()));
        if let Some(node) = node.filter(|&node| seen.insert(node)) {
            found.push(node);
            pending.extend(graph[node].operands());
        }
    }
    found
}
