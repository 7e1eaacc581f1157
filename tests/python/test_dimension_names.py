"""The name of a dimension is a label. Only what operators require makes two sizes equal."""

import json

import numpy as np
import onnx
import pytest

from support import contract, judge, tool
from support.contract import numbers
from support.kit import parse, sketch
from support.rounding import plain_session
from support.tool import RESULT, SOURCE

SIZES = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] three = {3}"
# Inputs, nodes, and the shapes of the inputs in each run.
SHARED_NAMES = {
    "height-and-width": ("float[1,side,side] x", """s = Shape(x)  w = Gather(s, two)
        h = Gather(s, one)  wh = Concat<axis=0>(w, h)  y = Cast<to=1>(wh)""",
        [[(1, 3, 5)], [(1, 0, 2)]]),
    "reshape-that-swaps": ("float[n,n] x", """s = Shape(x)  a = Gather(s, one)  b = Gather(s, zero)
        t = Concat<axis=0>(a, b)  y = Reshape(x, t)""", [[(2, 3)], [(1, 4)]]),
    "two-lengths": ("float[n] a, float[n] b", """p = Shape(a)  q = Shape(b)  d = Sub(p, q)
        e = Equal(p, q)""", [[(3,), (9,)], [(2,), (2,)], [(0,), (1,)]]),
    "expand-that-is-needed": ("float[n,4] a, float[n,4] b", "s = Shape(b)  y = Expand(a, s)",
        [[(1, 4), (5, 4)], [(5, 4), (1, 4)], [(1, 4), (0, 4)]]),
    "zeros-that-broadcast": ("float[n] a, float[n] b", """s = Shape(b)  z = ConstantOfShape(s)
        y = Add(a, z)""", [[(1,), (5,)], [(5,), (5,)]]),
    "slope-that-broadcasts": ("float[n] a, float[n] b", "p = PRelu(a, b)  y = Shape(p)",
        [[(1,), (3,)], [(3,), (1,)]]),
    "slice-that-cuts": ("float[n] a, float[n] b", "s = Shape(b)  y = Slice(a, zero, s)",
        [[(5,), (2,)], [(2,), (5,)], [(2,), (0,)]]),
    "mask-longer-than-cache": ("float[1,n,4] past, float[1,1,4] new, float[1,n] mask",
        """all = Concat<axis=1>(past, new)  m = Unsqueeze(mask, two)  y = Mul(all, m)
        p = Shape<start=1, end=2>(past)  q = Shape<start=1>(mask)  d = Sub(q, p)""",
        [[(1, 5, 4), (1, 1, 4), (1, 6)], [(1, 0, 4), (1, 1, 4), (1, 1)],
         [(1, 5, 4), (1, 1, 4), (1, 1)]]),
    "branch-on-sizes": ("float[n] a, float[n] b", """p = Size(a)  q = Size(b)  c = Equal(p, q)
        y = If(c) <then_branch = t () => (float[n] u) { u = Add(a, b) },
                   else_branch = e () => (float[m] v) { v = Concat<axis=0>(a, b) }>""",
        [[(3,), (3,)], [(2,), (3,)]]),
    "required-only-in-a-branch": ("float[2,n] a, float[n,2] b", """p = Size(a)  q = Size(b)
        c = Equal(p, q)  d = Sub(p, q)
        y = If(c) <then_branch = t () => (float[2,2] u) { u = MatMul(a, b) },
                   else_branch = e () => (float[2,m] v) { v = Neg(a) }>""",
        [[(2, 3), (3, 2)], [(2, 3), (4, 2)]]),
    "empty-part-of-another-size": ("float[n,p] a, float[n,q] b", """y = Concat<axis=1>(a, b)
        s = Shape<end=1>(a)  t = Shape<end=1>(b)  d = Sub(s, t)""",
        [[(2, 3), (2, 1)], [(1, 0), (3, 2)]]),
}  # fmt: skip


def fed(model, shapes):
    inputs = zip(model.graph.input, shapes, strict=True)
    return {value.name: numbers(*shape) for value, shape in inputs}


def axes(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


@pytest.mark.parametrize("name", SHARED_NAMES)
def test_axes_of_one_name_may_differ(name):
    inputs, body, runs = SHARED_NAMES[name]
    model = sketch(17, inputs, body, SIZES)
    for output in model.graph.output:
        if not output.type.tensor_type.HasField("shape"):
            output.type.tensor_type.shape.dim.extend([onnx.TensorShapeProto.Dimension()] * 2)
    contract.check(model, [fed(model, shapes) for shapes in runs])


@pytest.mark.parametrize(
    "requirement",
    ["t = Transpose(b)  y = MatMul(a, t)", "y = Gemm<transB=1>(a, b)", "y = Concat<axis=0>(a, b)"],
)
def test_sizes_that_an_operator_requires_to_be_equal_are(requirement):
    body = f"{requirement}  p = Shape<start=1>(a)  q = Shape<start=1>(b)  same = Equal(p, q)"
    model = sketch(17, "float[2,k] a, float[3,other] b", body)
    result = contract.check(model, [fed(model, [(2, 4), (3, 4)])])
    assert not {"Shape", "Equal"} & set(judge.operators(result.graph))


def test_value_info_does_not_lead_the_runtime_to_share_buffers():
    body = """c = Neg(a)  d = Exp(c)  p = ReduceSum(d)  e = Add(b, p)  f = Tanh(e)  g = Sin(f)
        y = ReduceSum(g)"""
    model = sketch(17, "float[n] a, float[n] b", body)
    result = contract.check(model, [fed(model, [(2,), (7,)])])
    stated = {value.name: axes(value) for value in result.graph.value_info}
    assert stated["d"] != stated["f"]


def test_outputs_keep_the_users_names():
    text = """(float[batch,past] a, float[batch,new] b) => (float[batch,total] y, float[?,?] z) {
        y = Concat<axis=1>(a, b)  z = Relu(b) }"""
    result = tool.apply(parse(17, text), "transform", "--passes", "infer-shapes")
    assert [axes(value) for value in result.graph.output] == [
        ["batch", "new + past"],
        ["batch", "new"],
    ]


def cache_step(mask_axis):
    body = "all = Concat<axis=1>(past, new)  y = Mul(all, mask)"
    model = sketch(17, "float[1,past] past, float[1,new] new, float[1,total] mask", body)
    model.graph.input[2].type.tensor_type.shape.dim[1].dim_param = mask_axis
    return model


def test_a_name_that_spells_a_sum_follows_its_terms():
    flags = ("--dim", "past=5", "--dim", "new=2")
    result = tool.apply(cache_step("past + new"), "optimize", *flags)
    assert axes(result.graph.input[2]) == [1, 7]


def test_input_shapes_may_give_one_name_two_sizes():
    flags = ("--input-shape", "past=1,5", "--input-shape", "mask=1,6", "--dim", "new=1")
    result = tool.apply(cache_step("past"), "optimize", *flags)
    assert [axes(value) for value in result.graph.input] == [[1, 5], [1, 1], [1, 6]]


@pytest.mark.parametrize("mask_axis", ["past + new", "past", "total"])
def test_generated_inputs_fit_a_cache_and_its_mask(mask_axis):
    tool.save(cache_step(mask_axis), SOURCE)
    assert tool.report("optimize", SOURCE, "-o", RESULT, "--verify")["check"]["batches"] > 0


def test_generated_inputs_tell_axes_of_one_name_apart():
    body = "s = Shape(x)  n = Gather(s, {})  y = Cast<to=1>(n)"
    for axis in ("zero", "one"):
        tool.save(sketch(17, "float[side,side] x", body.format(axis), SIZES), f"{axis}.onnx")
    tool.run("validate", "zero.onnx", "zero.onnx")
    tool.run("validate", "zero.onnx", "one.onnx", status=1)
    assert not json.loads(tool.run("sbs", "zero.onnx", "one.onnx", "--json", status=None).stdout)[
        "outputs_agree"
    ]


def test_samples_whose_axes_of_one_name_differ():
    model = sketch(
        17, "float[n,8] a, float[n,8] b", "p = MatMul(a, w)  q = MatMul(b, w)", "float[8,8] w"
    )
    samples = {"a": numbers(3, 8), "b": numbers(700, 8)}
    np.savez("data.npz", **samples)
    result = tool.apply(model, "optimize", "--precision", "fp16", "--calibration", "data.npz")
    assert [array.shape for array in plain_session(result).run(None, samples)] == [(3, 8), (700, 8)]


def test_two_outputs_that_hold_one_size_settle():
    body = "r = Relu(x)  a = Shape(r)  b = Shape(x)  c = Shape(r)"
    model = sketch(17, "float[n] x", body)
    contract.check(model, [fed(model, [(3,)])])
    assert sum(tool.report("optimize", SOURCE, "-o", RESULT)["rewrites"].values()) < 10


@pytest.mark.parametrize(
    "body",
    [
        "h = Mul(n, prime)  y = Less(h, nought)",
        "h = Mul(n, prime)  y = Div(h, prime)",
        "h = Add(n, most)  y = Cast<to=7>(h)",
        "h = Mul(n, prime)  y = Max(h, nought)",
    ],
)
def test_sizes_wrap_in_int32(body):
    constants = "int32 prime = {1000000007}, int32 nought = {0}, int32 most = {2147483647}"
    model = sketch(17, "float[N] x", f"s = Size(x)  n = Cast<to=6>(s)  {body}", constants)
    contract.check(model, [fed(model, [(size,)]) for size in (0, 1, 3)])


def test_sizes_round_in_floats():
    body = "s = Size(x)  h = Cast<to=10>(s)  n = Cast<to=7>(h)  y = Sub(n, s)"
    model = sketch(17, "float[N] x", body)
    contract.check(model, [fed(model, [(size,)]) for size in (3, 2049)])
