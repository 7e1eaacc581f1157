//! What must hold of a whole model before any rule is tried.

use graphlathe_ir::infer::infer;
use graphlathe_ir::{Dim, Graph, Model, Type};
use graphlathe_passes::{halves, opset};
use graphlathe_rewrite::{Context, Error, Legality};
use itertools::Itertools;

use super::kernels::{DTYPES, target};

/// Some exporters list every weight as an input.
const MAX_NAMED: usize = 10;

pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    context.legality = Legality::new(target(), model);
    freeze_defaults(model, context);
    opset::canonicalize(model, context)?;
    // onert has no kernels for half types.
    if halves::widen(&mut model.graph) > 0 {
        context.count("widen-halves", 1);
        context.note("f16 and bf16 became f32, in the inputs and outputs too");
    }
    infer(model)?;
    check_inputs(&model.graph)
}

/// An input of a Circle model has no default.
fn freeze_defaults(model: &mut Model, context: &mut Context<'_>) {
    let graph = &mut model.graph;
    let inputs = graph.inputs().iter().map(|port| &graph[port.value()]);
    let with_default = inputs.filter(|input| input.weight.is_some());
    let frozen = with_default.map(|input| format!("{:?}", input.name)).collect_vec();
    graph.retain_inputs(Graph::MAIN, |_, input| input.weight.is_none());
    context.count("freeze-defaults", frozen.len());
    // Before IR version 4, every weight had to be listed as an input.
    if frozen.is_empty() || model.info.ir_version < 4 {
        return;
    }
    let mut names = frozen.iter().take(MAX_NAMED).join(", ");
    if frozen.len() > MAX_NAMED {
        names += &format!(" and {} more", frozen.len() - MAX_NAMED);
    }
    context.note(format!(
        "inputs with a default became constants, and cannot be given a value: {names}"
    ));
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
