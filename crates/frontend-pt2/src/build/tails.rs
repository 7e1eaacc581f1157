//! Functions whose small results runtimes get right only in absolute terms: ONNX Runtime's
//! `Sigmoid(-20)` is 0. That is rounding until a logarithm, a division or a comparison magnifies it.
//! A rule offers a longer form too, and that is taken where the finished graph would show the error.

use graphlathe_ir::{DType, Graph, NodeId, Op, ValueId};
use graphlathe_rewrite::bounds::{Bounds, BoundsTable};
use rustc_hash::FxHashMap;

use super::{Builder, Val};

/// The absolute error of the short forms.
const ERROR: f64 = 1e-7;
/// The error counts as visible if it is magnified more than this.
const MAX_GAIN: f64 = 1e4;
/// Bounds beyond this say nothing about how large a value is.
const UNBOUNDED: f64 = 1e30;

impl<'a> Val<'a> {
    /// This value, or what `accurate` builds if its small elements need all their digits.
    pub fn or_accurate(self, accurate: impl FnOnce() -> Val<'a>) -> Val<'a> {
        let accurate = accurate().cast(self.dtype());
        self.builder.short_forms.borrow_mut().insert(accurate.id, self.id);
        self
    }
}

impl Builder {
    /// Leaves one form of each pair unused. Call it when the graph has its outputs.
    pub fn choose_forms(&self) {
        let short_forms = self.short_forms.take();
        if short_forms.is_empty() {
            return;
        }
        let graph = &mut *self.graph.borrow_mut();
        let mut bounds = self.bounds.borrow_mut();
        // How much a small error in each value that is used can grow on its way to an output.
        let mut gains = FxHashMap::<ValueId, f64>::default();
        for block in graph.blocks() {
            gains.extend(graph[block].outputs().iter().map(|port| (port.value(), 1.0)));
        }
        // An accurate form follows its short one, so it is met first.
        for node in graph.walk().into_iter().rev() {
            if let Some(accurate) = graph[node].output(0)
                && let Some(&short) = short_forms.get(&accurate)
                && gains.get(&short).is_some_and(|&gain| gain > MAX_GAIN)
            {
                substitute(graph, short, accurate);
                gains.remove(&short);
                gains.insert(accurate, 1.0);
            }
            let results = graph[node].results().filter_map(|result| gains.get(&result).copied());
            let Some(onward) = results.reduce(f64::max) else { continue };
            for (index, operand) in graph[node].inputs().iter().enumerate() {
                let Some(operand) = *operand else { continue };
                let gain = gain(graph, &mut bounds, node, index, onward);
                let known = gains.entry(operand).or_default();
                *known = known.max(gain);
            }
        }
    }
}

/// Gives `new` the uses, the type and the name of `old`.
fn substitute(graph: &mut Graph, old: ValueId, new: ValueId) {
    graph.replace_uses(old, new);
    graph[new].ty = graph[old].ty.clone();
    graph[new].name = std::mem::take(&mut graph[old].name);
    if let Some(node) = graph.producer(new) {
        graph[node].name = graph[new].name.clone();
    }
}

/// The gain of one operand of a node whose results have the gain `onward`.
fn gain(graph: &Graph, bounds: &mut BoundsTable, id: NodeId, index: usize, onward: f64) -> f64 {
    let (node, op) = (&graph[id], graph[id].op.id());
    let is_float = |value: ValueId| graph[value].ty.dtype().is_some_and(|dtype| dtype.is_float());
    let (Some(operand), Some(result)) = (node.input(index), node.output(0)) else { return 0.0 };
    if !is_float(operand) || graph.producer(operand).is_none() {
        return 0.0;
    }
    let other = node.input(usize::from(index == 0));
    let mut other = || other.map_or(Bounds::FINITE, |other| bounds.of(graph, other));
    let power = |exponent: f64| onward * ERROR.powf(exponent - 1.0);
    let gain = match (op, index) {
        (
            Op::Ceil | Op::Log | Op::Reciprocal | Op::Sign | Op::ArgMax | Op::ArgMin | Op::TopK,
            _,
        )
        | (Op::Div | Op::Mod | Op::NonMaxSuppression, 1) => return f64::INFINITY,
        (Op::Cast, _) if graph[result].ty.dtype() == Some(DType::Bool) => return f64::INFINITY,
        (Op::Equal | Op::Greater | Op::GreaterOrEqual | Op::Less | Op::LessOrEqual, _) => {
            return other().distance_from_zero().recip();
        }
        (Op::Sqrt, _) => power(0.5),
        (Op::Pow, 0) => power(other().low),
        (Op::Mul, _) if node.input(0) == node.input(1) => power(2.0),
        (Op::Mul, _) => onward * known_factor(other().magnitude()),
        (Op::Div, _) => onward * known_factor(other().distance_from_zero().recip()),
        // A term of either sign has rounding errors of its own, which drown this one.
        (Op::Add | Op::Sub, _) if other().low < 0.0 && other().high > 0.0 => return 1.0,
        (
            Op::Add
            | Op::Sub
            | Op::Cast
            | Op::Clip
            | Op::CumSum
            | Op::AveragePool
            | Op::GlobalAveragePool,
            _,
        ) => onward,
        _ if op.selects() || op.is_reduction() => onward,
        _ => return node.float("epsilon").map_or(1.0, |epsilon| f64::from(epsilon).sqrt().recip()),
    };
    if gain.is_nan() || gain <= MAX_GAIN {
        return gain.max(0.0);
    }
    // An epsilon that keeps the result away from 0 limits what a logarithm or division can show.
    gain.min(bounds.of(graph, result).distance_from_zero().recip())
}

fn known_factor(bound: f64) -> f64 {
    if bound < UNBOUNDED { bound } else { 1.0 }
}
