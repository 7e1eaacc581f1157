"""Whole PyTorch models, from .pt2 to ONNX Runtime."""

import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from support import pt2, rounding, torch_models
from support.torch_models import arrays, decompose

small = functools.cache(torch_models.small)

FUSED = {
    "resnet": {"Conv", "BatchNormalization", "MaxPool", "GlobalAveragePool", "Gemm"},
    "mobilenet": {"Conv", "BatchNormalization", "Clip"},
    "vit": {"Attention", "LayerNormalization", "Gelu"},
    "bert": {"Attention", "LayerNormalization", "Gelu"},
    "llama": {"Attention"},
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", torch_models.SMALL)
def test_models_match_as_exported_and_decomposed(name, dynamic):
    subject = small(name)
    exported = subject.export(dynamic=dynamic)
    assert FUSED[name] <= set(pt2.kinds(pt2.convert(exported)))
    for program in (exported, decompose(exported)):
        torch.export.save(program, pt2.ARCHIVE)
        for command in pt2.COMMANDS.values():
            model = pt2.convert(pt2.ARCHIVE, *command)
            for sizes in [(3, 13), (1, 5)] if dynamic else [(1, 8)]:
                inputs = subject.inputs(*sizes)
                pt2.assert_agree(pt2.run(model, **inputs), subject.outputs(inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["resnet", "llama"])
def test_half_models_stay_half(name, dtype):
    subject = torch_models.small(name)
    inner = subject.module.to(dtype)
    inputs = list(subject.inputs().values())

    def in_and_out(*tensors):
        return inner(*[x.to(dtype) if x.is_floating_point() else x for x in tensors]).float()

    module = pt2.Function(in_and_out, inner)
    model = pt2.convert(torch.export.export(module, (*inputs,)))
    largest = max(model.graph.initializer, key=lambda weight: len(weight.raw_data))
    assert largest.data_type == {torch.float16: 10, torch.bfloat16: 16}[dtype]
    # ONNX Runtime's CPU provider has next to no kernels for bf16.
    (found,) = pt2.run(model if dtype == torch.float16 else rounding.emulate(model), *inputs)
    (wanted,) = arrays(module(*inputs))
    assert np.abs(found - wanted).max() < 8 * torch.finfo(dtype).eps * np.abs(wanted).max()


def test_recurrent_and_transformer_layers():
    layers = [
        nn.LSTM(6, 5, num_layers=2, bidirectional=True, batch_first=True),
        nn.GRU(6, 5, num_layers=2, bias=False),
        nn.GRU(6, 5, bidirectional=True),
        nn.RNN(6, 5, nonlinearity="relu", bidirectional=True),
        nn.RNN(6, 5),
        nn.TransformerEncoderLayer(6, 2, 8, batch_first=True),
    ]
    cells = [nn.LSTMCell(6, 5), nn.GRUCell(6, 5), nn.RNNCell(6, 5)]

    def forward(x):
        steps = [cell(x[:, 1], cell(x[:, 0])) for cell in cells]
        return [layer(x) for layer in layers], steps

    module, x = pt2.Function(forward, *layers, *cells).eval(), torch.randn(3, 4, 6)
    program = torch.export.export(module, (x,))
    assert {"LSTM", "GRU", "RNN"} <= set(pt2.kinds(pt2.convert(program)))
    for form in (program, decompose(program)):
        for command in pt2.COMMANDS.values():
            pt2.assert_agree(pt2.run(pt2.convert(form, *command), x), arrays(module(x)))


def test_quantization_aware_modules_become_pairs_of_nodes():
    from torch.ao.quantization import FakeQuantize, FusedMovingAvgObsFakeQuantize, disable_observer

    module = nn.Sequential(FakeQuantize(), nn.Linear(6, 4), FusedMovingAvgObsFakeQuantize())
    x = torch.randn(5, 6)
    module(x)
    message = pt2.refusal(torch.export.export(module[2], (x,)))
    assert "disable_observer" in message
    fused = module[2].apply(disable_observer)
    model = pt2.convert(torch.export.export(fused, (x,)))
    assert pt2.kinds(model)[-2:] == ["QuantizeLinear", "DequantizeLinear"]
    pt2.assert_agree(pt2.run(model, x), arrays(fused(x)))


def test_detection_operators():
    from torchvision import ops

    def detect(x, boxes, scores):
        kept = ops.nms(boxes, scores, 0.3)
        weight, offsets = x[0, 0, :4, :6].reshape(3, 2, 2, 2), x[:, :1, :4, :5].repeat(1, 8, 1, 1)
        bent = [
            ops.deform_conv2d(x, offsets, weight, None, 2, (0, 1), mask=m)
            for m in (None, offsets[:, :4])
        ]
        return (
            kept,
            bent,
            [ops.roi_align(x, [boxes[kept]], (2, 3), 0.5, aligned=a) for a in (False, True)],
        )

    corners = torch.rand(12, 2) * 8
    inputs = torch.randn(1, 2, 9, 9), torch.cat([corners, corners + 5], 1), torch.rand(12)
    model = pt2.convert(torch.export.export(pt2.Function(detect), inputs))
    pt2.assert_agree(pt2.run(model, *inputs), arrays(detect(*inputs)))


def test_random_operators_get_an_opset_that_runs_them():
    def draw(x):
        attended = nn.functional.scaled_dot_product_attention(x, x, x)
        noise = torch.randn(x.shape[0], 2000), torch.rand(4000), torch.randint(2, 5, (999,))
        return nn.functional.rms_norm(attended, (4,)), *noise, torch.randperm(9)

    x = torch.randn(2, 2, 3, 4)
    program = torch.export.export(pt2.Function(draw), (x,), dynamic_shapes=(({0: Dim.DYNAMIC},),))
    exact, normal, uniform, whole, order = pt2.run(pt2.convert(program), x)
    assert pt2.agree(exact, draw(x)[0].numpy())
    assert np.allclose([normal.mean(), normal.std(), uniform.mean()], [0, 1, 0.5], atol=0.15)
    assert set(whole) == {2, 3, 4} and sorted(order) == list(range(9))
