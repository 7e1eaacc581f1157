"""Converts exported PyTorch programs, and holds the results against PyTorch's."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch.export import ExportedProgram

from . import tool

ARCHIVE = Path("model.pt2")
COMMANDS = {
    "convert": ("convert",),
    "opset17": ("convert", "--opset", "17"),
    "optimize": ("optimize",),
}


class Function(torch.nn.Module):
    """A function as a module, which holds `parts` so that they are exported as weights."""

    def __init__(self, function: Any, *parts: torch.nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleList(parts)

    def forward(self, *args: Any) -> Any:
        return self.function(*args)


def convert(program: ExportedProgram | Path, *command: str) -> onnx.ModelProto:
    """The valid ONNX model that the command, or else `convert`, makes of the program."""
    if isinstance(program, ExportedProgram):
        torch.export.save(program, ARCHIVE)
        program = ARCHIVE
    tool.run(*(command or ["convert"]), program, "-o", tool.RESULT)
    model = onnx.load(tool.RESULT)
    onnx.checker.check_model(model, full_check=True)
    return model


def refusal(program: ExportedProgram | Path) -> str:
    """The message with which `convert` refuses the program, having written nothing."""
    if isinstance(program, ExportedProgram):
        torch.export.save(program, ARCHIVE)
        program = ARCHIVE
    message = tool.run("convert", program, "-o", "refused.onnx", status=1).stderr
    assert not Path("refused.onnx").exists()
    return message


def run(model: onnx.ModelProto, *inputs: Any, **more: Any) -> list[np.ndarray]:
    """Runs the model in ONNX Runtime on tensors given in order or by name."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feeds = dict(zip([port.name for port in session.get_inputs()], inputs, strict=False)) | more
    return session.run(None, {name: np.asarray(value) for name, value in feeds.items()})


def agree(found: np.ndarray, wanted: np.ndarray, tolerance: float = 1e-4) -> bool:
    """Whether type and shape are equal, and the values too: exactly, unless they are floats."""
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        return False
    if wanted.dtype.kind != "f":
        return np.array_equal(found, wanted)
    tolerance = max(tolerance, 1e-2) if wanted.dtype == np.float16 else tolerance
    return np.allclose(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_agree(found: list[np.ndarray], wanted: list[np.ndarray]) -> None:
    for index, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        assert agree(ours, theirs), f"output {index} is\n{ours!r}\nand should be\n{theirs!r}"


def kinds(model: onnx.ModelProto) -> list[str]:
    return [node.op_type for node in model.graph.node]
