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
    /// does what `is_given`, even if one of them computes it. Results that are `wanted` become outputs.
    pub fn new(
        whole: &Model,
        nodes: &[NodeId],
        is_given: impl Fn(ValueId) -> bool,
        wanted: impl Fn(ValueId) -> bool,
    ) -> Piece {
        let source = &whole.graph;
        let (mut graph, mut copier) = (Graph::default(), Copier::new(source));
        let (mut inputs, mut outputs, mut names) = (Vec::new(), Vec::new(), NamePool::default());
        let mut fresh = |name: &Name| names.fresh(if name.is_empty() { "v" } else { name });
        graph[Graph::MAIN].name = "piece".into();
        for &node in nodes {
            for value in source.dependencies(node) {
                let is_copied = copier
                    .value(value)
                    .is_some_and(|copy| graph.producer(copy).is_none() || !is_given(value));
                let original = &source[value];
                match &original.weight {
                    _ if is_copied => {}
                    Some(weight) if original.source() == Source::Constant || !is_given(value) => {
                        let name = original.name.clone();
                        copier.bind(value, graph.add_constant(Graph::MAIN, name, weight.clone()));
                    }
                    _ => {
                        let (name, ty) = (fresh(&original.name), unnamed(&original.ty));
                        copier.bind(value, graph.add_input(Graph::MAIN, name, ty));
                        inputs.push(value);
                    }
                }
            }
            let copy = copier.copy(&mut graph, node, Place::End(Graph::MAIN));
            for (value, copy) in source[node].results().zip(graph[copy].results().collect_vec()) {
                if wanted(value) {
                    graph[copy].name = fresh(&source[value].name);
                    graph.add_output(Graph::MAIN, copy, unnamed(&source[value].ty));
                    outputs.push(value);
                }
            }
        }
        for value in graph.values().collect_vec() {
            graph[value].ty = unnamed(&graph[value].ty);
        }
        graph.blocks().into_iter().for_each(|block| graph.update_ports(block, |ty, _| unnamed(ty)));
        let info = ModelInfo { ir_version: whole.info.ir_version, ..ModelInfo::default() };
        let (functions, opsets) = (whole.functions.clone(), whole.opsets.clone());
        Piece { model: Model { graph, functions, opsets, info }, inputs, outputs }
    }

    /// Each input's name, and the value that it stands for.
    pub fn named_inputs(&self) -> impl Iterator<Item = (&Name, ValueId)> {
        let graph = &self.model.graph;
        graph.inputs().iter().map(|port| &graph[port.value()].name).zip(self.inputs.iter().copied())
    }
}

fn unnamed(ty: &Type) -> Type {
    if ty.leaf_dims().iter().all(|dim| dim.fixed().is_some()) {
        return ty.clone();
    }
    ty.map_dims(|dim| dim.fixed().map_or(Dim::Unknown, Dim::Fixed))
}
