"""Operators and versions that later opsets no longer have."""

import numpy as np
import onnx
import pytest

from support import judge, opsets, tool
from support.kit import parse, sketch

IMAGE = "float[B,3,5,6] x"
NORM = """m = ReduceMean<axes=[-1]>(h)  d = Sub(h, m)  q = Mul(d, d)  v = ReduceMean<axes=[-1]>(q)
    e = Add(v, eps)  s = Sqrt(e)  n = Div(d, s)  y = Mul(n, g)"""
NORM_WEIGHTS = "float[6] g, float eps = {1e-5}"

# The model's opset, its inputs, nodes and weights.
LEGACY = {
    "affine": (9, IMAGE, "a = Affine<alpha=2.0, beta=0.5>(x)  b = Affine(a)  c = Clip<min=0.0>(b)"),
    "image-scaler": (7, IMAGE, "y = ImageScaler<scale=0.5, bias=[1.0, -2.0, 3.0]>(x)"),
    "activations": (8, IMAGE, """a = Scale<scale=60.0>(x)  b = ScaledTanh<alpha=2.0, beta=0.1>(a)
        c = ParametricSoftplus<alpha=0.5, beta=3.0>(a)  d = ThresholdedRelu<alpha=9.0>(a)
        e = ThresholdedRelu(x)"""),
    "crop": (9, "float[B,2,H,W] x", """a = Crop<border=[1,0,0,1]>(x)  b = Crop<border=[0,1,1,0]>(x)
        c = Crop<border=[1,0,1,1], scale=[2,1]>(x)"""),
    "dynamic-slice": (9, IMAGE + ", int64[2] s", """a = DynamicSlice(x, s, e)
        b = DynamicSlice(x, f, e, n)  c = Affine<beta=1.0>(a)""",
        "int64[2] e = {9, -1}, int64[2] f = {1, 2}, int64[2] n = {3, 2}"),
    "mean-variance": (8, IMAGE, """a = MeanVarianceNormalization(x)
        b = MeanVarianceNormalization<across_channels=1>(x)
        c = MeanVarianceNormalization<normalize_variance=0>(x)"""),
    "layer-norm": (11, IMAGE, """a, m, r = LayerNormalization<axis=2, epsilon=0.1>(x, g, g)
        b = LayerNormalization(x, h)""", "float[5,6] g, float[6] h"),
    "batch-norm-by-element": (7, IMAGE, """v = Abs(m)
        y = BatchNormalization<spatial=0, epsilon=0.1>(x, g, b, m, v)""",
        "float[3,5,6] g, float[3,5,6] b, float[3,5,6] m"),
}  # fmt: skip


@pytest.mark.parametrize("name", LEGACY)
def test_conversion_gives_standard_operators(name):
    opset, *text = LEGACY[name]
    model = sketch(opset, *text)
    expected = opsets.results(model, opsets.small_inputs(model, (1, 3, 4)))
    for target in (max(opset, 10), 13, 17, 24):
        opsets.assert_same(opsets.convert(model, target), expected)
    opsets.assert_same(tool.apply(model, "optimize"), expected)
    late = tool.apply(model, "transform", "--passes", "simplify,convert-opset{to=13}")
    opsets.assert_same(late, expected)


def test_half_types_do_not_overflow_between_steps():
    model = sketch(9, "float16[B] x", "y = Affine<alpha=1000.0, beta=-60000.0>(x)")
    expected = opsets.results(model, [{"x": np.array([70, 100], np.float16)}])
    opsets.assert_same(opsets.convert(model, 13), expected, slack=1e-3)


def test_given_tensor_fill_is_a_constant():
    body = "c = GivenTensorFill<shape=[2,1], values=[1.0, 2.0]>()  y = Add(x, c)"
    result = opsets.convert(sketch(9, "float[2,1] x", body), 13)
    x = np.ones((2, 1), np.float32)
    opsets.assert_same(result, [({"x": x}, [np.array([[2], [3]], np.float32)])])


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ("Affine<alpha=2.0, beta=0.5>(k)", 17),
        ("DynamicSlice(k, first, last)", 9),
        ("ThresholdedRelu(k)", 9),
    ],
)
def test_optimize_raises_the_opset_only_if_every_node_follows(node, opset):
    body = NORM.replace("y =", "k =") + f"  y = {node}"
    weights = NORM_WEIGHTS + ", int64[1] last = {9}"
    model = sketch(9, "float[B,6] h, int64[1] first", body, weights)
    result = tool.apply(model, "optimize")
    assert judge.opset_of(result) == opset
    opsets.assert_same(result, opsets.results(model, opsets.small_inputs(model)))


@pytest.mark.parametrize(
    ("opset", "node"),
    [(9, "GRUUnit(h, h, h, h)"), (13, "Trilu<side=2>(h)"), (13, "LayerNormalization<kind=1>(h)")],
)
def test_operator_that_cannot_follow_holds_the_opset(opset, node):
    """The first is gone at opset 10, and standard operators take the names of the others."""
    text = f"""(float[B,6] h) => (float[B,6] y, float[B,6] z) <{NORM_WEIGHTS}>
        {{ {NORM}  z = {node} }}"""
    model = parse(opset, text)
    assert judge.opset_of(tool.apply(model, "optimize")) == opset
    assert model.graph.node[-1].name in tool.refusal(model, "convert", "--opset", 17)


def test_custom_operator_with_a_legacy_name_passes_through():
    model = parse(9, "(float[B,6] x) => (float[B,6] y) { y = Scale<axis=1>(x, x) }")
    assert judge.operators(tool.apply(model, "convert", "--opset", 13).graph) == {"Scale": 1}


def test_layer_norm_of_the_runtime_stays_fused():
    model = sketch(13, IMAGE, "y = LayerNormalization(x, g)", "float[6] g")
    result = tool.apply(model, "optimize")
    opsets.check(result)
    assert judge.operators(result.graph) == {"LayerNormalization": 1}


@pytest.mark.parametrize(
    ("flags", "operator"),
    [
        (["--opset", 21], "SimplifiedLayerNormalization"),
        (["--opset", 23], "RMSNormalization"),
        (["--target", "onnx"], "ReduceMean"),
    ],
)
def test_simplified_layer_norm(flags, operator):
    body = "y = SimplifiedLayerNormalization<axis=2, epsilon=0.1>(x, g)"
    model = sketch(14, IMAGE, body, "float[5,6] g")
    result = tool.apply(model, "optimize", *flags)
    assert operator in judge.operators(result.graph)
    opsets.assert_same(result, opsets.results(model, opsets.small_inputs(model)))


def test_opset_stays_where_the_runtime_has_a_kernel():
    """The target would raise the opset to 23 for the norm, where MaxRoiPool does not load."""
    body = """q = Mul(x, x)  v = ReduceMean<axes=[-1]>(q)  e = Add(v, eps)  s = Sqrt(e)
        n = Div(x, s)  k = Mul(n, g)  y = MaxRoiPool<pooled_shape=[2,2]>(k, r)"""
    model = sketch(17, "float[1,3,5,6] x", body, NORM_WEIGHTS + ", float[1,5] r = {0, 0, 0, 3, 3}")
    result = tool.apply(model, "optimize", "--target", "ort-cuda")
    opsets.assert_same(result, opsets.results(model, opsets.small_inputs(model)))


def batched_scan(lengths: str) -> onnx.ModelProto:
    """Two scanned inputs, one of them backwards, and a body that reads an outer value."""
    inputs = "float[B,2] start, float[B,T,2] a, float[B,T] b" + (", int64[B] n" if lengths else "")
    text = f"""({inputs}) => (float[B,2] last, float[B,T,2] all, int64[B,T] best) <float[2] w> {{
        last, all, best = Scan<num_scan_inputs=2, directions=[0,1], body = step
            (float[2] s, float[2] p, float q) => (float[2] t, float[2] u, int64 i) {{
                m = Mul(s, w)  k = Mul(p, q)  t = Add(m, k)  u = Clip<min=0.0>(t)
                i = ArgMax<keepdims=0>(t) }}>("{lengths}", start, a, b)
    }}"""
    return parse(8, text.replace('"n"', "n"))


@pytest.mark.parametrize("target", [8, 9, 11, 13, 21])
@pytest.mark.parametrize("lengths", ["", "n"])
def test_scan_with_a_batch_axis(lengths, target):
    model = batched_scan(lengths)
    inputs = list(opsets.small_inputs(model, (1, 4)))
    for feeds in inputs if lengths else ():
        batch, steps = feeds["b"].shape
        feeds["n"] = (np.arange(batch) + 2) % steps + 1
    expected = opsets.results(model, inputs)
    opsets.assert_same(opsets.convert(model, target), expected)
    opsets.assert_same(tool.apply(model, "optimize", "--opset", target), expected)
