//! Works out the bounds of values on demand, from the leaves of the graph on.

use graphlathe_ir::{DType, Graph, ValueId};
use rustc_hash::FxHashMap;

use super::interval::Bounds;
use super::operators;

/// How many nodes in a row [`BoundsTable::nearby`] looks through.
const NEARBY_DEPTH: usize = 6;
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
        self.compute(graph, value, usize::MAX)
    }

    /// The bounds of `value` as far as the nearest nodes show them, for a rule that keeps no table.
    pub fn nearby(graph: &Graph, value: ValueId) -> Bounds {
        BoundsTable::default().compute(graph, value, NEARBY_DEPTH)
    }

    /// Goes depth first from `value` to what it is computed from, with a stack of its own since
    /// graphs are deep. A value stays on the stack until the bounds of its sources are known.
    fn compute(&mut self, graph: &Graph, value: ValueId, max_depth: usize) -> Bounds {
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
                    let old_len = pending.len();
                    pending.extend(unknown.map(|&source| (source, depth + 1)));
                    if pending.len() > old_len {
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

/// The bounds of a constant or an input.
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

/// What is left of `bounds` once the numbers are stored as `dtype`.
fn within_type(bounds: Bounds, dtype: Option<DType>) -> Bounds {
    let Some(dtype) = dtype else { return bounds };
    if dtype == DType::Bool {
        return Bounds::new(0.0, 1.0);
    }
    let Some((low, high)) = dtype.integer_range() else { return bounds.saturated(dtype) };
    let whole_type = Bounds::new(low as f64, high as f64);
    let may_wrap =
        bounds.nan || !whole_type.contains(bounds.low) || !whole_type.contains(bounds.high);
    if may_wrap { whole_type } else { Bounds::new(bounds.low.floor(), bounds.high.ceil()) }
}
