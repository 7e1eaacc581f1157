//! Some nodes of a model, as a model of their own.

use graphlathe_ir::{
    Copier, Dim, Graph, Model, ModelInfo, Name, NamePool, NodeId, Place, Source, Type, ValueId,
};
use itertools::Itertools;

/// A copy of some nodes of the main block, with the weights that they read.
pub struct Piece {
    /// Its axes are fixed or unknown: a runtime takes axes of one name to be equal, which values
    /// from elsewhere need not respect.
    pub model: Model,
    /// The value of the whole model that each input stands for.
    pub inputs: Vec<ValueId>,
    /// Likewise for each output.
    pub outputs: Vec<ValueId>,
}

impl Piece {
    /// `nodes` are in an order that runs. What they read from other nodes becomes an input, and so
    /// does what `is_given`, even if one of them computes it. A result that `is_wanted` becomes an output.
    pub fn new(
        whole: &Model,
        nodes: &[NodeId],
        is_given: impl Fn(ValueId) -> bool,
        is_wanted: impl Fn(ValueId) -> bool,
    ) -> Piece {
        let source = &whole.graph;
        let mut graph = Graph::default();
        graph[Graph::MAIN].name = "piece".into();
        let mut copier = Copier::new(source);
        let mut names = NamePool::default();
        let mut fresh = |name: &Name| names.fresh(if name.is_empty() { "v" } else { name });
        let mut inputs = Vec::new();
        let mut outputs = Vec::new();
        for &node in nodes {
            for value in source.dependencies(node) {
                if let Some(copy) = copier.value(value) {
                    let is_overridden = graph.producer(copy).is_some() && is_given(value);
                    if !is_overridden {
                        continue;
                    }
                }
                let original = &source[value];
                if let Some(weight) = &original.weight
                    && (original.source() == Source::Constant || !is_given(value))
                {
                    let name = original.name.clone();
                    copier.bind(value, graph.add_constant(Graph::MAIN, name, weight.clone()));
                } else {
                    let ty = without_symbols(&original.ty);
                    copier.bind(value, graph.add_input(Graph::MAIN, fresh(&original.name), ty));
                    inputs.push(value);
                }
            }
            let copy = copier.copy(&mut graph, node, Place::End(Graph::MAIN));
            for (value, copy) in source[node].results().zip(graph[copy].results().collect_vec()) {
                if is_wanted(value) {
                    graph[copy].name = fresh(&source[value].name);
                    graph.add_output(Graph::MAIN, copy, without_symbols(&source[value].ty));
                    outputs.push(value);
                }
            }
        }
        remove_symbols(&mut graph);
        let info = ModelInfo { ir_version: whole.info.ir_version, ..ModelInfo::default() };
        let model =
            Model { graph, functions: whole.functions.clone(), opsets: whole.opsets.clone(), info };
        Piece { model, inputs, outputs }
    }

    /// Each input's name, and the value that it stands for.
    pub fn named_inputs(&self) -> impl Iterator<Item = (&Name, ValueId)> {
        let graph = &self.model.graph;
        graph.inputs().iter().map(|port| &graph[port.value()].name).zip(self.inputs.iter().copied())
    }
}

fn remove_symbols(graph: &mut Graph) {
    for value in graph.values().collect_vec() {
        graph[value].ty = without_symbols(&graph[value].ty);
    }
    for block in graph.blocks() {
        graph.update_ports(block, |declared, _| without_symbols(declared));
    }
}

/// The type with each axis that is not fixed made unknown.
fn without_symbols(ty: &Type) -> Type {
    if ty.leaf_dims().iter().all(|dim| dim.fixed().is_some()) {
        return ty.clone();
    }
    ty.map_dims(|dim| dim.fixed().map_or(Dim::Unknown, Dim::Fixed))
}
