#!/usr/bin/env python3
"""Try the fusion rules on architectures that they were not written against.

    unseen.py export OUT [NAME ...]
    unseen.py report OUT BINARY [NAME ...]

export  writes OUT/<architecture>-<exporter>-<attention>/{model.onnx, calibration.npz, inputs.npz}
        from small configurations with seeded random weights. Nothing is downloaded, and models
        already in OUT are left alone. inputs.npz has other sizes, and a row padded on the left.
report  runs `BINARY optimize --opset 23` on each, and prints what fused and the worst relative L2
        error of an output, in ONNX Runtime, on inputs.npz.

NAME is the start of a folder's name.
"""

import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

Feeds = dict[str, np.ndarray]
LAYERS, WIDTH, HEADS, WORDS = 2, 32, 4, 96
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "max_position_embeddings": 64,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
FUSED = {
    "LayerNormalization": "LN",
    "RMSNormalization": "RMS",
    "GroupNormalization": "GN",
    "RotaryEmbedding": "Rotary",
    "Gelu": "Gelu",
    "HardSwish": "HardSwish",
}


@dataclass
class Subject:
    module: Any
    call: Callable[..., tuple[Any, ...]]
    feeds: Callable[[int], Feeds]  # from 0 for calibration, 1 for judging


def tokens(which: int, past: int = 0) -> Feeds:
    batch, length = ((2, 7), (3, 11))[which]
    mask = np.ones((batch, past + length), np.int64)
    mask[0, -2:] = 0
    if which:
        mask[1, : past + 3] = 0
    words = np.random.default_rng(which).integers(3, WORDS, (batch, length))
    return {"input_ids": words, "attention_mask": mask}


def normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def images(which: int) -> Feeds:
    return {"pixels": normal(which, 2 + which, 3, 32, 32)}


def configured(kind: str, attention: str, **options: Any) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **options})
    return transformers.AutoModel.from_config(config, attn_implementation=attention)


def text(kind: str, attention: str, **options: Any) -> Subject:
    module = configured(kind, attention, use_cache=False, **options)
    return Subject(module, lambda m, **inputs: (m(**inputs).last_hidden_state,), tokens)


def bart(attention: str) -> Subject:
    """With its decoder, so with cross attention."""

    def feeds(which: int) -> Feeds:
        return {**tokens(which), "decoder_input_ids": tokens(which)["input_ids"][:, 2:].copy()}

    subject = text(
        "bart",
        attention,
        decoder_layers=LAYERS,
        decoder_attention_heads=HEADS,
        encoder_ffn_dim=2 * WIDTH,
        decoder_ffn_dim=2 * WIDTH,
    )
    return Subject(subject.module, subject.call, feeds)


def qwen2(attention: str) -> Subject:
    """Grouped queries, and a key-value cache as inputs and outputs."""
    from transformers import DynamicCache

    def feeds(which: int) -> Feeds:
        past = 3 + 2 * which
        names = [f"past_{part}_{i}" for i in range(LAYERS) for part in ("key", "value")]
        shape = (2 + which, 2, past, WIDTH // HEADS)
        return tokens(which, past) | {name: normal(i, *shape) for i, name in enumerate(names)}

    def call(module: Any, input_ids: Any, attention_mask: Any, **past: Any) -> tuple[Any, ...]:
        cache = DynamicCache()
        for i in range(LAYERS):
            cache.update(past[f"past_key_{i}"], past[f"past_value_{i}"], i)
        result = module(input_ids, attention_mask, past_key_values=cache, use_cache=True)
        present = [part for layer in cache.layers for part in (layer.keys, layer.values)]
        return result.last_hidden_state, *present

    return Subject(configured("qwen2", attention, num_key_value_heads=2), call, feeds)


def vision(name: str, attention: str, **options: Any) -> Subject:
    import timm

    module = timm.create_model(name, num_classes=10, **options)
    for part in module.modules():
        if hasattr(part, "fused_attn"):
            part.fused_attn = attention == "sdpa"
    return Subject(module, lambda m, pixels: (m(pixels),), images)


def torch_encoder(_attention: str) -> Subject:
    from torch import backends, nn

    def feeds(which: int) -> Feeds:
        # Only the batch is dynamic: TorchScript writes the length into this module's Reshapes.
        padding = tokens(which)["attention_mask"][:, :7] == 0
        return {"states": normal(which, *padding.shape, WIDTH), "padding": padding}

    backends.mha.set_fastpath_enabled(False)  # the exporters do not know its kernel
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, activation="gelu", batch_first=True)
    module = nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)
    return Subject(
        module, lambda m, states, padding: (m(states, src_key_padding_mask=padding),), feeds
    )


def unet(_attention: str) -> Subject:
    """GroupNorm, and one head of attention over the pixels in the middle."""
    import torch
    from torch import nn

    def block(convolution: Any) -> Any:
        return nn.Sequential(convolution, nn.GroupNorm(4, 16), nn.SiLU())

    def call(parts: Any, pixels: Any) -> tuple[Any, ...]:
        first, down, project, up, last = parts
        skip = first(pixels)
        low = down(skip)
        query, key, value = project(low).flatten(2).chunk(3, dim=1)
        weights = (query.transpose(1, 2) @ key / 4).softmax(-1)
        low = low + (value @ weights.transpose(1, 2)).reshape(low.shape)
        return (last(torch.cat([up(low), skip], 1)),)

    parts = [
        block(nn.Conv2d(3, 16, 3, padding=1)),
        block(nn.Conv2d(16, 16, 3, stride=2, padding=1)),
        nn.Conv2d(16, 48, 1),
        block(nn.ConvTranspose2d(16, 16, 2, stride=2)),
        nn.Conv2d(32, 3, 1),
    ]
    return Subject(nn.ModuleList(parts), call, images)


BOTH = ("eager", "sdpa")
ARCHITECTURES: dict[str, tuple[Callable[[str], Subject], tuple[str, ...]]] = {
    "distilbert": (partial(text, "distilbert", hidden_dim=2 * WIDTH), BOTH),
    "clip": (partial(text, "clip_text_model"), BOTH),
    "bart": (bart, BOTH),
    "qwen2": (qwen2, BOTH),
    "neox": (partial(text, "gpt_neox", rotary_pct=0.5), BOTH),
    "gemma2": (
        partial(
            text,
            "gemma2",
            num_key_value_heads=2,
            head_dim=8,
            sliding_window=4,
            query_pre_attn_scalar=8,
            attn_logit_softcapping=2.0,
        ),
        ("eager",),
    ),
    "bloom": (partial(text, "bloom"), ("eager",)),
    "timmvit": (
        partial(
            vision,
            "vit_tiny_patch16_224",
            img_size=32,
            patch_size=8,
            embed_dim=WIDTH,
            depth=LAYERS,
            num_heads=HEADS,
        ),
        BOTH,
    ),
    "swin": (
        partial(
            vision,
            "swin_tiny_patch4_window7_224",
            img_size=32,
            window_size=4,
            embed_dim=WIDTH,
            depths=(LAYERS,),
            num_heads=(HEADS,),
        ),
        BOTH,
    ),
    "torchencoder": (torch_encoder, ("sdpa",)),
    "mobilenetv3": (partial(vision, "mobilenetv3_small_050"), ("none",)),
    "unet": (unet, ("eager",)),
}


def randomize(module: Any) -> None:
    """Fresh models have zero biases, unit scales and near-uniform attention, which hide faults."""
    import torch

    for parameter in module.parameters():
        if parameter.ndim == 1:
            parameter.add_(0.1 * torch.randn_like(parameter))
        else:
            parameter.normal_(0, parameter[0].numel() ** -0.5)


def export(folder: Path, subject: Subject, *, dynamo: bool) -> None:
    """An axis is dynamic where the two feeds differ on it."""
    import torch

    feeds, others = subject.feeds(0), subject.feeds(1)

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = subject.module

        def forward(self, inputs: list[Any]) -> Any:
            return subject.call(self.model, **dict(zip(feeds, inputs, strict=True)))

    labels = {(2, 3): "batch", (7, 11): "sequence", (5, 9): "target", (3, 5): "past"}
    axes = {
        name: {
            axis: labels.get(sizes, "total")
            for axis, sizes in enumerate(zip(array.shape, others[name].shape, strict=True))
            if sizes[0] != sizes[1]
        }
        for name, array in feeds.items()
    }
    options: dict[str, Any] = (
        {"dynamic_shapes": (list(axes.values()),), "optimize": False, "opset_version": 18}
        if dynamo
        else {"dynamic_axes": axes, "opset_version": 14}
    )
    wrapper, inputs = Wrapper().eval(), [torch.from_numpy(array) for array in feeds.values()]
    folder.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        wrapper,
        (inputs,),
        str(folder / "model.onnx"),
        input_names=list(feeds),
        output_names=[f"output_{i}" for i in range(len(wrapper(inputs)))],
        dynamo=dynamo,
        external_data=False,
        verbose=False,
        **options,
    )
    for name, arrays in (("calibration", feeds), ("inputs", others)):
        np.savez(folder / name, allow_pickle=False, **arrays)


def variants(prefixes: list[str]) -> Iterator[tuple[str, Callable[[], Subject]]]:
    for exporter in ("script", "dynamo"):
        for architecture, (build, attentions) in ARCHITECTURES.items():
            for attention in attentions:
                name = f"{architecture}-{exporter}-{attention}"
                if name.startswith(tuple(prefixes) or ""):
                    yield name, partial(build, attention)


def export_all(out: Path, prefixes: list[str]) -> None:
    import torch

    warnings.simplefilter("ignore")
    for name, build in variants(prefixes):
        if (out / name / "inputs.npz").exists():
            continue
        torch.manual_seed(0)
        try:
            with torch.no_grad():
                subject = build()
                randomize(subject.module)
                export(out / name, subject, dynamo="-dynamo-" in name)
        except Exception as error:  # not every exporter takes every architecture
            print(f"{name}: not exported: {headline(error)}", flush=True)
        else:
            print(out / name, flush=True)


def headline(problem: object) -> str:
    return str(problem).strip().partition("\n")[0][:200]


def operators(path: Path) -> Counter[str]:
    return Counter(n.op_type for n in onnx.load(path).graph.node if n.op_type != "Constant")


def outputs(path: Path, feeds: Feeds) -> list[np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(path, options).run(None, feeds)


def distance(got: np.ndarray, expected: np.ndarray) -> float:
    if got.shape != expected.shape or not np.isfinite(got).all():
        return float("inf")
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def row(folder: Path, binary: str, result: Path) -> str:
    source = folder / "model.onnx"
    command = [binary, "optimize", str(source), "-o", str(result), "--opset", "23"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        return f"refused: {headline(done.stderr)}"
    before, after = operators(source), operators(result)
    fused = ", ".join(f"{after[op]} {label}" for op, label in FUSED.items() if after[op])
    counts = (before["Softmax"], after["Attention"], before.total(), after.total())
    feeds = dict(np.load(folder / "inputs.npz"))
    try:
        pairs = zip(outputs(result, feeds), outputs(source, feeds), strict=True)
        error = f"{max(distance(*pair) for pair in pairs):.1e}"
    except Exception as failure:  # ONNX Runtime's errors have no common base
        error = headline(failure)
    return "".join(f"{count:>10}" for count in counts) + f"  {fused:<28}{error}"


def report(out: Path, binary: str, prefixes: list[str]) -> None:
    titles = "".join(f"{title:>10}" for title in ("Softmax", "Attention", "nodes", "after"))
    print(f"{'model':<26}{titles}  {'other fused operators':<28}error")
    with tempfile.TemporaryDirectory() as scratch:
        for name in sorted(name for name, _ in variants(prefixes)):
            if (out / name / "inputs.npz").exists():
                print(f"{name:<26}{row(out / name, binary, Path(scratch) / 'result.onnx')}")


def main() -> None:
    match sys.argv[1:]:
        case ["export", out, *prefixes]:
            export_all(Path(out), prefixes)
        case ["report", out, binary, *prefixes]:
            report(Path(out), binary, prefixes)
        case _:
            sys.exit(f"{__doc__}\nArchitectures: {' '.join(ARCHITECTURES)}")


if __name__ == "__main__":
    main()
