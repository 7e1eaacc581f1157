//! A graph with its functions, imports and metadata.

use bytes::Bytes;

use crate::{Function, Graph, Notes, Operator, Opsets, dialect};

/// All that a model file holds. A clone shares the weights' data.
#[derive(Clone, Debug, Default)]
pub struct Model {
    /// The main graph, with its subgraphs.
    pub graph: Graph,
    /// The operators that the model defines itself.
    pub functions: Vec<Function>,
    /// The imports of the main graph. Each function has its own.
    pub opsets: Opsets,
    /// The header of the file.
    pub info: ModelInfo,
}

/// What a file says about itself. None of it changes what the model computes, but for one thing:
/// before IR version 4 an input with a default was the only way to spell a weight.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ModelInfo {
    /// The version of the ONNX file format, which is not an opset.
    pub ir_version: i64,
    /// The tool that wrote the model.
    pub producer_name: Bytes,
    /// The version of that tool.
    pub producer_version: Bytes,
    /// The model's namespace, such as `com.example`. It has nothing to do with operators.
    pub domain: Bytes,
    /// The author's number for this version of the model.
    pub version: Option<i64>,
    /// The model's description and metadata.
    pub notes: Notes,
}

impl Model {
    /// The opset of the standard dialect that the model declares.
    pub fn opset(&self) -> Option<i64> {
        self.opsets.get(dialect::STANDARD)
    }

    /// The function that `op` calls.
    pub fn function(&self, op: &Operator) -> Option<&Function> {
        self.functions.iter().find(|function| function.op == *op)
    }

    /// The main graph, then each function's body.
    pub fn graphs(&self) -> impl Iterator<Item = &Graph> {
        std::iter::once(&self.graph).chain(self.functions.iter().map(|function| &function.body))
    }

    /// Like [`Model::graphs`], for editing.
    pub fn graphs_mut(&mut self) -> impl Iterator<Item = &mut Graph> {
        std::iter::once(&mut self.graph).chain(self.functions.iter_mut().map(|f| &mut f.body))
    }
}
