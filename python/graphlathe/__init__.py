"""Clean, convert and check neural-network graphs.

    result = graphlathe.optimize("model.onnx", "out.onnx", precision="fp16", calibration=feeds)
    print(result)

A model is a path, bytes, an `onnx.ModelProto` or an earlier result.
"""

from . import autocast, torch
from ._native import VERSION as __version__
from .compiling import Options, convert, optimize, transform
from .errors import (
    DataError,
    FileError,
    GraphlatheError,
    InternalError,
    MissingFileError,
    ModelError,
    OptionError,
    RefusedError,
    RunError,
    ToleranceError,
)
from .inspecting import check, diff, side_by_side, stats, summary, validate
from .results import Report, Result, Validation
from .runtime import Runtime

__all__ = [
    "DataError",
    "FileError",
    "GraphlatheError",
    "InternalError",
    "MissingFileError",
    "ModelError",
    "OptionError",
    "Options",
    "RefusedError",
    "Report",
    "Result",
    "RunError",
    "Runtime",
    "ToleranceError",
    "Validation",
    "__version__",
    "autocast",
    "check",
    "convert",
    "diff",
    "optimize",
    "side_by_side",
    "stats",
    "summary",
    "torch",
    "transform",
    "validate",
]
