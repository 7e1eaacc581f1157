"""Fusions: other exporters' spellings, near misses, and standard twins of com.microsoft."""

import pytest
from onnx import TensorProto, helper

from support import judge
from support.kit import FLT_MAX, Case, normal, sketch

X = "float[B,T,8] x"
WEIGHTS = """float[8] g, float[8] b, float[8,8] w, float[8,1] column, float eps = {0.01},
    float zero = {0}, float one = {1}, float two = {2}, float three = {3}, float root = {0.5},
    float inverse_root = {-0.5}, float[1,1,1,1] deep = {0.01}"""
MEAN = "m = ReduceMean<axes=[-1]>(x)"
CENTRE = f"{MEAN}  d = Sub(x, m)"
VARIANCE = f"{CENTRE}  s = Mul(d, d)  v = ReduceMean<axes=[-1]>(s)  e = Add(v, eps)"
PLAIN = f"{VARIANCE}  r = Sqrt(e)  n = Div(d, r)"
MOMENTS = f"""{MEAN}  s = Mul(x, x)  ms = ReduceMean<axes=[-1]>(s)  mm = Mul(m, m)
    raw = Sub(ms, mm)  v = Max(zero, raw)  e = Add(v, eps)"""

SPELLINGS = {
    "bare": PLAIN,
    "bias-only": f"{PLAIN}  y = Add(n, b)",
    "reciprocal": f"{VARIANCE}  r = Sqrt(e)  i = Reciprocal(r)  n = Mul(d, i)  y = Mul(n, g)",
    "one-over": f"{VARIANCE}  r = Sqrt(e)  i = Div(one, r)  n = Mul(i, d)  y = Mul(n, g)",
    "power-root": f"{VARIANCE}  r = Pow(e, root)  n = Div(d, r)",
    "power-inverse-root": f"{VARIANCE}  i = Pow(e, inverse_root)  n = Mul(d, i)",
    "centred-twice": f"{VARIANCE}  r = Sqrt(e)  again = Sub(x, m)  n = Div(again, r)",
    "scale-first": f"{VARIANCE}  r = Sqrt(e)  t = Mul(g, d)  n = Div(t, r)  y = Add(n, b)",
    "tensorflow": f"""{VARIANCE}  r = Sqrt(e)  i = Reciprocal(r)  k = Mul(i, g)
        p = Mul(x, k)  q = Mul(m, k)  o = Sub(b, q)  y = Add(p, o)""",
    "flax": f"""{MOMENTS}  r = Sqrt(e)  i = Reciprocal(r)  k = Mul(i, g)
        d = Sub(x, m)  n = Mul(d, k)  y = Add(n, b)""",
}
LOOKALIKES = {
    "cube": PLAIN.replace("Mul(d, d)", "Pow(d, three)  u = Abs(s)").replace("]>(s)", "]>(u)"),
    "epsilon-outside": PLAIN.replace("Add(v, eps)", "Sqrt(v)").replace("Sqrt(e)", "Add(e, one)"),
    "epsilon-adds-an-axis": PLAIN.replace("eps", "deep"),
    "not-centred": PLAIN.replace("Div(d, r)", "Div(x, r)"),
    "inner-axis": PLAIN.replace("[-1]", "[1]"),
    "dropped-axis": PLAIN.replace("[-1]", "[-1], keepdims=0"),
    "scale-on-another-axis": f"{PLAIN}  t = Mul(n, column)  y = Add(t, column)",
    "two-over": SPELLINGS["one-over"].replace("one", "two"),
    "tensorflow-sign": SPELLINGS["tensorflow"].replace("Sub(b, q)", "Sub(q, b)"),
    "tensorflow-other-scale": SPELLINGS["tensorflow"].replace("Mul(m, k)", "Mul(m, i)"),
    "flax-floor": SPELLINGS["flax"].replace("zero", "one"),
}  # fmt: skip
TWINS = {
    "gelu": "y = ms.Gelu(x)",
    "fast-gelu": "y = ms.FastGelu(x)",
    "trilu": "y = ms.Trilu<upper=0>(x)",
}
OTHERS = {
    "bias-gelu": "y = ms.BiasGelu(x, b)",
    "fast-gelu-with-bias": "y = ms.FastGelu(x, b)",
    "quick-gelu": "y = ms.QuickGelu<alpha=1.3>(x)",
    "fused-matmul": "y = ms.FusedMatMul<alpha=0.5, transB=1>(x, w)",
    "skip-layer-norm": "t = Tanh(x)  y = ms.SkipLayerNormalization(x, t, g, b, b)",
    "quantize": "q = ms.QuantizeLinear(x, eps)  y = ms.DequantizeLinear(q, eps)",
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_layer_norm_fuses(name):
    model = sketch(14, X, SPELLINGS[name], WEIGHTS)
    judge.check(Case("optimize", model, contains=["LayerNormalization"], max_nodes=1))


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalike_keeps_its_meaning(name):
    judge.check(Case("optimize", sketch(14, "float[8,8,8] x", LOOKALIKES[name], WEIGHTS)))


def test_layer_norm_stays_spelled_out_below_opset_17():
    case = Case("optimize", sketch(14, X, PLAIN, WEIGHTS), absent=["LayerNormalization"])
    assert judge.opset_of(judge.check(case, "--opset", 14)) == 14


@pytest.mark.parametrize("opset", [13, 20])
@pytest.mark.parametrize("name", TWINS | OTHERS)
def test_contrib_operator_keeps_its_meaning(name, opset):
    model = sketch(opset, X, (TWINS | OTHERS)[name], WEIGHTS)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, ["B", "T", 8]))
    if name == "quantize":
        model.graph.value_info.append(helper.make_tensor_value_info("q", TensorProto.UINT8, None))
    result = judge.check(Case("optimize", model, inputs={"x": normal(2)}, tolerance=1e-5))
    if name in TWINS and opset == 20:
        assert {node.domain for node in result.graph.node} == {""}


HEADS = "float[B,2,T,4] q, float[B,2,T,4] k, float[B,2,T,4] v, float[B,1,T,T] m"
ATTENTION = """kt = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, kt)  c = Mul(s, root)  t = Add(c, m)
    p = Softmax<axis=-1>(t)  y = MatMul(p, v)"""
MASKED = "keep = Greater(m, one)  t = Where(keep, c, lowest)"
ROTARY = """a = Slice(q, start, middle, last)  z = Slice(q, middle, end, last)  n = Neg(z)
    r = Concat<axis=-1>(n, a)  cos = Cos(m)  sin = Sin(m)  s = Mul(q, cos)  t = Mul(r, sin)
    y = Add(s, t)"""
GELU = "d = Div(x, sqrt2)  e = Erf(d)  a = Add(e, one)  t = Mul(x, a)  y = Mul(t, root)"
RMS = """s = Pow(x, two)  v = ReduceMean(s, last)  e = Add(v, eps)  r = Sqrt(e)  n = Div(x, r)
    y = Mul(n, g)"""
MORE_WEIGHTS = f"""{WEIGHTS}, float sqrt2 = {{1.4142135}}, float lowest = {{{-FLT_MAX}}},
    float[2,1,1] each = {{0.5, 2}}, int64[1] start = {{0}}, int64[1] middle = {{2}},
    int64[1] end = {{4}}, int64[1] last = {{-1}}, int64[1] inner = {{1}}"""
# Inputs and nodes: a pattern that opset 23 has an operator for, or one that is just off it.
PATTERNS = {
    "attention": (HEADS, ATTENTION),
    "attention-other-axis": (HEADS, ATTENTION.replace("axis=-1", "axis=2")),
    "attention-negative-scale": (HEADS, ATTENTION.replace("root", "inverse_root")),
    "attention-zero-scale": (HEADS, ATTENTION.replace("root", "zero")),
    "attention-scale-by-head": (HEADS, ATTENTION.replace("root", "each")),
    "attention-mask-scaled-too": (HEADS, ATTENTION.replace("Mul(s, root)", "Add(s, m)")
        .replace("Add(c, m)", "Mul(c, root)")),
    "attention-mask-subtracted": (HEADS, ATTENTION.replace("Add", "Sub")),
    "attention-mask-by-key": (HEADS.replace("1,T,T", "1,1,T"), ATTENTION),
    "attention-mask-by-query": (HEADS.replace("1,T,T", "1,T,1"), ATTENTION),
    "attention-mask-may-broadcast": (HEADS.replace("B,1,T,T", "B,1,ONE,T"), ATTENTION),
    "attention-mask-widens-batch": (HEADS.replace("B,2", "1,2"), ATTENTION),
    "attention-keys-shared-by-batch": (HEADS.replace("B,2,T,4] k", "1,2,T,4] k"), ATTENTION),
    "attention-keys-may-broadcast": (HEADS.replace("B,2,T,4] k", "ONE,2,T,4] k"), ATTENTION),
    "attention-one-query-head": (HEADS.replace("B,2,T,4] q", "B,1,T,4] q"), ATTENTION),
    "attention-one-value-head": (HEADS.replace("B,2,T,4] v", "B,1,T,4] v"), ATTENTION),
    "attention-rows-all-masked": (HEADS, ATTENTION.replace("t = Add(c, m)", MASKED)),
    "attention-rows-all-lowest": (HEADS, ATTENTION.replace("t = Add(c, m)",
        "keep = Greater(m, one)  bias = Where(keep, zero, lowest)  t = Add(c, bias)")),
    "rotary-halves-differ": ("float[B,2,T,4] q, float[B,1,T,4] m", ROTARY),
    "rotary": ("float[B,2,T,4] q, float[B,1,T,2] h", f"m = Concat<axis=-1>(h, h)  {ROTARY}"),
    "rotary-shared-by-batch": ("float[B,2,T,4] q, float[1,1,T,2] h",
        f"m = Concat<axis=-1>(h, h)  {ROTARY}"),
    "rotary-by-head": ("float[B,2,T,4] q, float[B,2,T,2] h", f"m = Concat<axis=-1>(h, h) {ROTARY}"),
    "gelu": (X, GELU),
    "gelu-other-constant": (X, GELU.replace("sqrt2", "two")),
    "gelu-other-factor": (X, GELU.replace("Mul(x, a)", "Mul(d, a)")),
    "rms-norm": (X, RMS),
    "rms-norm-inner-axis": (X, RMS.replace("last", "inner")),
    "rms-norm-epsilon-adds-an-axis": (X, RMS.replace("eps", "deep")),
    "rms-norm-scale-widens": ("float[1,T,8] x", RMS.replace("(n, g)", "(n, each)")),
}  # fmt: skip


@pytest.mark.parametrize("name", PATTERNS)
def test_fusion_at_opset_23_keeps_the_meaning(name):
    case = Case("optimize", sketch(18, *PATTERNS[name], MORE_WEIGHTS), sizes={"ONE": (1, 1, 1)})
    result = judge.check(case, "--opset", 23)
    if fused := {"attention": "Attention", "gelu": "Gelu", "rms-norm": "RMSNormalization"}.get(
        name
    ):
        assert fused in {node.op_type for node in result.graph.node}
