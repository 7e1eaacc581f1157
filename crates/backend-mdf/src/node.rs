//! The parts of one MDF node.

use graphlathe_files::python_name;
use graphlathe_ir::{Dim, Name, Type};
use yaml_serde::{Mapping, Value};

use crate::literal::Literal;
use crate::tree::map;

/// A node that is being written.
#[derive(Default)]
pub(crate) struct Draft {
    pub id: Name,
    metadata: Mapping,
    pub input_ports: Mapping,
    pub parameters: Mapping,
    pub output_ports: Mapping,
}

impl Draft {
    pub fn new(id: Name, category: &str) -> Draft {
        Draft { id, metadata: map([("category", category.into())]), ..Draft::default() }
    }

    pub fn add_metadata(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.insert(key.into(), value.into());
    }

    /// Adds the parameter `id`, and gives the expression for its value.
    pub fn add_parameter(&mut self, id: &str, literal: Literal) -> String {
        let expression = literal.expression(id);
        self.parameters.insert(id.into(), map([("value", literal.value)]).into());
        expression
    }

    /// The node, without its id and without the parts that are empty.
    pub fn into_mapping(self) -> Mapping {
        let parts = [
            ("metadata", self.metadata),
            ("input_ports", self.input_ports),
            ("parameters", self.parameters),
            ("output_ports", self.output_ports),
        ];
        let parts = parts.into_iter().filter(|(_, part)| !part.is_empty());
        map(parts.map(|(key, part)| (key, part.into())))
    }
}

/// The entries that describe a port's type. MDF's shapes are numbers. Any other type is spelled
/// out in the metadata.
pub(crate) fn port(ty: &Type) -> Mapping {
    let mut port = Mapping::new();
    if let Some(dims) = ty.shape()
        && let Some(shape) = dims.iter().map(Dim::fixed).collect::<Option<Vec<_>>>()
        && shape.iter().all(|&size| size >= 0)
    {
        port.insert("shape".into(), shape.into());
    }
    if let Some(dtype) = ty.dtype().and_then(python_name) {
        port.insert("type".into(), dtype.into());
    }
    let is_complete = port.contains_key("shape") && port.contains_key("type");
    if !is_complete {
        port.insert("metadata".into(), map([("type", ty.to_string().into())]).into());
    }
    port
}
