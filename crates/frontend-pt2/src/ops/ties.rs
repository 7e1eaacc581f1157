//! Where QuantizeLinear would round otherwise than PyTorch.
//!
//! PyTorch multiplies by the reciprocal of the scale and ONNX divides, so a value next to a tie can
//! land one step apart. That is worth correcting only for a value that is the same to the last
//! digit in every runtime: an input, a weight or a dequantized value. The result of a layer differs
//! from one runtime to the next anyway.

use graphlathe_ir::{DType, Graph, Op, Tensor, ValueId};
use rustc_hash::FxHashSet;

use crate::build::Val;

/// The two ways of rounding to constant scales.
pub struct Rounding {
    scales: Vec<f32>,
    reciprocals: Vec<f64>,
    multiplies_in_f64: bool,
}

impl Rounding {
    /// `None` unless both are constant.
    pub fn of(scale: Val<'_>, reciprocal: Val<'_>) -> Option<Rounding> {
        Some(Rounding {
            scales: scale.constant()?.to_vec()?,
            reciprocals: reciprocal.constant()?.to_f64s()?,
            multiplies_in_f64: reciprocal.dtype() == DType::F64,
        })
    }

    /// The number on the grid that PyTorch rounds `x` to, if ONNX takes another.
    fn correction(&self, x: f32, channel: usize) -> Option<f32> {
        let scale = *self.scales.get(channel)?;
        let product = f64::from(x) * self.reciprocals.get(channel)?;
        let steps = if self.multiplies_in_f64 {
            product.round_ties_even() as f32
        } else {
            (product as f32).round_ties_even()
        };
        let differs = steps.is_finite() && steps != (x / scale).round_ties_even();
        if differs { Some(steps * scale) } else { None }
    }

    /// If `x` is a weight: itself, or a copy in which the elements at ties are on the grid.
    pub fn corrected_weight<'a>(&self, x: Val<'a>, axis: Option<i64>) -> Option<Val<'a>> {
        let weight = x.builder.graph.borrow().constant(x.id)?;
        let channel_stride: usize = match axis {
            Some(axis) => weight.shape().iter().skip(axis as usize + 1).product(),
            None => weight.len(),
        };
        let mut elements: Vec<f32> = weight.to_vec()?;
        let mut is_changed = false;
        for (index, element) in elements.iter_mut().enumerate() {
            let channel = (index / channel_stride).checked_rem(self.scales.len())?;
            if let Some(corrected) = self.correction(*element, channel) {
                *element = corrected;
                is_changed = true;
            }
        }
        Some(if is_changed { x.builder.constant(Tensor::new(weight.shape(), elements)) } else { x })
    }

    /// Whether `x` is the same in every runtime, and can be a number on which the two disagree.
    pub fn may_differ_on(&self, x: Val<'_>) -> bool {
        // Only a power of two has an exact reciprocal.
        let is_exact = |(&scale, &reciprocal): (&f32, &f64)| {
            let has_no_mantissa = scale.to_bits() << 9 == 0;
            has_no_mantissa && f64::from(scale) * reciprocal == 1.0
        };
        if self.scales.iter().zip(&self.reciprocals).all(is_exact) {
            return false;
        }
        let Some(numbers) = dequantized_numbers(&x.builder.graph.borrow(), x.id) else {
            return is_reproducible(x);
        };
        let differs = |channel| numbers.iter().any(|&x| self.correction(x, channel).is_some());
        (0..self.scales.len()).any(differs)
    }
}

/// Whether `x` comes from inputs and weights by arithmetic that every runtime rounds alike.
pub fn is_reproducible(x: Val<'_>) -> bool {
    let graph = x.builder.graph.borrow();
    let mut seen = FxHashSet::default();
    let mut pending = vec![x.id];
    while let Some(value) = pending.pop() {
        let Some(node) = graph.producer(value) else { continue };
        let is_float = graph[value].ty.dtype().is_some_and(DType::is_float);
        if !is_float || !seen.insert(node) {
            continue;
        }
        let op = graph[node].op.id();
        let is_arithmetic =
            matches!(op, Op::Add | Op::Cast | Op::Clip | Op::Div | Op::Mul | Op::Sub);
        if !is_arithmetic && !op.selects() {
            return false;
        }
        pending.extend(graph[node].operands());
    }
    true
}

/// The numbers that `value` can hold, if it is dequantized with one constant scale.
fn dequantized_numbers(graph: &Graph, value: ValueId) -> Option<Vec<f32>> {
    let node = graph.producer(value)?;
    if graph[node].op.id() != Op::DequantizeLinear {
        return None;
    }
    let scale = graph.constant(graph[node].input(1)?)?.item()? as f32;
    let bits = graph[graph[node].input(0)?].ty.dtype()?.bits().min(16);
    // Rounding is symmetric about 0.
    Some((0..1 << bits).map(|steps: i32| steps as f32 * scale).collect())
}
