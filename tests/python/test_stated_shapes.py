"""Shapes that a file states, or that `onnx` and ONNX Runtime infer differently."""

import pytest

from support import contract, tool
from support.contract import numbers
from support.kit import parse, sketch
from support.rounding import plain_session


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


@pytest.mark.parametrize(
    ("body", "rank"),
    [
        ("c = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)", 4),
        ('c = Einsum<equation="abhw,aw->ah">(x, w)', 2),
    ],
)
def test_such_sizes_beside_a_dynamic_axis(body, rank):
    shape = ",".join("ABCD"[:rank])
    text = f"""(float[1,1,H,5] x) => (float[{shape}] y) <float[4,5] w> {{
        {body}  y = Relu(c) }}"""
    contract.check(parse(17, text), [{"x": numbers(1, 1, 5, 5)}])


@pytest.mark.parametrize("stale", ["1,2", "4,2"])
def test_stale_shape_behind_an_operator_without_a_rule(stale):
    text = f"""(float[N,4] x) => (int64[2] y) <float[2,4] p, float[{stale}] t> {{
        t = com.microsoft.CDist(x, p)  y = Shape(t) }}"""
    contract.check(parse(17, text, "com.microsoft"), [{"x": numbers(3, 4)}])


def test_sizes_of_the_elements_of_a_sequence_input_are_not_believed():
    text = """(seq(float[1,2]) s) => (int64[2] y) <int64 zero = {0}> {
        t = SequenceAt(s, zero)  y = Shape(t) }"""
    (shape,) = plain_session(tool.apply(parse(17, text), "optimize")).run(
        None, {"s": [numbers(3, 2)]}
    )
    assert list(shape) == [3, 2]


def test_a_fixed_size_may_not_contradict_a_default():
    model = sketch(17, "float[N,2] x, float[K] w", "y = Mul(x, w)", "float[2] w = {1, 2}")
    assert "its default is f32[2]" in tool.refusal(model, "optimize", "--dim", "K=1")
