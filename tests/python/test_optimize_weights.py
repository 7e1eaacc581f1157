"""What `optimize` does to weights: folding within a budget, ties, halves and freezing."""

import numpy as np
import pytest
from onnx import helper

from support import contract, judge, tool
from support.contract import numbers
from support.kit import parse, sketch, weight
from support.tool import RESULT, SOURCE


def test_many_small_folds_share_one_budget():
    steps = " ".join(
        f"p{i} = MatMul(v{i}, w)  q{i} = Mul(p{i}, c{i})  v{i + 1} = Tanh(q{i})" for i in range(100)
    )
    scales = {f"c{i}": np.array(0.7 + i / 1000, np.float32) for i in range(100)}
    text = f"(float[1,96] v0) => (float[1,96] v100) <float[96,96] w> {{ {steps} }}"
    model = parse(17, text, **scales)
    result = contract.check(model, [{"v0": numbers(1, 96)}], tolerance=1e-4)
    assert result.ByteSize() < model.ByteSize() + 320_000


def test_many_small_constants_share_one_budget():
    fills = " ".join(f"e{i} = Expand(c{i}, shape)  y{i} = MatMul(x, e{i})" for i in range(100))
    rows = ", ".join(f"float[100] c{i}" for i in range(100))
    model = sketch(17, "float[1,100] x", fills, f"{rows}, int64[2] shape = {{100,100}}")
    result = contract.check(model, [{"x": numbers(1, 100)}])
    assert result.ByteSize() < model.ByteSize() + 320_000


@pytest.mark.parametrize(("steps", "folds"), [(1, False), (12, True)])
def test_a_table_folds_if_many_nodes_go_into_it(steps, folds):
    chain = " ".join(f"t{i + 1} = Sin(t{i})" for i in range(steps))
    body = f"t0 = Mul(rows, columns)  {chain}  y = Add(x, t{steps})"
    model = sketch(17, "float[256,256] x", body, "float[256,1] rows, float[1,256] columns")
    result = contract.check(model, [{"x": numbers(256, 256)}])
    assert (judge.operators(result.graph) == {"Add": 1}) == folds


@pytest.mark.parametrize("differs", [False, True])
def test_a_tied_embedding_is_stored_once(differs):
    table = weight("table", 300, 16)
    head = table.T.copy()
    head[-1, -1] += differs
    text = """(int64[T] ids) => (float[T,300] y) {
        x = Gather(table, ids)  h = Tanh(x)  y = MatMul(h, head) }"""
    result = contract.check(parse(17, text, table=table, head=head), [{"ids": np.arange(300)}])
    assert len(result.graph.initializer) == 1 + differs
    assert len(tool.apply(result, "optimize").graph.initializer) == 1 + differs


@pytest.mark.parametrize(("variance", "folds"), [(0.7, True), (1e-7, False)])
def test_batch_norm_folds_into_halves_that_can_hold_it(variance, folds):
    text = """(float16[1,3,8,8] x) => (float16[1,4,8,8] y) {
        c = Conv<pads=[1,1,1,1]>(x, w)  y = BatchNormalization<epsilon=1e-9>(c, g, b, b, v) }"""
    arrays = {"w": 300 * weight("w", 4, 3, 3, 3), "b": np.zeros(4), "v": np.full(4, variance)}
    arrays["g"] = np.ones(4)
    model = parse(15, text, **{name: array.astype(np.float16) for name, array in arrays.items()})
    x = (numbers(1, 3, 8, 8) / 300).astype(np.float16)
    np.savez("data.npz", x=x)
    verify = ("--verify", "--inputs", "data.npz")
    result = contract.check(model, [{"x": x}], *verify, tolerance=5e-3)
    assert ("BatchNormalization" not in judge.operators(result.graph)) == folds


@pytest.mark.parametrize("ir_version", [3, 8])
def test_weights_that_are_inputs_fold_only_when_frozen(ir_version):
    model = sketch(9, "float[B,8] x", "p = MatMul(x, w)  y = Mul(p, s)", "float[8,8] w, float[8] s")
    model.ir_version = ir_version
    for tensor in model.graph.initializer:
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    frozen = tool.apply(model, "optimize", "--freeze-weights", "--verify")
    assert [value.name for value in frozen.graph.input] == ["x"]
    assert judge.operators(frozen.graph) == {"MatMul": 1}
    # Before version 4 every weight is an input, and none can be overridden.
    summary = tool.run("optimize", SOURCE, "-o", RESULT).stdout
    assert ("2 weights are also listed as inputs" in summary) == (ir_version > 3)
    if ir_version > 3:
        contract.check(model, [{"x": numbers(2, 8), "s": numbers(8)}])


@pytest.mark.parametrize(
    "middle",
    [
        "k = Concat<axis=3>(t, u)",
        "k = Concat<axis=-2>(t, u)",
        "a = Add(t, u)  k = Pad(a, pads)",
        'c = Concat<axis=3>(t, u)  k = Pad<mode="reflect">(c, some, "", axes)',
    ],
)
def test_transposes_move_through_concat_and_pad(middle):
    body = f"""t = Transpose<perm=[0,2,3,1]>(x)  r = Relu(x)  u = Transpose<perm=[0,2,3,1]>(r)
        {middle}  y = Transpose<perm=[0,3,1,2]>(k)"""
    pads = "int64[8] pads = {0,1,2,0,0,3,0,1}, int64[4] some = {1,2,0,1}, int64[2] axes = {2,-3}"
    model = sketch(18, "float[B,3,4,5] x", body, pads)
    result = contract.check(model, [{"x": numbers(2, 3, 4, 5)}])
    assert "Transpose" not in judge.operators(result.graph)
