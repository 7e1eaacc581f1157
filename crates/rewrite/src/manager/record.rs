//! What is recorded of each pass.

use graphlathe_ir::{Graph, Model};

/// The size of a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Size {
    /// In all subgraphs and functions too. A function's body counts once.
    pub nodes: usize,
    /// Of the weights, and of the tensors in attributes.
    pub constant_bytes: usize,
}

/// One run of one pass.
#[derive(Clone, Debug, serde::Serialize)]
pub struct PassRecord {
    /// Its name and options, as a pipeline spells them.
    pub pass: String,
    /// By the wall clock.
    pub seconds: f64,
    /// How many changes it reported.
    pub rewrites: usize,
    /// After the pass.
    #[serde(flatten)]
    pub size: Size,
}

impl Size {
    /// Counts without reading any weight.
    pub fn of(model: &Model) -> Size {
        let mut size = Size::default();
        for graph in model.graphs() {
            let mut blocks = vec![Graph::MAIN];
            while let Some(block) = blocks.pop() {
                size.constant_bytes +=
                    graph.weights(block).map(|(_, weight)| weight.byte_len()).sum::<usize>();
                for node in graph.nodes(block).map(|node| &graph[node]) {
                    let tensors =
                        node.attributes().iter().flat_map(|attribute| attribute.value.tensors());
                    size.constant_bytes += tensors.map(|tensor| tensor.byte_len()).sum::<usize>();
                    size.nodes += 1;
                    blocks.extend(node.blocks());
                }
            }
        }
        size
    }
}
