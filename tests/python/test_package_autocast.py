"""`graphlathe.autocast`, against ModelOpt's own signatures and rule classes."""

import ast
import importlib.util
import inspect
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphlathe
from graphlathe.autocast import NodeRuleBase, convert_to_f16, convert_to_mixed_precision
from support import tool
from support.kit import parse, sketch
from support.tool import ENCODER, ENCODER_DATA

HALF, FLOAT = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT


def result_types(model):
    """The element type of each node's result, by the node's name."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *graph.output)}
    return {node.name: types[node.output[0]] for node in graph.node}


@pytest.fixture
def layers():
    body = "a = MatMul(x, u) b = Tanh(a) c = MatMul(b, v) d = Softmax(c) y = MatMul(d, w)"
    return sketch(17, "float[2, 8] x", body, "float[8, 8] u, float[8, 8] v, float[8, 8] w")


@pytest.mark.parametrize("ours", [convert_to_mixed_precision, convert_to_f16])
def test_the_signature_is_modelopts(ours):
    # Read, not imported: that would need all of ModelOpt's dependencies.
    (package,) = importlib.util.find_spec("modelopt").submodule_search_locations
    source = ast.parse(Path(package, "onnx/autocast/convert.py").read_text())
    theirs = next(node for node in source.body if getattr(node, "name", "") == ours.__name__).args
    parameters = inspect.signature(ours).parameters
    assert list(parameters) == [argument.arg for argument in theirs.args]
    for parameter, default in zip(list(parameters.values())[1:], theirs.defaults, strict=True):
        if isinstance(default, ast.Constant):
            assert parameter.default == default.value, parameter.name


@pytest.mark.parametrize(("keywords", "flags"), [
    ({}, ""),
    ({"keep_io_types": True, "op_types_to_exclude": ["Softmax"]}, "--keep_io_types -ope Softmax"),
    ({"low_precision_type": "bf16", "data_max": np.inf}, "-t bf16 --data_max inf"),
    ({"max_depth_of_reduction": np.int64(40), "opset": 19, "init_max": np.float16(65504)},
     "--max_depth_of_reduction 40 --opset 19"),
])  # fmt: skip
def test_it_gives_what_the_command_does(keywords, flags):
    words = ("--onnx_path", ENCODER, "--output_path", "out.onnx", "-d", ENCODER_DATA)
    tool.run("autocast", *words, *flags.split())
    model = convert_to_mixed_precision(str(ENCODER), calibration_data=str(ENCODER_DATA), **keywords)
    assert model == onnx.load("out.onnx")


class Keeps(NodeRuleBase):
    def __init__(self, wanted):
        self.wanted = wanted

    def _check_inner(self, node):
        assert isinstance(node, onnx.NodeProto)
        return self.wanted(node)


@pytest.mark.parametrize("named", [True, False])
def test_a_custom_rule_keeps_its_nodes(layers, named):
    for node in layers.graph.node if not named else ():
        node.ClearField("name")
    rule = Keeps(lambda node: "v" in node.input)
    model = convert_to_mixed_precision(tool.save(layers, "m.onnx"), custom_rule=rule)
    types = result_types(model)
    products = [types[node.name] for node in model.graph.node if node.op_type == "MatMul"]
    assert products == [HALF, FLOAT, HALF]


def test_a_rule_reaches_through_fusion_and_yields_to_includes():
    def norms(**keywords):
        rule = Keeps(lambda node: node.op_type == "Sqrt")
        model = convert_to_mixed_precision(ENCODER, custom_rule=rule, **keywords)
        types = result_types(model)
        return {types[n.name] for n in model.graph.node if n.op_type == "LayerNormalization"}

    assert norms() == {FLOAT}
    assert norms(op_types_to_include=["LayerNormalization"]) == {HALF}


def test_an_exception_of_the_rule_is_the_callers():
    with pytest.raises(ZeroDivisionError):
        convert_to_mixed_precision(ENCODER, custom_rule=Keeps(lambda node: 1 / 0))


@pytest.mark.parametrize("block", [
    {"op_block_list": ["Softmax"]}, {"nodes_to_exclude": ["main/Soft"]},
    {"tensor_block_dict": {"Softmax": {"inp": [0]}}},
])  # fmt: skip
def test_convert_to_f16(layers, block):
    model = convert_to_f16(layers, **block)
    types = result_types(model)
    assert (types["main/Softmax_3"], types["main/MatMul_2"]) == (FLOAT, HALF)
    assert model.opset_import[0].version == 19 and model.graph.input == layers.graph.input
    assert graphlathe.validate(layers, model)


def test_a_rule_sees_into_functions():
    text = """(float[2, 8] x) => (float[2, 8] y) <float[8, 8] w> { a = own.F(x, w) y = Gemm(a, w) }
        <domain: "own", opset_import: ["": 17]> F (p, q) => (r) { r = MatMul(p, q) }"""
    rule = Keeps(lambda node: node.op_type == "MatMul")
    model = convert_to_mixed_precision(parse(17, text, "own"), custom_rule=rule)
    types = result_types(model)
    products = [types[n.name] for n in model.graph.node if n.op_type in ("MatMul", "Gemm")]
    assert products == [FLOAT, HALF]
