//! What comes before calibration: checking the options against the model, and settling the opset.

use graphlathe_ir::infer::infer_node;
use graphlathe_ir::{DType, Graph, Model, NodeId, Op, Type, ValueId};
use graphlathe_passes::decompose;
use graphlathe_passes::sanitize::names;
use graphlathe_rewrite::engine::{self, Need};
use graphlathe_rewrite::{Context, Legality};

use crate::error::Error;
use crate::options::PrecisionOptions;
use crate::quantized;
use crate::selector::CustomPrecision;
use crate::work::is_heavy;

/// Leaves the model with the nodes that will be converted, each with a name.
pub(crate) fn prepare(
    model: &mut Model,
    options: &PrecisionOptions,
    context: &mut Context<'_>,
) -> Result<(), graphlathe_rewrite::Error> {
    check_selectors(model, options, context)?;
    type_custom_results(&mut model.graph, &options.custom);
    raise_opset(&model.graph, options, &mut context.legality)?;
    if !context.legality.target().missing.is_empty() {
        engine::apply(&mut model.graph, context, &[decompose::MISSING], Need::Essential);
        names::run(model, context)?;
    }
    Ok(())
}

/// Names all nodes, and holds the options against them.
pub(crate) fn check_selectors(
    model: &mut Model,
    options: &PrecisionOptions,
    context: &mut Context<'_>,
) -> Result<(), graphlathe_rewrite::Error> {
    // Reports and plans refer to nodes and values by name.
    names::run(model, context)?;
    for error in unmatched_options(&model.graph, options) {
        if !options.lenient {
            return Err(error.into());
        }
        context.note(error.to_string());
    }
    Ok(())
}

/// An error for each option that names nothing in the graph. A misspelt name must not pass for a
/// node that was kept.
fn unmatched_options(graph: &Graph, options: &PrecisionOptions) -> Vec<Error> {
    let mut errors = Vec::new();
    for selector in options.keep.iter().chain(&options.force) {
        let is_used = || graph.walk().into_iter().any(|node| selector.matches(graph, node));
        if !selector.is_operator_type() && !is_used() {
            errors.push(Error::NoSuchNode { selector: selector.to_string() });
        }
    }
    for custom in &options.custom {
        if !graph.walk().into_iter().any(|node| custom.is_for(&graph[node].op)) {
            errors.push(Error::NoSuchOperator { name: custom.operator().into() });
        }
    }
    errors
}

/// A custom result that is said to be low needs a type, or no Cast would follow it. The nodes after
/// it can then be typed as well.
fn type_custom_results(graph: &mut Graph, customs: &[CustomPrecision]) {
    if customs.is_empty() {
        return;
    }
    let is_untyped = |graph: &Graph, value: ValueId| graph[value].ty.leaf_dtype().is_none();
    for node in graph.walk() {
        if let Some(custom) = CustomPrecision::find(customs, &graph[node].op) {
            for index in 0..graph[node].outputs().len() {
                if let Some(value) = graph[node].output(index)
                    && is_untyped(graph, value)
                    && custom.has_low_output(index)
                {
                    graph[value].ty = Type::of(Some(DType::F32), None);
                }
            }
        } else if graph[node].results().any(|value| is_untyped(graph, value)) {
            // If this fails, the verifier will say why when it sees the result.
            let _ = infer_node(graph, node);
        }
    }
}

/// Whether a node quantizes with a fixed scale, or undoes that for a product.
fn is_static_quantizer(graph: &Graph, node: NodeId) -> bool {
    let mut readers = graph[node].results().flat_map(|value| graph.consumers(value));
    let is_for_product =
        graph[node].op.is(Op::QuantizeLinear) || readers.any(|x| is_heavy(graph, x));
    quantized::has_half_form(graph, node) && is_for_product
}

/// Raises the opset as far as casts, quantizers and the heavy operators need for the low type.
fn raise_opset(
    graph: &Graph,
    options: &PrecisionOptions,
    legality: &mut Legality,
) -> Result<(), Error> {
    let low = options.precision.dtype();
    if legality.target().missing_types.contains(&low) {
        return Err(Error::NotOnTarget { precision: options.precision });
    }
    let computes_low = !legality.target().arithmetic.only_stores_halves;
    for node in graph.walk() {
        let is_f32 = graph[node].results().any(|value| graph[value].ty.dtype() == Some(DType::F32));
        let is_kept = || options.keep.iter().any(|selector| selector.matches(graph, node));
        let is_wanted = (is_f32 && is_heavy(graph, node)) || is_static_quantizer(graph, node);
        if is_wanted && computes_low && !is_kept() {
            legality.raise_for(graph[node].kind(), low);
        }
    }
    legality.raise_for(Op::Cast, low);
    if !legality.allows(Op::Cast, low) {
        return Err(Error::OpsetTooLow { opset: legality.opset(), precision: options.precision });
    }
    Ok(())
}
