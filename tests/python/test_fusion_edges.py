"""Fused operators on the inputs where they differ from what they replace: empty and broadcast
operands, rows that are masked entirely, and caches."""

import numpy as np
import pytest
from onnx.helper import make_tensor_value_info

from support import contract, judge
from support.contract import numbers
from support.kit import FLT_MAX, sketch

CONSTANTS = f"""float scale = {{0.35}}, float zero = {{0}}, float low = {{{-FLT_MAX}}},
    float ninf = {{-inf}}, float eps = {{1e-5}}, int64[1] last = {{-1}}, int64[2] front = {{0,1}}"""
SCORES = "kt = Transpose<perm=[0,1,3,2]>(k)  p = MatMul(q, kt)  s = Mul(p, scale)"
HEADS = "float[B,2,T,8] q, float[B,2,T,8] k, float[B,2,T,8] v"


def attention(inputs, masking="m = Identity(s)", tail="y = MatMul(w, v)", head=""):
    body = f"{head}  {SCORES}  {masking}  w = Softmax<axis=-1>(m)  {tail}"
    return sketch(23, inputs, body, CONSTANTS)


def fused(model, runs):
    return judge.operators(contract.check(model, runs).graph)["Attention"]


def heads(batch, queries, keys, key_batch=None):
    other = (batch if key_batch is None else key_batch, 2, keys, 8)
    return {"q": numbers(batch, 2, queries, 8), "k": numbers(*other), "v": numbers(*other) + 1}


ODD_SIZES = [(2, 3, 5), (1, 1, 1), (0, 3, 5), (2, 0, 5), (2, 3, 0), (2, 3, 5, 1), (1, 3, 5, 4)]


def test_empty_and_broadcast_operands():
    assert fused(attention(HEADS), [heads(*sizes) for sizes in ODD_SIZES]) == 1


@pytest.mark.parametrize(
    "masking", ["m = Where(keep, s, low)", "b = Where(keep, zero, low)  m = Add(s, b)"]
)
def test_empty_and_broadcast_operands_under_a_mask(masking):
    runs = []
    for feeds in (heads(*sizes) for sizes in ODD_SIZES):
        batch, rows, keys = len(feeds["q"]), feeds["q"].shape[2], feeds["k"].shape[2]
        for shape in ((batch, 1, rows, keys), (1, 1, 1, keys), (1, 1, rows, 1)):
            runs.append({**feeds, "keep": numbers(*shape) > 0})
    assert fused(attention(f"{HEADS}, bool[B,1,T,T] keep", masking), runs) == 1


@pytest.mark.parametrize(
    "selection",
    [
        "kept = Compress<axis=0>(x, found)",
        "at = NonZero(found)  t = Transpose(at)  kept = GatherND(x, t)",
    ],
)
def test_attention_over_what_the_data_selects(selection):
    head = f"""found = Greater(score, zero)  {selection}  q = Unsqueeze(kept, front)
        k = Neg(q)  v = Abs(q)"""
    model = attention("float[5,8] x, float[5] score", head=head)
    runs = [{"x": numbers(5, 8), "score": numbers(5) + shift} for shift in (9, 0, -9)]
    assert fused(model, runs) == 1


@pytest.mark.parametrize(
    "masking",
    [
        "c = Where(causal, s, low)  b = Where(real, zero, low)  m = Add(c, b)",
        "b = Where(real, zero, low)  c = Add(s, b)  m = Where(causal, c, low)",
        "a = Where(causal, zero, low)  b = Where(real, zero, low)  c = Add(s, a)  m = Add(c, b)",
        "c = Where(causal, s, low)  m = Where(real, c, ninf)",
    ],
)
def test_two_masks_with_left_padding(masking):
    model = attention(f"{HEADS}, bool[1,1,T,T] causal, bool[1,1,1,T] real", masking)
    causal = np.tril(np.ones((1, 1, 5, 5), bool))
    reals = [np.arange(5).reshape(1, 1, 1, 5) >= first for first in (0, 2, 5)]
    contract.check(model, [{**heads(1, 5, 5), "causal": causal, "real": real} for real in reals])


@pytest.mark.parametrize(
    "tail",
    [
        "y = MatMul(w, v)",
        "o = MatMul(w, v)  y = IsNaN(o)",
        "n = IsNaN(w)  safe = Where(n, zero, w)  y = MatMul(safe, v)",
    ],
)
@pytest.mark.parametrize(
    "masking", ["m = Where(keep, s, ninf)", "b = Where(keep, zero, ninf)  m = Add(s, b)"]
)
def test_rows_of_minus_infinity(masking, tail):
    keep = np.tril(np.ones((1, 1, 4, 4), bool), -1)
    model = attention(f"{HEADS}, bool[1,1,T,T] keep", masking, tail)
    contract.check(model, [{**heads(1, 4, 4), "keep": keep}])


@pytest.mark.parametrize("to", [6, 9])
def test_weights_that_are_cast_to_integers(to):
    tail = f"i = Cast<to={to}>(w)  f = Cast<to=1>(i)  y = MatMul(f, v)"
    assert fused(attention(HEADS, tail=tail), [heads(1, 3, 5)]) == 0


@pytest.mark.parametrize("centred", ["mean = ReduceMean(x, last)  d = Sub(x, mean)", "d = Abs(x)"])
def test_norm_over_an_axis_that_can_be_empty(centred):
    body = f"""{centred}  sq = Mul(d, d)  var = ReduceMean(sq, last)  e = Add(var, eps)
        sd = Sqrt(e)  y = Div(d, sd)"""
    model = sketch(23, "float[2,T] x", body, CONSTANTS)
    contract.check(model, [{"x": numbers(2, length)} for length in (3, 1, 0)])


@pytest.mark.parametrize("length", ["Shape<start=1>(ids)", "Identity(last)"])
def test_a_decoding_step_keeps_its_cache_in_the_operator(length):
    head = f"""x = Gather(table, ids)  b = Shape<end=1>(ids)  n = {length}
        shape = Concat<axis=0>(b, n, split)  r = Reshape(x, shape)
        q = Transpose<perm=[0,2,1,3]>(r)  new_k = Neg(q)  new_v = Abs(q)
        k = Concat<axis=2>(past_k, new_k)  v = Concat<axis=2>(past_v, new_v)"""
    body = f"{head}  {SCORES}  w = Softmax<axis=-1>(s)  y = MatMul(w, v)"
    inputs = "int64[B,T] ids, float[B,2,T,8] past_k, float[B,2,T,8] past_v"
    model = sketch(23, inputs, body, f"{CONSTANTS}, float[9,16] table, int64[2] split = {{2,8}}")
    del model.graph.output[:]
    model.graph.output.extend(make_tensor_value_info(name, 1, ["B", 2, "T", 8]) for name in "ykv")
    runs = []
    for batch, new, past in ((2, 3, 0), (2, 1, 4), (1, 2, 1)):
        cache = numbers(batch, 2, past, 8)
        runs.append({"ids": np.full((batch, new), 4), "past_k": cache, "past_v": cache + 1})
    result = contract.check(model, runs)
    (node,) = (node for node in result.graph.node if node.op_type == "Attention")
    assert list(node.output[1:]) == ["k", "v"]
