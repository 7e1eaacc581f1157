//! What must hold of a whole model before any rule is tried.

use graphlathe_ir::infer::infer;
use graphlathe_ir::{Dim, Graph, Model, Name, Type};
use graphlathe_passes::{halves, opset};
use graphlathe_rewrite::manager::{Options, Pass};
use graphlathe_rewrite::{Context, Error, Legality};
use itertools::Itertools;

use super::kernels::{DTYPES, target};
use super::refusal::Refusal;

/// How many inputs a note names. Some exporters list every weight as an input.
const MAX_NAMED: usize = 10;

/// The pass, which by default also makes Circle the run's target.
pub fn build(options: &Options) -> Result<impl Pass + use<>, Error> {
    let sets_target = options.get("set-target")?.unwrap_or(true);
    Ok(move |model: &mut Model, context: &mut Context<'_>| {
        if sets_target {
            context.legality = Legality::new(target(), model);
        }
        run(model, context)
    })
}

fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    freeze_defaults(model, context);
    opset::canonicalize(model, context)?;
    // onert has no kernels for half types.
    if halves::widen(&mut model.graph) > 0 {
        context.count("widen-halves", 1);
        context.note("f16 and bf16 became f32, in the inputs and outputs too");
    }
    infer(model)?;
    Ok(check_inputs(&model.graph)?)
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

fn check_inputs(graph: &Graph) -> Result<(), Refusal> {
    let inputs = inputs_where(graph, |ty| ty.dtype().is_none_or(|dtype| !DTYPES.contains(&dtype)));
    if !inputs.is_empty() {
        return Err(Refusal::InputTypes { inputs });
    }
    let inputs = inputs_where(graph, |ty| ty.fixed_shape().is_none());
    if !inputs.is_empty() {
        let mut dims = graph.inputs().iter().flat_map(|port| port.declared.leaf_dims());
        let dim = dims.find_map(Dim::as_symbol).map(Name::new);
        return Err(Refusal::OpenShapes { inputs, dim });
    }
    Ok(())
}

/// The name and the declared type of each input whose inferred type `is_wrong`.
fn inputs_where(graph: &Graph, is_wrong: fn(&Type) -> bool) -> Vec<(Name, Type)> {
    let wrong = graph.inputs().iter().filter(|port| is_wrong(&graph[port.value()].ty));
    wrong.map(|port| (graph[port.value()].name.clone(), port.declared.clone())).collect()
}
