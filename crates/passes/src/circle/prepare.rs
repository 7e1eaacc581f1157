//! What must hold of a whole model before any rule is tried.

use graphlathe_ir::infer::infer;
use graphlathe_ir::{AttrValue, DType, Dim, Graph, Model, Type, Weight};
use itertools::Itertools;

use super::kernels::{DTYPES, target};
use crate::{Context, Error, opset};

/// Attributes that name the element type of a result.
const TYPE_ATTRIBUTES: [&str; 5] =
    ["dtype", "output_datatype", "output_dtype", "softmax_precision", "to"];

pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    context.target = target();
    freeze_defaults(model, context);
    opset::canonicalize(model, context)?;
    if widen_halves(&mut model.graph) {
        context.count("widen-halves", 1);
        context.note("f16 and bf16 became f32, in the inputs and outputs too".into());
    }
    infer(model)?;
    check_inputs(&model.graph)
}

/// An input of a Circle model has no default.
fn freeze_defaults(model: &mut Model, context: &mut Context<'_>) {
    let graph = &mut model.graph;
    let before = graph.inputs().len();
    graph.retain_inputs(Graph::MAIN, |_, input| input.weight.is_none());
    let frozen = before - graph.inputs().len();
    context.count("freeze-defaults", frozen);
    // Before IR version 4, every weight had to be listed as an input.
    if frozen > 0 && model.info.ir_version >= 4 {
        context.note(format!("inputs with a default became constants: {frozen}"));
    }
}

/// onert has no kernels for half types. Gives whether the graph had any.
fn widen_halves(graph: &mut Graph) -> bool {
    let is_half = |ty: &Type| ty.leaf_dtype().is_some_and(DType::is_half);
    let halves = graph.values().filter(|&value| is_half(&graph[value].ty)).collect_vec();
    for &value in &halves {
        match graph.constant(value).and_then(|tensor| tensor.converted(DType::F32)) {
            Some(wide) => graph.set_weight(value, Weight::Dense(wide)),
            None => graph[value].ty = graph[value].ty.with_dtype(DType::F32),
        }
    }
    for block in graph.blocks() {
        let widened = |ty: &Type, _: &Type| {
            if is_half(ty) { ty.with_dtype(DType::F32) } else { ty.clone() }
        };
        graph.update_ports(block, widened);
    }
    for node in graph.walk() {
        let node = &mut graph[node];
        for name in TYPE_ATTRIBUTES {
            if node.dtype(name).is_some_and(DType::is_half) {
                node.set_attribute(name, DType::F32);
            }
        }
        let fill = node.tensor("value").filter(|fill| fill.dtype().is_half());
        if let Some(wide) = fill.and_then(|fill| fill.converted(DType::F32)) {
            node.set_attribute("value", AttrValue::Tensor(wide));
        }
    }
    !halves.is_empty()
}

fn check_inputs(graph: &Graph) -> Result<(), Error> {
    let inputs = graph.inputs().iter().map(|port| (&graph[port.value()], &port.declared));
    let listed = |is_wrong: fn(&Type) -> bool| {
        let wrong = inputs.clone().filter(|(input, _)| is_wrong(&input.ty));
        wrong.map(|(input, declared)| format!("{:?} is {declared}", input.name)).join(", ")
    };
    let foreign = listed(|ty| ty.dtype().is_none_or(|dtype| !DTYPES.contains(&dtype)));
    if !foreign.is_empty() {
        let types = DTYPES.iter().join(", ");
        return Err(Error::Refused(format!(
            "Circle's inputs are tensors of {types}, but {foreign}"
        )));
    }
    let dynamic = listed(|ty| ty.fixed_shape().is_none());
    if dynamic.is_empty() {
        return Ok(());
    }
    let dims = inputs.flat_map(|(_, declared)| declared.leaf_dims());
    let example = dims
        .filter_map(Dim::as_symbol)
        .next()
        .map_or("NAME".into(), |name| name.escape_debug().to_string());
    Err(Error::Refused(format!(
        "Circle needs fixed shapes, but {dynamic}; fix them with --input-shape NAME=1,3,224,224 \
         or --dim {example}=1"
    )))
}
