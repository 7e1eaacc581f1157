"""No field of the format is lost, which `prost` would do silently to one not declared."""

import re

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, ModelProto, TensorProto, TypeProto, helper, numpy_helper

from support import tool
from support.judge import canonical
from support.kit import parse

STRUCTS = {
    "TypeProto.Tensor": "TensorTypeProto",
    "TypeProto.SparseTensor": "TensorTypeProto",
    "TypeProto.Sequence": "ContainerTypeProto",
    "TypeProto.Optional": "ContainerTypeProto",
    "TypeProto.Map": "MapTypeProto",
    "TypeProto.Opaque": "OpaqueTypeProto",
    "TensorShapeProto.Dimension": "DimensionProto",
}
SCALARS = {1: "double", 2: "float", 3: "int64", 4: "uint64", 5: "int32", 9: "string", 14: "int32"}
ELEMENTS = [name for name, code in TensorProto.DataType.items() if code]
ROUTES = {"onnx": [], "glir": ["text.glir"]}


def declarations():
    """For each struct and field number: its name, its encoding and whether it repeats."""
    source = (tool.ROOT / "crates/onnx-wire/src/lib.rs").read_text()
    field = r'#\[prost\((\w+)([^\n]*)tag = "(\d+)"\)\]\s*(?:pub )?(?:r#)?(\w+)'
    structs = {
        struct: {
            int(tag): (name, encoding, "repeated" in options)
            for encoding, options, tag, name in re.findall(field, body)
        }
        for struct, body in re.findall(r"pub (?:struct|enum) (\w+) \{(.*?)\n\}", source, re.S)
    }
    listed = re.search(r'oneof = "TypeKind", tags = "(.*?)"', source)[1]
    for tag in map(int, listed.split(",")):
        variant, *rest = structs["TypeKind"][tag]
        structs["TypeProto"][tag] = (re.sub(r"\B([A-Z])", r"_\1", variant).lower() + "_type", *rest)
    return structs


def reachable(follow=lambda field: True):
    messages = [ModelProto.DESCRIPTOR]
    for message in messages:
        for field in message.fields:
            yield field
            if field.message_type not in (None, *messages) and follow(field):
                messages.append(field.message_type)


def test_every_field_is_declared():
    structs = declarations()

    def declared(field):
        name = field.containing_type.full_name.removeprefix("onnx.")
        return structs[STRUCTS.get(name, name)].get(field.number)

    # Nodes are bytes in their graph, and are decoded later.
    for field in reachable(lambda field: declared(field)[1] != "bytes" or field.name == "node"):
        assert declared(field), field.full_name
        name, encoding, repeated = declared(field)
        assert (name, repeated) == (field.name, field.is_repeated), field.full_name
        allowed = {"message" if field.message_type else SCALARS.get(field.type)}
        if field.type in (field.TYPE_MESSAGE, field.TYPE_STRING, field.TYPE_BYTES):
            allowed.add("bytes")
        assert encoding in allowed, field.full_name


def describe(message, label):
    message.doc_string = f'About "{label}":\n\tüber \\ ✓'
    if hasattr(message, "metadata_props"):
        message.metadata_props.add(key=f"{label} key", value="a\nvalue")
    return message


def tensor(element, raw, name="w"):
    """Five elements, so that packed types end in a part of a byte."""
    code = getattr(TensorProto, element)
    if code == TensorProto.STRING:
        return helper.make_tensor(name, code, [5], [b"", b"a b", b'"\\', "é".encode(), b"\n"])
    numbers = [1, 2, 4, 0.5, 1] if code == TensorProto.FLOAT8E8M0 else [1, 0, -1.5, 3, 1]
    values = np.array(numbers)
    if "INT" in element:
        values = values.astype(int)
    values = values.astype(helper.tensor_dtype_to_np_dtype(code))
    if raw:
        return numpy_helper.from_array(values, name)
    return helper.make_tensor(name, code, [5], values)


def sparse(name):
    indices = numpy_helper.from_array(np.array([0, 2, 3, 7, 11]), f"{name} indices")
    return helper.make_sparse_tensor(tensor("FLOAT", True, name), indices, [3, 4])


def full_model():
    text = """(float[N,5] x) => (float[N,5] y) {
        t = local.Act:soft<alpha=0.25>(x)  u = local.Act:hard(t)  y = Add(u, FLOAT) }
        <domain: "local", overload: "soft", opset_import: ["": 21]>
        Act <alpha> (a) => (b) { c = Neg(a)  b = Elu<alpha: float = @alpha>(c) }
        <domain: "local", overload: "hard", opset_import: ["": 21]>
        Act <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    model = describe(parse(21, text, domain="local"), "model")
    model.ir_version, model.model_version, model.domain = onnx.IR_VERSION, 7, "org.example"
    model.producer_name, model.producer_version = "maker", "1.2"
    model.opset_import.add(domain="vendor", version=3)
    describe(model.functions[0], "function").value_info.append(
        describe(helper.make_tensor_value_info("c", 1, ["N", 5]), "local value")
    )

    graph = describe(model.graph, "graph")
    stored = ("FLOAT", "INT32", "INT64", "STRING", "DOUBLE", "UINT64")
    graph.initializer.extend(describe(tensor(name, False, name), name) for name in stored)
    graph.sparse_initializer.append(sparse("sparse"))
    graph.value_info.append(describe(helper.make_tensor_value_info("t", 1, ["N", 5]), "value"))
    annotation = graph.quantization_annotation.add(tensor_name="t")
    annotation.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="FLOAT")
    describe(graph.output[0], "output")
    image = describe(graph.input[0], "input").type
    image.denotation, image.tensor_type.shape.dim[0].denotation = "IMAGE", "DATA_BATCH"

    sequence = helper.make_sequence_type_proto(image)
    types = {
        "sequence": sequence,
        "optional": helper.make_optional_type_proto(sequence),
        "map": helper.make_map_type_proto(TensorProto.STRING, image),
        "sparse input": helper.make_sparse_tensor_type_proto(1, [3, None]),
        "opaque": TypeProto(opaque_type={"domain": "vendor", "name": "Handle"}),
        "no rank": helper.make_tensor_type_proto(1, None),
    }
    graph.input.extend(helper.make_value_info(name, kind) for name, kind in types.items())

    def body(name):
        node = helper.make_node("Neg", ["x"], [name])
        return helper.make_graph([node], name, [], [helper.make_tensor_value_info(name, 1, None)])

    node = helper.make_node(
        "Everything", [*types, "", "sparse"], ["", "z"], "all", domain="vendor",
        f=-0.0, i=-(2**63), s=b"\xff\x00", t=tensor("INT8", True), g=body("g"), tp=sequence,
        floats=[1e-45, float("inf")], ints=[0, -1], strings=[b"", b"a"],
        tensors=[tensor("BOOL", True)], graphs=[body("g1"), body("g2")],
        sparse_tensor=sparse("one"), sparse_tensors=[sparse("many")], type_protos=[image],
    )  # fmt: skip
    node.attribute.add(name="none", type=AttributeProto.FLOATS)
    describe(describe(node, "node").attribute[0], "attribute")
    model.configuration.add(name="pair", num_devices=2, device=["a", "b"])
    placed = node.device_configurations.add(configuration_id="pair", pipeline_stage=1)
    spec = placed.sharding_spec.add(tensor_name="z", device=[-1])
    spec.index_to_device_group_map.add(key=-1, value=[0, 1])
    parts = [{"dim_value": 4, "num_shards": 2}, {"dim_param": "N", "num_shards": 2}]
    spec.sharded_dim.add(axis=1, simple_sharding=parts)
    graph.node.append(node)

    training = model.training_info.add(initialization=body("start"), algorithm=body("step"))
    training.initialization_binding.add(key="FLOAT", value="start")
    training.update_binding.add(key="FLOAT", value="step")
    return model


def through(model, route):
    onnx.save(model, tool.SOURCE)
    paths = [tool.SOURCE, *ROUTES[route], tool.RESULT]
    for source, target in zip(paths, paths[1:], strict=False):
        tool.run("convert", source, "-o", target)
    return onnx.load(tool.RESULT)


def test_full_model_uses_every_field():
    def used(message):
        for field, value in message.ListFields():
            yield field.full_name
            if field.message_type:
                for item in value if field.is_repeated else [value]:
                    yield from used(item)

    unused = {field.full_name for field in reachable()} - set(used(full_model()))
    # External data has its own tests, and `onnx` itself cannot load segments.
    apart = ("external_data", "data_location", "segment", "Segment.begin", "Segment.end")
    assert unused == {f"onnx.TensorProto.{name}" for name in apart}


@pytest.mark.parametrize("route", ROUTES)
def test_every_field_survives(route):
    model = full_model()
    assert canonical(through(model, route), skip=()) == canonical(model, skip=())


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("raw", [True, False], ids=["raw", "typed"])
def test_every_element_type_survives(route, raw):
    model = parse(21, "(float x) => (float y) { y = Neg(x) }")
    model.ir_version = onnx.IR_VERSION
    model.graph.initializer.extend(tensor(name, raw, name) for name in ELEMENTS)
    assert canonical(through(model, route)) == canonical(model)


@pytest.mark.parametrize("route", ROUTES)
def test_every_bit_of_a_float_survives(route):
    bits = np.array([0x7FC00001, 0xFFC00000, 0x80000000, 1, 0x7F7FFFFF, 0xFF800000], np.uint32)
    halves = np.array([0x7E01, 0xFE00, 0x8000, 1, 0x7BFF], np.uint16)
    text = "(float x) => (float y) { y = Neg(x) }"
    model = parse(21, text, single=bits.view(np.float32), half=halves.view(np.float16))
    assert canonical(through(model, route)) == canonical(model)


def test_newer_ir_version_is_refused():
    model = full_model()
    model.ir_version = onnx.IR_VERSION + 1
    assert str(model.ir_version) in tool.refusal(model, "convert")
