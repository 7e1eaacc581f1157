//! The translation of a whole program, from the choice of opset to the finished model.

use graphlathe_ir::dialect::STANDARD;
use graphlathe_ir::{Graph, Model, ModelInfo, Name, Opsets, Source};
use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::scope::Scope;
use super::translator::Translator;
use crate::build::Builder;
use crate::error::Error;
use crate::ops;
use crate::program::{self, Argument, GraphModule, Program};
use crate::weights::Weights;

/// An opset, and the IR version that came with it.
struct Release {
    opset: i64,
    ir_version: i64,
}

/// The first with Attention and RMSNormalization.
const USUAL: Release = Release { opset: 23, ir_version: 11 };
/// The last at which ONNX Runtime's CPU provider has the random operators and RoiAlign.
const OLDER: Release = Release { opset: 21, ir_version: 10 };

struct Translation {
    graph: Graph,
    /// The weights that the program writes to.
    written_weights: FxHashSet<Name>,
}

pub fn model(program: &Program, weights: &Weights) -> Result<Model, Error> {
    let Release { opset, ir_version } =
        if needs_older_opset(&program.graph_module.graph) { OLDER } else { USUAL };
    let mut translation = translate(program, weights, opset, &FxHashSet::default())?;
    if !translation.written_weights.is_empty() {
        // Rules may have relied on those weights being constant.
        translation = translate(program, weights, opset, &translation.written_weights)?;
    }
    let info = ModelInfo {
        ir_version,
        producer_name: "pytorch".into(),
        producer_version: program.torch_version.clone().into(),
        ..ModelInfo::default()
    };
    let opsets = Opsets(vec![(STANDARD.into(), opset)]);
    Ok(Model { graph: translation.graph, functions: Vec::new(), opsets, info })
}

fn needs_older_opset(graph: &program::Graph) -> bool {
    let subgraph_needs_it = |argument: &Argument| match argument {
        Argument::AsGraph(subgraph) => needs_older_opset(&subgraph.graph),
        _ => false,
    };
    graph.nodes.iter().any(|node| {
        ops::find(node.operator()).is_some_and(|matched| matched.rule.needs_older_opset)
            || node.inputs.iter().any(|input| subgraph_needs_it(&input.arg))
    })
}

/// The weights in `mutable_weights` become inputs with defaults, and the others constants.
fn translate(
    program: &Program,
    weights: &Weights,
    opset: i64,
    mutable_weights: &FxHashSet<Name>,
) -> Result<Translation, Error> {
    let GraphModule { graph, signature } = &program.graph_module;
    if graph.inputs.len() != signature.input_specs.len()
        || graph.outputs.len() != signature.output_specs.len()
    {
        return Err(Error::damaged("the signature does not fit the graph"));
    }
    let builder = Builder::new(opset, program.minimums());
    let mut translator = Translator::new(&builder);
    let mut scope = Scope::main(graph);
    let inputs =
        translator.add_inputs(&mut scope, &signature.input_specs, weights, mutable_weights)?;
    translator.translate_nodes(&mut scope);
    let written_weights = translator.add_outputs(&scope, &signature.output_specs, &inputs);

    builder.graph.borrow_mut()[Graph::MAIN].name = "main".into();
    builder.choose_forms();
    remove_unused(&mut builder.graph.borrow_mut());
    translator.report_omitted_results();
    // An unsupported node may be why the outputs failed, so it is reported first.
    if !translator.unsupported.is_empty() {
        return Err(Error::Unsupported(translator.unsupported));
    }
    Ok(Translation { graph: builder.graph.take(), written_weights: written_weights? })
}

/// Rules add nodes freely, and assertions leave their conditions behind.
fn remove_unused(graph: &mut Graph) {
    for node in graph.walk().into_iter().rev() {
        if graph[node].results().all(|value| graph[value].uses().is_empty()) {
            graph.remove_node(node);
        }
    }
    for value in graph.values().collect_vec() {
        if graph[value].source() == Source::Constant && graph[value].uses().is_empty() {
            graph.remove_value(value);
        }
    }
}
