#!/usr/bin/env python3
"""Export trained models that quantization was not tuned on: architectures.py OUT [NAME ...]

Writes OUT/<name>/{model.onnx, samples/, unseen/}, for holds.py. The data is that of data.py.
"""

import sys
import warnings
from pathlib import Path
from typing import Any

import data
import numpy as np

TEXT = {
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", "AutoModel"),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "t5-encoder": ("google-t5/t5-small", "T5EncoderModel"),
}
IMAGES = {"dinov2": "facebook/dinov2-small", "resnet18": "timm/resnet18.a1_in1k"}


def network(name: str) -> Any:
    import timm
    import transformers

    if name in TEXT:
        repo, kind = TEXT[name]
        return getattr(transformers, kind).from_pretrained(repo, attn_implementation="eager")
    if IMAGES[name].startswith("timm/"):
        return timm.create_model(f"hf_hub:{IMAGES[name]}", pretrained=True)
    return transformers.AutoModel.from_pretrained(IMAGES[name], attn_implementation="eager")


def export(name: str, folder: Path) -> None:
    import torch

    names = ["input_ids", "attention_mask"] if name in TEXT else ["pixel_values"]
    for split in data.BATCHES:
        (folder / split).mkdir(parents=True, exist_ok=True)
        batches = (
            data.text(TEXT[name][0], names, split) if name in TEXT else data.images(names[0], split)
        )
        for number, feeds in enumerate(batches):
            np.savez(folder / split / f"{number:02}.npz", allow_pickle=False, **feeds)

    class FirstOutput(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = network(name)

        def forward(self, x: Any, mask: Any = None) -> Any:
            y = self.model(x) if mask is None else self.model(x, attention_mask=mask)
            return y if torch.is_tensor(y) else y[0]

    axes = {0: "batch", 1: "sequence"} if name in TEXT else {0: "batch"}
    torch.onnx.export(
        FirstOutput().eval(),
        tuple(torch.from_numpy(feeds[key]) for key in names),
        folder / "model.onnx",
        input_names=names,
        output_names=["output"],
        dynamic_shapes=[axes] * len(names),
        verbose=False,
    )


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    for wanted in sys.argv[2:] or [*TEXT, *IMAGES]:
        export(wanted, Path(sys.argv[1], wanted))
