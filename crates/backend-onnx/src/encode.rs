//! The IR's graphs as ONNX messages, in a rope that refers to the large tensors.

use graphlathe_ir::{
    AttrValue, Attribute, BlockId, Function, Graph, Model, Name, Names, NodeId, Notes, Opsets,
    Port, Source, Tensor, Type, ValueId, Weight,
};
use graphlathe_onnx_wire::{
    EXTERNAL, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, field,
};

use crate::error::{Error, Unsupported};
use crate::messages::{
    attribute, attribute_header, denotations, doc, entry, imports, metadata, sparse_tensor,
    tensor_header,
};
use crate::rope::Rope;
use crate::types;

/// Smaller tensors stay in the model file, where shape inference can read them.
const EXTERNAL_FROM: usize = 1024;

/// The data file that is being laid out.
pub(crate) struct External<'a> {
    pub location: &'a str,
    pub data: Rope,
}

impl External<'_> {
    /// Appends a tensor to the data file, and makes its `header` point there.
    fn store(&mut self, tensor: &Tensor, header: &mut TensorProto) {
        let len = tensor.byte_len();
        // Runtimes map large tensors, which needs page alignment.
        self.data.align(if len >= 1 << 20 { 4096 } else { 64 });
        header.external_data = vec![
            entry("location", self.location.to_string()),
            entry("offset", self.data.len().to_string()),
            entry("length", len.to_string()),
        ];
        header.data_location = EXTERNAL;
        self.data.tensor(tensor);
    }
}

/// Encodes a model. With `external`, its larger tensors go there.
pub(crate) fn encode(
    model: &Model,
    mut external: Option<&mut External<'_>>,
) -> Result<Rope, Error> {
    let info = &model.info;
    let mut rope = Rope::default();
    rope.fields(&ModelProto {
        ir_version: Some(info.ir_version),
        producer_name: info.producer_name.clone(),
        producer_version: info.producer_version.clone(),
        domain: info.domain.clone(),
        model_version: info.version,
        doc_string: info.notes.doc.clone(),
        ..ModelProto::default()
    });
    let graph =
        Encoder::new(&model.graph, &model.opsets, external.as_deref_mut()).block(Graph::MAIN)?;
    rope.nest(field::MODEL_GRAPH, graph);
    rope.fields(&ModelProto {
        opset_import: imports(&model.opsets),
        metadata_props: metadata(Some(&info.notes)),
        ..ModelProto::default()
    });
    rope.raw(&info.notes.carried);
    for function in &model.functions {
        let mut encoder = Encoder::new(&function.body, &function.opsets, external.as_deref_mut());
        rope.nest(field::MODEL_FUNCTION, encoder.function(function)?);
    }
    Ok(rope)
}

/// Encodes one graph or function body, with its subgraphs.
struct Encoder<'a, 'e> {
    graph: &'a Graph,
    opsets: &'a Opsets,
    names: Names,
    external: Option<&'a mut External<'e>>,
    /// Whether the results of known operators get a `value_info`. They do not if some subgraph can
    /// never run, because a runtime that sees its contradictory shapes refuses the whole model.
    states_shapes: bool,
}

impl<'a, 'e> Encoder<'a, 'e> {
    fn new(graph: &'a Graph, opsets: &'a Opsets, external: Option<&'a mut External<'e>>) -> Self {
        let states_shapes = graph.blocks().into_iter().all(|block| !graph[block].always_fails);
        Encoder { graph, opsets, names: Names::scoped(graph), external, states_shapes }
    }

    fn block(&mut self, block: BlockId) -> Result<Rope, Error> {
        let graph = self.graph;
        let mut rope = self.nodes(block, field::GRAPH_NODE)?;
        let notes = Some(&graph[block].notes);
        let mut proto = GraphProto {
            name: graph[block].name.to_string(),
            doc_string: doc(notes),
            input: self.ports(graph[block].inputs(), block)?,
            output: self.ports(graph[block].outputs(), block)?,
            value_info: self.value_infos(block)?,
            metadata_props: metadata(notes),
            ..GraphProto::default()
        };
        for (value, weight) in graph.weights(block) {
            let name = self.names[value].clone();
            match weight {
                Weight::Dense(tensor) => {
                    rope.nest(field::GRAPH_INITIALIZER, self.tensor(tensor, Some(&name)))
                }
                Weight::Sparse(sparse) => {
                    proto.sparse_initializer.push(sparse_tensor(sparse, Some(&name)))
                }
            }
        }
        rope.fields(&proto);
        rope.raw(&graph[block].notes.carried);
        Ok(rope)
    }

    fn function(&mut self, function: &Function) -> Result<Rope, Error> {
        let graph = self.graph;
        if graph.weights(Graph::MAIN).next().is_some() {
            return Err(Unsupported::FunctionWeights { function: function.op.clone() }.into());
        }
        let mut rope = self.nodes(Graph::MAIN, field::FUNCTION_NODE)?;
        let inputs = self.ports(graph.inputs(), Graph::MAIN)?;
        let outputs = self.ports(graph.outputs(), Graph::MAIN)?;
        let names = |ports: &[ValueInfoProto]| ports.iter().map(|port| port.name.clone()).collect();
        let typed = inputs.iter().chain(&outputs).filter(|port| port.r#type.is_some()).cloned();
        let notes = Some(&graph[Graph::MAIN].notes);
        rope.fields(&FunctionProto {
            name: function.op.name().into(),
            domain: Some(function.op.domain().into()),
            overload: function.op.overload().into(),
            input: names(&inputs),
            output: names(&outputs),
            attribute: function.parameters.iter().map(Name::to_string).collect(),
            attribute_proto: function.defaults.iter().map(attribute).collect(),
            opset_import: imports(&function.opsets),
            value_info: typed.chain(self.value_infos(Graph::MAIN)?).collect(),
            doc_string: doc(notes),
            metadata_props: metadata(notes),
            node: Vec::new(),
        });
        Ok(rope)
    }

    fn ports(&self, ports: &[Port], block: BlockId) -> Result<Vec<ValueInfoProto>, Error> {
        let port = |port: &Port| {
            // Only the main graph must state its types.
            let undeclared = port.declared == Type::Unknown && block == Graph::MAIN;
            let ty = if undeclared { &self.graph[port.value()].ty } else { &port.declared };
            self.value_info(port.value(), ty, port.notes.as_deref())
        };
        ports.iter().map(port).collect()
    }

    /// For the constants that have notes, and the typed results that are not outputs.
    fn value_infos(&self, block: BlockId) -> Result<Vec<ValueInfoProto>, Error> {
        let graph = self.graph;
        let info = |value| self.value_info(value, &graph[value].ty, graph[value].notes.as_deref());
        let mut infos = Vec::new();
        for (weight, _) in graph.weights(block) {
            if graph[weight].notes.is_some() && graph[weight].source() == Source::Constant {
                infos.push(info(weight)?);
            }
        }
        for node in graph.nodes(block) {
            if !self.states_shapes && graph[node].op.schema().is_some() {
                continue;
            }
            for result in graph[node].results() {
                let ty = &graph[result].ty;
                let is_typed = ty.leaf_dtype().is_some() || matches!(ty, Type::Opaque(_));
                if is_typed && !graph.is_output(result) {
                    infos.push(info(result)?);
                }
            }
        }
        Ok(infos)
    }

    fn value_info(
        &self,
        value: ValueId,
        ty: &Type,
        notes: Option<&Notes>,
    ) -> Result<ValueInfoProto, Error> {
        let name = &self.names[value];
        if ty.leaf().is_some_and(|tensor| tensor.quantization.is_some()) {
            return Err(Unsupported::QuantizedType { value: name.clone() }.into());
        }
        Ok(ValueInfoProto {
            name: name.to_string(),
            r#type: types::encode(ty, denotations(notes)),
            doc_string: doc(notes),
            metadata_props: metadata(notes),
        })
    }

    fn nodes(&mut self, block: BlockId, field: u32) -> Result<Rope, Error> {
        let mut rope = Rope::default();
        for node in self.graph.nodes(block) {
            rope.nest(field, self.node(node)?);
        }
        Ok(rope)
    }

    /// Fails if a reader would take the node for another version of its operator.
    fn check_version(&self, id: NodeId) -> Result<(), Unsupported> {
        let operator = &self.graph[id].op;
        let Some(schema) = operator.schema() else { return Ok(()) };
        match self.opsets.get(operator.domain()) {
            Some(opset) if (schema.since..=schema.until).contains(&opset) => Ok(()),
            _ => Err(Unsupported::OperatorVersion {
                node: self.graph.describe(id).to_string(),
                version: schema.since,
            }),
        }
    }

    fn node(&mut self, id: NodeId) -> Result<Rope, Error> {
        let node = &self.graph[id];
        self.check_version(id)?;
        let names = |values: &[Option<ValueId>]| {
            values
                .iter()
                .map(|value| value.map(|value| self.names[value].to_string()).unwrap_or_default())
                .collect()
        };
        let mut rope = Rope::default();
        rope.fields(&NodeProto {
            input: names(node.inputs()),
            output: names(node.outputs()),
            name: node.name.to_string(),
            op_type: node.op.name().into(),
            domain: node.op.domain().into(),
            overload: node.op.overload().into(),
            doc_string: doc(node.notes.as_deref()),
            metadata_props: metadata(node.notes.as_deref()),
            ..NodeProto::default()
        });
        if let Some(notes) = &node.notes {
            rope.raw(&notes.carried);
        }
        for attribute in node.attributes() {
            rope.nest(field::NODE_ATTRIBUTE, self.attribute(attribute)?);
        }
        Ok(rope)
    }

    fn attribute(&mut self, source: &Attribute) -> Result<Rope, Error> {
        let mut rope = Rope::default();
        if let AttrValue::Tensor(tensor) = &source.value {
            rope.fields(&attribute_header(source));
            rope.nest(field::ATTRIBUTE_TENSOR, self.tensor(tensor, None));
            return Ok(rope);
        }
        rope.fields(&attribute(source));
        let field = if matches!(source.value, AttrValue::Graph(_)) {
            field::ATTRIBUTE_GRAPH
        } else {
            field::ATTRIBUTE_GRAPHS
        };
        for &block in source.value.blocks() {
            rope.nest(field, self.block(block)?);
        }
        Ok(rope)
    }

    fn tensor(&mut self, tensor: &Tensor, name: Option<&str>) -> Rope {
        let mut header = tensor_header(tensor, name);
        let mut rope = Rope::default();
        if tensor.strings().is_some() {
            // The header holds the strings.
            rope.fields(&header);
        } else if let Some(external) = &mut self.external
            && tensor.byte_len() >= EXTERNAL_FROM
        {
            external.store(tensor, &mut header);
            rope.fields(&header);
        } else {
            rope.fields(&header);
            rope.header(field::TENSOR_RAW_DATA, tensor.byte_len());
            rope.tensor(tensor);
        }
        rope
    }
}
