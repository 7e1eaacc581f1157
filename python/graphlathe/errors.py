"""What graphlathe raises. Each class is a `GraphlatheError`, and a built-in one where that fits."""

import json
from typing import Any


class GraphlatheError(Exception):
    """The base of all."""


class FileError(GraphlatheError, OSError):
    """A file cannot be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or a folder does not exist."""


class ModelError(GraphlatheError, ValueError):
    """The model is damaged or invalid."""


class DataError(GraphlatheError, ValueError):
    """The sample inputs do not fit the model."""


class OptionError(GraphlatheError, ValueError):
    """An option or a pipeline is wrong."""


class RefusedError(GraphlatheError):
    """What was asked for cannot be done with this model."""


class RunError(GraphlatheError, RuntimeError):
    """ONNX Runtime is not to be had, or fails on the model."""


class InternalError(GraphlatheError, RuntimeError):
    """graphlathe itself has a fault."""


class ToleranceError(GraphlatheError):
    """The result is too far from the original, so there is none."""

    def __str__(self) -> str:
        return str(self.args[0])

    @property
    def check(self) -> dict[str, Any]:
        """The error of each output, as `validate` reports it."""
        return dict(json.loads(self.args[1]))
