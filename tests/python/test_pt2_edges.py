"""Where PyTorch and the ONNX operator of the same name part ways."""

import itertools
import math

import pytest
import torch
from torch.export import Dim
from torch.nn.functional import interpolate

from support import pt2
from support.torch_models import arrays

X = torch.linspace(0, 90, 252).sin().reshape(2, 3, 6, 7) * 2
TENSORS = {
    "x": X,
    "half": X.half(),
    "u8": torch.tensor([0, 3, 200, 255], dtype=torch.uint8),
    "i8": torch.tensor([-128, -7, 5, 127], dtype=torch.int8),
    "i64": torch.tensor([2**62 + 1, 3, -(2**63), -5]),
    "odd": torch.tensor([1, -math.inf, math.nan, -2.5, 0, math.inf, -0.0, 1e30]),
}
NAMES = {"torch": torch, "F": torch.nn.functional, "far": torch.tensor([300] * 4)}
CASES = [
    "i8 // 3",
    "i64 // 3",
    "i64 // -7",
    "odd[:-1, None] // odd[:-1]",
    "odd[:-1, None] % odd[:-1]",
    "i64 >> 63",
    "i64 >> 64",
    "i64 << 63",
    "i64 << 64",
    "i64 >> torch.tensor([63, 1, 70, -1])",
    "i8 << torch.tensor([0, 1, 7, 8], dtype=torch.int8)",
    "i8.clone().remainder_(far)",
    "i8.clone().floor_divide_(far)",
    "i8.clone().clamp_(-far, far)",
    "u8.clamp(-1, 100)",
    "F.hardtanh(i64, -3, 2**60 + 1)",
    "half * 1e-3 * torch.tensor(1e5)",
    "torch.atan2(odd[:, None], odd)",
    "torch.hypot(odd[:, None], odd)",
    "torch.hypot(half * 300, half * 300)",
    "torch.xlogy(odd[:, None], odd)",
    "odd.norm(0)",
    "torch.linspace(-3.7, 9.7, 7, dtype=torch.long)",
    "torch.einsum('aB', x[0, 0])",
    "torch.einsum('aj,Bj', x[0, 0], x[0, 1, :4])",
    "torch.einsum('...ij->ji', x)",
    "torch.einsum('...ij,k...j->...ik', x, x[0].transpose(0, 1))",
    "torch.einsum('...i,...i', x, x[0, 0, 0])",
    "[y := x[:, :1].clone(), y.to(memory_format=torch.channels_last).add_(1)][0]",
    "[y := x.clone(), y.to(memory_format=torch.contiguous_format).add_(1)][0]",
    "F.pad(x, (-7, 2, 0, 0), mode='replicate')",
    "F.affine_grid(x[:, 0, :2, :3], (2, 1, 1, 4), align_corners=True)",
    "F.affine_grid(x[:, 0, :3, :4], (2, 1, 2, 3, 1), align_corners=True)",
]


def program(function, *example, **options):
    return torch.export.export(pt2.Function(function), example, **options)


def differing(model, function, labels, *inputs):
    results = zip(labels, pt2.run(model, *inputs), arrays(function(*inputs)), strict=True)
    return [label for label, ours, theirs in results if not pt2.agree(ours, theirs)]


@pytest.mark.filterwarnings("ignore:.*affine_grid behavior")
@pytest.mark.parametrize("command", ["convert", "optimize"])
def test_edge_values(command):
    def evaluate(*tensors):
        return [eval(case, NAMES | dict(zip(TENSORS, tensors, strict=True))) for case in CASES]

    model = pt2.convert(program(evaluate, *TENSORS.values()), command)
    assert differing(model, evaluate, CASES, *TENSORS.values()) == []


MODES = [
    {"mode": "nearest-exact"},
    *({"mode": m, "antialias": a} for m in ("bilinear", "bicubic") for a in (False, True)),
]
FACTORS = [1.1, 1.25, (1.0, 1.1), (1.1, 1.5), (0.7, 1.05), 2.1]


@pytest.mark.parametrize("dynamic", [False, True])
def test_scale_factor_that_hardly_changes_the_size(dynamic):
    choices = list(itertools.product(MODES, FACTORS))

    def resize(x):
        return [interpolate(x, scale_factor=factor, **mode) for mode, factor in choices]

    open_axes = (({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},),) if dynamic else None
    example = torch.linspace(0, 900, 1800).sin().reshape(2, 3, 12, 25) if dynamic else X
    model = pt2.convert(program(resize, example, dynamic_shapes=open_axes), "optimize")
    for x in [X, X[..., :3, :3], example, example[..., :4, :]] if dynamic else [X]:
        assert differing(model, resize, choices, x) == []


REFUSED = {
    "pass size instead": lambda x: interpolate(x, scale_factor=2.1),
    "own kernels disagree": lambda x: interpolate(x, scale_factor=(1.0, 1.1)),
    "fractional start or step": lambda x: torch.arange(0.5, 5.5, 1.5, dtype=torch.int32),
    "eps is above 0.5": lambda x: x.logit(0.6),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_has_no_one_meaning_is_refused(cause):
    assert cause in pt2.refusal(program(REFUSED[cause], X))
