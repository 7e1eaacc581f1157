//! Graphs, functions, nodes and attributes.

use std::sync::Arc;

use graphlathe_ir::dialect::STANDARD;
use graphlathe_ir::verify::MAX_NESTING;
use graphlathe_ir::{
    AttrKind, AttrValue, Attribute, BlockId, Function, Graph, Name, Operator, Opsets, Origin,
    Place, Scopes, Source, Type, ValueId, Weight,
};
use graphlathe_onnx_wire::{
    AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, TypeProto,
    ValueInfoProto,
};
use rustc_hash::FxHashSet;

use crate::diagnose;
use crate::error::{Error, invalid};
use crate::notes::{notes, notes_carrying, source_line, without_blank_denotations};
use crate::tensor::TensorReader;
use crate::types::{self, Declaration};

/// The standard domain has two spellings, of which checkers accept only the empty one everywhere.
fn domain(name: &str) -> &str {
    if name.is_empty() || name == "ai.onnx" { STANDARD } else { name }
}

pub(crate) fn opsets(imports: Vec<OperatorSetIdProto>) -> Opsets {
    let import = |import: OperatorSetIdProto| (domain(import.domain()).into(), import.version());
    Opsets(imports.into_iter().map(import).collect())
}

/// The operator that calls this function.
pub(crate) fn function_op(proto: &FunctionProto) -> Operator {
    Operator::opaque(domain(proto.domain()), &proto.name, &proto.overload)
}

/// Reads the main graph. `functions` has the operator of each of the model's functions.
pub(crate) fn main(
    proto: GraphProto,
    opsets: &Opsets,
    functions: &FxHashSet<Operator>,
    tensors: &mut TensorReader,
) -> Result<Graph, Error> {
    let mut reader = Reader::new(opsets, functions, tensors);
    reader.block(proto, Graph::MAIN)?;
    Ok(reader.graph)
}

pub(crate) fn function(
    proto: FunctionProto,
    functions: &FxHashSet<Operator>,
    tensors: &mut TensorReader,
) -> Result<Function, Error> {
    let op = function_op(&proto);
    let opsets = opsets(proto.opset_import);
    // A function lists its ports by name, and may declare their types among its other values.
    let ports = |names: Vec<String>| {
        let declared = |name: &str| proto.value_info.iter().find(|info| info.name == name).cloned();
        let port = |name: String| {
            declared(&name).unwrap_or(ValueInfoProto { name, ..ValueInfoProto::default() })
        };
        names.into_iter().map(port).collect()
    };
    let body = GraphProto {
        input: ports(proto.input),
        output: ports(proto.output),
        node: proto.node,
        value_info: proto.value_info,
        doc_string: proto.doc_string,
        metadata_props: proto.metadata_props,
        ..GraphProto::default()
    };
    let mut reader = Reader::new(&opsets, functions, tensors);
    let defaults = reader.attributes(proto.attribute_proto, &proto.name)?;
    if defaults.iter().any(|default| !default.value.blocks().is_empty()) {
        return Err(invalid(
            format!("function {op}"),
            "a subgraph as an attribute's default is not supported",
        ));
    }
    reader.block(body, Graph::MAIN)?;
    let body = reader.graph;
    let parameters = proto.attribute.into_iter().map(Name::from).collect();
    Ok(Function { op, parameters, defaults, opsets, body })
}

/// Reads one graph or function body, with its subgraphs.
struct Reader<'a> {
    graph: Graph,
    scopes: Scopes,
    opsets: &'a Opsets,
    functions: &'a FxHashSet<Operator>,
    tensors: &'a mut TensorReader,
}

impl<'a> Reader<'a> {
    fn new(
        opsets: &'a Opsets,
        functions: &'a FxHashSet<Operator>,
        tensors: &'a mut TensorReader,
    ) -> Reader<'a> {
        Reader { graph: Graph::default(), scopes: Scopes::default(), opsets, functions, tensors }
    }

    fn block(&mut self, proto: GraphProto, block: BlockId) -> Result<(), Error> {
        let carried = GraphProto {
            quantization_annotation: proto.quantization_annotation,
            ..GraphProto::default()
        };
        self.graph[block].name = proto.name.into();
        self.graph[block].notes = notes_carrying(proto.doc_string, proto.metadata_props, &carried);
        self.scopes.enter(&self.graph, block);
        if block == Graph::MAIN {
            let values = proto.input.len() + proto.initializer.len() + proto.node.len();
            self.graph.reserve(proto.node.len(), values);
            self.scopes.reserve(values);
        }
        for input in proto.input {
            self.input(types::declaration(input)?, block)?;
        }
        for mut tensor in proto.initializer {
            let name = std::mem::take(&mut tensor.name);
            let tensor = self.tensors.dense(tensor, &name)?;
            self.weight(&name, Weight::Dense(tensor))?;
        }
        for mut sparse in proto.sparse_initializer {
            let name = match &mut sparse.values {
                Some(values) => std::mem::take(&mut values.name),
                None => String::new(),
            };
            let sparse = self.tensors.sparse(sparse, &name)?;
            self.weight(&name, Weight::Sparse(sparse))?;
        }
        for node in proto.node {
            let node = self.tensors.decode(node).map_err(diagnose::undecodable)?;
            self.node(node, block)?;
        }
        for info in proto.value_info {
            self.annotate(types::declaration(info)?);
        }
        for output in proto.output {
            self.output(types::declaration(output)?, block);
        }
        self.scopes.leave();
        Ok(())
    }

    fn define(&mut self, name: &str) -> Result<ValueId, Error> {
        self.scopes
            .define(&mut self.graph, name)
            .ok_or_else(|| invalid(format!("value {name:?}"), "it is defined twice"))
    }

    fn input(&mut self, declared: Declaration, block: BlockId) -> Result<(), Error> {
        let value = self.define(&declared.name)?;
        self.graph[value].ty = declared.ty;
        self.graph.make_input(value, block).notes = declared.notes.boxed();
        Ok(())
    }

    /// Applies a `value_info`. Inputs and weights keep the types that they have.
    fn annotate(&mut self, declared: Declaration) {
        let Some(value) = self.scopes.local(&declared.name) else { return };
        let value = &mut self.graph[value];
        value.notes = declared.notes.boxed();
        if matches!(value.source(), Source::Node(_)) {
            value.ty = declared.ty;
        }
    }

    fn output(&mut self, declared: Declaration, block: BlockId) {
        let value = self.scopes.find(&mut self.graph, &declared.name);
        if matches!(self.graph[value].source(), Source::Node(_)) && declared.ty != Type::Unknown {
            self.graph[value].ty = declared.ty.clone();
        }
        self.graph.add_output(block, value, declared.ty).notes = declared.notes.boxed();
    }

    /// An initializer is the default of the input of its name, or else a new constant.
    fn weight(&mut self, name: &str, weight: Weight) -> Result<(), Error> {
        let value = match self.scopes.local(name) {
            Some(input) if self.graph[input].weight.is_none() => input,
            _ => self.define(name)?,
        };
        self.graph.set_weight(value, weight);
        Ok(())
    }

    /// A function of the model hides a built-in operator of the same name.
    fn operator(&self, proto: &NodeProto) -> Operator {
        let domain = domain(&proto.domain);
        let call = || Operator::opaque(domain, &proto.op_type, &proto.overload);
        let is_call = !proto.overload.is_empty()
            || (!self.functions.is_empty() && self.functions.contains(&call()));
        if is_call { call() } else { self.opsets.resolve(domain, &proto.op_type) }
    }

    fn node(&mut self, proto: NodeProto, block: BlockId) -> Result<(), Error> {
        let op = self.operator(&proto);
        // An empty name leaves an optional input or output out.
        let mut inputs = Vec::with_capacity(proto.input.len());
        for name in &proto.input {
            inputs.push(if name.is_empty() {
                None
            } else {
                Some(self.scopes.find(&mut self.graph, name))
            });
        }
        let label = match proto.output.first() {
            Some(first_output) if proto.name.is_empty() => first_output,
            _ => &proto.name,
        };
        let attributes = self.attributes(proto.attribute, label)?;
        let mut outputs = Vec::with_capacity(proto.output.len());
        for name in &proto.output {
            outputs.push(if name.is_empty() { None } else { Some(self.define(name)?) });
        }
        let node = self.graph.add_node(Place::End(block), op, inputs, attributes, outputs);
        let carried = NodeProto {
            device_configurations: proto.device_configurations,
            ..NodeProto::default()
        };
        let notes = notes_carrying(proto.doc_string, proto.metadata_props, &carried);
        let node = &mut self.graph[node];
        node.origin = source_line(&notes)
            .map(|line| Arc::new(Origin { line: Some(line), ..Origin::default() }));
        node.name = proto.name.into();
        node.notes = notes.boxed();
        Ok(())
    }

    fn attributes(
        &mut self,
        protos: Vec<AttributeProto>,
        owner: &str,
    ) -> Result<Vec<Attribute>, Error> {
        // `collect` would keep the messages' allocation, which is many times as large.
        let mut attributes = Vec::with_capacity(protos.len());
        for mut proto in protos {
            let name = Name::from(std::mem::take(&mut proto.name));
            let mut notes = notes(std::mem::take(&mut proto.doc_string), Vec::new());
            let value =
                self.attribute(proto, &mut notes.denotations).map_err(|error| match error {
                    // Not wrapped, or each of the nested nodes would add its name to the message.
                    Error::TooDeep => error,
                    error => invalid(format!("attribute {name:?} of {owner:?}"), error.to_string()),
                })?;
            let notes = without_blank_denotations(notes).boxed();
            attributes.push(Attribute { name, value, notes });
        }
        Ok(attributes)
    }

    fn attribute(
        &mut self,
        proto: AttributeProto,
        denotations: &mut Vec<Name>,
    ) -> Result<AttrValue, Error> {
        let kind = AttrKind::from_code(proto.r#type).or_else(|| kind_by_content(&proto));
        let kind = kind.ok_or_else(|| Error::Unreadable("it has no type".into()))?;
        if !proto.ref_attr_name.is_empty() {
            return Ok(AttrValue::Reference(proto.ref_attr_name.into(), kind));
        }
        let mut ty =
            |proto: Option<TypeProto>| types::read(proto, denotations).map_err(Error::Unreadable);
        Ok(match kind {
            AttrKind::Float => AttrValue::Float(proto.f.unwrap_or_default()),
            AttrKind::Int => AttrValue::Int(proto.i.unwrap_or_default()),
            AttrKind::String => AttrValue::String(proto.s.unwrap_or_default()),
            AttrKind::Tensor => {
                AttrValue::Tensor(self.tensors.dense(*proto.t.unwrap_or_default(), "")?)
            }
            AttrKind::Graph => AttrValue::Graph(self.subgraph(*proto.g.unwrap_or_default())?),
            AttrKind::Sparse => AttrValue::Sparse(
                self.tensors.sparse(*proto.sparse_tensor.unwrap_or_default(), "")?,
            ),
            AttrKind::Type => AttrValue::Type(ty(proto.tp.map(|proto| *proto))?),
            AttrKind::Floats => AttrValue::Floats(proto.floats),
            AttrKind::Ints => AttrValue::Ints(proto.ints),
            AttrKind::Strings => AttrValue::Strings(proto.strings),
            AttrKind::Tensors => {
                AttrValue::Tensors(each(proto.tensors, |tensor| self.tensors.dense(tensor, ""))?)
            }
            AttrKind::Graphs => {
                AttrValue::Graphs(each(proto.graphs, |graph| self.subgraph(graph))?)
            }
            AttrKind::Sparses => AttrValue::Sparses(each(proto.sparse_tensors, |sparse| {
                self.tensors.sparse(sparse, "")
            })?),
            AttrKind::Types => AttrValue::Types(each(proto.type_protos, |proto| ty(Some(proto)))?),
        })
    }

    fn subgraph(&mut self, proto: GraphProto) -> Result<BlockId, Error> {
        if self.scopes.depth() > MAX_NESTING {
            return Err(Error::TooDeep);
        }
        let block = self.graph.add_block("");
        self.block(proto, block)?;
        Ok(block)
    }
}

fn each<T, U>(items: Vec<T>, read: impl FnMut(T) -> Result<U, Error>) -> Result<Vec<U>, Error> {
    items.into_iter().map(read).collect()
}

/// IR version 1 had no field for the type.
fn kind_by_content(proto: &AttributeProto) -> Option<AttrKind> {
    let kinds = [
        (proto.f.is_some(), AttrKind::Float),
        (proto.i.is_some(), AttrKind::Int),
        (proto.s.is_some(), AttrKind::String),
        (proto.t.is_some(), AttrKind::Tensor),
        (proto.g.is_some(), AttrKind::Graph),
        (!proto.floats.is_empty(), AttrKind::Floats),
        (!proto.ints.is_empty(), AttrKind::Ints),
        (!proto.strings.is_empty(), AttrKind::Strings),
    ];
    kinds.into_iter().find(|&(is_present, _)| is_present).map(|(_, kind)| kind)
}
