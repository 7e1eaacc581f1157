"""Exports PyTorch architectures, and holds what graphlathe makes of them against PyTorch.

    python benchmarks/pt2_models.py export FOLDER [NAME...]
    python benchmarks/pt2_models.py check FOLDER [NAME...]

`export` writes NAME.FORM.pt2 for each form, and NAME.FORM.npz with inputs by name and PyTorch's
results as `output_0` and so on. A dynamic form's inputs have other sizes than it was exported with.
`check` needs no PyTorch. It runs `convert`, `convert --opset 17` and `optimize` on each file, and
prints the largest error of each result in ONNX Runtime, relative to the output's peak if that
is above 1.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/python"))

from support import tool

if TYPE_CHECKING:
    from support.torch_models import Subject

TOLERANCE = 1e-4
COMMANDS = (("convert",), ("convert", "--opset", "17"), ("optimize",))


def torchvision_model(name: str, size: int = 64, **options: Any) -> "Subject":
    from torchvision.models import get_model

    from support.torch_models import vision

    return vision(get_model(name, **options), size)


def timm_model(name: str, size: int = 64, **options: Any) -> "Subject":
    import timm

    from support.torch_models import vision

    return vision(timm.create_model(name, **options), size)


def text_model(kind: str, *, decoder: bool = False, **options: Any) -> "Subject":
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

    from support.torch_models import TRANSFORMER, text

    config = AutoConfig.for_model(kind, **{**TRANSFORMER, "pad_token_id": 0, **options})
    if decoder:
        return text(AutoModelForCausalLM.from_config(config), use_cache=False)
    return text(AutoModel.from_config(config))


def t5_encoder() -> "Subject":
    from transformers import T5Config, T5EncoderModel

    from support.torch_models import text

    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    return text(T5EncoderModel(T5Config(vocab_size=128, **sizes)))


def fnet() -> "Subject":
    subject = text_model("fnet")
    subject.module.forward = lambda input_ids, attention_mask: subject.module.model(input_ids)[0]
    return subject


def signal_model(kind: str, shape: tuple[int, ...], part: str = "", **options: Any) -> "Subject":
    """A transformers model, or one part of it, that takes one float tensor."""
    import torch
    from transformers import AutoConfig, AutoModel

    from support.torch_models import TRANSFORMER, Subject, randomized

    class First(torch.nn.Module):
        def __init__(self, model: torch.nn.Module) -> None:
            super().__init__()
            self.model = model

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.model(x)[0]

    model = AutoModel.from_config(AutoConfig.for_model(kind, **{**TRANSFORMER, **options}))
    module = randomized(First(model.get_submodule(part)))
    return Subject(module, lambda batch, _: {"x": torch.randn(batch, *shape)})


decoder = partial(text_model, decoder=True)
grouped = partial(decoder, num_key_value_heads=2)

# Exported static and dynamic, each as it is and decomposed.
MAIN: dict[str, Callable[[], "Subject"]] = {
    "resnet18": partial(torchvision_model, "resnet18", 224),
    "mobilenet_v2": partial(torchvision_model, "mobilenet_v2", 224),
    "vit": partial(timm_model, "vit_tiny_patch16_224", 224, depth=4),
    "bert": partial(text_model, "bert", hidden_size=128, intermediate_size=512),
    "llama": partial(grouped, "llama", hidden_size=128, intermediate_size=384),
}
# Exported static, and dynamic and decomposed.
OTHERS: dict[str, Callable[[], "Subject"]] = {
    "squeezenet": partial(torchvision_model, "squeezenet1_1"),
    "shufflenet": partial(torchvision_model, "shufflenet_v2_x0_5"),
    "deeplab": partial(torchvision_model, "deeplabv3_mobilenet_v3_large", weights_backbone=None),
    "convnext": partial(timm_model, "convnextv2_atto", depths=(1, 1, 1, 1)),
    "efficientnet": partial(timm_model, "test_efficientnet_gn", pad_type="same"),
    "nfnet": partial(timm_model, "test_nfnet"),
    "swin": partial(timm_model, "swin_tiny_patch4_window7_224", 112, img_size=112, embed_dim=24,
                    depths=(2, 2), num_heads=(2, 4)),
    "mixer": partial(timm_model, "mixer_s32_224", img_size=64),
    "poolformer": partial(timm_model, "poolformer_s12"),
    "gpt2": partial(decoder, "gpt2", attn_implementation="eager"),
    "qwen3": partial(grouped, "qwen3", head_dim=8),
    "gemma2": partial(grouped, "gemma2", head_dim=8, sliding_window=4),
    "bloom": partial(decoder, "bloom"),
    "gptj": partial(decoder, "gptj", rotary_dim=4),
    "roberta": partial(text_model, "roberta"),
    "deberta": partial(text_model, "deberta-v2", relative_attention=True, position_buckets=8,
                       pos_att_type=["p2c", "c2p"]),
    "modernbert": partial(text_model, "modernbert", local_attention=4),
    "t5": t5_encoder,
    "whisper": partial(signal_model, "whisper", (80, 40), "encoder", max_source_positions=20,
                       decoder_layers=0, pad_token_id=0),
    "wav2vec2": partial(signal_model, "wav2vec2", (2000,), conv_dim=(16,) * 7),
    "maxvit": partial(timm_model, "maxvit_pico_rw_256", img_size=64, depths=(1, 1, 1, 1)),
    "mobilevit": partial(timm_model, "mobilevit_xxs"),
    "eva02": partial(timm_model, "eva02_tiny_patch14_224", 56, img_size=56, depth=2),
    "halonet": partial(timm_model, "halonet26t", 256),
    "sequencer": partial(timm_model, "sequencer2d_s", 56, layers=(1, 1, 1, 1)),
    "swin_v2": partial(torchvision_model, "swin_v2_t"),
    "mixtral": partial(grouped, "mixtral", num_local_experts=4),
    "mamba": lambda: replace(decoder("mamba", state_size=4), sequence=False),
    "llama4": partial(grouped, "llama4_text", head_dim=8, num_local_experts=2,
                      intermediate_size_mlp=64),
    "bart": partial(text_model, "bart", decoder_layers=1, encoder_ffn_dim=64, decoder_ffn_dim=64,
                    decoder_attention_heads=4, use_cache=False),
    "convbert": partial(text_model, "convbert", embedding_size=32),
    "fnet": fnet,
    "dinov2": partial(signal_model, "dinov2", (3, 42, 42), image_size=56),
    "segformer": partial(signal_model, "segformer", (3, 64, 64), num_attention_heads=[1, 2, 5, 8]),
}  # fmt: skip


def export(folder: Path, names: list[str]) -> None:
    import torch

    from support.torch_models import decompose

    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        torch.manual_seed(0)
        subject = {**MAIN, **OTHERS}[name]()
        others = subject.inputs(3, 13 if subject.sequence else 8)
        for sizes, inputs in (("static", subject.inputs()), ("dynamic", others)):
            exported = subject.export(dynamic=sizes == "dynamic")
            forms = {}
            if name in MAIN or sizes == "static":
                forms[sizes] = exported
            if name in MAIN or sizes == "dynamic":
                forms[f"{sizes}-core"] = decompose(exported)
            data: dict[str, Any] = {key: value.numpy() for key, value in inputs.items()}
            data |= {f"output_{i}": value for i, value in enumerate(subject.outputs(inputs))}
            for form, program in forms.items():
                torch.export.save(program, folder / f"{name}.{form}.pt2")
                np.savez(folder / f"{name}.{form}.npz", **data)
        print(name, flush=True)


def error_after(command: tuple[str, ...], archive: Path) -> float:
    import onnxruntime

    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch) / "model.onnx"
        tool.run(*command, archive, "-o", result)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        session = onnxruntime.InferenceSession(result, options)
    data = np.load(archive.with_suffix(".npz"))
    found = session.run(None, {port.name: data[port.name] for port in session.get_inputs()})
    wanted = [data[name] for name in data if name.startswith("output_")]
    if [x.shape for x in found] != [x.shape for x in wanted]:
        return np.inf
    pairs = zip(found, wanted, strict=True)
    return float(np.max([np.abs(x - y).max() / max(1, np.abs(y).max()) for x, y in pairs]))


def check(folder: Path, names: list[str]) -> bool:
    passed = True
    for archive in (path for name in names for path in sorted(folder.glob(f"{name}.*.pt2"))):
        cells = []
        for command in COMMANDS:
            try:
                error = error_after(command, archive)
                cells.append(f"{error:.1e}")
            except Exception as failure:
                error = np.inf
                cells.append(str(failure).strip())
            passed &= error <= TOLERANCE
        print(f"{archive.stem:28}", *cells, sep="  ", flush=True)
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("export", "check"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=[*MAIN, *OTHERS])
    arguments = parser.parse_args()
    if arguments.job == "export":
        export(arguments.folder, arguments.names)
    else:
        sys.exit(0 if check(arguments.folder, arguments.names) else 1)
