//! A finite value in attention masks. A quantizer that meets minus infinity spends its whole range
//! on it. This changes results a little, so it runs only on request.

use graphlathe_ir::{DType, Graph, Model, NodeId, Op, Tensor, Use, name, op};
use graphlathe_passes::decompose::spell_out;
use graphlathe_rewrite::engine::{self, Need};
use graphlathe_rewrite::{Context, Error, Legality, Rule};
use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::emit::leading_to;
use super::infinities::{carries, tested};

/// Its exponential is 0 in f32.
pub const DEFAULT: f32 = -120.0;
/// Exporters mask with minus infinity or the lowest number of a type, and that of f16 is the highest.
const MASKED: f64 = -65504.0;

const RULE: &str = "finite-mask";
const ATTENTION: Rule = Rule { name: "decompose", roots: &[Op::Attention], rewrite: spell_out };

pub fn run(model: &mut Model, context: &mut Context<'_>, value: f32) -> Result<(), Error> {
    if !(value.is_finite() && value < 0.0) {
        return Err(Error::Pipeline(format!("finite-mask: {value} is not finite and negative")));
    }
    let graph = &mut model.graph;
    engine::apply(graph, context, &[ATTENTION], Need::Essential);
    let mut changed = FxHashSet::default();
    for node in leading_to_softmax(graph) {
        let fill = graph[node].tensor("value").and_then(|fill| finite(fill, value));
        if let Some(fill) = fill {
            graph[node].set_attribute("value", fill);
            changed.insert(node);
        }
        for (index, operand) in graph[node].inputs().to_vec().into_iter().enumerate() {
            let Some((old, mask)) = operand.and_then(|x| Some((x, graph.constant(x)?))) else {
                continue;
            };
            if let Some(mask) = finite(&mask, value) {
                // The constant may have other uses, which keep it as it is.
                let name = name!("{}/finite", graph[old].name);
                let new = graph.add_constant(graph[node].block(), name, mask);
                graph.set_use(Use::by_node(node, index), new);
                changed.insert(node);
            }
        }
    }
    context.count(RULE, changed.len());
    drop_tests(graph, &context.legality, &changed);
    if changed.is_empty() {
        context.note("finite-mask found no mask before a Softmax");
    }
    graphlathe_passes::sanitize::dead_code::remove_dead(graph);
    Ok(())
}

/// A safe softmax looks for rows of minus infinity, which the `changed` nodes no longer give.
fn drop_tests(graph: &mut Graph, legality: &Legality, changed: &FxHashSet<NodeId>) {
    for node in graph.walk() {
        let Some(x) = tested(graph, node, f64::NEG_INFINITY).filter(|_| !graph[node].is_removed())
        else {
            continue;
        };
        if leading_to(graph, vec![x], carries).iter().any(|source| changed.contains(source)) {
            engine::once(graph, legality, node, RULE, |patch, _| {
                let never = patch.number(Some(DType::Bool), 0.0);
                let never = op!(patch, Expand(never, op!(patch, Shape(x))));
                patch.finish(never)
            });
        }
    }
}

/// The nodes through which a constant can reach the input of a Softmax, and still be huge.
fn leading_to_softmax(graph: &Graph) -> Vec<NodeId> {
    let softmaxes = graph.walk().into_iter().filter(|&node| graph[node].kind() == Op::Softmax);
    let scores = softmaxes.filter_map(|node| graph[node].input(0)).collect();
    leading_to(graph, scores, |kind| {
        kind.moves_data()
            || matches!(
                kind,
                Op::Add | Op::Cast | Op::ConstantOfShape | Op::Max | Op::Mul | Op::Sub
            )
    })
}

/// The tensor with `value` for each masked element, if it has any and the others are 0.
fn finite(tensor: &Tensor, value: f32) -> Option<Tensor> {
    let is_mask = |chunk| {
        tensor.read_f64s(chunk).is_some_and(|all| all.iter().all(|&x| x == 0.0 || x <= MASKED))
    };
    let elements =
        (tensor.dtype().is_float() && tensor.chunks().all(is_mask)).then(|| tensor.to_f64s())??;
    let raised = elements.iter().map(|&x| if x == 0.0 { 0.0 } else { value.into() }).collect_vec();
    (raised != elements).then(|| Tensor::from_f64s(tensor.dtype(), tensor.shape(), raised))?
}
