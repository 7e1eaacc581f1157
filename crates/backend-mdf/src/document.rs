//! A whole file: the graphs with their header, and the weights beside them.

use std::io::{self, Seek, Write};

use graphlathe_files::Syntax;
use graphlathe_ir::{Model, Name, NodeId, Tensor};
use yaml_serde::{Mapping, Value};

use crate::error::Error;
use crate::graph::{Annotation, Writer};
use crate::tree::{lossy, map};

/// The opset that MDF's engine runs, whatever a file says.
pub const OPSET: i64 = 15;

const FORMAT: &str = "ModECI MDF";

/// A model in MDF, with the weights that are not inline.
pub struct Document {
    tree: Value,
    weights: Vec<(Name, Tensor)>,
    /// The inputs and outputs whose names are not valid ids, each with its id.
    pub renamed: Vec<(Name, Name)>,
}

impl Document {
    /// `weights_file` is the name under which [`Document::write_weights`] will be saved.
    pub fn new(
        model: &Model,
        weights_file: &str,
        annotate: &dyn Fn(NodeId) -> Annotation,
    ) -> Result<Document, Error> {
        let graph = &model.graph;
        let mut writer = Writer::new(graph, annotate);
        let graphs = writer.graphs()?;
        let interface = graph.inputs().iter().chain(graph.outputs()).map(|port| port.value());
        let mut renamed: Vec<_> =
            interface.map(|value| (graph[value].name.clone(), writer.ids[value].clone())).collect();
        renamed.retain(|(name, id)| name != id);

        let mut metadata = Mapping::new();
        if !writer.weights.is_empty() {
            metadata.insert("weights".into(), weights_file.into());
        }
        for (key, text) in &model.info.notes.metadata {
            metadata.insert(format!("onnx.{}", lossy(key)).into(), lossy(text).into());
        }
        let application = concat!("graphlathe ", env!("CARGO_PKG_VERSION"));
        let contents = map([
            ("format", format!("{FORMAT} v0.4").into()),
            ("generating_application", application.into()),
            ("onnx_opset_version", OPSET.into()),
            ("metadata", metadata.into()),
            ("graphs", graphs.into()),
        ]);
        let weights = writer.weights.into_iter().collect();
        Ok(Document { tree: map([("model", contents.into())]).into(), weights, renamed })
    }

    /// Gives the file of weights another name.
    pub fn set_weights_file(&mut self, name: &str) {
        self.tree["model"]["metadata"]["weights"] = name.into();
    }

    /// Writes the graphs.
    pub fn write(&self, syntax: Syntax, out: &mut impl Write) -> io::Result<()> {
        graphlathe_files::write_text(&self.tree, syntax, out)
    }

    /// Whether any weight is left for [`Document::write_weights`].
    pub fn has_weights(&self) -> bool {
        !self.weights.is_empty()
    }

    /// Writes an npz whose keys are the ports that the engine's `initializer` has to set.
    pub fn write_weights(&self, out: impl Write + Seek) -> io::Result<()> {
        let arrays = self.weights.iter().map(|(id, tensor)| (id.as_str(), tensor));
        graphlathe_files::npz::write(out, arrays)
    }
}

/// Whether a file that starts with these bytes is MDF.
pub fn is_document(head: &[u8]) -> bool {
    String::from_utf8_lossy(head).contains(FORMAT)
}

/// The name of the npz that a document in either syntax needs.
pub fn weights_file(text: &str) -> Option<String> {
    #[derive(serde::Deserialize)]
    struct File {
        model: Contents,
    }
    #[derive(serde::Deserialize)]
    struct Contents {
        metadata: Metadata,
    }
    #[derive(serde::Deserialize)]
    struct Metadata {
        weights: String,
    }
    let file: File = serde_json::from_str(text).or_else(|_| yaml_serde::from_str(text)).ok()?;
    Some(file.model.metadata.weights)
}
