//! The IR as ONNX messages.

use bytes::Bytes;
use graphlathe_ir::{
    AttrValue, Attribute, BlockId, Function, Graph, Model, Name, Names, NodeId, Notes, Operator,
    Opsets, Port, Source, SparseTensor, Tensor, Type, ValueId, Weight,
};
use graphlathe_onnx_wire::{
    AttributeProto, EXTERNAL, FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto,
    SparseTensorProto, StringStringEntryProto, TensorProto, ValueInfoProto, field,
};

use crate::rope::Rope;
use crate::{Error, types};

/// Smaller tensors stay in the model file, where shape inference can read them.
const EXTERNAL_FROM: usize = 1024;

/// The data file that is being laid out.
pub(crate) struct External<'a> {
    pub location: &'a str,
    pub data: Rope,
}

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

fn imports(opsets: &Opsets) -> Vec<OperatorSetIdProto> {
    let import = |(domain, version): &(Name, i64)| OperatorSetIdProto {
        domain: Some(domain.to_string()),
        version: Some(*version),
    };
    opsets.0.iter().map(import).collect()
}

fn entry(key: impl Into<Bytes>, value: impl Into<Bytes>) -> StringStringEntryProto {
    StringStringEntryProto { key: Some(key.into()), value: Some(value.into()) }
}

fn metadata(notes: Option<&Notes>) -> Vec<StringStringEntryProto> {
    notes
        .iter()
        .flat_map(|notes| &notes.metadata)
        .map(|(key, value)| entry(key.clone(), value.clone()))
        .collect()
}

fn doc(notes: Option<&Notes>) -> Bytes {
    notes.map(|notes| notes.doc.clone()).unwrap_or_default()
}

/// Everything of a tensor but its raw data. `name` is `None` where the tensor's label gives it.
fn tensor_header(tensor: &Tensor, name: Option<&str>) -> TensorProto {
    let (label, notes) =
        tensor.label().map_or(("", None), |(label, notes)| (label.as_str(), Some(notes)));
    TensorProto {
        dims: tensor.shape().iter().map(|&size| size as i64).collect(),
        data_type: tensor.dtype() as i32,
        name: name.unwrap_or(label).into(),
        string_data: tensor.strings().unwrap_or_default().to_vec(),
        doc_string: doc(notes),
        metadata_props: metadata(notes),
        ..TensorProto::default()
    }
}

/// For the rare places that hold tensors which are never large.
fn whole_tensor(tensor: &Tensor, name: Option<&str>) -> TensorProto {
    let raw_data = tensor.strings().is_none().then(|| tensor.bytes().into_owned().into());
    TensorProto { raw_data, ..tensor_header(tensor, name) }
}

fn sparse_tensor(sparse: &SparseTensor, name: Option<&str>) -> SparseTensorProto {
    SparseTensorProto {
        values: Some(whole_tensor(&sparse.values, name)),
        indices: Some(whole_tensor(&sparse.indices, None)),
        dims: sparse.shape.iter().map(|&size| size as i64).collect(),
    }
}

/// An attribute without its subgraphs, which only a streaming encoder writes.
fn attribute(attribute: &Attribute) -> AttributeProto {
    let mut proto = attribute_header(attribute);
    let mut denotations =
        attribute.notes.as_ref().map_or(&[][..], |notes| &notes.denotations).iter();
    match &attribute.value {
        AttrValue::Float(x) => proto.f = Some(*x),
        AttrValue::Int(x) => proto.i = Some(*x),
        AttrValue::String(x) => proto.s = Some(x.clone()),
        AttrValue::Tensor(x) => proto.t = Some(Box::new(whole_tensor(x, None))),
        AttrValue::Sparse(x) => proto.sparse_tensor = Some(Box::new(sparse_tensor(x, None))),
        AttrValue::Type(x) => {
            proto.tp = Some(Box::new(types::proto(x, &mut denotations).unwrap_or_default()))
        }
        AttrValue::Floats(x) => proto.floats.clone_from(x),
        AttrValue::Ints(x) => proto.ints.clone_from(x),
        AttrValue::Strings(x) => proto.strings.clone_from(x),
        AttrValue::Tensors(x) => proto.tensors = x.iter().map(|x| whole_tensor(x, None)).collect(),
        AttrValue::Sparses(x) => {
            proto.sparse_tensors = x.iter().map(|x| sparse_tensor(x, None)).collect()
        }
        AttrValue::Types(x) => {
            proto.type_protos =
                x.iter().map(|x| types::proto(x, &mut denotations).unwrap_or_default()).collect()
        }
        AttrValue::Reference(name, _) => proto.ref_attr_name = name.to_string(),
        AttrValue::Graph(_) | AttrValue::Graphs(_) => {}
    }
    proto
}

fn attribute_header(attribute: &Attribute) -> AttributeProto {
    AttributeProto {
        name: attribute.name.to_string(),
        r#type: attribute.value.kind() as i32,
        doc_string: doc(attribute.notes.as_deref()),
        ..AttributeProto::default()
    }
}

struct Encoder<'a, 'e> {
    graph: &'a Graph,
    opsets: &'a Opsets,
    names: Names,
    external: Option<&'a mut External<'e>>,
    /// False if some subgraph can never run. A runtime that is shown why refuses the whole model.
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
            return Err(Error::Unsupported(format!(
                "the function {} has weights, not Constant nodes",
                function.op
            )));
        }
        let mut rope = self.nodes(Graph::MAIN, field::FUNCTION_NODE)?;
        let (inputs, outputs) =
            (self.ports(graph.inputs(), Graph::MAIN)?, self.ports(graph.outputs(), Graph::MAIN)?);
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

    fn value_infos(&self, block: BlockId) -> Result<Vec<ValueInfoProto>, Error> {
        let graph = self.graph;
        let nodes = graph.nodes(block);
        let nodes = nodes.filter(|&node| self.states_shapes || graph[node].op.schema().is_none());
        let results = nodes.flat_map(|node| graph[node].results());
        let stated = |ty: &Type| ty.leaf_dtype().is_some() || matches!(ty, Type::Opaque(_));
        let typed = results.filter(|&value| stated(&graph[value].ty) && !graph.is_output(value));
        let weights = graph.weights(block).map(|(value, _)| value);
        let noted = weights.filter(|&value| {
            graph[value].notes.is_some() && graph[value].source() == Source::Constant
        });
        noted
            .chain(typed)
            .map(|value| self.value_info(value, &graph[value].ty, graph[value].notes.as_deref()))
            .collect()
    }

    fn value_info(
        &self,
        value: ValueId,
        ty: &Type,
        notes: Option<&Notes>,
    ) -> Result<ValueInfoProto, Error> {
        let name = &self.names[value];
        if ty.leaf().is_some_and(|tensor| tensor.quantization.is_some()) {
            return Err(Error::Unsupported(format!(
                "the type of {name:?} has quantization parameters"
            )));
        }
        Ok(ValueInfoProto {
            name: name.to_string(),
            r#type: types::encode(ty, notes.map_or(&[], |notes| &notes.denotations)),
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

    fn node(&mut self, id: NodeId) -> Result<Rope, Error> {
        let node = &self.graph[id];
        if let Operator::Known(schema) = node.op
            && !self
                .opsets
                .get(node.op.domain())
                .is_some_and(|opset| (schema.since..=schema.until).contains(&opset))
        {
            let node = self.graph.describe(id);
            return Err(Error::Unsupported(format!(
                "{node} has version {}, which its opset does not; run `legalize`",
                schema.since
            )));
        }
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
        node.notes.iter().for_each(|notes| rope.raw(&notes.carried));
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
        let (mut header, mut rope, len) =
            (tensor_header(tensor, name), Rope::default(), tensor.byte_len());
        match self.external.as_deref_mut() {
            _ if tensor.strings().is_some() => rope.fields(&header),
            Some(External { location, data }) if len >= EXTERNAL_FROM => {
                // Runtimes map large tensors, which needs page alignment.
                data.align(if len >= 1 << 20 { 4096 } else { 64 });
                let place = [
                    ("location", location.to_string()),
                    ("offset", data.len().to_string()),
                    ("length", len.to_string()),
                ];
                header.external_data = place.map(|(key, value)| entry(key, value)).into();
                header.data_location = EXTERNAL;
                data.tensor(tensor);
                rope.fields(&header);
            }
            _ => {
                rope.fields(&header);
                rope.header(field::TENSOR_RAW_DATA, len);
                rope.tensor(tensor);
            }
        }
        rope
    }
}
