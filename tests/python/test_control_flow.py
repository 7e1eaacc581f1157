"""Subgraphs under `optimize`: state that never changes, and branches that can never run."""

import numpy as np
import onnx
import pytest

from support import contract, judge, tool
from support.contract import numbers
from support.kit import parse
from support.rounding import plain_session, subgraphs

LOOP = """(float[1,8] x, int64 n) => (float[1,8] y, float[8,8] last) <float[8,8] w, bool go = {1}> {
    y, last = Loop(n, go, x, w) <body = step (int64 i, bool c, float[1,8] h, float[8,8] u)
        => (bool d, float[1,8] g, float[8,8] v) {
        d = Identity(c)  p = MatMul(h, u)  g = Tanh(p)  v = NEXT(u) }> }"""
SCAN = """(float[T,1,8] x) => (float[8,8] last, float[T,1,8] y) <float[8,8] w> {
    last, y = Scan<num_scan_inputs=1, body = step (float[8,8] u, float[1,8] h)
        => (float[8,8] v, float[1,8] g) { g = MatMul(h, u)  v = NEXT(u) }>(w, x) }"""
# The original loads, since the runtime loses the shape at the Reshape.
BRANCH = """(float[B,4] x, bool c) => (float[B,2] y) <float[8,2] w, float[4,2] v> {
    s = Shape(x)  r = Reshape(x, s)
    y = If(c) <then_branch = t () => (float[B,2] a) { a = MatMul(r, w) },
               else_branch = e () => (float[B,2] b) { b = MatMul(r, v) }> }"""


def body_inputs(model):
    (body,) = (body for node in model.graph.node for body in subgraphs(node))
    return len(body.input)


@pytest.mark.parametrize(("step", "inputs"), [("Identity", 3), ("Transpose", 4)])
def test_loop_state_that_never_changes_is_hoisted(step, inputs):
    runs = [{"x": numbers(1, 8), "n": np.array(trips)} for trips in (0, 1, 3)]
    assert body_inputs(contract.check(parse(17, LOOP.replace("NEXT", step)), runs)) == inputs


@pytest.mark.parametrize(("step", "inputs"), [("Identity", 1), ("Transpose", 2)])
def test_scan_state_that_never_changes_is_hoisted(step, inputs):
    model = parse(17, SCAN.replace("NEXT", step))
    assert body_inputs(contract.check(model, [{"x": numbers(3, 1, 8)}])) == inputs


def test_a_branch_that_can_never_run_goes():
    result = contract.check(parse(13, BRANCH), [{"x": numbers(3, 4), "c": np.array(False)}])
    assert judge.operators(result.graph) == {"MatMul": 1}


@pytest.mark.parametrize(
    "command", [("transform", "--passes", "infer-shapes"), ("convert", "--opset", 17)]
)
def test_a_branch_that_can_never_run_does_not_keep_other_results_from_loading(command):
    result = tool.apply(parse(13, BRANCH), *command)
    onnx.checker.check_model(result, full_check=True)
    (y,) = plain_session(result).run(None, {"x": numbers(3, 4), "c": np.array(False)})
    assert y.shape == (3, 2)


def test_a_loop_whose_body_can_never_run():
    text = """(float[B,4] x, int64 n) => (float[B,4] y) <float[8,4] w, bool go = {1}> {
        s = Shape(x)  r = Reshape(x, s)
        y = Loop(n, go, x) <body = step (int64 i, bool c, float[B,4] h) => (bool d, float[B,4] g) {
            d = Identity(c)  p = MatMul(r, w)  g = Add(p, h) }> }"""
    contract.check(parse(13, text), [{"x": numbers(3, 4), "n": np.array(0)}])


@pytest.mark.parametrize(
    ("outputs", "body"),
    [
        ("int64[R] y", """parts = SplitToSequence<axis=2, keepdims=0>(x, one)
            first = SequenceAt(parts, zero)  y = Shape(first)"""),
        ("float[1,3,P,Q] y", """c = ConvTranspose<auto_pad="SAME_UPPER", strides=[2,2],
            output_padding=[1,1]>(x, w)  y = Relu(c)"""),
        ("float[1,2,P,Q] y", """c = MaxPool<kernel_shape=[2,2], strides=[3,3], pads=[1,1,1,1],
            ceil_mode=1>(x)  y = Relu(c)"""),
        ("float[1,2,P,Q] y", """c = AveragePool<kernel_shape=[1,1], strides=[3,3], ceil_mode=1>(x)
            y = Relu(c)"""),
        ("float[1,2,P,Q] y", """c = MaxPool<kernel_shape=[2,2], strides=[2,2], auto_pad="VALID",
            ceil_mode=1>(x)  y = Relu(c)"""),
        ("float[1,2,P,Q] y", """c = MaxPool<kernel_shape=[2,2], dilations=[2,2],
            auto_pad="SAME_UPPER">(x)  y = Relu(c)"""),
        ("float[1,2,P,Q] y", 'c = Resize(x, "", scales)  y = Relu(c)'),
    ],
)  # fmt: skip
@pytest.mark.parametrize("opset", [13, 22])
def test_sizes_on_which_onnx_and_the_runtime_may_disagree(opset, outputs, body):
    constants = """float[2,3,3,3] w, int64 one = {1}, int64 zero = {0},
        float[4] scales = {1, 1, 1.4, 0.6}"""
    model = parse(opset, f"(float[1,2,5,5] x) => ({outputs}) <{constants}> {{ {body} }}")
    contract.check(model, [{"x": numbers(1, 2, 5, 5)}])
