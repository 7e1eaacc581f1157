//! A graph with its functions, imports and metadata.

use bytes::Bytes;

use crate::{Attribute, Graph, Name, Operator, dialect};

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

/// An operator that the model defines by a graph.
#[derive(Clone, Debug)]
pub struct Function {
    /// Always [`Operator::Opaque`], and equal to the operator of every call.
    pub op: Operator,
    /// Attributes without a default.
    pub parameters: Vec<Name>,
    /// Attributes with a default, which a call may override.
    pub defaults: Vec<Attribute>,
    /// The imports of its body.
    pub opsets: Opsets,
    /// The inputs and outputs of its main block are the function's.
    pub body: Graph,
}

/// The version at which each domain is imported, in the file's order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Opsets(pub Vec<(Name, i64)>);

/// Text that is attached to a part of a model. Files do not promise that it is UTF-8.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Notes {
    /// A description for people.
    pub doc: Bytes,
    /// Keys and values, in the file's order.
    pub metadata: Vec<(Bytes, Bytes)>,
    /// For a value: the denotations of its type and axes, outermost first.
    pub denotations: Vec<Name>,
    /// Fields that the IR does not model, as the source format encodes them: training graphs,
    /// sharding and quantization annotations. They refer to values by name.
    pub carried: Bytes,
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

impl Opsets {
    /// The version of `domain`. If it is imported twice, the later import counts.
    pub fn get(&self, domain: &str) -> Option<i64> {
        self.0.iter().rfind(|(name, _)| name == domain).map(|(_, version)| *version)
    }

    /// Imports `domain` at `version`, or changes the version. No node changes with it.
    pub fn set(&mut self, domain: &str, version: i64) {
        if self.get(domain).is_none() {
            self.0.push((domain.into(), version));
        }
        self.0.iter_mut().filter(|(name, _)| name == domain).for_each(|entry| entry.1 = version);
    }

    /// The operator that `name` means under these imports.
    pub fn resolve(&self, domain: &str, name: &str) -> Operator {
        Operator::resolve(domain, name, self.get(domain).unwrap_or(0))
    }
}

impl Notes {
    /// Whether there is no text and nothing is carried.
    pub fn is_empty(&self) -> bool {
        *self == Notes::default()
    }

    /// `None` if there is nothing to keep, which is the usual case.
    pub fn boxed(self) -> Option<Box<Notes>> {
        (!self.is_empty()).then(|| Box::new(self))
    }
}
