"""Quantized models as Circle: on integers, and within one step of the model in each layer."""

import logging

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from support.circle import EVERYWHERE, TYPES, Converted, convert, random_inputs, reference
from support.kit import parse, sketch

NETWORK = """(float[2,3,17,16] x) => (float[2,10] y)
<float[8,3,3,3] w1, float[8] b1, float[8,1,3,3] w2, float[8] b2, float[8,8,1,1] w3, float[8] b3,
 float[8,8,3,3] w4, float[8] b4, float[10,8] w5, float[10] b5, float zero = {0}, float six = {6}> {
    c1 = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w1, b1)
    r1 = Relu(c1)
    p1 = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(r1)
    c2 = Conv<group=8, pads=[1,1,1,1]>(p1, w2, b2)
    r2 = Clip(c2, zero, six)
    c3 = Conv(r2, w3, b3)
    sum = Add(c3, p1)
    both = Concat<axis=1>(sum, r2)
    c4 = Conv<group=2, pads=[1,1,1,1]>(both, w4, b4)
    mean = GlobalAveragePool(c4)
    flat = Flatten(mean)
    y = Gemm<transB=1>(flat, w5, b5)
}"""
LAYERS = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"}


class Samples(quantization.CalibrationDataReader):
    def __init__(self, model):
        self.feeds = iter([{"x": random_inputs(model)[0]}])

    def get_next(self):
        return next(self.feeds, None)


def quantized(activations, weights, per_channel, form=QuantFormat.QDQ) -> onnx.ModelProto:
    """By ONNX Runtime's quantizer."""
    logging.disable(logging.WARNING)
    model = parse(21, NETWORK)
    onnx.save(model, "float.onnx")
    quantization.quantize_static(
        "float.onnx",
        "quantized.onnx",
        Samples(model),
        quant_format=form,
        activation_type=activations,
        weight_type=weights,
        per_channel=per_channel,
        op_types_to_quantize=["Conv"] if form == QuantFormat.QOperator else None,
        extra_options={"ActivationSymmetric": activations == QuantType.QInt16},
    )
    logging.disable(logging.NOTSET)
    return onnx.load("quantized.onnx")


def with_unsigned_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same model, whose QLinearConvs have u8 weights. On a CPU with AVX2 and no VNNI, ONNX
    Runtime adds products of u8 and i8 in 16 bits, which saturate. Those of u8 and u8 are exact."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    weights = {weight.name: weight for weight in model.graph.initializer}
    layers = [node for node in model.graph.node if node.op_type == "QLinearConv"]
    for name in {name for node in layers for name in (node.input[3], node.input[5])}:
        if weights[name].data_type == onnx.TensorProto.INT8:
            shifted = numpy_helper.to_array(weights[name]).astype(int) + 128
            weights[name].CopyFrom(numpy_helper.from_array(shifted.astype(np.uint8), name))
    return model


def check_layers(model: onnx.ModelProto, varied: bool = True) -> set[str]:
    """Each quantized tensor is held against ONNX Runtime's, computed from the runtime's own values
    of those before it, so that no error of one layer counts against the next."""
    model = onnx.shape_inference.infer_shapes(model)
    graph, inputs = model.graph, random_inputs(model)
    weights = {weight.name for weight in graph.initializer}
    makers = [n for n in graph.node if n.op_type[:2] in ("Qu", "QL") and n.input[0] not in weights]
    types = {value.name: value for value in [*graph.value_info, *graph.output]}
    layers = [types[node.output[0]] for node in makers]
    kept = [onnx.ValueInfoProto.FromString(layer.SerializeToString()) for layer in layers]
    del graph.output[:], graph.value_info[:]
    graph.output.extend(kept)
    results = convert(model).results(inputs)
    graph.input.extend(kept)
    for node, output in zip(makers, graph.output, strict=True):
        node.output[0] = output.name = f"{output.name} again"
    model = with_unsigned_weights(model)
    for runtime, outputs in results.items():
        for layer, got, want in zip(
            kept, outputs, reference(model, [*inputs, *outputs]), strict=True
        ):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            assert np.abs(got.astype(int) - want).max() <= 1, (runtime, layer.name)
            assert not varied or len(np.unique(got)) > 2, (
                "the layer is saturated, so this proves nothing"
            )
    return set(results)


def float_operators(converted: Converted) -> list[str]:
    floats = lambda tensors: any(TYPES[tensor.type] == "FLOAT32" for tensor in tensors)  # noqa: E731
    return [name for name, inputs, outputs in converted.nodes() if floats(inputs + outputs)]


U8, I8, I16 = QuantType.QUInt8, QuantType.QInt8, QuantType.QInt16


@pytest.mark.parametrize(
    ("activations", "weights", "per_channel", "runtimes"),
    [
        (U8, U8, False, EVERYWHERE),
        (U8, I8, False, EVERYWHERE),
        (U8, I8, True, EVERYWHERE),
        (I8, I8, False, EVERYWHERE),
        (I8, I8, True, EVERYWHERE),
        (U8, U8, True, EVERYWHERE),
        (I16, I8, False, EVERYWHERE - {"onert"}),
        (I16, I8, True, EVERYWHERE - {"onert"}),
    ],
)
def test_cnn(activations, weights, per_channel, runtimes):
    model = quantized(activations, weights, per_channel)
    converted = convert(model)
    assert float_operators(converted) == ["QUANTIZE", "DEQUANTIZE"]
    assert converted.operators()["TRANSPOSE"] == 1
    for name, (_, weight, bias, *_), _ in (n for n in converted.nodes() if n[0] in LAYERS):
        assert (len(weight.quantization.scale) > 1) == per_channel, name
        assert TYPES[bias.type] == ("INT64" if activations == I16 else "INT32")
    assert check_layers(model) == runtimes


def test_operators_that_are_quantized_already():
    model = quantized(U8, I8, True, QuantFormat.QOperator)
    assert not any("CONV" in name for name in float_operators(convert(model)))
    assert check_layers(model) == EVERYWHERE


def test_weights_of_16_bits_stay_out_of_the_kernels():
    """LiteRT would take them, and be wrong."""
    model = quantized(I16, I16, True)
    converted = convert(model)
    assert "stay in f32" in converted.message
    assert set(float_operators(converted)) >= LAYERS
    assert check_layers(model) == EVERYWHERE - {"onert"}


GRIDS = """float s = {0.05}, float t = {0.08}, uint8 u = {120}, int8 i = {-5}, int16 w = {0},
    float fine = {0.001}, float coarse = {0.01}, int8 zero = {0}, float[4,4,1,1] k,
    int64[1] one = {1}, int64[1] two = {2}, int64[1] four = {4}"""


def rounded(name: str, scale: str, zero: str) -> str:
    """Defines `name` + r, the value on that grid."""
    return f""" {name}q = QuantizeLinear({name}, {scale}, {zero})
        {name}r = DequantizeLinear({name}q, {scale}, {zero}) """


def small(nodes: str) -> onnx.ModelProto:
    return sketch(21, "float[1,4,6,5] x", nodes, GRIDS)


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [("s u", "t i", "t u"), ("s i", "fine w", "t u"), ("s u", "t u", "fine w")],
)
def test_quantize_is_inserted_where_types_differ(first, second, result):
    model = small(
        rounded("x", *first.split())
        + "z = Neg(x)"
        + rounded("z", *second.split())
        + "a = Sub(xr, zr) b = Mul(xr, zr)"
        + rounded("a", *result.split())
        + rounded("b", *result.split())
    )
    assert not {"SUB", "MUL"} & set(float_operators(convert(model)))
    check_layers(model)


def test_parameters_pass_through_data_movement_both_ways():
    """Nothing but the two ends is quantized, and the weights are fake-quantized floats."""
    model = small(
        rounded("x", "s", "i")
        + "cut = Slice(xr, one, four, two) turned = Transpose<perm=[0,1,3,2]>(cut)"
        + rounded("k", "coarse", "zero")
        + "c = Conv(turned, kr) r = Relu(c) both = Concat<axis=2>(r, turned) y = Flatten(both)"
        + rounded("y", "t", "i")
    )
    assert float_operators(convert(model)) == ["QUANTIZE", "DEQUANTIZE"]
    assert check_layers(model) == EVERYWHERE


def test_an_operator_without_an_integer_kernel_stays_in_f32():
    model = small(
        rounded("x", "s", "i")
        + "a = Relu(xr)"
        + rounded("a", "t", "i")
        + "b = Sin(ar)"
        + rounded("b", "s", "u")
    )
    converted = convert(model)
    assert "stay in f32 between quantized tensors: SIN" in converted.message
    assert set(float_operators(converted)) == {"QUANTIZE", "DEQUANTIZE", "SIN"}
    assert check_layers(model) == EVERYWHERE


def test_weights_alone_stay_small():
    scales = np.linspace(0.01, 0.02, 64, dtype=np.float32)
    stored = np.random.default_rng(0).integers(-127, 128, (256, 64), np.int8)
    text = "(float[3,256] x) => (float[3,64] y) { w = DequantizeLinear(q, s) y = MatMul(x, w) }"
    model = parse(21, text, q=stored, s=scales)
    converted, inputs = convert(model), random_inputs(model)
    assert converted.path.stat().st_size < 1.2 * stored.size
    assert converted.check(inputs, [inputs[0] @ (stored * scales)]) == EVERYWHERE


def test_integer_inputs_and_outputs_carry_their_parameters():
    nodes = "r = DequantizeLinear(x, s, i) a = Add(r, r) y = QuantizeLinear(a, t, u)"
    model = sketch(21, "int8[2,5] x", nodes, GRIDS)
    converted = convert(model)
    graph = converted.graph()
    ends = [graph.tensors[index] for index in [*graph.inputs, *graph.outputs]]
    found = [
        (x.name, TYPES[x.type], *x.quantization.scale, *x.quantization.zeroPoint) for x in ends
    ]
    assert found == [(b"x", "INT8", np.float32(0.05), -5), (b"y", "UINT8", np.float32(0.08), 120)]
    assert not float_operators(converted)


def test_a_zero_point_for_each_channel_runs_in_onert():
    weights = (
        """float[4] scales = {0.004, 0.005, 0.006, 0.007}, uint8[4] zeros = {100, 128, 90, 150}"""
    )
    nodes = """kq = QuantizeLinear<axis=0>(k, scales, zeros)
        kr = DequantizeLinear<axis=0>(kq, scales, zeros) y = Conv(xr, kr)"""
    nodes = rounded("x", "s", "u") + nodes + rounded("y", "t", "u")
    model = sketch(21, "float[1,4,6,5] x", nodes, f"{GRIDS}, {weights}")
    assert float_operators(convert(model)) == ["QUANTIZE", "DEQUANTIZE"]
    assert check_layers(model) == {"onert"}


@pytest.mark.parametrize(
    ("zero", "kind", "low", "high"), [("u", "uint8", 0, 127), ("i", "int8", -20, 127)]
)
def test_a_range_narrower_than_its_type(zero, kind, low, high):
    """As PyTorch's `quant_min` and `quant_max` give it."""
    nodes = f"""q = QuantizeLinear(x, s, {zero}) c = Clip(q, low, high)
        r = DequantizeLinear(c, s, {zero})"""
    nodes += rounded("k", "coarse", "zero") + "y = Conv(r, kr)" + rounded("y", "t", zero)
    limits = f", {kind} low = {{{low}}}, {kind} high = {{{high}}}"
    model = sketch(21, "float[1,4,6,5] x", nodes, GRIDS + limits)
    assert float_operators(convert(model)) == ["QUANTIZE", "DEQUANTIZE"]
    assert check_layers(model) == EVERYWHERE
