"""Inferred shapes are true at every size at which ONNX Runtime can run the model."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from support import tool
from support.kit import parse, sketch
from support.shapes import Claims

SIZES = (0, 1, 2, 5, 12)
MATRIX, IMAGE, TOKENS = "float[A,B] x", "float[1,2,H,W] x", "float[B,T,8] x"
SIZE = "s = Shape(x)  a = Gather(s, zero)  b = Gather(s, one)"
CONSTANTS = """int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] three = {3},
    int64[1] back = {-1}, int64[1] back3 = {-3}, int64[1] end = {9223372036854775807},
    int64[1] begin = {-9223372036854775807}, int64 i0 = {0}, int64 i1 = {1}, int64 i3 = {3},
    int64 down = {-2}, bool yes = {1}"""

# Inputs, nodes and further weights. Each of these must get shapes in terms of its inputs.
EXACT = {
    "broadcast": ("float[A,1] x, float[B,C] y", "z = Add(x, y)  w = Concat<axis=0>(z, z)"),
    "batched-matmul": ("float[A,1,B,4] x, float[C,4,2] y, float[4] v", """
        z = MatMul(x, y)  w = MatMul(x, v)"""),
    "einsum": ("float[A,B,4] x, float[C,4,2] y", 'z = Einsum<equation="...ij,...jk">(x, y)'),
    "slice": (MATRIX, """p = Slice(x, one, three)  q = Slice(x, back3, back, one)
        r = Slice(x, one, end, one, two)  t = Slice(x, back, begin, one, back3)
        u = Slice(x, three, zero, zero, back)  v = Slice(x, end, back3, zero, back)"""),
    "reshape-by-size": (MATRIX, f"""{SIZE}  t = Concat<axis=0>(b, a)  p = Reshape(x, t)
        q = Reshape<allowzero=1>(x, t)"""),
    "reshape-rest": (MATRIX, f"""{SIZE}  t = Concat<axis=0>(b, back)  p = Reshape(x, t)
        q = Reshape(x, back)  r = Flatten<axis=0>(x)"""),
    "reshape-size-may-be-minus-one": (MATRIX, f"""{SIZE}  d = Sub(a, b)  f = Flatten<axis=0>(x)
        t = Concat<axis=0>(d, one)  g = Slice(x, zero, one, one)  p = Reshape(g, t)"""),
    "range": (MATRIX, """s = Shape(x)  a = Gather(s, i0)  b = Gather(s, i1)
        p = Range(a, b, i3)  q = Range(a, b, down)  r = Range(i1, a, i1)"""),
    "expand-and-tile": (MATRIX + ", float[C] y", "s = Shape(x)  p = Expand(y, s)  q = Tile(x, s)"),
    "exported-expand": (MATRIX + ", float[1,1,B] y", f"""{SIZE}  t = Concat<axis=0>(a, back, b)
        e = Equal(t, back)  u = Where(e, one, t)  p = Expand(y, u)"""),
    "pad": (MATRIX, f"{SIZE}  t = Concat<axis=0>(b, zero, one, back)  p = Pad(x, t)"),
    "split": (MATRIX, "p, q, r = Split<axis=1, num_outputs=3>(x)"),
    "conv": (IMAGE, """p = Conv<strides=[2,3], pads=[1,0,2,1], dilations=[1,2]>(x, k)
        q = Conv<strides=[2,2], auto_pad="SAME_UPPER">(x, k)  r = GlobalAveragePool(p)""",
        "float[2,2,3,3] k"),
    "conv-transpose": (IMAGE, """
        p = ConvTranspose<strides=[2,3], pads=[1,0,0,1], output_padding=[1,2]>(x, k)
        q = ConvTranspose<strides=[2,2], auto_pad="SAME_LOWER">(x, k)""", "float[2,2,3,3] k"),
    "pool-ceil": (IMAGE, """
        p = MaxPool<kernel_shape=[2,3], strides=[2,3], pads=[1,1,1,1], ceil_mode=1>(x)
        q = AveragePool<kernel_shape=[1,2], strides=[3,2], ceil_mode=1>(x)"""),
    "pool-wider-than-image": (IMAGE, "p = MaxPool<kernel_shape=[3,3], strides=[2,2]>(x)"),
    "resize": (IMAGE, 'p = Resize(x, "", scales)', "float[4] scales = {1, 1, 1.5, 0.5}"),
    "space-to-depth": (IMAGE, "p = SpaceToDepth<blocksize=2>(x)  q = DepthToSpace<blocksize=2>(p)"),
    "reduce": (MATRIX, """p = ReduceSum(x, back)  q = ReduceSum<keepdims=0>(x)
        r = ReduceSum<noop_with_empty_axes=1>(x)  n = Size(x)  t = Range(i0, n, i1)"""),
    "top-k": (MATRIX, f"{SIZE}  k = Min(b, three)  p, q = TopK(x, k)"),
    "lstm": ("float[T,B,4] x", """
        y, h, c = LSTM<hidden_size=2, direction="bidirectional">(x, w, r)""",
        "float[2,8,4] w, float[2,8,2] r"),
    "scan": ("float[T,B] x", """start = ReduceSum<keepdims=0>(x, zero)
        last, all = Scan<num_scan_inputs=1, scan_output_axes=[1], body = g (float[B] s, float[B] r)
            => (float[B] t, float[N] u) { t = Add(s, r)  u = Concat<axis=0>(t, t) }>(start, x)"""),
    "contrib-norms": (TOKENS, """a, "", "", sum = ms.SkipLayerNormalization(x, x, g, g)
        b = ms.SkipSimplifiedLayerNormalization(a, sum, g)  c = ms.BiasGelu(b, g)
        d = ms.FastGelu(c)  e = ms.QuickGelu(d)  f = ms.FusedMatMul<transB=1>(e, x)""",
        "float[8] g"),
    "contrib-attention": (TOKENS, """a = ms.Attention<num_heads=2>(x, w, b)
        y = ms.MultiHeadAttention<num_heads=2>(a, x, x)""", "float[8,24] w, float[24] b"),
    "contrib-quantized": (TOKENS, """q, s, z = DynamicQuantizeLinear(x)
        y = ms.DynamicQuantizeMatMul(x, w, scale)  u = ms.MatMulIntegerToFloat(q, w, s, scale)""",
        "int8[8,4] w, float scale = {0.1}"),
}  # fmt: skip

# These depend on data, or on more than the expressions can say; what is claimed must be true.
OPEN = {
    "nonzero": (MATRIX, """r = Floor(x)  p = NonZero(r)  q = NonZero(x)  t = Transpose(p)
        g = GatherND(x, t)  c = Concat<axis=1>(p, q)  u, i, j, n = Unique(r)"""),
    "slice-by-size": (MATRIX, f"""{SIZE}  d = Sub(a, b)  n = Neg(b)  p = Slice(x, zero, d)
        q = Slice(x, n, end)  r = Slice(x, d, b, one)  t = Slice(x, b, d, zero, back)"""),
    "division-truncates": (MATRIX, f"""{SIZE}  d = Sub(a, b)  h = Div(d, two)  k = Add(h, b)
        p = ConstantOfShape(k)  m = Mod(d, three)  q = ConstantOfShape(m)"""),
    "reshape-size-unknown": (MATRIX + ", float[1] y", f"""{SIZE}  c = Cast<to=7>(y)
        d = Max(c, three)  t = Concat<axis=0>(d, b)  p = Reshape(x, t)"""),
    "reshape-size-may-be-negative": (MATRIX, f"""{SIZE}  d = Sub(a, two)  t = Concat<axis=0>(d, b)
        p = Reshape(x, t)"""),
    "squeeze-all": (MATRIX, "p = Squeeze(x)  q = Shape(p)"),
    "size-compared": (MATRIX, f"""{SIZE}  e = Equal(a, b)  g = Greater(a, zero)
        u = Where(e, one, three)  v = Where(g, a, two)  t = Concat<axis=0>(u, v)
        p = ConstantOfShape(t)"""),
    "size-through-narrow-types": (MATRIX, f"""{SIZE}  c = Cast<to=9>(a)  d = Cast<to=7>(c)
        p = ConstantOfShape(d)  m = Mul(b, many)  n = Cast<to=2>(m)  o = Cast<to=7>(n)
        q = ConstantOfShape(o)""", "int64[1] many = {100}"),
    "size-through-floats": (MATRIX, f"""{SIZE}  c = Cast<to=1>(a)  d = Div(c, half)
        e = Mul(d, half)  f = Cast<to=7>(e)  p = ConstantOfShape(f)""", "float half = {2}"),
    "remainder-with-sign": (MATRIX, f"""{SIZE}  d = Sub(a, b)  m = Mod<fmod=1>(d, three)
        k = Add(m, three)  p = ConstantOfShape(k)  n = Abs(d)  q = ConstantOfShape(n)"""),
    "resize-inexact-scale": (IMAGE, 'p = Resize(x, "", s)', "float[4] s = {1, 1, 1.4, 0.5833333}"),
    "resize-keeps-aspect": (IMAGE, """p = Resize<axes=[2,3],
        keep_aspect_ratio_policy="not_larger">(x, "", "", s)""", "int64[2] s = {6, 9}"),
    "branches-differ": (MATRIX, f"""{SIZE}  c = Less(a, b)
        p = If(c) <then_branch = t () => (float[M,N] u) {{ u = Transpose(x) }},
                   else_branch = e () => (float[M,N] v) {{ v = Concat<axis=0>(x, x) }}>"""),
    "loop-grows": (MATRIX, """s = Shape(x)  n = Gather(s, i1)
        p = Loop(n, yes, x) <body = g (int64 i, bool c, float[M,N] u) => (bool d, float[K,N] v) {
            d = Identity(c)  v = Concat<axis=0>(u, x) }>"""),
    "loop-swaps": (MATRIX + ", float[C,B] y", """s = Shape(x)  n = Gather(s, i1)
        p, q, r = Loop(n, yes, x, x, y) <body = g (int64 i, bool c, float[K,B] u, float[L,B] v,
            float[M,B] w) => (bool d, float[L,B] e, float[M,B] f, float[K,B] h) {
            d = Identity(c)  e = Identity(v)  f = Identity(w)  h = Identity(u) }>"""),
    "loop-stops-early": (MATRIX, """s = Shape(x)  m = Gather(s, i1)  n = Add(m, i1)
        k, p = Loop(n, yes, one) <body = g (int64 i, bool c, int64[1] u) =>
            (bool d, int64[1] v, float[A,B] w) { d = Less(i, i3)  v = Add(u, one)  w = Neg(x) }>
        q = ConstantOfShape(k)"""),
    "sequences": (MATRIX, """s = SplitToSequence<axis=1>(x, i3)  t = SequenceInsert(s, x)
        p = SequenceAt(t, i0)  q = ConcatFromSequence<axis=1>(t)"""),
}  # fmt: skip


def infer(model):
    return Claims(model, tool.apply(model, "transform", "--passes", "infer-shapes"))


def all_feeds(model, sizes=SIZES):
    tensors = {v.name: v.type.tensor_type for v in model.graph.input}
    names = sorted({d.dim_param for t in tensors.values() for d in t.shape.dim} - {""})
    rng = np.random.default_rng(0)
    for choice in itertools.product(sizes, repeat=len(names)):
        chosen = dict(zip(names, choice, strict=True))
        yield {
            name: rng.uniform(
                0, 2, [chosen.get(d.dim_param, d.dim_value) for d in t.shape.dim]
            ).astype(helper.tensor_dtype_to_np_dtype(t.elem_type))
            for name, t in tensors.items()
        }


def check(model, exact=True, sizes=SIZES):
    claims, faults, runs = infer(model), [], 0
    for feeds in all_feeds(model, sizes):
        try:
            faults += claims.faults(feeds)
            runs += 1
        except (errors.Fail, errors.InvalidArgument, errors.RuntimeException):
            continue  # the model is not defined at these sizes
    assert runs >= 2
    assert not faults, "\n".join(faults[:10])
    assert not exact or not claims.gaps()


@pytest.mark.parametrize("name", EXACT | OPEN)
def test_operators(name):
    inputs, body, *weights = (EXACT | OPEN)[name]
    model = sketch(22, inputs, body, ", ".join([CONSTANTS, *weights]))
    # Some of ONNX Runtime's own kernels crash on empty tensors.
    sizes = SIZES[1:] if name.startswith(("contrib", "lstm", "scan")) else SIZES
    check(model, name in EXACT, sizes)


def test_encoder():
    check(onnx.load(tool.ENCODER))


def test_odd_dimension_names():
    model = sketch(17, "float[A,B] x", "p = Concat<axis=0>(x, x)  q = Flatten<axis=0>(p)")
    dims = model.graph.input[0].type.tensor_type.shape.dim
    dims[0].dim_param, dims[1].dim_param = "past + 1", "größe (px)"
    check(model)


def test_input_dimension_named_like_a_fresh_symbol():
    check(sketch(17, "float[unk__0,unk__1] x", "r = Floor(x)  p = NonZero(r)"), exact=False)


def test_unnamed_dimensions_are_not_taken_as_equal():
    model = sketch(17, "float[?] x, float[?] y", "p = Add(x, y)  q = Concat<axis=0>(x, y)")
    assert not infer(model).faults({"x": np.ones(1, "f4"), "y": np.ones(3, "f4")})


def test_default_of_an_input_is_not_a_constant():
    model = sketch(17, "float[12] x, int64[2] s", "p = Reshape(x, s)", "int64[2] s = {3, 4}")
    assert not infer(model).faults({"x": np.ones(12, "f4"), "s": np.array([2, 6])})


def test_function_is_inferred_for_each_call():
    text = """(float[A,B] x) => (float[?,?] y) { t = local.Twice(x)  y = local.Twice<axis=1>(t) }
        <domain: "local", opset_import: ["": 19]>
        Twice <axis: int = 0> (a) => (b) { b = Concat<axis: int = @axis>(a, a) }"""
    check(parse(19, text, domain="local"))


def test_stale_shapes_are_replaced():
    model = sketch(17, MATRIX, "p = Relu(x)  q = Transpose(p)")
    model.graph.value_info.append(helper.make_tensor_value_info("p", onnx.TensorProto.INT8, [1, 8]))
    check(model)


def test_declared_type_of_an_unknown_operator_is_kept():
    model = parse(17, "(float[A] x) => (float[?,?] y) { t = v.Op(x)  y = Transpose(t) }", "v")
    model.graph.value_info.append(helper.make_tensor_value_info("t", 1, ["A", 3]))
    result = tool.apply(model, "transform", "--passes", "infer-shapes")
    # Its rank and fixed axes are believed. That it calls an axis "A" proves nothing.
    assert list(result.graph.value_info) == [helper.make_tensor_value_info("t", 1, ["unk__0", 3])]
    assert result.graph.output[0] == helper.make_tensor_value_info("y", 1, [3, "unk__0"])
