"""Export to ModECI MDF, judged by the engine of the modeci-mdf package."""

import collections
import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torchvision
import yaml
from modeci_mdf.execution_engine import EvaluableGraph
from modeci_mdf.utils import color_rgb_to_hex, load_mdf
from onnx import helper

import test_conformance as conformance
from support import mdf, tool
from support.judge import relative_error
from support.kit import parse, sketch, weight
from support.mdf import JSON, YAML
from support.rounding import plain_session

cases = conformance.cases

MLP = sketch(
    17,
    "float[batch,40] x",
    "h = Gemm<transB=1>(x, w1, b1)  a = Relu(h)  z = Gemm(a, w2, b2)  y = Softmax(z)",
    "float[64,40] w1, float[64] b1, float[64,5] w2, float[5] b2",
)
CNN = sketch(
    22,
    "float[2,3,12,12] x",
    """c = Conv<pads=[1,1,1,1]>(x, w1, b1)  r = Relu(c)
       p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
       v = Mul(b1, b1)  n = BatchNormalization(p, gain, shift, mean, v)
       d = Conv<auto_pad="SAME_UPPER">(n, w2)  g = GlobalAveragePool(d)  f = Flatten(g)
       y = MatMul(f, w3)""",
    "float[8,3,3,3] w1, float[8] b1, float[8] gain, float[8] shift, float[8] mean,"
    "float[16,8,3,3] w2, float[16,4] w3",
)
TRANSFORMER = sketch(
    23,
    "float[batch,6,32] x",
    """n = LayerNormalization(x, g, b)  qkv = MatMul(n, w)
       q, k, v = Split<axis=-1, num_outputs=3>(qkv)
       a = Attention<q_num_heads=4, kv_num_heads=4, is_causal=1>(q, k, v)  r = Add(x, a)
       m = LayerNormalization(r, g, b)  u = MatMul(m, up)  e = Gelu(u)  d = MatMul(e, down)
       y = Add(r, d)""",
    "float[32] g, float[32] b, float[32,96] w, float[32,64] up, float[64,32] down",
)

X = "float[2,3] x"
IMAGE = "float[1,2,3,5] x"
TRAPS = {
    "repeated operand": (X, "y = Concat<axis=0>(x, x)", ""),
    "constant first in a list": (X, "y = Concat<axis=0>(c, x)", "float[1,3] c"),
    "large constant in a list": (X, "y = Concat<axis=0>(c, x, c)", "float[400,3] c"),
    "operand named as a call": ("float[2] onnx_a, float[2] axis", "y = Max(onnx_a, axis)", ""),
    "operands named as formals": (
        "float[2,40] B",
        "y = Gemm(B, C)  z = MatMul(y, A)",
        "float[40,40] C, float[40,40] A",
    ),
    "scalar index": (X, "y = Gather<axis=1>(x, i)", "int64 i = {1}"),
    "split": (X, "y, z = Split<axis=1>(x, s)", "int64[2] s = {1, 2}"),
    "dynamic split": ("float[n,2] x", "y, z = Split<num_outputs=2>(x)", ""),
    "skipped min": (X, "y = Clip(x, , top)", "float top = {0.1}"),
    "skipped axes": (X, "y = Slice(x, a, b, , a)", "int64[1] a = {-1}, int64[1] b = {-9}"),
    "text attribute": (X, 'y = Pad<mode="edge">(x, p)', "int64[4] p = {1, 0, 0, 2}"),
    "equation": (X, 'y = Einsum<equation="ij,kj->ik">(x, x)', ""),
    "resize to sizes": (IMAGE, 'y = Resize<mode="linear">(x, , , s)', "int64[4] s = {1, 2, 7, 3}"),
    "small integers": (X, "y = QuantizeLinear(x, s, z)", "float s = {0.01}, uint8 z = {128}"),
    "to a scalar": ("float[1] x", "y = Reshape(x, s)", "int64[0] s = {}"),
    "tiny number": (X, "y = Div(x, e)", "float e = {1e-7}"),
    "output that is used": (X, "y = Neg(x)  z = Abs(y)  w = Identity(y)", ""),
    "zero state": (
        "float[4,1,3] x",
        "y, h, c = LSTM<hidden_size=2>(x, w, r, , , zero, zero)",
        "float[1,8,3] w, float[1,8,2] r, float[1,1,2] zero = {0, 0}",
    ),
}


def feeds_for(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    def shape(value):
        return [dim.dim_value or 3 for dim in value.type.tensor_type.shape.dim]

    return {value.name: weight(value.name, *shape(value)) for value in model.graph.input}


def assert_runs_alike(model: onnx.ModelProto, path: Path = JSON) -> None:
    assert not mdf.unrunnable(mdf.export(model, path))
    feeds = feeds_for(model)
    wanted = plain_session(model, threads=1).run(None, feeds)
    for got, want in zip(mdf.evaluate(path, feeds), wanted, strict=True):
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


def graphs(path: Path = JSON) -> dict:
    return json.loads(path.read_text())["model"]["graphs"]


@pytest.mark.parametrize("path", [JSON, YAML], ids=["json", "yaml"])
@pytest.mark.parametrize("model", [MLP, CNN, TRANSFORMER], ids=["mlp", "cnn", "transformer"])
def test_engine_agrees_with_onnx_runtime(model, path):
    assert_runs_alike(model, path)


@pytest.mark.parametrize("trap", TRAPS)
def test_traps_of_the_engine(trap):
    assert_runs_alike(sketch(18, *TRAPS[trap]), YAML)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("gates", "call"),
    [
        (4, "y, h, c = LSTM<@>(x, w, r, b, , h0, c0)"),
        (4, "y = LSTM<@>(x, w, r, , , , c0)"),
        (3, "y, h = GRU<@>(x, w, r, b, , h0)"),
        (3, "y, h = GRU<@, linear_before_reset=1>(x, w, r, b, , h0)"),
        (1, "y, h = RNN<@>(x, w, r, b, , h0)"),
    ],
)
def test_recurrent_layer_with_a_state(gates, call, direction):
    d, rows = 1 + (direction == "bidirectional"), 5 * gates
    inputs = f"float[2,batch,4] x, float[{d},batch,5] h0, float[{d},batch,5] c0"
    weights = f"float[{d},{rows},4] w, float[{d},{rows},5] r, float[{d},{2 * rows}] b"
    body = call.replace("@", f'hidden_size=5, direction="{direction}"')
    assert_runs_alike(sketch(17, inputs, body, weights))


def test_nodes_that_need_f64_are_named():
    nodes = "d = Cast<to=11>(x)  s = Add(d, tiny)  y = Sub(s, d)"
    [note] = mdf.unrunnable(mdf.export(sketch(17, X, nodes, "double tiny = {1e-12}")))
    assert "Add" in note and "Sub" in note and "f64" in note and "Cast" not in note
    assert_runs_alike(sketch(17, X, "y = Cast<to=11>(x)"))


def test_inputs_on_which_the_engine_stops_are_named():
    [search] = mdf.export(sketch(17, "float[3] x", "y = NonZero(x)"))
    assert "NonZero" in search and "finds nothing" in search
    [empty] = mdf.export(sketch(17, "float[2,n] x", "y = Relu(x)"))
    assert "Relu" in empty and "empty" in empty
    with pytest.raises(Exception, match="(?i)dimension|shape"):
        mdf.evaluate(JSON, {"x": np.zeros((2, 0), np.float32)})


def test_i32_wraps():
    nodes = "m = Mul(x, x)  y = Less(m, x)  s = Add(x, x)  z = Cast<to=1>(s)  n = Neg(x)"
    model = sketch(17, "int32[4] x", nodes)
    assert not mdf.export(model)
    feeds = {"x": np.array([2**31 - 1, -(2**31), 65536, 3], np.int32)}
    wanted = plain_session(model, threads=1).run(None, feeds)
    for got, want in zip(mdf.evaluate(JSON, feeds), wanted, strict=True):
        np.testing.assert_array_equal(got, want)


def test_resnet18_from_pt2():
    torch.manual_seed(0)
    network, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 64, 64)
    torch.export.save(torch.export.export(network, (x,)), "resnet.pt2")
    assert not mdf.unrunnable(mdf.export(Path("resnet.pt2")))
    [got] = mdf.evaluate(JSON, {"x": x.numpy()})
    assert relative_error(got, network(x).detach().numpy()) < 1e-4


@pytest.mark.parametrize("path", [JSON, YAML], ids=["json", "yaml"])
def test_numbers_that_json_lacks(path):
    values = np.array([-np.inf, np.nan, 1e-45, 3e38], np.float32)
    text = "(float[4] x) => (float[4] y, float[4] z) { y = Add(x, c)  z = Min(x, low) }"
    assert_runs_alike(parse(17, text, c=values, low=np.array(-np.inf, np.float32)), path)
    if path == JSON:
        json.loads(path.read_text(), parse_constant=pytest.fail)


def test_json_and_yaml_say_the_same_every_time():
    for path in (JSON, YAML):
        mdf.export(CNN, path)
    assert yaml.safe_load(YAML.read_text()) == json.loads(JSON.read_text())
    files = [JSON, Path("model.mdf.npz")]
    before = [path.read_bytes() for path in files]
    mdf.export(CNN)
    assert [path.read_bytes() for path in files] == before


def test_large_weights_are_beside_it_and_cannot_be_forgotten():
    mdf.export(MLP)
    assert list(np.load("model.mdf.npz")) == ["w1"]
    engine = EvaluableGraph(load_mdf(str(JSON)).graphs[0])
    with pytest.raises(Exception, match="missing_from_initializer"):
        engine.evaluate(initializer=feeds_for(MLP))


def test_small_model_is_one_file_with_types_and_colours():
    mdf.export(sketch(17, X, "h = MatMul(x, w)  y = Relu(h)", "float[3,4] w"))
    assert not Path("model.mdf.npz").exists()
    _, product, relu, _ = graphs()["main"]["nodes"].values()
    assert product["input_ports"] == {"A": {"shape": [2, 3], "type": "float32"}}
    assert np.array_equal(np.float32(product["parameters"]["B"]["value"]), weight("w", 3, 4))
    colours = {color_rgb_to_hex(node["metadata"]["color"]) for node in (product, relu)}
    assert len(colours) == 2


def test_input_with_a_default_can_be_left_out_or_given():
    default = np.ones(3, np.float32)
    mdf.export(parse(17, "(float[3] x, float[3] b) => (float[3] y) { y = Add(x, b) }", b=default))
    assert mdf.evaluate(JSON, {"x": default})[0].tolist() == [2, 2, 2]
    assert mdf.evaluate(JSON, {"x": default, "b": -default})[0].tolist() == [0, 0, 0]


def test_half_precision_is_widened():
    model = sketch(
        17, X, "h = Cast<to=10>(x)  m = MatMul(h, w)  y = Cast<to=1>(m)", "float16[3,4] w"
    )
    assert any("f32" in note for note in mdf.export(model))
    x = weight("x", 2, 3)
    want = x @ weight("w", 3, 4).astype(np.float16).astype(np.float32)
    assert relative_error(mdf.evaluate(JSON, {"x": x})[0], want) < 1e-6


@pytest.mark.parametrize("operator", ["RandomUniformLike", "Bernoulli", "Multinomial"])
def test_random_numbers_of_a_given_type(operator):
    code = onnx.TensorProto.FLOAT if operator == "RandomUniformLike" else onnx.TensorProto.INT64
    model = sketch(17, "float[500,2] x", f"y = {operator}<dtype={code}, seed=1.0>(x)")
    assert not mdf.unrunnable(mdf.export(model))
    [drawn] = mdf.evaluate(JSON, {"x": np.full((500, 2), 0.5, np.float32)})
    assert abs(drawn.mean() - 0.5) < 0.1 < drawn.std()
    assert (drawn.dtype == np.int64) == (code == onnx.TensorProto.INT64)


def test_weight_that_is_also_an_output():
    text = "(float[2,40] x) => (float[2,40] y, float[40,40] A) { y = MatMul(x, A) }"
    assert_runs_alike(parse(17, text, A=weight("A", 40, 40)))


def test_any_names_become_distinct_ids():
    names = ["a.b", "a_b", "a/b", "class", "0", "numpy", "nan", "ä", "off", "x" * 2000, "y)[", "v"]
    model = sketch(17, X, "y = Neg(x)")
    graph = model.graph
    graph.ClearField("node")
    template = graph.input.pop()
    for name in names:
        graph.input.add().CopyFrom(template)
        graph.input[-1].name = name
    graph.node.append(helper.make_node("Concat", names, ["c"], name="if", axis=0))
    graph.node.append(helper.make_node("Neg", ["c"], ["y"], name="1 + 1"))
    graph.output[0].type.tensor_type.ClearField("shape")
    assert_runs_alike(model, YAML)
    assert '"a.b" is a_b_1' in mdf.export(model)[0]
    main = graphs()["main"]
    assert all(key.isidentifier() for key in [*main["nodes"], *main["edges"]])


def test_text_of_a_model_is_never_evaluated():
    code = "open('touched', 'w')"
    model = sketch(17, X, "y = Neg(x)")
    model.opset_import.add(domain=code, version=1)
    model.graph.input[0].name = model.graph.node[0].input[0] = code
    model.graph.node[0].output[0] = "h"
    model.graph.node.append(helper.make_node(code, ["h"], ["y"], code, domain=code, **{code: code}))
    [note] = mdf.unrunnable(mdf.export(model))
    assert "only standard operators" in note
    for node in graphs()["main"]["nodes"].values():
        assert "'touched'" not in str({**node, "metadata": None})
    with pytest.raises(Exception, match="Could not evaluate"):
        mdf.evaluate(JSON, {code: weight("x", 2, 3)})

    padded = sketch(17, X, f'y = Pad<mode="{code}">(x, p)', "int64[4] p = {1, 0, 0, 0}")
    mdf.export(padded)
    with pytest.raises(Exception, match="(?i)mode"):
        mdf.evaluate(JSON, feeds_for(padded))
    assert not Path("touched").exists()


def test_loop_body_is_a_subgraph_and_the_loop_is_named():
    text = """(int64 n, float[3] x, float[3] step) => (float[3] y) {
        y = Loop(n, , x) <body = body (int64 i, bool go, float[3] s) => (bool on, float[3] t) {
            on = Identity(go)  t = Add(s, step) }> }"""
    [note] = mdf.unrunnable(mdf.export(parse(17, text)))
    assert "Loop" in note and "control flow" in note
    main, body = load_mdf(str(JSON)).graphs
    [loop] = [node for node in main.nodes if "subgraphs" in node.metadata]
    assert loop.metadata["subgraphs"] == {"body": body.id}
    assert "captured_step" in [port.id for port in loop.input_ports]
    engine = EvaluableGraph(body)
    engine.evaluate(initializer={"go": np.array(True), "s": np.ones(3), "step": np.arange(3.0)})
    assert engine.output_enodes[1].get_output().tolist() == [1, 2, 3]


def test_operator_that_opset_15_lacks_is_written_and_named():
    model = sketch(20, f"{IMAGE}, float[1,2,2,2] grid", "y = GridSample(x, grid)")
    [note] = mdf.unrunnable(mdf.export(model))
    assert "GridSample" in note
    assert len(load_mdf(str(JSON)).graphs[0].nodes) == 4


def test_nothing_is_written_if_the_weights_cannot_be():
    Path("model.mdf.npz").mkdir()
    onnx.save(MLP, tool.SOURCE)
    tool.run("convert", tool.SOURCE, "-o", JSON, status=1)
    assert sorted(os.listdir()) == ["input.onnx", "model.mdf.npz"]


def outcome(case: conformance.Case) -> str:
    """Small integer arguments become constants, as the axes and shapes in a real model are."""
    model = conformance.freeze(
        case, lambda x: x.dtype.kind == "i" and x.size <= 8 and x is not case.inputs[0]
    )
    if mdf.unrunnable(mdf.export(model)):
        return "named"
    feeds = {value.name: case.feeds()[value.name] for value in model.graph.input}
    feeds = {k: x.astype(np.float32) if x.dtype == np.float16 else x for k, x in feeds.items()}
    for got, want in zip(mdf.evaluate(JSON, feeds), case.outputs, strict=True):
        # The engine gives f64 for floats.
        assert (got.dtype.kind == "f") == (want.dtype.kind == "f"), f"gave {got.dtype}"
        assert conformance.same(got.astype(want.dtype), want), "results differ"
    return "good"


def test_operator_tests_of_onnx_run_right_or_are_named(cases):
    """Three cases of each operator, or all with GRAPHLATHE_ALL_CASES=1."""
    by_operator = collections.defaultdict(list)
    for case in cases:
        if "_expanded" not in case.name:
            by_operator[case.model.graph.node[0].op_type].append(case)
    chosen = []
    for group in by_operator.values():
        step = 1 if os.environ.get("GRAPHLATHE_ALL_CASES") else -(-len(group) // 3)
        chosen += filter(conformance.runs, group[::step])
    counts = conformance.tally(outcome, zip(chosen))
    assert counts["good"] > 0.75 * len(chosen) > 200 and not counts["refused"]
