//! What we write as ONNX, read by the `onnx-protobuf` crate. Our reader shares its messages with our
//! writer, so a round trip would not show a wrong field number.

use graphlathe::ir::{
    AttrKind, AttrValue, Attribute, BlockId, DType, Dim, Function, Graph, Names, NodeId, Opsets,
    Port, Tensor, Type, ValueId, Weight,
};
use graphlathe::{Model, to_bytes};
use onnx_protobuf::attribute_proto::AttributeType;
use onnx_protobuf::tensor_proto::DataType;
use onnx_protobuf::tensor_shape_proto::{Dimension, dimension};
use onnx_protobuf::{
    AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto,
    TensorProto, TypeProto, ValueInfoProto,
};
use protobuf::{Enum, Message};

use crate::filetests;
use crate::support::{model, must};

#[test]
fn the_result_of_each_file_test_is_read_as_we_hold_it() {
    filetests::for_each(|test| {
        if let Some(result) = test.onnx_result() {
            compare_model(&result);
        }
    });
}

/// No file test has these in its result.
#[test]
fn a_function_and_an_input_that_is_a_sequence_are_read_as_we_hold_them() {
    let graph = r#"opset local 1
    graph g(%s: seq<f32[N, 2]>) {
        %first = Constant() {value = i64[] [0]}
        %x = SequenceAt(%s, %first)
        %y = local::Leak(%x) {slope = 0.5}
        return %y: f32[?, 2]
    }
    function local::Leak [slope] opset "" 17 graph body(%a) {
        %b = LeakyRelu(%a) {alpha = @slope: float}
        return %b
    }"#;
    compare_model(&model(17, graph));
}

fn compare_model(model: &Model) {
    let proto = must(ModelProto::parse_from_bytes(&must(to_bytes(model))));
    assert_eq!(proto.ir_version, model.info.ir_version);
    compare_opsets(&model.opsets, &proto.opset_import);
    Ours::new(&model.graph).compare_block(Graph::MAIN, &proto.graph);
    for (function, proto) in paired(&model.functions, &proto.functions) {
        compare_function(function, proto);
    }
}

fn compare_function(function: &Function, proto: &FunctionProto) {
    assert_eq!(proto.domain, function.op.domain());
    assert_eq!(proto.name, function.op.name());
    assert_eq!(proto.attribute, function.parameters);
    compare_opsets(&function.opsets, &proto.opset_import);
    let body = &function.body;
    let ours = Ours::new(body);
    for (port, name) in paired(body.inputs(), &proto.input) {
        assert_eq!(name, ours.names[port.value()].as_str());
    }
    for (port, name) in paired(body.outputs(), &proto.output) {
        assert_eq!(name, ours.names[port.value()].as_str());
    }
    for (node, proto) in paired(body.nodes(Graph::MAIN), &proto.node) {
        ours.compare_node(node, proto);
    }
}

/// The items of two lists that must be equally long, side by side.
#[track_caller]
fn paired<A, B>(ours: impl IntoIterator<Item = A>, theirs: &[B]) -> impl Iterator<Item = (A, &B)> {
    let ours: Vec<A> = ours.into_iter().collect();
    assert_eq!(theirs.len(), ours.len());
    ours.into_iter().zip(theirs)
}

fn compare_opsets(opsets: &Opsets, imports: &[OperatorSetIdProto]) {
    for ((domain, version), import) in paired(&opsets.0, imports) {
        assert_eq!((import.domain.as_str(), import.version), (domain.as_str(), *version));
    }
}

/// A graph, with the names that its values have in a file.
struct Ours<'a> {
    graph: &'a Graph,
    names: Names,
}

impl Ours<'_> {
    fn new(graph: &Graph) -> Ours<'_> {
        Ours { graph, names: Names::scoped(graph) }
    }

    fn compare_block(&self, block: BlockId, proto: &GraphProto) {
        let graph = self.graph;
        assert_eq!(proto.name, graph[block].name.as_str());
        self.compare_ports(block, graph[block].inputs(), &proto.input);
        self.compare_ports(block, graph[block].outputs(), &proto.output);
        for ((value, weight), initializer) in paired(graph.weights(block), &proto.initializer) {
            let Weight::Dense(tensor) = weight else { panic!("sparse weights are not compared") };
            assert_eq!(initializer.name, self.names[value].as_str());
            compare_tensor(tensor, initializer);
        }
        for (node, proto) in paired(graph.nodes(block), &proto.node) {
            self.compare_node(node, proto);
        }
    }

    fn compare_ports(&self, block: BlockId, ports: &[Port], protos: &[ValueInfoProto]) {
        for (port, proto) in paired(ports, protos) {
            assert_eq!(proto.name, self.names[port.value()].as_str());
            // The main graph must state its types, so there an inferred one fills a gap.
            let is_inferred = block == Graph::MAIN && port.declared == Type::Unknown;
            let ty = if is_inferred { &self.graph[port.value()].ty } else { &port.declared };
            compare_type(ty, &proto.type_);
        }
    }

    /// An absent value has the empty name.
    fn names_of(&self, values: &[Option<ValueId>]) -> Vec<&str> {
        values.iter().map(|value| value.map_or("", |value| self.names[value].as_str())).collect()
    }

    fn compare_node(&self, id: NodeId, proto: &NodeProto) {
        let node = &self.graph[id];
        assert_eq!(proto.name, node.name.as_str());
        assert_eq!(proto.domain, node.op.domain());
        assert_eq!(proto.op_type, node.op.name());
        assert_eq!(proto.input, self.names_of(node.inputs()));
        assert_eq!(proto.output, self.names_of(node.outputs()));
        for (attribute, proto) in paired(node.attributes(), &proto.attribute) {
            self.compare_attribute(attribute, proto);
        }
    }

    fn compare_attribute(&self, attribute: &Attribute, proto: &AttributeProto) {
        assert_eq!(proto.name, attribute.name.as_str());
        let kind = match &attribute.value {
            AttrValue::Int(int) => {
                assert_eq!(proto.i, *int);
                AttributeType::INT
            }
            AttrValue::Float(float) => {
                assert_eq!(proto.f.to_bits(), float.to_bits());
                AttributeType::FLOAT
            }
            AttrValue::String(string) => {
                assert_eq!(proto.s, *string);
                AttributeType::STRING
            }
            AttrValue::Tensor(tensor) => {
                compare_tensor(tensor, &proto.t);
                AttributeType::TENSOR
            }
            AttrValue::Graph(block) => {
                self.compare_block(*block, &proto.g);
                AttributeType::GRAPH
            }
            AttrValue::Ints(ints) => {
                assert_eq!(proto.ints, *ints);
                AttributeType::INTS
            }
            AttrValue::Floats(floats) => {
                for (ours, theirs) in paired(floats, &proto.floats) {
                    assert_eq!(theirs.to_bits(), ours.to_bits());
                }
                AttributeType::FLOATS
            }
            AttrValue::Strings(strings) => {
                assert_eq!(proto.strings, *strings);
                AttributeType::STRINGS
            }
            AttrValue::Tensors(tensors) => {
                for (tensor, proto) in paired(tensors, &proto.tensors) {
                    compare_tensor(tensor, proto);
                }
                AttributeType::TENSORS
            }
            AttrValue::Reference(name, AttrKind::Float) => {
                assert_eq!(proto.ref_attr_name, name.as_str());
                AttributeType::FLOAT
            }
            other => panic!("attributes of the kind {:?} are not compared", other.kind()),
        };
        assert_eq!(proto.type_.enum_value(), Ok(kind));
    }
}

fn compare_tensor(tensor: &Tensor, proto: &TensorProto) {
    let shape: Vec<i64> = tensor.shape().iter().map(|&size| size as i64).collect();
    assert_eq!(proto.dims, shape);
    compare_dtype(tensor.dtype(), proto.data_type);
    match tensor.strings() {
        Some(strings) => assert_eq!(proto.string_data, strings),
        // `assert_eq` would print megabytes.
        None => assert!(proto.raw_data == *tensor.bytes(), "the bytes of {:?} differ", proto.name),
    }
}

/// By name, so that our codes are held against theirs.
fn compare_dtype(dtype: DType, code: i32) {
    let expected = match dtype {
        DType::Bool => DataType::BOOL,
        DType::Str => DataType::STRING,
        DType::F8E4M3FN => DataType::FLOAT8E4M3FN,
        DType::F16 => DataType::FLOAT16,
        DType::BF16 => DataType::BFLOAT16,
        DType::F32 => DataType::FLOAT,
        DType::F64 => DataType::DOUBLE,
        DType::I8 => DataType::INT8,
        DType::I16 => DataType::INT16,
        DType::I32 => DataType::INT32,
        DType::I64 => DataType::INT64,
        DType::U8 => DataType::UINT8,
        DType::U16 => DataType::UINT16,
        DType::U32 => DataType::UINT32,
        DType::U64 => DataType::UINT64,
        other => panic!("tensors of {other} are not compared"),
    };
    assert_eq!(DataType::from_i32(code), Some(expected));
}

fn compare_type(ty: &Type, proto: &TypeProto) {
    match ty {
        Type::Unknown => assert_eq!(proto.value, None),
        Type::Sequence(element) => compare_type(element, &proto.sequence_type().elem_type),
        Type::Tensor(_) => {
            assert!(proto.has_tensor_type());
            let tensor = proto.tensor_type();
            match ty.dtype() {
                Some(dtype) => compare_dtype(dtype, tensor.elem_type),
                None => assert_eq!(tensor.elem_type, 0),
            }
            assert_eq!(tensor.shape.is_some(), ty.shape().is_some());
            for (size, proto) in paired(ty.shape().unwrap_or_default(), &tensor.shape.dim) {
                compare_size(size, proto);
            }
        }
        other => panic!("values of the type {other} are not compared"),
    }
}

fn compare_size(size: &Dim, proto: &Dimension) {
    match &proto.value {
        Some(dimension::Value::DimValue(number)) => assert_eq!(Some(*number), size.fixed()),
        Some(dimension::Value::DimParam(name)) => assert_eq!(*name, size.to_string()),
        _ => assert!(!size.is_known(), "the size {size} was not written"),
    }
}
