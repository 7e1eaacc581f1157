//! A finite value in attention masks. A quantizer that meets minus infinity spends its whole range
//! on it. This changes results a little, so it runs only on request.

use graphlathe_ir::{DType, Graph, Model, NodeId, Op, Tensor, Use, name, op};
use graphlathe_passes::decompose::decompose_node;
use graphlathe_passes::sanitize::dead_code::remove_dead;
use graphlathe_rewrite::engine::{self, Need};
use graphlathe_rewrite::{Context, Error, Legality, Rule};
use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::infinities::{carries_mask, compared_with};
use super::matchers::leading_to;

/// Its exponential is 0 in f32.
pub const DEFAULT: f32 = -120.0;
/// An element masks if it is at most this, the lowest f16. Exporters use minus infinity or the lowest
/// number of some type.
const MASKED: f64 = -65504.0;

const RULE: &str = "finite-mask";
const ATTENTION: Rule =
    Rule { name: "decompose", roots: &[Op::Attention], rewrite: decompose_node };

pub fn run(model: &mut Model, context: &mut Context<'_>, value: f32) -> Result<(), Error> {
    if !(value.is_finite() && value < 0.0) {
        return Err(Error::Pipeline(format!("finite-mask: {value} is not finite and negative")));
    }
    let graph = &mut model.graph;
    engine::apply(graph, context, &[ATTENTION], Need::Essential);
    let mut changed = FxHashSet::default();
    for node in leading_to_softmax(graph) {
        if replace_masks(graph, node, value) {
            changed.insert(node);
        }
    }
    context.count(RULE, changed.len());
    drop_tests(graph, &context.legality, &changed);
    if changed.is_empty() {
        context.note("finite-mask found no mask before a Softmax");
    }
    remove_dead(graph);
    Ok(())
}

/// Puts `value` in the masks among a node's constants, and says whether there were any.
fn replace_masks(graph: &mut Graph, node: NodeId, value: f32) -> bool {
    let mut changed = false;
    if let Some(fill) = graph[node].tensor("value")
        && let Some(fill) = finite_mask(fill, value)
    {
        graph[node].set_attribute("value", fill);
        changed = true;
    }
    for index in 0..graph[node].inputs().len() {
        if let Some(old) = graph[node].input(index)
            && let Some(mask) = graph.constant(old)
            && let Some(mask) = finite_mask(&mask, value)
        {
            // The constant may have other uses, which keep it as it is.
            let name = name!("{}/finite", graph[old].name);
            let new = graph.add_constant(graph[node].block(), name, mask);
            graph.set_use(Use::by_node(node, index), new);
            changed = true;
        }
    }
    changed
}

/// A safe softmax looks for rows of minus infinity, which the `changed` nodes no longer give.
fn drop_tests(graph: &mut Graph, legality: &Legality, changed: &FxHashSet<NodeId>) {
    for node in graph.walk() {
        if !graph[node].is_removed()
            && let Some(x) = compared_with(graph, node, f64::NEG_INFINITY)
            && leading_to(graph, vec![x], carries_mask)
                .iter()
                .any(|source| changed.contains(source))
        {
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
fn finite_mask(tensor: &Tensor, value: f32) -> Option<Tensor> {
    let is_mask = |chunk| {
        tensor.read_f64s(chunk).is_some_and(|all| all.iter().all(|&x| x == 0.0 || x <= MASKED))
    };
    if !tensor.dtype().is_float() || !tensor.chunks().all(is_mask) {
        return None;
    }
    let elements = tensor.to_f64s()?;
    let raised = elements.iter().map(|&x| if x == 0.0 { 0.0 } else { value.into() }).collect_vec();
    if raised == elements {
        return None;
    }
    Tensor::from_f64s(tensor.dtype(), tensor.shape(), raised)
}
