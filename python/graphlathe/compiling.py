"""The functions that make a new model."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, Literal, TypedDict, Unpack

from . import _arguments, _child, _native
from ._arguments import (
    Data,
    Dims,
    Metric,
    ModelLike,
    Names,
    Path,
    Ranges,
    Shapes,
    Target,
    Tolerance,
)
from .errors import OptionError
from .results import Report, Result
from .runtime import Runtime
from .runtime import arguments as runtime_arguments

logger = logging.getLogger("graphlathe")
logger.addHandler(logging.NullHandler())


class Options(TypedDict, total=False):
    """The keywords that `optimize`, `convert` and `transform` share."""

    opset: int | None
    """The opset of the result."""
    target: Target | None
    """What the result is for."""
    input_shapes: Shapes | None
    """Fixes the shapes of inputs: `{"images": [1, 3, 224, 224]}`."""
    dims: Dims | None
    """Fixes, renames or limits named dimensions: `{"batch": 1, "sequence": (1, 4096)}`."""
    ranges: Ranges | None
    """States the values on which a change of precision must hold: `{"images": (0, 255)}`."""
    metric: Metric | None
    """Gives the error of an output from its name and two arrays, or None for the built-in one."""
    freeze_weights: bool
    """Makes constants of the weights that are also listed as inputs."""
    max_ir_version: int | None
    """The highest IR version of the result."""
    skip: Names
    """Passes and rules to leave out."""
    calibration: Data | None
    """Sample inputs: a path, a dict of arrays, one array, or many of those."""
    verify: bool
    """Run the result against the original even if the precision stays."""
    external_data: bool
    """Put the weights in a file beside `output` even if the model is under 2 GiB."""
    report: Path | None
    """Where to write an HTML page on the run."""
    runtime: Runtime | str | None
    """Where models are run."""
    progress: Callable[[str], object] | None
    """Called with each step, such as `"legalize"` or `"fit 40%"`. If it raises, the run stops."""


def optimize(
    model: ModelLike,
    output: Path | None = None,
    *,
    precision: Literal["fp16", "bf16", "int8", "int4", "fp8"] | None = None,
    tolerance: Tolerance | None = None,
    max_size: int | str | None = None,
    keep_fp32: Names = (),
    force_low: Names = (),
    low_io: bool | Names = False,
    custom_precision: Names = (),
    weight_max: float | None = None,
    activation_max: float | None = None,
    depth_max: int | None = None,
    save_plan: Path | None = None,
    plan: Path | None = None,
    **options: Unpack[Options],
) -> Result:
    """Clean and fuse a model, and with `precision` convert or quantize it and check the result.

    The keywords are the flags of `graphlathe optimize`. With `output` the result is also saved.
    `max_size` is a number of bytes, or a text such as `"30MB"`.
    """
    pairs = _arguments.keywords(
        precision=precision,
        tolerance=tolerance,
        max_size=max_size,
        keep_fp32=keep_fp32,
        force_low=force_low,
        low_io=".*" if low_io is True else low_io,
        custom_precision=custom_precision,
        weight_max=weight_max,
        activation_max=activation_max,
        depth_max=depth_max,
    )
    if not precision and (pairs or save_plan):
        raise OptionError("the options for a change of precision need `precision`")
    settled = [key for key in _native.settled_by_plans() if key in Options.__optional_keys__]
    if plan and (precision or any(options.get(key) for key in settled)):
        raise OptionError(f"a plan settles `precision` and {', '.join(settled)}")
    return run(model, output, options, optimize=pairs, plan=plan, save_plan=save_plan)


def convert(model: ModelLike, output: Path | None = None, **options: Unpack[Options]) -> Result:
    """Change the format, the opset or the input shapes; with no option, losslessly."""
    return run(model, output, options)


def transform(
    model: ModelLike, output: Path | None = None, *, passes: Names, **options: Unpack[Options]
) -> Result:
    """Run a pipeline, such as `"infer-shapes,fuse-layer-norm"`, or a list of passes."""
    return run(model, output, options, passes=",".join(_arguments.names(passes)))


def run(model: ModelLike, output: Path | None, options: Options, **task: Any) -> Result:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    rest: dict[str, Any] = dict(options)
    data, progress = _arguments.data(rest.pop("calibration", None)), rest.pop("progress", None)
    runtime = runtime_arguments(rest.pop("runtime", None))
    for key in ("dims", "ranges"):
        rest[key] = _arguments.intervals(rest.get(key))
    request = {
        **dict.fromkeys(("passes", "plan", "autocast", "optimize", "save_plan")),
        "kept_nodes": set(),
        "output": output,
        "external_data": rest.pop("external_data", False),
        "report": rest.pop("report", None),
        "metric": _arguments.metric(rest.pop("metric", None)),
        "settings": _arguments.keywords(**rest),
        **task,
    }

    def on_step(step: str) -> None:
        logger.debug("%s", step)
        if progress:
            progress(step)

    given = _arguments.model(model)
    native, reported = _child.call("compile", given, request, data, runtime, on_step=on_step)
    report = Report(reported)
    logger.info("%s", report)
    for note in (*report["notes"], *(report["output"] or {}).get("notes", ())):
        logger.warning("%s", note)
    return Result(native, report)
