//! Graphs, functions, nodes and attributes.

use std::sync::Arc;

use graphlathe_ir::dialect::STANDARD;
use graphlathe_ir::verify::MAX_NESTING;
use graphlathe_ir::{
    AttrKind, AttrValue, Attribute, BlockId, Function, Graph, Name, Notes, Operator, Opsets,
    Origin, Place, Scopes, Source, Type, ValueId, Weight, name,
};
use graphlathe_onnx_wire::{
    AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, TypeProto,
    ValueInfoProto,
};
use prost::Message;
use rustc_hash::FxHashSet;

use crate::tensor::TensorReader;
use crate::{Error, diagnose, invalid, notes, types};

/// The standard domain has two spellings, of which checkers accept only the empty one everywhere.
fn domain(name: &str) -> &str {
    if name.is_empty() || name == "ai.onnx" { STANDARD } else { name }
}

pub(crate) fn opsets(imports: Vec<OperatorSetIdProto>) -> Opsets {
    let import = |import: OperatorSetIdProto| (domain(import.domain()).into(), import.version());
    Opsets(imports.into_iter().map(import).collect())
}

pub(crate) fn function_op(proto: &FunctionProto) -> Operator {
    Operator::opaque(domain(proto.domain()), &proto.name, &proto.overload)
}

pub(crate) fn main(
    proto: GraphProto,
    opsets: &Opsets,
    functions: &FxHashSet<Operator>,
    tensors: &mut TensorReader,
) -> Result<Graph, Error> {
    let mut reader =
        Reader { graph: Graph::default(), scopes: Scopes::default(), opsets, functions, tensors };
    reader.block(proto, Graph::MAIN)?;
    Ok(reader.graph)
}

pub(crate) fn function(
    proto: FunctionProto,
    functions: &FxHashSet<Operator>,
    tensors: &mut TensorReader,
) -> Result<Function, Error> {
    let (op, opsets) = (function_op(&proto), opsets(proto.opset_import));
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
    let mut reader = Reader {
        graph: Graph::default(),
        scopes: Scopes::default(),
        opsets: &opsets,
        functions,
        tensors,
    };
    let defaults = reader.attributes(proto.attribute_proto, &proto.name)?;
    if defaults.iter().any(|default| !default.value.blocks().is_empty()) {
        return Err(invalid(
            format!("function {op}"),
            "a subgraph as an attribute's default is not supported",
        ));
    }
    reader.block(body, Graph::MAIN)?;
    let (body, parameters) = (reader.graph, proto.attribute.into_iter().map(Name::from).collect());
    Ok(Function { op, parameters, defaults, opsets, body })
}

struct Reader<'a> {
    graph: Graph,
    scopes: Scopes,
    opsets: &'a Opsets,
    functions: &'a FxHashSet<Operator>,
    tensors: &'a mut TensorReader,
}

impl Reader<'_> {
    fn block(&mut self, proto: GraphProto, block: BlockId) -> Result<(), Error> {
        let carried = GraphProto {
            quantization_annotation: proto.quantization_annotation,
            ..GraphProto::default()
        };
        self.graph[block].name = proto.name.into();
        self.graph[block].notes = Notes {
            carried: carried.encode_to_vec().into(),
            ..notes(proto.doc_string, proto.metadata_props)
        };
        self.scopes.enter(&self.graph, block);
        if block == Graph::MAIN {
            let values = proto.input.len() + proto.initializer.len() + proto.node.len();
            self.graph.reserve(proto.node.len(), values);
            self.scopes.reserve(values);
        }
        for input in proto.input {
            let (name, ty, notes) = types::value_info(input)?;
            let value = self.define(&name)?;
            self.graph[value].ty = ty;
            self.graph.make_input(value, block).notes = notes.boxed();
        }
        for mut tensor in proto.initializer {
            let name = std::mem::take(&mut tensor.name);
            let tensor = self.tensors.dense(tensor, &name)?;
            self.weight(&name, Weight::Dense(tensor))?;
        }
        for mut sparse in proto.sparse_initializer {
            let name = sparse
                .values
                .as_mut()
                .map(|values| std::mem::take(&mut values.name))
                .unwrap_or_default();
            let sparse = self.tensors.sparse(sparse, &name)?;
            self.weight(&name, Weight::Sparse(sparse))?;
        }
        for node in proto.node {
            let node = self.tensors.decode(node).map_err(diagnose::undecodable)?;
            self.node(node, block)?;
        }
        for info in proto.value_info {
            let (name, ty, notes) = types::value_info(info)?;
            let Some(value) = self.scopes.local(&name) else { continue };
            let value = &mut self.graph[value];
            value.notes = notes.boxed();
            if matches!(value.source(), Source::Node(_)) {
                value.ty = ty;
            }
        }
        for output in proto.output {
            let (name, ty, notes) = types::value_info(output)?;
            let value = self.scopes.find(&mut self.graph, &name);
            if matches!(self.graph[value].source(), Source::Node(_)) && ty != Type::Unknown {
                self.graph[value].ty = ty.clone();
            }
            self.graph.add_output(block, value, ty).notes = notes.boxed();
        }
        self.scopes.leave();
        Ok(())
    }

    fn define(&mut self, name: &str) -> Result<ValueId, Error> {
        self.scopes
            .define(&mut self.graph, name)
            .ok_or_else(|| invalid(format!("value {name:?}"), "it is defined twice"))
    }

    fn weight(&mut self, name: &str, weight: Weight) -> Result<(), Error> {
        let input = self.scopes.local(name).filter(|&value| self.graph[value].weight.is_none());
        let value = input.map_or_else(|| self.define(name), Ok)?;
        self.graph.set_weight(value, weight);
        Ok(())
    }

    fn node(&mut self, proto: NodeProto, block: BlockId) -> Result<(), Error> {
        let call = || Operator::opaque(domain(&proto.domain), &proto.op_type, &proto.overload);
        let op = if !proto.overload.is_empty()
            || (!self.functions.is_empty() && self.functions.contains(&call()))
        {
            call()
        } else {
            self.opsets.resolve(domain(&proto.domain), &proto.op_type)
        };
        let operand =
            |name: &String| (!name.is_empty()).then(|| self.scopes.find(&mut self.graph, name));
        let inputs: Vec<_> = proto.input.iter().map(operand).collect();
        let label = proto.output.first().filter(|_| proto.name.is_empty()).unwrap_or(&proto.name);
        let attributes = self.attributes(proto.attribute, label)?;
        let outputs = proto
            .output
            .iter()
            .map(|name| (!name.is_empty()).then(|| self.define(name)).transpose());
        let outputs = outputs.collect::<Result<Vec<_>, _>>()?;
        let node = self.graph.add_node(Place::End(block), op, inputs, attributes, outputs);
        let carried = NodeProto {
            device_configurations: proto.device_configurations,
            ..NodeProto::default()
        };
        let notes = Notes {
            carried: carried.encode_to_vec().into(),
            ..notes(proto.doc_string, proto.metadata_props)
        };
        let node = &mut self.graph[node];
        node.origin = source_line(&notes)
            .map(|line| Arc::new(Origin { line: Some(line), ..Origin::default() }));
        (node.name, node.notes) = (proto.name.into(), notes.boxed());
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
                    // Every owner on the way out would add its name.
                    Error::TooDeep => error,
                    error => invalid(format!("attribute {name:?} of {owner:?}"), error.to_string()),
                })?;
            let notes = types::without_blank_denotations(notes).boxed();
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
        let mut ty =
            |proto: Option<TypeProto>| types::read(proto, denotations).map_err(Error::Unreadable);
        fn each<T, U>(
            items: Vec<T>,
            read: impl FnMut(T) -> Result<U, Error>,
        ) -> Result<Vec<U>, Error> {
            items.into_iter().map(read).collect()
        }
        Ok(match kind {
            _ if !proto.ref_attr_name.is_empty() => {
                AttrValue::Reference(proto.ref_attr_name.into(), kind)
            }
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
        self.block(proto, block).map(|()| block)
    }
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
    kinds.into_iter().find_map(|(present, kind)| present.then_some(kind))
}

/// The innermost frame of the stack trace that PyTorch's exporter attaches, as `file.py:line`.
fn source_line(notes: &Notes) -> Option<Name> {
    let (_, trace) = notes.metadata.iter().find(|(key, _)| key == "pkg.torch.onnx.stack_trace")?;
    let frame = trace
        .rsplit(|&byte| byte == b'\n')
        .find_map(|line| line.trim_ascii_start().strip_prefix(b"File \""))?;
    let (path, rest) = str::from_utf8(frame).ok()?.split_once("\", line ")?;
    Some(name!("{}:{}", path.rsplit(['/', '\\']).next()?, rest.split(',').next()?))
}
