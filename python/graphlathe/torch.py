"""Records what PyTorch computes, so that `graphlathe sbs` can hold a translation against it."""

from __future__ import annotations

import copy
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import FileError

if TYPE_CHECKING:
    from torch.export import ExportedProgram

__all__ = ["record"]

# Their graphs run once, and are inlined with their own name before each value's.
_REGIONS = ("wrap_with_set_grad_enabled", "wrap_with_autocast", "invoke_subgraph")


def record(
    program_or_path: ExportedProgram | str | os.PathLike[str],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    path: str | os.PathLike[str],
) -> None:
    """Run an exported program, and write its inputs and the result of each node to one .npz file.

    The arrays have the names that graphlathe gives those values when it reads the .pt2 file. Each
    is written as it is computed, before any in-place operator changes it. bf16 is written as f32,
    and a complex number as a pair.
    The arguments and the program's buffers are left as they were.

    A path is read with `torch.export.load`, which unpickles: give only one that you trust.
    """
    import numpy as np
    import torch

    program: Any = program_or_path
    if not isinstance(program, torch.export.ExportedProgram):
        if os.path.exists(path) and os.path.samefile(program, path):
            raise FileError(f"cannot write {os.fspath(path)}: that would overwrite the program")
        program = torch.export.load(program)
    inputs, names = _inputs(program, tuple(args), dict(kwargs or {}))
    target = Path(path)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        staged = Path(folder) / target.name
        with zipfile.ZipFile(staged, "w") as archive, torch.no_grad():

            def write(name: str, value: Any) -> None:
                if isinstance(value, torch.Tensor):
                    value = (
                        torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
                    )
                    numpy_lacks = value.is_floating_point() and value.dtype != torch.float16
                    value = value.float() if numpy_lacks and value.itemsize < 4 else value
                    value = value.numpy(force=True)
                elif not isinstance(value, int | float):
                    return
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, np.asarray(value, order="C"))

            for name, value in zip(names, inputs, strict=True):
                if name:
                    write(name, value)
            _run(program.graph_module, inputs, "", write)
        if target.exists():
            shutil.copymode(target, staged)
        staged.replace(target)


def _inputs(
    program: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], list[str]]:
    """The values of the graph's placeholders, and a name for each that is an input of the model."""
    import torch
    from torch.export.graph_signature import ConstantArgument, InputKind

    # This orders keywords as they were exported, and puts the weights before the arguments.
    values = list(program._graph_module_flat_inputs(args, kwargs))
    specs = program.graph_signature.input_specs
    copies: dict[int, Any] = {}
    for index, (spec, value) in enumerate(zip(specs, values, strict=True)):
        if spec.kind != InputKind.PARAMETER and isinstance(value, torch.Tensor):
            values[index] = copy.deepcopy(value.detach(), copies)
    given = [
        s.kind == InputKind.USER_INPUT and not isinstance(s.arg, ConstantArgument) for s in specs
    ]
    return values, [
        spec.arg.name if is_given else "" for spec, is_given in zip(specs, given, strict=True)
    ]


def _run(module: Any, inputs: Sequence[Any], prefix: str, write: Callable[[str, Any], None]) -> Any:
    import torch

    interpreter = torch.fx.Interpreter(module)
    interpreter.extra_traceback = False

    def run_node(node: Any) -> Any:
        value = torch.fx.Interpreter.run_node(interpreter, node)
        if node.op == "call_function":
            write(prefix + node.name, value)
        elif node.op == "get_attr" and all(_is_region(user) for user in node.users):
            inner = f"{prefix}{node.target}/"
            # A region that is called again has other values, which are not recorded.
            writers = iter([write])
            return lambda *operands: _run(value, operands, inner, next(writers, lambda *_: None))
        return value

    interpreter.run_node = run_node
    return interpreter.run(*inputs, enable_io_processing=False)


def _is_region(node: Any) -> bool:
    return getattr(node.target, "__name__", "") in _REGIONS
