"""Conversion keeps the meaning of the forms that the operator tests of `onnx` leave out."""

import numpy as np
import onnx
import pytest

from support import judge, tool
from support.kit import Case, normal, parse, sketch, uniform
from support.rounding import plain_session

TARGETS = (11, 12, 13, 14, 16, 17, 18, 19, 20, 21, 22, 23, 24)
CUBE, IMAGE = "float[B,4,6] x", "float[B,4,5,6] x"
ROIS = "float[2,4] r = {0.3, 0.2, 3.6, 4, 1, 1, 1.2, 1.4}, int64[2] i = {0, 0}"
HEADS = "float[B,4,S,8] q, float[B,2,T,8] k, float[B,2,T,8] v"

# The model's opset, the lowest opset that can express it, its inputs, nodes and weights.
MODELS = {
    "attributes-7": (7, 11, IMAGE, """a = Slice<starts=[1], ends=[-1], axes=[2]>(x)
        b, i = TopK<k=2>(a)  c = Dropout<ratio=0.3>(b)  d = Clip(c)
        f = Pad<mode="reflect", pads=[0,0,1,2,0,0,2,1]>(x)  g = Flatten<axis=2>(f)"""),
    "upsample-7": (7, 11, IMAGE, """a = Upsample<scales=[1.0,1.0,1.7,3.0]>(x)
        b = Upsample<mode="linear", scales=[1.0,1.0,1.7,3.0]>(x)"""),
    "batch-norm-7": (7, 11, CUBE, "y = BatchNormalization(x, g, g, g, v)",
        "float[4] g, float[4] v = {1, 2, 3, 4}"),
    "scatter-9": (9, 11, "float[3,2] x, float[1,2] u", "y = Scatter(x, i, u)",
        "int64[1,2] i = {2, 0}"),
    "resize-10-up": (10, 11, IMAGE, 'a = Resize(x, s)  b = Resize<mode="linear">(x, s)',
        "float[4] s = {1, 1, 1.7, 2.5}"),
    "resize-10-down": (10, 11, IMAGE, 'a = Resize(x, s)  b = Resize<mode="linear">(x, s)',
        "float[4] s = {1, 1, 0.7, 0.6}"),
    "resize-10-mixed": (10, 11, IMAGE, "a = Resize(x, s)", "float[4] s = {1, 1, 0.7, 1.6}"),
    "resize-11-sizes": (11, 11, "float[1,4,5,6] x", "a = Resize(x, e, e, s)",
        "float[0] e = {}, int64[4] s = {1, 4, 7, 4}"),
    "resize-18-axes": (18, 11, IMAGE, """a = Resize<axes=[3,2], mode="linear">(x, "", s)
        b = Resize<axes=[-1,-2]>(x, "", "", n)""", "float[2] s = {1.5, 2}, int64[2] n = {3, 8}"),
    "clip-infinities-10": (10, 11, CUBE, """z = Sub(x, x)  i = Div(x, z)  a = Clip<min=0.0>(i)
        b = Clip<max=0.0>(i)"""),
    "softmax-family-11": (11, 11, IMAGE, """a = LogSoftmax<axis=-2>(x)  b = Hardmax(x)
        c = Softmax<axis=0>(x)"""),
    "softmax-family-13": (13, 11, IMAGE, """a = LogSoftmax<axis=-2>(x)  b = Hardmax<axis=1>(x)
        c = Softmax<axis=0>(x)"""),
    "roi-align-10": (10, 11, IMAGE, "y = RoiAlign<output_height=2, output_width=2>(x, r, i)", ROIS),
    "roi-align-16": (16, 16, IMAGE, "y = RoiAlign<output_height=2, output_width=2>(x, r, i)", ROIS),
    "dropout-mask-13": (13, 11, CUBE, "y, mask = Dropout(x)"),
    "loop-body-11": (11, 11, CUBE, """y = Loop(n, "", x) <body = g (int64 i, bool c, float[B,4,6] s)
        => (bool d, float[B,4,6] t) { d = Identity(c)  m = ReduceSum<axes=[1]>(x)  a = Mul(s, m)
        t = Softmax(a) }>""", "int64 n = {2}"),
    "integers-14": (14, 11, CUBE, """w = Mul(x, k)  i = Cast<to=6>(w)  a = Relu(i)  b = Max(i, a)
        c = Clip(i, low)  e = Cast<to=3>(w)  f = Add(e, e)""", "float k = {9}, int32 low = {-2}"),
    "batch-norm-15": (15, 11, CUBE, "y = BatchNormalization<epsilon=0.5>(x, g, g, g, v)",
        "float[4] g, float[4] v = {1, 2, 3, 4}"),
    "constant-forms-13": (13, 11, CUBE, """a = Constant<value_float=2.0>()  b = Mul(x, a)
        s = Constant<value_ints=[0,-1]>()  y = Reshape(b, s)"""),
    "reduce-18": (18, 11, CUBE, """a = ReduceSum<noop_with_empty_axes=1>(x)  b = ReduceMax(x, e)
        c = ReduceSumSquare<noop_with_empty_axes=1>(x, e)  d = ReduceL1<noop_with_empty_axes=1>(x)
        f = ReduceLogSumExp<keepdims=0>(x, n)""", "int64[0] e = {}, int64[2] n = {-1, 0}"),
    "reduce-bool-20": (20, 11, CUBE, """b = Greater(x, z)  p = ReduceMax(b, n)
        q = ReduceMin(b, n)""", "float z = {0}, int64[1] n = {1}"),
    "split-uneven-18": (18, 11, "float[B,7] x", "a, b, c = Split<axis=-1, num_outputs=3>(x)"),
    "split-dynamic-18": (18, 13, "float[B,T] x", "a, b = Split<axis=1, num_outputs=2>(x)"),
    "pad-axes-18": (18, 11, CUBE, """a = Pad(x, p, v, n)  b = Pad<mode="edge">(x, p, "", n)""",
        "int64[4] p = {1, 2, 0, 3}, float v = {7}, int64[2] n = {-1, 1}"),
    "shape-15": (15, 11, IMAGE, """a = Shape<start=-3, end=-1>(x)  b = Shape<start=3, end=1>(x)
        c = Shape<start=-9, end=9>(x)  d = CastLike(a, x)"""),
    "trilu-14": (14, 11, "float[B,S,T] x", """a = Trilu(x, k)  b = Trilu<upper=0>(x)
        i = Cast<to=7>(x)  c = Trilu<upper=0>(i, k)""", "int64 k = {-1}"),
    "trilu-infinities-14": (14, 11, "float[S,T] x", "z = Sub(x, x)  i = Div(x, z)  a = Trilu(i)"),
    "compare-nan-16": (16, 11, CUBE, """r = Sqrt(x)  a = GreaterOrEqual(r, x)
        b = LessOrEqual(r, x)"""),
    "activations-24": (24, 11, CUBE, """w = Mul(x, k)  a = Mish(w)  b = HardSwish(x)
        c = Swish<alpha=0.7>(w)  d = Celu<alpha=2.0>(w)  e = Gelu<approximate="tanh">(w)""",
        "float k = {60}"),
    "layer-norm-17": (17, 11, CUBE, """y, m, r = LayerNormalization<axis=-2>(x, g, g)
        f = Add(x, k)  z = LayerNormalization(f, h)""", "float[4,6] g, float[6] h, float k = {5}"),
    "layer-norm-half-17": (17, 11, CUBE, """w = Mul(x, k)  h = Cast<to=10>(w)
        n = LayerNormalization(h, g)  y = Cast<to=1>(n)""", "float16[6] g, float k = {400}"),
    "rms-norm-23": (23, 11, CUBE, "y = RMSNormalization<axis=1, epsilon=0.1>(x, g)", "float[6] g"),
    "group-norm-21": (21, 11, "float[B,4,H,W] x", "y = GroupNormalization<num_groups=2>(x, g, b)",
        "float[4] g, float[4] b"),
    "dft-17": (17, 17, "float[B,4,6,1] x", "a = DFT(x)  b = DFT<axis=2, onesided=1>(x)"),
    "dft-20": (20, 17, "float[B,4,6,1] x", 'a = DFT(x)  b = DFT(x, "", n)', "int64 n = {-3}"),
    "grid-sample-20": (20, 16, IMAGE + ", float[B,3,3,2] g", """a = GridSample(x, g)
        b = GridSample<mode="cubic">(x, g)"""),
    "rotary-23": (23, 11, "float[B,S,16] x, float[B,S,2] c, float[B,S,2] s", """
        a = RotaryEmbedding<num_heads=2, rotary_embedding_dim=4, interleaved=1>(x, c, s)
        b = RotaryEmbedding<num_heads=4>(x, c, s)"""),
    "attention-causal-23": (23, 11, HEADS, "y = Attention<is_causal=1, softcap=2.0>(q, k, v)"),
    "attention-masked-23": (23, 11, HEADS + ", float[B,1,S,T] m", """b = Greater(m, z)
        y = Attention(q, k, v, b)  w = Attention<scale=0.1>(q, k, v, m)""", "float z = {0.8}"),
    "attention-cached-23": (23, 11, HEADS + ", float[B,2,P,8] p", """
        y, nk, nv = Attention<is_causal=1>(q, k, v, "", p, p)"""),
}  # fmt: skip


@pytest.mark.parametrize("name", MODELS)
def test_meaning_is_kept(name):
    opset, lowest, *text = MODELS[name]
    model = sketch(opset, *text)
    # The checker wants the rank of each output, which `onnx` cannot always infer.
    values = plain_session(model).run(None, Case("opset", model).calibration())
    for output, value in zip(model.graph.output, values, strict=True):
        kind = output.type.tensor_type.elem_type
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, [None] * value.ndim))
    tolerance = 2e-3 if "half" in name else None
    for target in TARGETS:
        if name.startswith("roi-align") and target >= 22:
            continue  # ONNX Runtime has no kernel
        print("to opset", target)
        try:
            judge.check(Case("opset", model, opset=target, tolerance=tolerance))
        except tool.Refused:
            if target >= lowest:
                raise


@pytest.mark.parametrize("target", TARGETS)
def test_encoder(target):
    inputs = {"input_ids": uniform(0, 256), "attention_mask": uniform(0.5, 2)}
    judge.check(Case("opset", onnx.load(tool.ENCODER), opset=target, inputs=inputs))


@pytest.mark.parametrize(("opset", "target"), [(11, 13), (13, 11)])
def test_softmax_of_an_empty_batch(opset, target):
    model = sketch(opset, "float[B,T,4] x", "y = Softmax<axis=1>(x)")
    judge.check(Case("opset", model, opset=target, sizes={"B": (1, 0, 2), "T": (1, 3, 0)}))


def test_layer_norm_far_from_zero():
    """E[x²] - E[x]² would cancel."""
    model = sketch(17, CUBE, "y = LayerNormalization(x, g)", "float[6] g")
    judge.check(Case("opset", model, opset=13, inputs={"x": normal(1, 3000)}, tolerance=2e-3))


def test_group_norm_18_has_a_scale_for_each_group():
    weights = {"g": np.array([2, 3], "f4"), "b": np.array([-1, 1], "f4")}
    text = "(float[B,4,6] x) => (float[B,4,6] y) { y = GroupNormalization<num_groups=2>(x, g, b) }"
    for target in (13, 21):
        judge.check(Case("opset", parse(18, text, **weights), opset=target))


def test_attribute_of_a_function_becomes_an_input():
    text = """(float[B,4] x) => (float[B,1] y, float[1,4] z) {
        y = local.Total<over=[1]>(x)  z = local.Total<over=[0]>(x) }
        <domain: "local", opset_import: ["": 12]>
        Total <over> (a) => (b) { b = ReduceSum<axes: ints = @over>(a) }"""
    judge.check(Case("opset", parse(12, text, domain="local"), opset=18))


def test_mode_that_later_opsets_dropped_is_refused():
    body = 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, e, s)'
    model = sketch(11, IMAGE, body, "float[0] e = {}, float[4] s = {1, 1, 1.7, 0.6}")
    assert model.graph.node[0].name in tool.refusal(model, "convert", "--opset", 13)


def test_refusal_lists_every_node():
    body = "a = GridSample(x, g)  b = Relu(a)  c = DFT(b)  d = GridSample(x, c)"
    model = sketch(20, "float[1,2,4,4] x, float[1,3,2,2] g", body)
    message = tool.refusal(model, "convert", "--opset", 13)
    assert [node.name in message for node in model.graph.node] == [True, False, True, True]


@pytest.mark.parametrize("target", [6, 99])
def test_opset_out_of_range(target):
    assert str(target) in tool.refusal(onnx.load(tool.ENCODER), "convert", "--opset", target)
