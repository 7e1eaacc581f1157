"""Rewrites that only change rounding decline where a later node would show the change."""

import numpy as np
import pytest

from support import contract, judge
from support.contract import numbers
from support.kit import parse, sketch

CONSTANTS = """float area = {25}, float one = {1}, float zero = {0}, float two = {2},
    float low = {-3e38}, float tiny = {1e-38}, int64[2] flat = {1,-1}, bool yes = {1},
    int64 once = {1}"""
# What follows the mean of a box of ones, which is exactly 1 until the Div is folded.
STEPS = {
    "comparison": "y = GreaterOrEqual(mean, one)",
    "equality": "y = Equal(mean, one)",
    "cast": "y = Cast<to=6>(mean)",
    "floor": "y = Floor(mean)",
    "after-other-nodes": "r = Reshape(mean, flat)  m = Mul(r, two)  t = Transpose(m)  y = Floor(t)",
    "sign-of-a-difference": "d = Sub(mean, one)  y = Sign(d)",
    "inside-a-branch": """s = ReduceSum<keepdims=0>(x)  c = Greater(s, zero)  y = If(c) <
        then_branch = t () => (float[1,1,4,4] a) { a = Floor(mean) },
        else_branch = e () => (float[1,1,4,4] b) { b = Neg(mean) }>""",
}  # fmt: skip


def box_filter(tail):
    body = f"sum = Conv(x, box)  mean = Div(sum, area)  {tail}"
    ones = ", ".join(["1"] * 25)
    return sketch(17, "float[1,1,8,8] x", body, f"{CONSTANTS}, float[1,1,5,5] box = {{{ones}}}")


@pytest.mark.parametrize("name", STEPS)
def test_a_step_sees_the_last_digit(name):
    runs = [{"x": np.full((1, 1, 8, 8), level, np.float32)} for level in (1, 2, 3, 7, 255)]
    result = contract.check(box_filter(STEPS[name]), runs)
    assert judge.operators(result.graph)["Div"] == 1


def test_the_same_scale_folds_before_a_smooth_function():
    result = contract.check(box_filter("y = Tanh(mean)"), [{"x": numbers(1, 1, 8, 8)}])
    assert judge.operators(result.graph) == {"Conv": 1, "Tanh": 1}


def test_a_scale_folds_into_trained_weights_before_an_argmax():
    body = "h = MatMul(x, w)  p = MatMul(h, w)  s = Div(p, area)  y = ArgMax<axis=1>(s)"
    model = sketch(17, "float[B,16] x", body, f"{CONSTANTS}, float[16,16] w")
    assert "Div" not in judge.operators(contract.check(model, [{"x": numbers(9, 16)}]).graph)


@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("p = MatMul(x, w)  y = Mul(p, low)", [0, 0.25]),
        ("p = Gemm(x, w)  y = Mul(p, low)", [0, 0.25]),
        ("p = MatMul(x, small)  q = Mul(p, tiny)  y = Div(q, tiny)", [1e30, 2e30]),
        ("n = Neg(x)  e = Exp(n)  d = Add(e, one)  p = Div(one, d)  y = Log(p)", [-17, -20]),
        ("n = Neg(x)  e = Exp(n)  d = Add(e, one)  p = Reciprocal(d)  y = Div(x, p)", [-17, -20]),
        ("n = Neg(x)  a = Add(n, zero)  r = Div(one, a)  y = Tanh(r)", [0, 1]),
        ("n = Neg(x)  a = Add(n, zero)  t = Transpose(a)  y = Reciprocal(t)", [0, 1]),
    ],
)
def test_extremes_and_signed_zeros(body, x):
    weights = f"{CONSTANTS}, float[2,2] w = {{2,0,0,2}}, float[2,2] small = {{1e-9,0,0,1e-9}}"
    contract.check(sketch(17, "float[1,2] x", body, weights), [{"x": np.array([x], np.float32)}])


def test_a_spelled_sigmoid_fuses_where_its_tail_does_not_show():
    body = "n = Neg(x)  e = Exp(n)  d = Add(e, one)  p = Div(one, d)  y = Mul(p, x)"
    result = contract.check(sketch(17, "float[4] x", body, CONSTANTS), [{"x": numbers(4)}])
    assert judge.operators(result.graph)["Sigmoid"] == 1


def test_group_norm_of_a_flat_image():
    text = """(float[1,4,16,16] x) => (float[1,4,16,16] y)
        <int64[3] groups = {0,2,-1}, float[2] ones = {1,1}, float[2] zeros = {0,0},
         float[4,1,1] g, float[4,1,1] b> {
        r = Reshape(x, groups)  n = InstanceNormalization(r, ones, zeros)
        s = Shape(x)  back = Reshape(n, s)  m = Mul(back, g)  y = Add(m, b) }"""
    runs = [{"x": np.full((1, 4, 16, 16), level, np.float32)} for level in (0, 20.3, 200.7)]
    contract.check(parse(21, text), runs)


def test_a_designed_filter_behind_a_trained_layer():
    body = """h = Conv(x, w)  r = Relu(h)  a = Add(r, one)  sum = Conv(a, box)
        mean = Div(sum, area)  y = GreaterOrEqual(mean, one)"""
    text = f"(float[1,4,9,9] x) => (bool[1,1,3,3] y) <{CONSTANTS}> {{ {body} }}"
    model = parse(17, text, w=abs(numbers(1, 4, 3, 3)), box=np.ones((1, 1, 5, 5), np.float32))
    contract.check(model, [{"x": -abs(numbers(1, 4, 9, 9))}])


def test_a_bias_stays_apart_from_a_long_mean_before_a_cast():
    text = """(float[1,600] x) => (int32[1,1] y) <float[1] b = {128}> {
        p = MatMul(x, w)  q = Add(p, b)  y = Cast<to=6>(q) }"""
    model = parse(17, text, w=np.full((600, 1), 1 / 600, np.float32))
    contract.check(model, [{"x": np.full((1, 600), level, np.float32)} for level in range(50)])


def test_a_filter_bank_passes_tiny_numbers_on_to_a_logarithm():
    text = """(float[8] x) => (float[8] y) <float one = {1}> {
        n = Neg(x)  e = Exp(n)  d = Add(e, one)  p = Reciprocal(d)
        m = MatMul(p, w)  y = Log(m) }"""
    contract.check(parse(17, text, w=abs(numbers(8, 8))), [{"x": np.full(8, -25, np.float32)}])
