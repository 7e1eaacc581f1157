"""Rewrites that look harmless but are not, and parts of a model that are easily dropped."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from support import judge, tool
from support.kit import Case, normal, parse, sketch
from support.rounding import plain_session

WEIGHTS = """float[4] w, float[4,4] m, float zero = {0}, float one = {1},
    float[2,1,1] ones = {1, 1},
    int64 three = {3}, int64[1] first = {0}, int64[1] last = {-1}, int64[1] end = {4},
    int64[2] pair = {-7, 7}, int64 two = {2}, bool yes = {1}, float[2] halves = {-2.5, 3.5}"""
BODIES = {
    "lossy-casts": """h = Cast<to=10>(x)  a = Cast<to=1>(h)  i = Cast<to=7>(x)  b = Cast<to=1>(i)
        t = Cast<to=9>(x)  c = Cast<to=1>(t)""",
    "neutral-operand-broadcasts": "y = Mul(x, ones)",
    "neutral-operand-on-the-left": "a = Sub(zero, x)  b = Div(one, x)",
    "slice-of-a-dynamic-axis": "y = Slice(x, first, end, first)",
    "transposes": "a = Transpose(x)  b = Transpose<perm=[0,1]>(a)  c = Transpose(b)",
    "integer-constants": """a = Div(pair, two)  b = Mod(pair, three)  c = Mod<fmod=1>(pair, three)
        d = Cast<to=7>(halves)  e = Round(halves)  f = Cast<to=2>(pair)  g = Pow(pair, two)""",
    "same-operator-other-attribute": "a = Elu<alpha=1.0>(x)  b = Elu<alpha=2.0>(x)  y = Sub(a, b)",
    "same-node-two-outputs": "a = Relu(x)  b = Relu(x)",
    "dropout-with-mask": "y, mask = Dropout(x)",
    "bias-wider-than-product": "h = MatMul(x, m)  y = Add(h, ones)",
    "branch-returns-outer-values": """s = ReduceSum<keepdims=0>(x)  c = Greater(s, zero)
        p, q = If(c) <
            then_branch = a () => (float[B,4] t, float[4] u) { t = Identity(x)  u = Identity(w) },
            else_branch = b () => (float[B,4] t, float[4] u) { t = Neg(x)  u = Identity(w) }>""",
    "constant-branch-returns-an-input": """p, q = If(yes) <
        then_branch = a () => (float[B,4] t, float[B,4] u) { t = Identity(x)  u = Identity(t) },
        else_branch = b () => (float[B,4] t, float[B,4] u) { t = Neg(x)  u = Abs(x) }>""",
    "loop-state-starts-constant": """k, y = Loop(three, yes, first, x) <
        body = b (int64 i, bool c, int64[1] n, float[B,4] s) => (bool d, int64[1] o, float[B,4] t) {
            d = Identity(c)  o = Sub(n, last)  f = Cast<to=1>(o)  t = Mul(s, f) }>""",
}  # fmt: skip


@pytest.mark.parametrize("name", BODIES)
def test_meaning_is_kept(name):
    model = sketch(17, "float[B,4] x", BODIES[name], WEIGHTS)
    for output in model.graph.output:
        if not output.type.tensor_type.HasField("shape"):  # `onnx` gives loop state no rank
            shape = [1] if output.name == "k" else ["B", 4]
            kind = output.type.tensor_type.elem_type
            output.type.CopyFrom(helper.make_tensor_type_proto(kind, shape))
    judge.check(
        Case("optimize", model, sizes={"B": (2, 7, 1)}, inputs={"x": normal(3)}, tolerance=1e-6)
    )


def test_random_operators_are_neither_merged_nor_folded():
    body = "a = RandomNormalLike(w)  b = RandomNormalLike(w)  d = Sub(a, b)  y = Add(x, d)"
    result = tool.apply(sketch(17, "float[4] x", body, "float[4] w"), "optimize")
    assert sum(node.op_type.startswith("Random") for node in result.graph.node) == 2


def test_sparse_weight():
    model = parse(17, "(float[B,4] x) => (float[B,4] y) { y = MatMul(x, w) }")
    values = numpy_helper.from_array(np.array([2, -3], "f4"), "w")
    indices = numpy_helper.from_array(np.array([1, 14]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4, 4]))
    feeds = Case("optimize", model).calibration()
    np.savez("data.npz", **feeds)
    for flags in ((), ("--precision", "fp16", "--calibration", "data.npz")):
        result = tool.apply(model, "optimize", *flags)
        got, want = (plain_session(m).run(None, feeds)[0] for m in (result, model))
        assert judge.relative_error(got, want) < 0.01


def test_weight_that_only_training_uses_is_kept():
    model = sketch(17, "float[4] x", "y = Mul(x, w)", "float[4] w, float rate = {0.1}")
    step = onnx.parser.parse_graph("step () => (float[4] next) { next = Mul(w, rate) }")
    model.training_info.add(algorithm=step).update_binding.add(key="w", value="next")
    result = tool.apply(model, "optimize")
    assert {w.name for w in result.graph.initializer} == {"w", "rate"} or not result.training_info


@pytest.mark.parametrize("task", ["optimize", "fp16"])
def test_classical_operator_after_a_network(task):
    text = """(float[B,4] x) => (float[B,4] y) <float[4,4] w> { h = MatMul(x, w)
        y = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(h) }"""
    judge.check(Case(task, parse(17, text, domain="ai.onnx.ml")))


@pytest.mark.parametrize(
    ("index", "stays"),
    [
        ("starts = Mul(rows, t)  index = Add(starts, columns)", False),
        ("starts = Mul(columns, b)  index = Add(starts, rows)", True),
        ("index = Add(rows, columns)", True),
    ],
)
def test_gather_of_every_element_in_order(index, stays):
    body = f"""s = Shape(x)  b = Gather(s, i0)  t = Gather(s, i1)  columns = Range(i0, t, i1)
        r = Range(i0, b, i1)  rows = Unsqueeze(r, a1)  {index}
        flat = Flatten<axis=2>(x)  y = Gather(flat, index)"""
    model = sketch(17, "float[B,T] x", body, "int64 i0 = {0}, int64 i1 = {1}, int64[1] a1 = {1}")
    result = tool.apply(model, "optimize")
    assert any(node.op_type == "Range" for node in result.graph.node) == stays
    feeds = {"x": np.arange(12, dtype=np.float32).reshape(3, 4)}
    np.testing.assert_array_equal(*(plain_session(m).run(None, feeds)[0] for m in (model, result)))
