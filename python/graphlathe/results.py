"""What the functions give back."""

from __future__ import annotations

import functools
import json
import os
from typing import TYPE_CHECKING, Any

from . import _native as native_module

if TYPE_CHECKING:
    import onnx


class Report(dict[str, Any]):
    """The command's `--json` report as a dict. `str()` gives its text."""

    def __init__(self, reported: tuple[str, str]) -> None:
        super().__init__(json.loads(reported[0]))
        self._text = reported[1]

    def __str__(self) -> str:
        return self._text.rstrip()


class Validation(Report):
    """How far one model's outputs are from another's. It is true if all are near enough."""

    def __init__(self, passed: bool, reported: tuple[str, str]) -> None:
        super().__init__(reported)
        self.passed = passed

    def __bool__(self) -> bool:
        return self.passed


class Result:
    """A compiled model. It can be given to any function that takes a model.

    Its weights are views of the input's files, which must not be changed in place meanwhile.
    """

    def __init__(self, native: native_module.Model, report: Report) -> None:
        self._compiled = native
        self.report = report

    @property
    def _native(self) -> native_module.Model:
        # Once `model` has been handed out, it may have been edited.
        edited = vars(self).get("model")
        if edited is None:
            return self._compiled
        return self._compiled.edited(edited.SerializeToString())

    @functools.cached_property
    def model(self) -> onnx.ModelProto:
        """The model as an `onnx` message, if it is under 2 GiB. Edits to it are saved too."""
        import onnx

        return onnx.ModelProto.FromString(self.to_bytes())

    def to_bytes(self) -> bytes:
        """The model as ONNX, which `onnxruntime.InferenceSession` takes. It must be under 2 GiB."""
        return self._native.to_bytes()

    def save(self, path: str | os.PathLike[str], *, external_data: bool = False) -> Report:
        """Write the model, whole or not at all. The extension chooses the format."""
        return Report(self._native.save(path, external_data))

    def __str__(self) -> str:
        return str(self.report)
