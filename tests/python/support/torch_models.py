"""Small PyTorch models with random weights, and how to export and run them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

torch.set_num_threads(1)

Inputs = dict[str, torch.Tensor]


@dataclass
class Subject:
    """A model, and a maker of its inputs for any batch size and sequence length."""

    module: nn.Module
    make_inputs: Callable[[int, int], Inputs]
    # Whether axis 1 of the inputs is a sequence, which may be dynamic too.
    sequence: bool = False

    def inputs(self, batch: int = 1, length: int = 8) -> Inputs:
        torch.manual_seed(batch * 100 + length)
        return self.make_inputs(batch, length)

    def export(self, *, dynamic: bool = False, decomposed: bool = False) -> ExportedProgram:
        """A static program takes `inputs()`. A dynamic one takes any batch and length."""
        inputs = self.inputs(2 if dynamic else 1)
        axes = dict.fromkeys((0, 1) if self.sequence else (0,), Dim.DYNAMIC)
        shapes = dict.fromkeys(inputs, axes) if dynamic else None
        program = torch.export.export(self.module, (), inputs, dynamic_shapes=shapes)
        return decompose(program) if decomposed else program

    def outputs(self, inputs: Inputs) -> list[np.ndarray]:
        """What PyTorch computes, in the order of the exported program's outputs."""
        with torch.no_grad():
            return arrays(self.module(**inputs))


def decompose(program: ExportedProgram) -> ExportedProgram:
    """The program in Core ATen operators."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return program.run_decompositions()


def arrays(tree: Any) -> list[np.ndarray]:
    """The leaves of a nest of results, with bf16 as f32 and complex numbers as pairs."""
    leaves = [torch.as_tensor(leaf) for leaf in pytree.tree_leaves(tree) if leaf is not None]
    leaves = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in leaves]
    return [(x.float() if x.dtype == torch.bfloat16 else x).detach().numpy() for x in leaves]


def randomized(module: nn.Module) -> nn.Module:
    """In eval mode, with no norm that is the identity and no parameter that is all zeros."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.is_floating_point() and (parameter == parameter.flatten()[0]).all():
                parameter.add_(torch.randn_like(parameter) * 0.05)
        for layer in module.modules():
            if getattr(layer, "running_mean", None) is not None:
                layer.running_mean.normal_(0, 0.1)
                layer.running_var.uniform_(0.6, 1.4)
    return module.eval()


def vision(module: nn.Module, size: int) -> Subject:
    """A model whose one input, `x`, is a batch of images."""
    return Subject(randomized(module), lambda batch, _: {"x": torch.randn(batch, 3, size, size)})


class Text(nn.Module):
    """A transformers model, from token ids and a mask to its first result."""

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__()
        self.model, self.options = model, options

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask, **self.options)[0]


def tokens(batch: int, length: int) -> Inputs:
    """The last sequence of the batch ends in two positions of padding."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, -2:] = 0
    return {"input_ids": torch.randint(3, 100, (batch, length)), "attention_mask": mask}


def text(model: nn.Module, **options: Any) -> Subject:
    """`options` are passed to every call of the model."""
    return Subject(randomized(Text(model, **options)), tokens, sequence=True)


TRANSFORMER: dict[str, Any] = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
}


def resnet() -> Subject:
    from torchvision.models.resnet import BasicBlock, ResNet

    return vision(ResNet(BasicBlock, [1, 1, 1, 1], num_classes=10), 64)


def mobilenet() -> Subject:
    from torchvision.models import MobileNetV2

    blocks = [[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 2, 2]]
    return vision(MobileNetV2(num_classes=10, inverted_residual_setting=blocks), 32)


def vit() -> Subject:
    from torchvision.models import VisionTransformer

    sizes = {"num_layers": 2, "num_heads": 4, "hidden_dim": 32, "mlp_dim": 64, "num_classes": 10}
    return vision(VisionTransformer(image_size=32, patch_size=8, **sizes), 32)


def bert() -> Subject:
    from transformers import BertConfig, BertModel

    return text(BertModel(BertConfig(**TRANSFORMER)))


def llama() -> Subject:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(**TRANSFORMER, num_key_value_heads=2, tie_word_embeddings=True)
    return text(LlamaForCausalLM(config), use_cache=False)


SMALL = {builder.__name__: builder for builder in (resnet, mobilenet, vit, bert, llama)}


def small(name: str) -> Subject:
    """One of `SMALL`, with the same weights every time."""
    torch.manual_seed(0)
    return SMALL[name]()
