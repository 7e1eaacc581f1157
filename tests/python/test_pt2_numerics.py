"""Finite inputs on which the plainest ONNX spelling gives something else than PyTorch."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from support import pt2
from support.pt2_cases import NAMES
from support.torch_models import arrays

COMMANDS = pytest.mark.parametrize("command", ["convert", "optimize"])


def evaluate(cases: list[str], tensors: dict[str, torch.Tensor]) -> list[tuple[str, np.ndarray]]:
    return [(case, array) for case in cases for array in arrays(eval(case, NAMES | tensors))]


def convert(cases: list[str], tensors: dict[str, torch.Tensor], *command: str, axes=None):
    def function(*values):
        return [eval(case, NAMES | dict(zip(tensors, values, strict=True))) for case in cases]

    shapes = (tuple(axes.get(name) for name in tensors),) if axes else None
    example = tuple(tensors.values())
    program = torch.export.export(pt2.Function(function), example, dynamic_shapes=shapes)
    return pt2.convert(program, *command)


def differing(model, cases: list[str], tensors: dict[str, torch.Tensor], tolerance=1e-4):
    results = zip(evaluate(cases, tensors), pt2.run(model, *tensors.values()), strict=True)
    return [case for (case, theirs), ours in results if not pt2.agree(ours, theirs, tolerance)]


def check(cases: list[str], tensors: dict[str, torch.Tensor], command: str, tolerance=1e-4):
    assert differing(convert(cases, tensors, command), cases, tensors, tolerance) == []


@COMMANDS
def test_norms_of_flat_images_and_large_means(command):
    noise = torch.linspace(0, 9000, 4 * 300 * 300).sin().reshape(1, 4, 300, 300)
    x = torch.cat([noise * 0 + 200.7, noise * 0 - 20.3, noise + 1000])
    cases = [
        "F.group_norm(x, 2, order + 1.0, order * 0.5)",
        "F.group_norm(x.double(), 2)",
        "F.group_norm(x.half(), 4)",
        "F.group_norm(x[:, :, 0, 0], 1)",
        "F.instance_norm(x)",
        "F.instance_norm(x.double())",
        "F.layer_norm(x, x.shape[1:])",
        "F.batch_norm(x[:1], None, None, training=True)",
    ]
    # PyTorch's own result is off by up to 4e-3.
    check(cases, {"x": x}, command, tolerance=1e-2)


@COMMANDS
def test_far_tails_that_are_magnified(command):
    x = torch.tensor([-100, -80, -20, -15, -3, -1e-9, 0, 1e-9, 0.7, 1.2, 3, 5, 9, 16])
    cases = [
        "x.sigmoid().log()",
        "(x.sigmoid() + 1e-12).log()",
        "(x.sigmoid() - (x - 1).sigmoid())[:5].log()",
        "x.sigmoid()[1:].reciprocal()",
        "x.sigmoid() > 0",
        "x.sigmoid() > 1e-10",
        "x.sigmoid() * 1e9",
        "x.sigmoid().pow(0.1)",
        "x[:3].sigmoid().argmax()",
        "F.normalize(x[1:3].sigmoid(), 1, 0)",
        "F.silu(x).abs().log()",
        "F.glu(torch.cat([x, x])).sign()",
        "x[:-1].erfc().log()",
        "F.elu(x).sign()",
        "F.selu(x) * 1e9",
        "x / F.celu(x, 0.5)",
        "F.celu(x[2:], -2.0)",
    ]
    # One model each, so that no case gets its accurate form from another.
    for case in cases:
        check([case], {"x": x}, command)


@COMMANDS
def test_nan_that_the_model_makes_reaches_extremes(command):
    x = torch.linspace(0, 50, 96).sin().reshape(1, 2, 6, 8) + 0.8
    x[0, 1, :2] = 0
    makers = ["x.log()", "x.sqrt()", "(x / x)", "x.asin()", "((x * 99).exp() - (x * 98).exp())"]
    readers = [
        "@.max()",
        "@.amin((1, 3))",
        "@.max(2)",
        "@.min(3, keepdim=True)",
        "@.argmax()",
        "@.norm(torch.inf, 3)",
        "@.sign()",
        "F.max_pool2d(@, 2, return_indices=True)",
        "F.adaptive_max_pool2d(@, 1)",
        "F.adaptive_max_pool2d(@, (4, 3))",
        "x.scatter_reduce(3, (x > 1).long(), @, 'amax')",
    ]
    cases = [reader.replace("@", maker) for maker in makers for reader in readers]
    cases += ["F.max_pool2d(x.masked_fill(x < 1, -torch.inf), 2, return_indices=True)"]
    check(cases, {"x": x}, command)


@COMMANDS
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_integers_above_2_to_the_53(command, dynamic):
    i = torch.tensor([[2**60 + 1, 3, -7], [2**31 + 1, 2**30 + 1, 2**62 + 5], [-1, 1, 2]])
    tensors = {"i": i, "e": torch.tensor([39, -3, 2**40 + 1])}
    cases = [
        "i.sum()",
        "i.sum(0, keepdim=True)",
        "i.prod(1)",
        "i.prod(0)",
        "i.int().sum(0, dtype=torch.int32)",
        "i.int().prod(1, dtype=torch.int32)",
        "i.trace()",
        "torch.einsum('ij->j', i)",
        "torch.einsum('ij,k->kj', i, e)",
        "i**3",
        "i.int() ** 5",
        "i**e",
        "3 ** e.clamp(0, 39)",
    ]
    model = convert(cases, tensors, command, axes={"i": {0: Dim.DYNAMIC}} if dynamic else None)
    assert differing(model, cases, tensors) == []
    if dynamic:
        assert differing(model, cases, tensors | {"i": i[:0]}) == []


@COMMANDS
def test_intermediate_results_neither_overflow_nor_cancel(command):
    tensors = {"h": torch.tensor([1, -6e4, 3]).half(), "x": torch.tensor([1e5, 7e4, -1e25])}
    cases = [
        "h.clone().addcmul_(x[:2].sum() * torch.ones(3), torch.full((3,), 1e-3))",
        "h.clone().addcdiv_(x, x * 2)",
        "x.lerp(h.float(), 1.0)",
        "x.lerp(h.float(), torch.tensor([0.2, 0.7, 1]))",
        "torch.complex(x, x).abs()",
        "torch.complex(x, h.float()) / torch.complex(x, x)",
    ]
    check(cases, tensors, command)


@COMMANDS
def test_ties_of_quantizers(command):
    ties = (torch.arange(-100, 100) + 0.5) * 0.3
    tensors = {"x": ties, "pixels": torch.arange(256, dtype=torch.uint8)}
    cases = [
        "fake(x, 0.3, 3, -128, 127)",
        "fake(pixels / 255, 2 / 255, 0, 0, 255)",
        "fake(x, x[100] * 2, pixels[3].int(), -128, 127)",
        "Q.quantize_per_tensor(pixels / 255, 2 / 255, 0, 0, 255, u8)",
        "Q.quantize_per_tensor(x, 0.3, 0, -(2**31), 2**31 - 1, torch.int32)",
        "Q.quantize_per_channel(x[None], x[100:101].double() * 2, order[1:2], 0, -128, 127, i8)",
        "fake(Q.dequantize_per_tensor(pixels, 0.15, 0, 0, 255, u8), 0.3, 0, 0, 255)",
    ]
    check(cases, tensors, command)


def test_ties_in_weights_take_no_nodes():
    layer, scales = nn.Linear(200, 2), torch.tensor([0.3, 0.07])
    layer.weight.data = (torch.arange(-100, 100) + 0.5) * scales[:, None]
    zeros = torch.zeros(2, dtype=torch.int32)

    def rounded():
        return torch.fake_quantize_per_channel_affine(layer.weight, scales, zeros, 0, -128, 127)

    model = pt2.convert(torch.export.export(pt2.Function(rounded, layer), ()))
    assert pt2.kinds(model) == ["QuantizeLinear", "DequantizeLinear"]
    pt2.assert_agree(pt2.run(model), arrays(rounded()))


@COMMANDS
def test_ties_of_a_reflected_grid(command):
    steps = torch.arange(-40, 41) / 10
    grid = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1)[None]
    tensors = {"x": torch.arange(20.0).reshape(1, 1, 4, 5), "grid": grid}
    cases = [
        f"F.grid_sample({operands}, 'nearest', 'reflection', {corners})"
        for operands in ("x, grid", "x[None], torch.cat([grid, grid[..., :1]], -1)[None]")
        for corners in (False, True)
    ]
    check(cases, tensors, command)


def sequences(batch: int, queries: int, keys: int) -> dict[str, torch.Tensor]:
    return {"q": torch.randn(batch, 2, queries, 4), "k": torch.randn(batch, 2, keys, 4)}


@COMMANDS
def test_axes_of_size_0_and_1(command):
    cases = [
        "q.mean(2)",
        "q.mean()",
        "q.half().mean((0, 1))",
        "q.var(2, correction=0)",
        "F.adaptive_avg_pool2d(q, 1)",
        "F.group_norm(q.sum(2), 2)",
        "F.pad(q.sum(2), (3, -1), mode='circular')",
        "attend(q, k, k)",
        "attend(q, k, k, is_causal=True)",
        "attend(q, k, k, k[:, :1, None, :, 0] > 0)",
        "attend(q, k, k, k[:, :1, None, :, 0].relu().log())",
    ]
    batch = Dim("batch")
    axes = {"q": {0: batch, 2: Dim("queries")}, "k": {0: batch, 2: Dim("keys")}}
    model = convert(cases, sequences(3, 5, 6), command, axes=axes)
    for sizes in [(0, 5, 6), (3, 0, 6), (3, 5, 0), (1, 1, 1), (2, 7, 3)]:
        assert differing(model, cases, sequences(*sizes)) == [], sizes


@COMMANDS
def test_norms_over_an_empty_axis(command):
    cases = ["F.layer_norm(x, x.shape[1:])", "F.rms_norm(x, x.shape[1:])"]
    model = convert(cases, {"x": torch.randn(2, 5)}, command, axes={"x": {1: Dim.DYNAMIC}})
    for length in (0, 1, 7):
        assert differing(model, cases, {"x": torch.randn(2, length)}) == []


def test_instance_norm_of_an_empty_image():
    cases = ["F.instance_norm(x)"]
    model = convert(cases, {"x": torch.randn(2, 3, 5)}, axes={"x": {2: Dim("n", min=0)}})
    for length in (0, 7):
        assert differing(model, cases, {"x": torch.randn(2, 3, length)}) == []


@pytest.mark.parametrize("layer", ["lstm", "gru"])
def test_recurrent_layers_on_an_empty_batch(layer):
    gates, state = (4, "[h, h]") if layer == "lstm" else (3, "h")
    call = f"torch.{layer}(x, {state}, [w, w], False, 1, 0.0, False, False, True)"
    cases, w = [f"{call}[0]", f"{call}[1]"], torch.randn(gates * 4, 4)

    def inputs(rows):
        return {"x": torch.randn(rows, 5, 4), "h": torch.randn(1, rows, 4), "w": w}

    batch = Dim("batch")
    model = convert(cases, inputs(2), axes={"x": {0: batch}, "h": {1: batch}, "w": None})
    for rows in (0, 3):
        assert differing(model, cases, inputs(rows)) == []


@COMMANDS
def test_axes_that_the_data_empty(command):
    cases = [
        "x[keep].mean(0)",
        "attend(x[None], x[keep][None], x[keep][None])",
        "attend(x[keep][None], x[None], x[None])",
        "F.layer_norm(x[keep], (4,))",
    ]
    x, keep = torch.randn(5, 4), torch.arange(5) > 1
    model = convert(cases, {"x": x, "keep": keep}, command)
    for mask in (keep, keep & False):
        assert differing(model, cases, {"x": x, "keep": mask}) == []


PLAIN = {
    "x.sigmoid()": "Sigmoid",
    "x.sigmoid() > 0.5": "Sigmoid Greater",
    "x / (1 + x.sigmoid())": "Sigmoid Add Div",
    "(F.silu(x) @ x.mT).softmax(-1).argmax(-1)": "Sigmoid Mul Transpose MatMul Softmax ArgMax",
    "(x * (x * x + 1e-6).rsqrt()).amax(1)": "Mul Add Sqrt Reciprocal Mul ReduceMax",
    "F.max_pool2d(F.elu(x), 2)": "Elu MaxPool",
    "F.conv2d(x, w).mean((2, 3))": "Conv ReduceMean",
    "(x > 0).sum(1)": "Greater Cast ReduceSum",
    "attend(x, x, x)": "Attention",
    "fake(F.conv2d(x, w), 0.3, 0, 0, 255)": "Conv QuantizeLinear DequantizeLinear",
    "fake(x, 0.25, 0, 0, 255)": "QuantizeLinear DequantizeLinear",
}


@pytest.mark.parametrize("case", PLAIN)
def test_ordinary_programs_keep_the_short_forms(case):
    # PyTorch exports a fake quantizer only at fixed sizes.
    axes = None if "fake" in case else {"x": {0: Dim.DYNAMIC, 2: Dim.DYNAMIC}}
    model = convert([case], {"x": torch.randn(2, 4, 8, 6)}, axes=axes)
    assert " ".join(pt2.kinds(model)) == PLAIN[case]


def test_group_norm_stays_spelled_out_and_its_old_rule_can_be_skipped():
    tensors = {"x": torch.randn(2, 4, 3, 3)}
    for flags in ([], ["--skip", "group-norm"]):
        model = convert(["F.group_norm(x, 2)"], tensors, "optimize", *flags)
        assert "InstanceNormalization" in pt2.kinds(model)
