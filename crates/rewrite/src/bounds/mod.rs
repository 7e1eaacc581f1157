//! What each value of a graph can hold, when the inputs are finite.
//!
//! This finds the infinities and NaNs that a model makes by design or at a pole: masks, divisions
//! by zero, logarithms, roots of negative numbers and exponentials. Sums and products of numbers
//! count as numbers, since otherwise every value of every model could overflow. What a layer makes
//! of an infinity counts as NaN.

mod interval;
mod operators;

use graphlathe_ir::{DType, Graph, Op, ValueId};
use rustc_hash::FxHashMap;

pub use interval::Bounds;

/// Larger constants are not read, and count as finite.
const MAX_CONSTANT: usize = 1 << 22;

/// The bounds of the values that have been asked for, and of those that they depend on.
#[derive(Default)]
pub struct BoundsTable {
    known: FxHashMap<ValueId, Bounds>,
}

impl BoundsTable {
    /// The bounds of `value`. Asking for every value takes time linear in the graph.
    pub fn of(&mut self, graph: &Graph, value: ValueId) -> Bounds {
        self.trace(graph, value, usize::MAX)
    }

    /// The bounds of `value` as far as the nearest nodes show them, for a rule that keeps no table.
    pub fn nearby(graph: &Graph, value: ValueId) -> Bounds {
        BoundsTable::default().trace(graph, value, 6)
    }

    fn trace(&mut self, graph: &Graph, value: ValueId, max_depth: usize) -> Bounds {
        let mut pending = vec![(value, 0)];
        while let Some(&(next, depth)) = pending.last() {
            if self.known.contains_key(&next) {
                pending.pop();
                continue;
            }
            let bounds = match graph.producer(next) {
                None => of_leaf(graph, next),
                Some(_) if depth == max_depth => Bounds::ANY,
                Some(node) => {
                    let sources = operators::sources(graph, node);
                    let unknown = sources.iter().filter(|x| !self.known.contains_key(x));
                    let waiting = pending.len();
                    pending.extend(unknown.map(|&source| (source, depth + 1)));
                    if pending.len() > waiting {
                        continue;
                    }
                    let sources: Vec<_> = sources.iter().map(|source| self.known[source]).collect();
                    operators::bounds(graph, node, next, &sources)
                }
            };
            self.known.insert(next, within_type(bounds, graph[next].ty.dtype()));
        }
        self.known[&value]
    }
}

fn of_leaf(graph: &Graph, value: ValueId) -> Bounds {
    match graph.constant(value) {
        Some(tensor) if tensor.len() <= MAX_CONSTANT => {
            tensor.to_f64s().map_or(Bounds::FINITE, Bounds::around)
        }
        // The input of a loop's body is whatever the last trip left.
        None if graph[value].block() != Graph::MAIN => Bounds::ANY,
        _ => Bounds::FINITE,
    }
}

fn within_type(bounds: Bounds, dtype: Option<DType>) -> Bounds {
    let Some(dtype) = dtype else { return bounds };
    let whole_type = match dtype.integer_range() {
        _ if dtype == DType::Bool => return Bounds::new(0.0, 1.0),
        Some((low, high)) => Bounds::new(low as f64, high as f64),
        None => return bounds.saturated(dtype),
    };
    let may_wrap =
        bounds.nan || !whole_type.contains(bounds.low) || !whole_type.contains(bounds.high);
    if may_wrap { whole_type } else { Bounds::new(bounds.low.floor(), bounds.high.ceil()) }
}

/// Whether `value` is a constant, but for being quantized or rearranged.
pub fn is_weight(graph: &Graph, mut value: ValueId) -> bool {
    const MAX_STEPS: usize = 8;
    for _ in 0..MAX_STEPS {
        let Some(node) = graph.producer(value) else { return graph.constant(value).is_some() };
        let rearranges = matches!(
            graph[node].op.id(),
            Op::DequantizeLinear | Op::QuantizeLinear | Op::Reshape | Op::Transpose
        );
        match graph[node].input(0) {
            Some(source) if rearranges => value = source,
            _ => return false,
        }
    }
    false
}
