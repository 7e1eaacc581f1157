"""The interface of `modelopt.onnx.autocast`, so that a script changes only its import.

Unlike ModelOpt's, each result is run against the original, and a miss raises `ToleranceError`.
"""

from __future__ import annotations

import abc
import json
import logging
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from . import compiling
from ._arguments import Data, ModelLike, Path, Tolerance, texts
from .errors import OptionError
from .runtime import Runtime

if TYPE_CHECKING:
    import onnx

__all__ = ["NodeRuleBase", "configure_logging", "convert_to_f16", "convert_to_mixed_precision"]

_INFINITY = 1e300  # JSON has none, and as an f32 this is


class NodeRuleBase(abc.ABC):
    """A rule for keeping nodes in fp32. ModelOpt's own subclasses serve as well."""

    @abc.abstractmethod
    def _check_inner(self, node: onnx.NodeProto) -> bool:
        """Whether the node is to stay fp32."""

    def check(self, node: onnx.NodeProto) -> bool:
        """Whether the node is to stay fp32."""
        return bool(self._check_inner(node))


def convert_to_mixed_precision(
    onnx_path: ModelLike,
    low_precision_type: str = "fp16",
    nodes_to_exclude: list[str] | None = None,
    op_types_to_exclude: list[str] | None = None,
    nodes_to_include: list[str] | None = None,
    op_types_to_include: list[str] | None = None,
    data_max: float | None = 512,
    init_max: float | None = 65504,
    keep_io_types: bool = False,
    calibration_data: Data | None = None,
    custom_rule: NodeRuleBase | None = None,
    init_conversion_max_bytes: float | None = None,
    providers: list[str] | None = None,
    trt_plugins: list[str] | None = None,
    trt_plugins_precision: list[str] | None = None,
    max_depth_of_reduction: int | None = None,
    opset: int | None = None,
    use_standalone_type_inference: bool = False,
    calibrate_per_node: bool = False,
    *,
    tolerance: Tolerance | None = None,
) -> onnx.ModelProto:
    """Convert a model to fp16 or bf16, keeping in fp32 what the data and the rules call for.

    `custom_rule` sees each node of the original. A fused node stays fp32 if any of its parts would.
    The first of `providers` that can be used is used, or else the CPU. `tolerance` is that of
    `optimize`. `use_standalone_type_inference` and `calibrate_per_node` have no effect.
    """
    if low_precision_type not in ("fp16", "bf16"):
        hint = "; `optimize` quantizes" if low_precision_type in ("int8", "int4", "fp8") else ""
        raise OptionError(f"low_precision_type is {low_precision_type!r}, not fp16 or bf16{hint}")
    options = {
        "low_precision_type": low_precision_type,
        "nodes_to_exclude": list(nodes_to_exclude or ()),
        "op_types_to_exclude": list(op_types_to_exclude or ()),
        "nodes_to_include": list(nodes_to_include or ()),
        "op_types_to_include": list(op_types_to_include or ()),
        "data_max": _finite(data_max),
        "init_max": _finite(init_max),
        "init_conversion_max_bytes": _finite(init_conversion_max_bytes),
        "max_depth_of_reduction": max_depth_of_reduction,
        "keep_io_types": bool(keep_io_types),
        "opset": opset,
        "trt_plugins_precision": list(trt_plugins_precision or ()),
        "tolerance": texts(tolerance),
    }
    kept = (
        {_label(node) for node in _nodes(onnx_path) if custom_rule.check(node)}
        if custom_rule
        else set()
    )
    preferred = list(providers or (["trt"] if trt_plugins else []))
    runtime = Runtime(preferred=preferred, trt_plugins=trt_plugins or ())
    shared: compiling.Options = {"calibration": calibration_data, "runtime": runtime}
    result = compiling.run(
        onnx_path, None, shared, autocast=json.dumps(options, default=int), kept_nodes=kept
    )
    if result.report["after"]["constant_bytes"] < 2**31 - 2**26:
        return result.model
    import tempfile

    import onnx

    # A larger message cannot be parsed, but can be filled from external data.
    with tempfile.TemporaryDirectory() as folder:
        result.save(path := os.path.join(folder, "model.onnx"), external_data=True)
        return onnx.load(path)


def convert_to_f16(
    model: ModelLike,
    low_precision_type: str = "fp16",
    keep_io_types: bool = True,
    op_block_list: list[str] | None = None,
    tensor_block_dict: dict[str, dict[str, list[int]]] | None = None,
    trt_plugins: list[str] | None = None,
    use_standalone_type_inference: bool = False,
    opset: int | None = None,
    nodes_to_exclude: list[str] | None = None,
    *,
    tolerance: Tolerance | None = None,
) -> onnx.ModelProto:
    """Convert a model without sample data: it is calibrated and checked on generated inputs.

    An operator that `tensor_block_dict` names stays fp32 as a whole.
    """
    return convert_to_mixed_precision(
        model,
        low_precision_type,
        nodes_to_exclude,
        [*(op_block_list or ()), *(tensor_block_dict or ())],
        data_max=None,
        init_max=None,
        keep_io_types=keep_io_types,
        trt_plugins=trt_plugins,
        opset=max(opset or 0, 19),
        tolerance=tolerance,
    )


def configure_logging(level: int | str = logging.INFO, log_file: Path | None = None) -> None:
    """Show graphlathe's messages from `level` up, and also write them to `log_file`."""
    logger = compiling.logger
    logger.setLevel(level.upper() if isinstance(level, str) else level)
    for handler in logger.handlers[:]:
        logger.removeHandler(handler)
        handler.close()
    logger.addHandler(logging.StreamHandler())
    if log_file:
        logger.addHandler(logging.FileHandler(log_file, encoding="utf-8"))
    logger.propagate = False


def _finite(limit: float | None) -> float | None:
    return None if limit is None else min(float(limit), _INFINITY)


def _label(node: onnx.NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), ""))


def _nodes(model: Any) -> Iterator[onnx.NodeProto]:
    import onnx

    if isinstance(model, str | os.PathLike) and os.fspath(model).endswith(".onnx"):
        proto = onnx.load(model, load_external_data=False)
    else:
        proto = model
    # The nodes of functions are judged under the names that they get when inlined.
    if not isinstance(proto, onnx.ModelProto) or proto.functions:
        proto = compiling.transform(model, passes="inline-functions").model
    graphs = [proto.graph]
    while graphs:
        for node in graphs.pop().node:
            graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
            yield node
