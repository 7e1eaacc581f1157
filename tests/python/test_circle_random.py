"""Seeded random graphs as Circle, in onert and LiteRT, against ONNX Runtime.

GRAPHLATHE_SEEDS  other seeds to try, as FIRST:END
"""

import os
import random

import pytest

from support.circle import convert, reference
from support.kit import sketch
from support.random_graphs import MOVES, RUNS, Generator, feeds
from support.tool import Refused
from test_circle_quantized import check_layers

SEEDS = range(*map(int, os.environ.get("GRAPHLATHE_SEEDS", "0:150").split(":")))
CONTROL_FLOW = {"sequence", "branch", "uneven_branch", "loop", "growing_loop"}


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed):
    generator = Generator(seed)
    moves = [move for move in MOVES if move.__name__ not in CONTROL_FLOW]
    generator.moves = generator.random.sample(moves, 8) + [Generator.conv, Generator.transpose]
    model = generator.model()
    sizes = RUNS[seed % len(RUNS)]
    for dim in (dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim):
        dim.dim_value = sizes.get(dim.dim_param, dim.dim_value)
    inputs = list(feeds(model, sizes).values())
    expected = reference(model, inputs)
    try:
        converted = convert(model)
    except Refused as error:
        limits = ("no tensors of f64", "no kernel takes i64", "is empty")
        assert any(limit in str(error) for limit in limits), error
    else:
        converted.check(inputs, expected, floor=1)


# Each keeps the shape [1,4,6,6]. {0} and {1} are its operands, and {2} is its result.
LAYERS = [
    "{2} = Conv<pads=[1,1,1,1]>({0}, full, bias)",
    "{2} = Conv<pads=[2,0,0,2], group=4>({0}, depthwise)",
    "{2} = Conv<group=2>({0}, grouped, bias)",
    "{2} = MatMul({0}, matrix)",
    "{2} = Add({0}, {1})",
    "{2}a = Mul({1}, half) {2} = Sub({0}, {2}a)",
    "{2} = Relu({0})",
    "{2} = Clip({0}, low, high)",
    "{2} = MaxPool<kernel_shape=[2,2], pads=[1,1,0,0]>({0})",
    "{2} = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>({0})",
    "{2} = Transpose<perm=[0,1,3,2]>({0})",
    "{2}a = Concat<axis=1>({0}, {1}) {2} = Slice({2}a, two, six, one)",
    "{2}a, {2}b = Split<axis=1, num_outputs=2>({0}) {2} = Concat<axis=1>({2}b, {2}a)",
    "{2}a = Pad({0}, pads, high) {2} = Slice({2}a, zero, six, two)",
]
CONSTANTS = """float[4,4,3,3] full_real, float[4,1,3,3] depthwise_real, float[4,2,1,1] grouped_real,
    float[6,6] matrix_real, float[4] bias, float low = {-1}, float high = {1.5}, float half = {0.5},
    int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] six = {6},
    int64[8] pads = {0,0,1,0,0,0,0,0}, float step = {0.01}, int8 middle = {0},
    float[4] steps = {0.01,0.02,0.015,0.01}, int8[4] middles = {0,0,0,0}"""


@pytest.mark.parametrize("seed", SEEDS)
def test_random_quantization(seed):
    """Most results are rounded, each to a grid of its own or to a shared one."""
    rng, nodes, values = random.Random(seed), [], ["x"]
    kinds = rng.choice([["uint8"], ["int8"], ["uint8", "int8"], ["uint8", "int8", "int16"]])
    grids = [CONSTANTS]
    for index, kind in enumerate(rng.choices(kinds, k=3)):
        scale = rng.uniform(0.04, 0.1) / (100 if kind == "int16" else 1)
        zero = {"int16": 0, "int8": rng.randint(-20, 20), "uint8": rng.randint(100, 150)}[kind]
        grids.append(f"float scale{index} = {{{scale:.7f}}}, {kind} zero{index} = {{{zero}}}")

    def rounded(source: str, result: str, grid: str, axis: int = 0) -> str:
        nodes.append(f"{result}_stored = QuantizeLinear<axis={axis}>({source}, {grid})")
        nodes.append(f"{result} = DequantizeLinear<axis={axis}>({result}_stored, {grid})")
        return result

    for weight in ("full", "depthwise", "grouped"):
        rounded(f"{weight}_real", weight, rng.choice(["step, middle", "steps, middles"]))
    rounded("matrix_real", "matrix", "step, middle")
    for index in range(7):
        if index == 6 or rng.random() < 0.7:
            grid = "scale{0}, zero{0}".format(rng.randrange(3))
            values[-1] = rounded(values[-1], f"r{index}", grid)
        if index < 6:
            nodes.append(rng.choice(LAYERS).format(values[-1], rng.choice(values), f"v{index}"))
            values.append(f"v{index}")
    check_layers(sketch(21, "float[1,4,6,6] x", "\n".join(nodes), ", ".join(grids)), varied=False)
