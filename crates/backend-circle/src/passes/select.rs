//! One of Circle's operators for each standard one that is left.

use graphlathe_ir::verify::{Diagnostic, Diagnostics};
use graphlathe_ir::{Attribute, Graph, Model, NodeId, Op, Operand, Tensor, ValueId, attrs};
use graphlathe_rewrite::engine::{self, Declines, Need};
use graphlathe_rewrite::matchers::reshapes::regrouped;
use graphlathe_rewrite::matchers::transposes::{permutation, swap_last, transposed};
use graphlathe_rewrite::matchers::values::clamp;
use graphlathe_rewrite::{
    Context, Error, Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches,
};
use itertools::Itertools;

use super::emit::{Run, int32s, is_f32, sizes};
use super::kernels::{DTYPES, kernel};
use super::quantize::Parameters;
use super::regroup::runs;
use super::{DOMAIN, dialect, fit, infinities, ranks};

const RULES: &[Rule] = &[
    Rule { name: "select-matmul", roots: &[Op::MatMul], rewrite: matmul },
    Rule { name: "select-rsqrt", roots: &[Op::Div], rewrite: reciprocal_root },
];
const SELECT: Rule = Rule { name: "select", roots: &[], rewrite: select };

/// Operators that are constants unless their arguments are computed, or that select by value.
const SIZED_BY_DATA: [Op; 5] =
    [Op::Compress, Op::NonMaxSuppression, Op::NonZero, Op::Range, Op::Unique];

pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let graph = &mut model.graph;
    infinities::keep(graph, context);
    // These have little left to do, but they say why they declined.
    let mut declines = engine::apply(graph, context, &fit::rules(), Need::Essential);
    // These take in their operands' producers, which must still be standard.
    engine::apply(graph, context, RULES, Need::Essential);
    for (node, reason) in engine::apply(graph, context, &[SELECT], Need::Essential) {
        declines.entry(node).or_insert(reason);
    }
    model.opsets.set(DOMAIN, 1);
    let left = graph.nodes(Graph::MAIN).filter_map(|node| obstacle(graph, node, &declines));
    Diagnostics::check(left.collect())
        .map_err(|nodes| Error::Refused(format!("Circle cannot express the model: {nodes}")))
}

/// Why a node has no form in Circle. One that only inherits a dynamic shape is not at fault.
fn obstacle(graph: &Graph, id: NodeId, declines: &Declines) -> Option<Diagnostic> {
    let node = &graph[id];
    let is_dynamic = |value: ValueId| graph[value].ty.fixed_shape().is_none();
    let is_known = kernel(node.kind()).is_some() || declines.contains_key(&id);
    let inherits = node.operands().any(|x| is_dynamic(x) && graph.producer(x).is_some());
    if node.op.domain() == DOMAIN || Parameters::of(graph, id).is_ok() || (inherits && is_known) {
        return None;
    }
    let mut dtypes = node.operands().chain(node.results()).filter_map(|x| graph[x].ty.dtype());
    let reason = match (dtypes.find(|dtype| !DTYPES.contains(dtype)), declines.get(&id)) {
        _ if !is_known && !SIZED_BY_DATA.contains(&node.kind()) => "it has no such operator".into(),
        (Some(dtype), _) => format!("it has no tensors of {dtype}"),
        _ if node.results().any(is_dynamic) => "the shape of its result depends on data".into(),
        (_, Some((_, reason))) => reason.to_string(),
        (_, None) => "it has no such form of the operator".into(),
    };
    let made = node.origin.as_ref().filter(|origin| origin.rule.is_some());
    let source = made.map(|origin| format!(" (it stands for {})", origin.ops.iter().join(", ")));
    Some(Diagnostic::at(graph, id, reason + &source.unwrap_or_default()))
}

fn select(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let node = patch[id].clone();
    // LiteRT is wrong with an empty list of axes.
    let reduces_nothing = node.kind().is_reduction()
        && kernel(node.kind()).is_some()
        && patch.same_shape(patch.operands::<1>(id)?[0], patch.result(id)?);
    let is_reshape =
        node.kind() == Op::Identity || reduces_nothing || regrouped(patch, id).is_some();
    let name = match kernel(node.kind()) {
        _ if is_reshape => "RESHAPE",
        None if node.kind() == Op::Clip => "RELU6",
        kernel => kernel.or_no_match()?.circle,
    };
    ensure(is_reshape || !ranks::is_too_high(patch, id), "it has too many axes")?;
    let x = node.input(node.kind().data_input()).or_no_match()?;
    let (from, to) = (sizes(patch, x)?, sizes(patch, patch.result(id)?)?);
    let axis = || patch.axis(x, node.int("axis").unwrap_or(0));
    let with = |argument: &[i64]| vec![x.into(), int32s(argument).into()];
    let all = || node.operands().map(Operand::from).collect_vec();
    let (inputs, attributes): (Vec<Operand>, Vec<Attribute>) = match name {
        "RESHAPE" | "BROADCAST_TO" => (with(&to), Vec::new()),
        "TRANSPOSE" => (with(&permutation(patch, id).or_no_match()?), Vec::new()),
        "TILE" => {
            (with(&to.iter().zip(&from).map(|(to, from)| to / from).collect_vec()), Vec::new())
        }
        "MEAN" | "REDUCE_MAX" | "REDUCE_PROD" | "SUM" => {
            matches(from.len() == to.len())?;
            let axes = (0..).zip(from.iter().zip(&to)).filter(|(_, (from, to))| from != to);
            (with(&axes.map(|(axis, _)| axis).collect_vec()), Vec::new())
        }
        "ARG_MAX" | "ARG_MIN" => {
            let (op, inputs) = (dialect::op(name), with(&[axis()?]));
            let indices = patch.emit_results(op, inputs, Vec::new(), 1)[0];
            let y = circle!(patch, RESHAPE(indices, int32s(&to)));
            return patch.finish(y);
        }
        "CONCATENATION" => (all(), attrs![axis = axis()?]),
        "GATHER" => {
            let ([_, indices], axis) = (patch.operands(id)?, axis()?);
            let indices = from_the_front(patch, indices, from[axis as usize])?;
            (vec![x.into(), indices.into()], attrs![axis = axis])
        }
        "SPLIT" => {
            let parts = node.outputs().len() as i64;
            (vec![Tensor::scalar(axis()? as i32).into(), x.into()], attrs![num_splits = parts])
        }
        "STRIDED_SLICE" => {
            let (_, runs) = runs(patch, id)?;
            let list = |field: fn(&Run) -> i64| int32s(&runs.iter().map(field).collect_vec());
            let ends = list(|run| run.start + (run.length - 1) * run.step + 1);
            let bounds = [list(|run| run.start), ends, list(|run| run.step)].map(Operand::from);
            (std::iter::once(x.into()).chain(bounds).collect(), Vec::new())
        }
        "PAD" => return pad(patch, id),
        "RELU6" => {
            matches(clamp(patch, id) == Some((x, 0.0, 6.0)))?;
            (vec![x.into()], Vec::new())
        }
        "CAST" => (all(), attrs![to = node.dtype("to").or_no_match()?]),
        "GELU" => {
            (all(), attrs![approximate = i64::from(node.string("approximate") == Some("tanh"))])
        }
        "LEAKY_RELU" => (all(), attrs![alpha = node.float("alpha").or_no_match()?]),
        _ => {
            matches(has_plain_form(patch, id)?)?;
            (all(), Vec::new())
        }
    };
    let results = patch.emit_results(dialect::op(name), inputs, attributes, node.outputs().len());
    patch.finish_all(&results.into_iter().map(Some).collect_vec())
}

/// Whether the attributes of a node are those that its kernel implies.
fn has_plain_form(graph: &Graph, id: NodeId) -> Rewrite<bool> {
    let ([x], node) = (graph.operands(id)?, &graph[id]);
    Ok(match node.kind() {
        Op::Elu => node.float("alpha") == Some(1.0),
        Op::Mod => !node.flag("fmod"),
        Op::LogSoftmax | Op::Softmax => {
            graph.axis(x, node.int("axis").or_no_match()?)? == graph.rank(x)? - 1
        }
        _ => true,
    })
}

/// Indices into an axis of `size` without negative ones, on which onert reads out of bounds.
fn from_the_front(patch: &mut Patch<'_>, indices: ValueId, size: i64) -> Rewrite<ValueId> {
    let (shape, dtype) = (sizes(patch, indices)?, patch.dtype(indices)?);
    if let Some(given) = patch.constant(indices) {
        let known = given.to_i64s().or_no_match()?;
        ensure(
            known.iter().all(|index| (-size..size).contains(index)),
            "an index is out of range",
        )?;
        let counted = known.into_iter().map(|index| index.rem_euclid(size) as i32);
        return Ok(patch.add_constant(Tensor::new(given.shape(), counted)));
    }
    ensure(
        shape.len() <= kernel(Op::Less).or_no_match()?.max_rank,
        "its indices have too many axes",
    )?;
    let negative = circle!(patch, CAST(circle!(patch, LESS(indices, 0.0)); to = dtype));
    Ok(circle!(patch, ADD(indices, circle!(patch, MUL(negative, size as f64)))))
}

fn pad(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x], node) = (patch.operands(id)?, patch[id].clone());
    let pads = patch.constant_ints(id, 1)?.or_no_match()?;
    matches(node.string("mode") == Some("constant") && pads.iter().all(|&pad| pad >= 0))?;
    matches(node.input(3).is_none())?;
    let (before, after) = pads.split_at(pads.len() / 2);
    let pairs = Tensor::new(&[before.len(), 2], before.iter().interleave(after).map(|&n| n as i32));
    let y = match node.input(2).filter(|&fill| patch.item(fill) != Some(0.0)) {
        None => circle!(patch, PAD(x, pairs)),
        Some(fill) => {
            let fill = patch.constant(fill).and_then(|fill| fill.reshaped(&[1]));
            circle!(patch, PADV2(x, pairs, fill.or_decline("it fills with a computed value")?))
        }
    };
    patch.finish(y)
}

/// The kernel can transpose either factor itself.
fn matmul(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    matches(!ranks::is_too_high(patch, node))?;
    let [(a, left), (b, right)] = patch.operands(node)?.map(|x| {
        let swapped = transposed(patch, x).filter(|(_, order)| *order == swap_last(order.len()));
        swapped.map_or((x, 0), |(source, _)| (source, 1))
    });
    let y = circle!(patch, BATCH_MATMUL(a, b; adjoint_lhs = left, adjoint_rhs = right));
    patch.finish(y)
}

fn reciprocal_root(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [one, root] = patch.operands(node)?;
    let [x] = patch.operands(patch.made_by(root, Op::Sqrt).or_no_match()?)?;
    matches(patch.item(one) == Some(1.0) && is_f32(patch, x))?;
    let y = circle!(patch, RSQRT(x));
    patch.finish(y)
}
