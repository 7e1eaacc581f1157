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


@pytest.mark.parametrize(("opset", "stacked"), [(10, "w"), (17, "w"), (17, "u")])
def test_a_loop_keeps_a_result_for_state_that_has_to_stay(opset, stacked):
    text = f"""(int64 n, float[2] x) => (float[2] y, float[T,2] z) <bool go = {{1}}> {{
        y, z = Loop(n, go, x) <body = b (int64 i, bool c, float[2] u)
            => (bool d, float[2] v, float[2] {stacked}) {{
            d = Identity(c)  v = Identity(u)  w = Neg(u) }}> }}"""
    model = parse(opset, text)
    assert all(all(node.output) for node in tool.apply(model, "optimize").graph.node)
    contract.check(model, [{"n": np.array(2), "x": numbers(2)}])


def test_invariant_sequence_that_is_an_output():
    text = """(int64 n, float[2] x) => (float[2] y, seq(float[2]) t) <bool go = {1}> {
        s = SequenceConstruct(x, x)
        y, t = Loop(n, go, x, s) <body = b (int64 i, bool c, float[2] u, seq(float[2]) v)
            => (bool d, float[2] w, seq(float[2]) v) {
            d = Identity(c)  e = SequenceAt(v, i)  w = Add(u, e) }> }"""
    result = tool.apply(parse(13, text), "optimize")
    x = numbers(2)
    y, items = plain_session(result).run(None, {"n": np.array(2), "x": x})
    np.testing.assert_allclose([y, *items], [3 * x, x, x], rtol=1e-6)


def test_a_branch_that_runs_only_on_an_empty_operand_stays():
    text = """(bool c, float[N,3] p, float[M,K] x) => (float[A,B] y, float[M,4] u) <float[4,4] w> {
        u = MatMul(x, w)
        y = If(c) <then_branch = t () => (float[C,D] a) { a = Concat<axis=0>(p, x) },
                   else_branch = e () => (float[E,F] b) { b = Neg(x) }> }"""
    contract.check(parse(17, text), [{"c": np.array(True), "p": numbers(0, 3), "x": numbers(2, 4)}])


def test_a_branch_that_takes_the_top_of_too_few():
    text = """(float[3] x, bool c) => (float[N] y) <int64[1] two = {2}> {
        y = If(c) <then_branch = t () => (float[A] a) { a = Neg(x) },
                   else_branch = e () => (float[B] b) { k = Add(two, two)  b, i = TopK(x, k) }> }"""
    contract.check(parse(17, text), [{"x": numbers(3), "c": np.array(True)}])
