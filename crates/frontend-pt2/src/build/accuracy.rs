//! The choice between a short and an accurate form of a function.
//!
//! Runtimes get the small results of some functions right only in absolute terms: ONNX Runtime's
//! `Sigmoid(-20)` is 0. That is harmless until a logarithm, a division or a comparison magnifies
//! it. So a rule builds both forms, and the accurate one is kept where the finished graph would
//! show the error. The *gain* of a value is the factor by which a small error in it can grow on
//! its way to an output.

use graphlathe_ir::{DType, Graph, NodeId, Op, ValueId, ValueTable};
use graphlathe_rewrite::bounds::{Bounds, BoundsTable};

use super::builder::Builder;
use super::value::Val;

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
        // `None` for a value that no output depends on.
        let mut gains = ValueTable::<Option<f64>>::default();
        for block in graph.blocks() {
            for output in graph[block].outputs() {
                gains[output.value()] = Some(1.0);
            }
        }
        // An accurate form follows its short one, so this backward walk meets it first.
        for node in graph.walk().into_iter().rev() {
            if let Some(accurate) = graph[node].output(0)
                && let Some(&short) = short_forms.get(&accurate)
                && gains[short].is_some_and(|gain| gain > MAX_GAIN)
            {
                substitute(graph, short, accurate);
                gains[short] = None;
                gains[accurate] = Some(1.0);
            }
            let result_gains = graph[node].results().filter_map(|result| gains[result]);
            let Some(onward) = result_gains.reduce(f64::max) else { continue };
            for (index, operand) in graph[node].inputs().iter().enumerate() {
                let Some(operand) = *operand else { continue };
                let gain = operand_gain(graph, &mut bounds, node, index, onward);
                gains[operand] = Some(gain.max(gains[operand].unwrap_or(0.0)));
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
fn operand_gain(
    graph: &Graph,
    bounds: &mut BoundsTable,
    id: NodeId,
    index: usize,
    onward: f64,
) -> f64 {
    let node = &graph[id];
    let Some(operand) = node.input(index) else { return 0.0 };
    let Some(result) = node.output(0) else { return 0.0 };
    let is_float = graph[operand].ty.dtype().is_some_and(DType::is_float);
    if !is_float || graph.producer(operand).is_none() {
        return 0.0;
    }
    // The bounds of the other operand of a binary operator, worked out only where they are needed.
    let mut other = || match node.input(if index == 0 { 1 } else { 0 }) {
        Some(other) => bounds.of(graph, other),
        None => Bounds::FINITE,
    };
    let through_power = |exponent: f64| onward * ERROR.powf(exponent - 1.0);
    let gain = match node.op.id() {
        // These tell a tiny number from 0.
        Op::Ceil | Op::Log | Op::Reciprocal | Op::Sign | Op::ArgMax | Op::ArgMin | Op::TopK => {
            return f64::INFINITY;
        }
        Op::Div | Op::Mod | Op::NonMaxSuppression if index == 1 => return f64::INFINITY,
        Op::Cast if graph[result].ty.dtype() == Some(DType::Bool) => return f64::INFINITY,
        Op::Equal | Op::Greater | Op::GreaterOrEqual | Op::Less | Op::LessOrEqual => {
            return other().distance_from_zero().recip();
        }
        Op::Sqrt => through_power(0.5),
        Op::Pow if index == 0 => through_power(other().low),
        Op::Mul if node.input(0) == node.input(1) => through_power(2.0),
        Op::Mul => onward * known_factor(other().magnitude()),
        Op::Div => onward * known_factor(other().distance_from_zero().recip()),
        // A term that can have either sign has rounding errors of its own, which are larger.
        Op::Add | Op::Sub if other().low < 0.0 && other().high > 0.0 => return 1.0,
        Op::Add | Op::Sub | Op::Cast | Op::Clip | Op::CumSum => onward,
        Op::AveragePool | Op::GlobalAveragePool => onward,
        op if op.selects() || op.is_reduction() => onward,
        // A normalisation divides by the root of its epsilon at the least.
        _ => match node.float("epsilon") {
            Some(epsilon) => return f64::from(epsilon).sqrt().recip(),
            None => return 1.0,
        },
    };
    if gain.is_nan() || gain <= MAX_GAIN {
        return gain.max(0.0);
    }
    // An epsilon that keeps the result away from 0 limits what a logarithm or division can show.
    gain.min(bounds.of(graph, result).distance_from_zero().recip())
}

/// A factor of which nothing is known is taken to be 1.
fn known_factor(bound: f64) -> f64 {
    if bound < UNBOUNDED { bound } else { 1.0 }
}
