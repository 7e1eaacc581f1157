"""Each operator's way to Circle, in onert and LiteRT, against ONNX Runtime."""

import re

import pytest

from support.circle import EVERYWHERE, convert, random_inputs, reference
from support.kit import sketch

IMAGE = "float[2,6,9,8] x"
ROWS = "float[2,3,4] x, float[3,1] z"
HIGH = "float[2,3,2,3,2] x, float[2,1,2,1,2] z"
INTS = "int64[3,4] i, int64[4] j, bool[3,4] c"

# The inputs, then the nodes. `w[2,3]` is a random weight, and `{1,2}` a list of integers.
CASES = {
    "conv": (
        IMAGE,
        """a = Conv(x, w[4,6,3,3], b[4])
        b = Conv<pads=[1,1,1,1]>(x, w[4,6,3,3])
        c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w[4,6,3,3], b[4])
        d = Conv<pads=[0,2,1,0], strides=[3,1], dilations=[1,2]>(x, w[4,6,2,3])
        e = Conv<auto_pad="SAME_LOWER", strides=[2,3]>(x, w[4,6,2,2])
        f = Conv<auto_pad="SAME_UPPER", strides=[2,3]>(x, w[4,6,4,4])
        g = Conv<pads=[2,3,2,3], dilations=[2,3]>(x, w[4,6,3,3])
        h = Conv<strides=[2,2]>(x, w[4,6,1,1])""",
    ),
    "grouped conv": (
        IMAGE,
        """a = Conv<group=6, pads=[1,1,1,1]>(x, w[6,1,3,3], b[6])
        b = Conv<group=6, strides=[2,1]>(x, w[12,1,3,2], b[12])
        c = Conv<group=6, pads=[2,2,2,2], dilations=[2,2]>(x, w[6,1,3,3])
        d = Conv<group=3, pads=[1,1,1,1], strides=[2,2]>(x, w[9,2,3,3], b[9]) e = Relu(d)""",
    ),
    "conv 1d and 3d": (
        "float[2,4,9] x, float[2,4,5,6,4] v",
        """a = Conv<pads=[2,0], strides=[2]>(x, w[3,4,3], b[3]) b = Relu(a)
        c = Conv<group=4, pads=[1,1]>(x, w[4,1,3])
        d = Conv<pads=[1,1,0,1,1,2], strides=[2,1,2]>(v, w[3,4,3,3,2], b[3])
        e = Conv<group=2, dilations=[2,1,1]>(v, w[6,2,2,1,3])""",
    ),
    "computed weights": ("float[1,3,5,5] x, float[4,3,2,2] k, float[4] z", "a = Conv(x, k, z)"),
    "transposed conv": (
        IMAGE,
        """a = ConvTranspose<strides=[2,2]>(x, w[6,3,2,2], b[3])
        b = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(x, w[6,3,3,3], b[3])
        c = ConvTranspose<strides=[3,2], dilations=[2,1], group=2>(x, w[6,2,3,4], b[4])
        d = ConvTranspose<pads=[0,1,2,0]>(x, w[6,3,3,3])
        e = ConvTranspose<strides=[2,2], group=6, pads=[1,1,1,1]>(x, w[6,1,4,4], b[6])
        f = ConvTranspose<strides=[2,2], auto_pad="SAME_LOWER">(x, w[6,3,3,3])
        g = ConvTranspose<strides=[3,3]>(x, w[6,3,2,1], b[3])""",
    ),
    "transposed conv 1d and 3d": (
        "float[2,4,5] x, float[1,2,3,4,3] v",
        """a = ConvTranspose<strides=[4], pads=[2,2]>(x, w[4,3,8], b[3])
        b = ConvTranspose<strides=[2,2,2]>(v, w[2,3,2,3,2], b[3])""",
    ),
    "max pool": (
        IMAGE,
        """a = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)
        b = MaxPool<kernel_shape=[3,2], strides=[2,3], ceil_mode=1>(x)
        c = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)
        d = MaxPool<kernel_shape=[2,3], dilations=[2,2], pads=[1,1,0,1]>(x)
        e = GlobalMaxPool(x)""",
    ),
    "average pool": (
        IMAGE,
        """a = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)
        b = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)
        c = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(x)
        d = AveragePool<kernel_shape=[2,3], strides=[2,2], ceil_mode=1, count_include_pad=1>(x)
        e = AveragePool<kernel_shape=[2,2], dilations=[2,3]>(x)
        f = GlobalAveragePool(x)""",
    ),
    "pool 1d and 3d": (
        "float[2,4,9] x, float[2,3,5,6,4] v",
        """a = MaxPool<kernel_shape=[3], strides=[2]>(x)
        b = AveragePool<kernel_shape=[4], strides=[3], pads=[2,1]>(x)
        c = MaxPool<kernel_shape=[2,3,2], strides=[2,2,1], pads=[1,1,0,1,1,0]>(v)
        d = AveragePool<kernel_shape=[2,2,2], strides=[2,2,2]>(v)
        e = GlobalAveragePool(v)""",
    ),
    "resize": (
        IMAGE,
        "\n".join(
            f"""y{mode}{how}{height} = Resize<mode="{mode}", nearest_mode="floor",
                coordinate_transformation_mode="{how}">(x, "", "", {{2,6,{height},5}})"""
            for mode in ("nearest", "linear", "cubic")
            for how in ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
            for height in (1, 18)
        ),
    ),
    "pixel shuffles": (
        "float[2,8,4,6] x",
        """a = DepthToSpace<blocksize=2>(x) b = DepthToSpace<blocksize=2, mode="CRD">(x)
        c = SpaceToDepth<blocksize=2>(x)""",
    ),
    "grid sample": (
        "float[2,3,4,5] x, float[2,6,3,2] z",
        """g = Mul(z, 0.4) a = GridSample(x, g) b = GridSample<align_corners=1>(x, g)
        c = GridSample<mode="nearest", padding_mode="border">(x, g)""",
    ),
    "norms": (
        IMAGE,
        """v = Abs(v[6]) a = BatchNormalization(x, w[6], b[6], m[6], v)
        b = InstanceNormalization(x, w[6], b[6]) c = GroupNormalization<num_groups=2>(x, w[6], b[6])
        d = LayerNormalization<axis=-2>(x, w[9,8], b[9,8]) e = RMSNormalization(x, w[8])
        f = LpNormalization<axis=1>(x) g = LRN<size=3, alpha=0.5>(x)
        h = MeanVarianceNormalization(x)""",
    ),
    "products": (
        "float[2,3,4] x, float[2,4,5] z, float[4] v, float[3,4] m, float[2,1,3,5,3] h",
        """a = MatMul(x, w[4,5]) b = Add(a, b[5]) c = Relu(b) d = MatMul(x, z) e = MatMul(x, v)
        f = MatMul(v, z) g = MatMul(w[6,3], x) i = MatMul(h, x[1,2,1,3,4]) j = MatMul(h, m)
        k = Gemm<transB=1, alpha=0.5, beta=2.0>(m, w[5,4], b[5]) l = Gemm<transA=1>(m, m, b[4,1])
        t = Transpose<perm=[0,2,1]>(x) n = MatMul(x, t)""",
    ),
    "einsum": (
        "float[2,3,4] x, float[2,4,5] z",
        """a = Einsum<equation="bij,bjk->kib">(x, z) b = Einsum<equation="...ij,...jk">(x, z)
        c = Einsum<equation="abc->ca">(x) d = Einsum<equation="aij,bjk,ki->ab">(x, z, w[5,3])""",
    ),
    "attention": (
        "float[2,4,5,8] q, float[2,2,5,8] k, float[2,2,5,8] v, bool[2,1,5,5] m",
        """a = Attention<is_causal=1>(q, k, v) b = Attention(q, k, v, m)
        c = RotaryEmbedding(q, w[2,5,4], b[2,5,4])""",
    ),
    "recurrent layers": (
        "float[5,2,4] x, float[2,2,3] h, float[2,2,3] m",
        """a, b, c = LSTM<hidden_size=3, direction="bidirectional">(
            x, w[2,12,4], r[2,12,3], b[2,24], "", h, m)
        d, e = GRU<hidden_size=3, linear_before_reset=1>(x, w[1,9,4], r[1,9,3], b[1,18])
        f, g = GRU<hidden_size=3, direction="reverse">(x, w[1,9,4], r[1,9,3], b[1,18])
        i, j = RNN<hidden_size=3>(x, w[1,3,4], r[1,3,3])""",
    ),
    "functions": (
        ROWS,
        " ".join(
            f"y{op} = {op}(x)"
            for op in """Abs Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsInf
                IsNaN LeakyRelu Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh
                Softplus Softsign Tan Tanh ThresholdedRelu""".split()  # noqa: SIM905
        ),
    ),
    "functions with options": (
        ROWS,
        """a = Gelu<approximate="tanh">(x) b = Elu<alpha=2.0>(x) c = PRelu(x, w[3,1])
        d = Clip(x, 0.0, 6.0) e = Clip(x, -1.0, 0.5) f = Clip(x, "", 1.0) p = Abs(x) g = Sqrt(p)
        h = Log(p) i = Pow(p, z) j = Pow(x, 3.0) k = Pow(p, -0.5) l = Pow(x, {5})""",
    ),
    "broadcasts": (
        ROWS,
        """a = Add(x, z) b = Sub(z, x) c = Mul(x, z) d = Div(z, x) e = Max(x, z, 0.5) f = Min(z, x)
        g = Sum(x, z, x) h = Mean(x, z) i = Mod<fmod=1>(x, z) j = Less(x, z) k = Greater(x, 0.0)
        l = GreaterOrEqual(x, z) m = LessOrEqual(z, x) n = Xor(j, k) o = Where(j, z, 2.0)""",
    ),
    "broadcasts in five axes": (
        HIGH,
        """a = Max(x, z) b = Less(x, z) c = Where(b, x, z) d = Min(x, w[3,2]) e = Greater(z, 0.0)
        f = And(b, e) g = Add(x, z)""",
    ),
    "reductions": (
        IMAGE,
        " ".join(
            f"y{op}{keep}{len(axes)} = Reduce{op}<keepdims={keep}>(x{axes})"
            for op in ("Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp")
            for keep, axes in ((0, ", {0,2}"), (1, ", {-1}"), (0, ""))
        ),
    ),
    "along axes": (
        HIGH,
        """a = ReduceMean(x, {1,3}) b = ReduceProd<keepdims=0>(x, {-1}) c = Softmax<axis=1>(x)
        d = LogSoftmax(x) e = ArgMax<axis=1, keepdims=0>(x) f = ArgMin<axis=-2>(x)
        g = CumSum(x, {1}) h = CumSum<exclusive=1, reverse=1>(x, {3})""",
    ),
    "slices": (
        IMAGE,
        """a = Slice(x, {1,-5}, {99,-1}, {1,3}) b = Slice(x, {8,1}, {-99,6}, {2,1}, {-3,2})
        c, d = Split<axis=1, num_outputs=2>(x) e, f = Split<axis=2>(x, {2,7})
        g = Concat<axis=-1>(x, x, w[2,6,9,1]) h = Gather<axis=1>(x, {-1,0,0}) i = Flatten(x)
        j = Tile(x, {1,2,1,3}) k = Expand(x, {3,1,1,1,1}) l = Trilu(x) m = Identity(x)""",
    ),
    "pads": (
        IMAGE,
        """a = Pad(x, {0,1,2,0,1,0,0,3}) b = Pad(x, {0,0,-2,1,0,0,1,-3}, 1.5)
        c = Pad<mode="reflect">(x, {0,0,2,3,0,0,1,2}) d = Pad<mode="edge">(x, {2,3}, "", {-1})
        e = Pad<mode="wrap">(x, {0,1,0,0,0,2,0,0})""",
    ),
    "movement in many axes": (
        "float[36,24] m",
        """x = Reshape(m, {2,3,2,3,2,3,2,2})
        a = Transpose<perm=[7,5,3,1,6,4,2,0]>(x) b = Transpose<perm=[0,1,4,5,2,3,7,6]>(x)
        c = Slice(x, {1,0}, {3,3}, {1,5}, {1,2}) d = Pad(x, {1,2,0,1}, 2.0, {0,5})
        e = Gather<axis=3>(x, {2,0}) f = Concat<axis=2>(x, x) g = Tile(x, {1,2,1,1,1,1,1,2})
        h, i = Split<axis=4, num_outputs=2>(x) j = ArgMax<axis=1>(x) k = Softmax<axis=3>(x)
        l = Expand(h, {2,1,1,1,1,3,1,1,1}) """
        + " ".join(f"y{name} = Flatten({name})" for name in "abcdefghijkl"),
    ),
    "gathers": (
        "float[3,3,4] x, int64[2,2] i, int64[3,2,4] e, int64[3,2,1] n",
        """a = Gather<axis=1>(x, i) b = GatherND(x, i) c = GatherElements<axis=1>(x, e)
        d = GatherND<batch_dims=1>(x, n) f = OneHot<axis=1>(i, {3}, w[2])""",
    ),
    "scatters": (
        "float[4,3] x, float[2,3] u, int64[1,1] i, float[1,3] r, int64[2,3] e, float[4,2] s",
        """rows = Reshape({1,2}, {2,1}) a = ScatterND(x, rows, u) b = ScatterND(x, i, r)
        c = ScatterElements<reduction="add">(x, e, u)
        g = ScatterElements<reduction="max">(x, e, u) h = ScatterND<reduction="mul">(x, i, r)
        apart = Reshape({2,0,2,0,2,0,2,0}, {4,2}) d = ScatterElements<axis=1>(x, apart, s)
        mixed = Reshape({0,1,2,3,-2,1}, {2,3}) f = ScatterElements(x, mixed, u)""",
    ),
    "integers": (
        INTS,
        """a = Add(i, j) b = Mul(i, {4294967297}) d = Max(b, j) e = Where(c, b, j) f = Abs(b)
        g = Mod(b, {-5}) h = Sign(b) k = Clip(b, {-1}, {2}) l = Expand(b, {2,1,1})
        m = Pad(b, {1,0,0,2}) n = CumSum(b, {1}) o = Tile(b, {2,3}) p = Equal(i, j)
        s = Cast<to=6>(i) u = Cast<to=6>({2,-2,3,-1}) q = Div(s, u) r = ReduceMin(s, {0})
        t = Pow(i, {2})""",
    ),
    "truth values": (
        INTS,
        """a = Transpose(c) b = Concat<axis=0>(c, c) d = Gather(c, j) e = Expand(c, {2,1,1})
        f = Slice(c, {1}, {3}) g = Cast<to=7>(c) h = ReduceSum(g, {1}) k = ReduceMin(c, {0})
        l = Cast<to=9>(i) m = Or(c, l) n = Not(c)""",
    ),
    "scalars between operators": (
        ROWS,
        """a = ReduceMax<keepdims=0>(x) b = Exp(a) c = Add(b, 1.0) d = Div(x, c) e = Neg(b)
        f = ReduceMax(z, {1})""",
    ),
}
# These need a kernel that only LiteRT has.
LITERT_ONLY = {
    "top k": (IMAGE, "a, b = TopK(x, {3}) c, d = TopK<axis=1, largest=0>(x, {2})"),
    "an output of seven axes": (IMAGE, "a = Reshape(x, {2,2,3,3,3,4,2})"),
    "moving i64": (INTS, "a = Transpose(i) b = Gather(i, j) d = ReduceSum(i, {0})"),
}


def build(inputs: str, nodes: str):
    """Declares the weights, lists and numbers that `nodes` write in place."""
    declared = {}

    def declare(match: re.Match) -> str:
        text, name = match[0], "c_" + re.sub(r"\W", lambda sign: f"_{ord(sign[0])}", match[0])
        if text[0] == "{":
            declared[name] = f"int64[{text.count(',') + 1}] {name} = {text}"
        elif text[0].isalpha():
            declared[name] = f"float{text[1:]} {name}"
        else:
            declared[name] = f"float {name} = {{{text}}}"
        return name

    nodes = re.sub(r"\{[-\d,]+\}|\b[a-z]\[[\d,]+\]|(?<=, )-?\d+\.\d+", declare, nodes)
    return sketch(23, inputs, nodes, ", ".join(declared.values()))


@pytest.mark.parametrize("name", [*CASES, *LITERT_ONLY])
def test_operator(name):
    model = build(*(CASES | LITERT_ONLY)[name])
    inputs = random_inputs(model)
    ran = convert(model).check(inputs, reference(model, inputs), tolerance=1e-5)
    assert ran == EVERYWHERE - ({"onert"} if name in LITERT_ONLY else set())
