"""The contract of `optimize`: where the original runs, the result runs and computes the same."""

import copy
from collections.abc import Iterable

import numpy as np
import onnx
from onnx import ModelProto

from support import judge, tool
from support.kit import Feeds
from support.rounding import plain_session


def numbers(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def without_names(model: ModelProto) -> ModelProto:
    """A copy whose axes have no names, by which ONNX Runtime would plan its buffers."""
    model = copy.deepcopy(model)
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.Clear()
    return model


def check(
    model: ModelProto, runs: Iterable[Feeds], *flags: object, tolerance: float = 1e-5
) -> ModelProto:
    """Optimize the model, and compare each element on each of `runs`, NaN and infinity too."""
    result = tool.apply(model, "optimize", "--verify-each", *flags)
    onnx.checker.check_model(result, full_check=True)
    judge.check_interface(model, result)
    original, optimized = plain_session(without_names(model), 1), plain_session(result, 1)
    for feeds in runs:
        where = str({name: array.shape for name, array in feeds.items()})
        for want, got in zip(original.run(None, feeds), optimized.run(None, feeds), strict=True):
            limit = tolerance if want.dtype.kind == "f" else 0
            np.testing.assert_allclose(got, want, limit, limit, err_msg=where, strict=True)
    return result
