//! What a model takes and gives, and what it says about itself.

use std::collections::BTreeMap;
use std::fmt;

use graphlathe_ir::{Graph, Model, Name, Port, Type};
use graphlathe_rewrite::manager::Size;
use itertools::Itertools;

use crate::text::{ByteCount, printable};

/// A model from the outside.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Interface {
    /// Those with a default too, unless the IR version lists every weight as an input.
    pub inputs: Vec<Entry>,
    /// In order.
    pub outputs: Vec<Entry>,
    /// By domain; the standard one is `ai.onnx`.
    pub opsets: BTreeMap<Name, i64>,
    /// The version of the file format.
    pub ir_version: i64,
    /// The program that wrote it, and its version.
    pub producer: String,
    /// Its nodes and the bytes of its weights.
    #[serde(flatten)]
    pub size: Size,
    /// How many local functions it defines.
    pub functions: usize,
    /// Its keys and values.
    pub metadata: BTreeMap<String, String>,
}

/// An input or an output.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Entry {
    /// Its name.
    pub name: Name,
    /// In the text form, such as `f32[batch, 3]`.
    #[serde(rename = "type")]
    pub ty: String,
    /// Whether it is an input that has a default.
    pub optional: bool,
}

impl Interface {
    /// Reads no weight.
    pub fn of(model: &Model) -> Interface {
        let graph = &model.graph;
        let info = &model.info;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let inputs = graph.inputs().iter().map(|port| Entry {
            optional: graph[port.value()].weight.is_some(),
            ..entry(graph, port)
        });
        let domain = |name: &Name| if name.is_empty() { "ai.onnx".into() } else { name.clone() };
        Interface {
            inputs: inputs.filter(|input| !input.optional || info.ir_version >= 4).collect(),
            outputs: graph.outputs().iter().map(|port| entry(graph, port)).collect(),
            opsets: model.opsets.0.iter().map(|(name, version)| (domain(name), *version)).collect(),
            ir_version: info.ir_version,
            producer: format!("{} {}", text(&info.producer_name), text(&info.producer_version))
                .trim()
                .into(),
            size: Size::of(model),
            functions: model.functions.len(),
            metadata: info
                .notes
                .metadata
                .iter()
                .map(|(key, value)| (text(key), text(value)))
                .collect(),
        }
    }

    pub(crate) fn opset_list(&self) -> String {
        self.opsets
            .iter()
            .map(|(domain, version)| format!("{} {version}", printable(domain)))
            .join(", ")
    }
}

fn entry(graph: &Graph, port: &Port) -> Entry {
    let value = &graph[port.value()];
    let ty = if port.declared == Type::Unknown { &value.ty } else { &port.declared };
    Entry { name: value.name.clone(), ty: ty.to_string(), optional: false }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const LONGEST: usize = 80;
        for (label, entries) in [("input", &self.inputs), ("output", &self.outputs)] {
            for Entry { name, ty, optional } in entries {
                let optional = if *optional { ", with a default" } else { "" };
                writeln!(f, "{label:<10} {name:?} {ty}{optional}")?;
            }
        }
        if self.inputs.iter().chain(&self.outputs).any(|entry| entry.ty.ends_with("[*]")) {
            writeln!(
                f,
                "note       [*] is an unknown rank, which ONNX Runtime takes and onnx.checker does not"
            )?;
        }
        writeln!(f, "opsets     {} (IR version {})", self.opset_list(), self.ir_version)?;
        writeln!(f, "nodes      {}", self.size.nodes)?;
        if self.functions > 0 {
            writeln!(f, "functions  {}", self.functions)?;
        }
        writeln!(f, "weights    {}", ByteCount(self.size.constant_bytes as u64))?;
        if !self.producer.is_empty() {
            writeln!(f, "producer   {}", printable(&self.producer))?;
        }
        self.metadata.iter().try_for_each(|(key, value)| {
            let more = if value.chars().nth(LONGEST).is_some() { "…" } else { "" };
            writeln!(
                f,
                "metadata   {key:?} = {:?}{more}",
                value.chars().take(LONGEST).collect::<String>()
            )
        })
    }
}
