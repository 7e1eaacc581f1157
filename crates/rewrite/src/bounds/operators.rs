//! The bounds of each operator's result, from those of its operands.

use std::f64::consts::FRAC_PI_2;

use graphlathe_ir::{DType, Dim, Graph, NodeId, Op, ValueId};

use super::interval::Bounds;
use super::weights::is_weight;
use crate::matching::Matching;

/// No tensor has more elements.
const MAX_ELEMENTS: f64 = (1u64 << 40) as f64;
const ZERO: Bounds = Bounds::new(0.0, 0.0);
const UNIT: Bounds = Bounds::new(-1.0, 1.0);

/// The operands on whose elements those of the node's results depend, in order.
pub fn sources(graph: &Graph, id: NodeId) -> Vec<ValueId> {
    let node = &graph[id];
    let op = node.op.id();
    let at = |positions: &[usize]| positions.iter().filter_map(|&at| node.input(at)).collect();
    let is_data = |&value: &ValueId| !is_weight(graph, value);
    let gives_bools = node.results().all(|result| graph[result].ty.dtype() == Some(DType::Bool));
    if gives_bools || gives_sizes_or_indices(op) {
        return Vec::new();
    }
    match op {
        Op::Where => at(&[1, 2]),
        Op::Pad | Op::ScatterElements | Op::ScatterND => at(&[0, 2]),
        Op::Range => at(&[0, 1]),
        Op::Concat | Op::Mod => node.operands().collect(),
        _ if op.is_elementwise() => node.operands().collect(),
        _ if op.selects() || op.is_reduction() || op == Op::CumSum => at(&[0]),
        // A layer's weights are most of the file, and are not read.
        _ => node.operands().filter(is_data).collect(),
    }
}

fn gives_sizes_or_indices(op: Op) -> bool {
    matches!(op, Op::ArgMax | Op::ArgMin | Op::NonZero | Op::Shape | Op::Size)
}

/// The bounds of one `result` of a node, from those of its [`sources`].
pub fn bounds(graph: &Graph, id: NodeId, result: ValueId, sources: &[Bounds]) -> Bounds {
    let node = &graph[id];
    let op = node.op.id();
    let x = sources.first().copied().unwrap_or(Bounds::FINITE);
    let y = sources.get(1).copied().unwrap_or(Bounds::FINITE);
    let all = || sources.iter().copied();
    let is_index_result = matches!(op, Op::MaxPool | Op::TopK) && node.output(1) == Some(result);
    if node.blocks().next().is_some() {
        return Bounds::ANY;
    }
    if gives_sizes_or_indices(op) || is_index_result {
        return Bounds::new(0.0, max_element_count(graph, id));
    }
    match op {
        Op::ConstantOfShape => Bounds::around(node.tensor("value").and_then(|value| value.item())),
        Op::Cast => x,
        Op::Add => x + y,
        Op::Sub if subtracts_maximum(graph, id) => (x + -y).min(ZERO),
        Op::Sub => x + -y,
        Op::Mul if node.input(0) == node.input(1) => x.abs() * x.abs(),
        Op::Mul => x * y,
        Op::Div => x / y,
        Op::Mod => y.union(-y).or_nan(remainder_may_be_nan(graph, result, x, y)),
        Op::Pow => power(x, y),
        Op::Max => all().fold(x, Bounds::max),
        Op::Min => all().fold(x, Bounds::min),
        Op::Clip => clip(graph, id, sources),
        Op::Pad | Op::Trilu => all().fold(ZERO, Bounds::union),
        Op::Concat | Op::Range | Op::Where => all().fold(x, Bounds::union),
        Op::ScatterElements | Op::ScatterND => match node.string("reduction") {
            Some("add" | "mul") => {
                let may_be_nan = !x.union(y).is_finite();
                Bounds::FINITE.or_nan(may_be_nan).union(x).union(y)
            }
            _ => x.union(y),
        },
        // A row that is all minus infinity has no softmax.
        Op::Softmax => Bounds::new(0.0, 1.0).or_nan(!x.is_finite()),
        Op::LogSoftmax => (x + -x).min(ZERO).union(-Bounds::FINITE.abs()),
        // The fused operator gives zeros for such a row, so only its mask may be infinite.
        Op::Attention => {
            let has_finite_qkv = all().take(3).all(Bounds::is_finite);
            Bounds::FINITE.or_nan(!has_finite_qkv || all().any(|source| source.nan))
        }
        _ => unary(op, x)
            .or_else(|| reduction(graph, id, result, x))
            .unwrap_or_else(|| of_any_operator(graph, id, sources)),
    }
}

/// `None` unless `op` is an elementwise function of one operand that has a rule here.
fn unary(op: Op, x: Bounds) -> Option<Bounds> {
    let non_negative = x.in_domain(0.0, f64::INFINITY);
    let unit = x.in_domain(-1.0, 1.0);
    Some(match op {
        Op::Abs => x.abs(),
        Op::Neg => -x,
        Op::Relu => x.max(ZERO),
        Op::Reciprocal => x.reciprocal(),
        Op::Floor => x.map(f64::floor),
        Op::Ceil => x.map(f64::ceil),
        Op::Round => x.map(f64::round_ties_even),
        Op::Sqrt => non_negative.map(f64::sqrt),
        Op::Log => non_negative.map(f64::ln),
        Op::Exp => x.map(exp),
        Op::Cosh => x.abs().map(exp).union(Bounds::new(1.0, 1.0)),
        Op::Sinh => x.map(|end| exp(end.abs()).copysign(end)).union(ZERO),
        Op::Acosh => x.in_domain(1.0, f64::INFINITY).union(ZERO),
        Op::Atanh => unit.map(f64::atanh),
        Op::Asin => unit.map(f64::asin),
        Op::Acos => unit.map(f64::acos),
        Op::Atan => Bounds::new(-FRAC_PI_2, FRAC_PI_2).or_nan(x.nan),
        Op::Sin | Op::Cos => UNIT.or_nan(!x.is_finite()),
        Op::Sigmoid | Op::HardSigmoid => UNIT.abs().or_nan(x.nan),
        Op::Softplus => (x.max(ZERO) + UNIT.abs()).union(ZERO),
        _ if op.is_bounded() => UNIT.or_nan(x.nan),
        _ => return None,
    })
}

/// As in f32, where it overflows from 88.7 on.
fn exp(x: f64) -> f64 {
    (x as f32).exp().into()
}

fn power(base: Bounds, exponent: Bounds) -> Bounds {
    let is_constant = exponent.low == exponent.high;
    let is_whole = is_constant && exponent.low.fract() == 0.0;
    let magnitudes = if is_constant {
        let raised = base.abs().map(|end| {
            let power = end.powf(exponent.low.abs());
            if end.is_finite() { power.min(f64::MAX) } else { power }
        });
        if exponent.low < 0.0 { raised.reciprocal().abs() } else { raised }
    } else {
        // As exp(ln(base) * exponent). The margin covers its rounding: an integer power may reach
        // an end exactly.
        (base.abs().map(f64::ln) * exponent).map(exp) * Bounds::new(0.999, 1.001)
    };
    let is_even = is_whole && exponent.low % 2.0 == 0.0;
    if base.low >= 0.0 || is_even {
        magnitudes
    } else {
        magnitudes.union(-magnitudes).or_nan(!is_whole)
    }
}

fn remainder_may_be_nan(graph: &Graph, result: ValueId, x: Bounds, divisor: Bounds) -> bool {
    let is_float = graph[result].ty.dtype().is_some_and(DType::is_float);
    is_float && (!x.is_finite() || divisor.contains(0.0))
}

/// `sources` holds the operand, and then those of the two limits that are given.
fn clip(graph: &Graph, id: NodeId, sources: &[Bounds]) -> Bounds {
    let mut clipped = sources[0];
    if graph[id].input(1).is_some() {
        clipped = clipped.max(sources[1]);
    }
    if graph[id].input(2).is_some() {
        clipped = clipped.min(sources[sources.len() - 1]);
    }
    clipped
}

/// Whether a Sub is `x - max(x)`, as before the exponential of a softmax.
fn subtracts_maximum(graph: &Graph, id: NodeId) -> bool {
    let Ok([x, subtrahend]) = graph.operands(id) else { return false };
    let Some(maximum) = graph.producer(subtrahend) else { return false };
    let maximum = &graph[maximum];
    maximum.op.id() == Op::ReduceMax && maximum.flag("keepdims") && maximum.input(0) == Some(x)
}

/// `None` unless the node is a reduction that has a rule here.
fn reduction(graph: &Graph, id: NodeId, result: ValueId, x: Bounds) -> Option<Bounds> {
    let sum = |terms: Bounds| {
        let count = Bounds::new(1.0, max_element_count(graph, id));
        // Infinities of both signs add up to NaN, which a sum of two terms shows.
        (terms * count).union(ZERO).or_nan((terms + terms).nan)
    };
    Some(match graph[id].op.id() {
        Op::CumSum | Op::ReduceSum => sum(x),
        Op::ReduceL1 | Op::ReduceL2 => sum(x.abs()),
        Op::ReduceMean => x.or_nan((x + x).nan),
        Op::ReduceLogSumExp => x.union(Bounds::FINITE),
        Op::ReduceProd if graph[result].ty.dtype()?.is_float() => {
            x.union(-x).union(Bounds::FINITE).or_nan(!x.is_finite())
        }
        _ => return None,
    })
}

/// For an operator that has no rule of its own.
fn of_any_operator(graph: &Graph, id: NodeId, sources: &[Bounds]) -> Bounds {
    let node = &graph[id];
    let op = node.op.id();
    let all = sources.iter().copied().fold(Bounds::FINITE, Bounds::union);
    match sources {
        [only] if op.selects() => *only,
        _ if op.is_elementwise() => all.or_nan(!all.is_finite()),
        _ => {
            // A normalisation without an epsilon divides 0 by 0 where its input is constant.
            let lacks_epsilon = node.float("epsilon") == Some(0.0);
            Bounds::FINITE.or_nan(!all.is_finite() || lacks_epsilon)
        }
    }
}

/// The most elements that the first operand has.
fn max_element_count(graph: &Graph, id: NodeId) -> f64 {
    let shape = graph[id].input(0).and_then(|x| graph[x].ty.shape());
    // An empty tensor may still have a long axis.
    match shape.and_then(|shape| Dim::product(shape).fixed()) {
        Some(count @ 1..) => count as f64,
        _ => MAX_ELEMENTS,
    }
}
