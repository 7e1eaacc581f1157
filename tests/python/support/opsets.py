"""Holds a converted model against its original, at every small size of its dynamic axes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx
from onnx import ModelProto, helper

from support import judge, tool
from support.kit import Feeds
from support.rounding import plain_session


def convert(model: ModelProto, opset: int) -> ModelProto:
    result = tool.apply(model, "convert", "--opset", opset)
    assert judge.opset_of(result) == opset
    check(result)
    return result


def check(model: ModelProto) -> None:
    """The checker of `onnx`, without its demand that each output declare its rank."""
    copy = ModelProto()
    copy.CopyFrom(model)
    del copy.graph.output[:]
    onnx.checker.check_model(copy, full_check=True)


def small_inputs(model: ModelProto, sizes: Sequence[int] = (0, 1, 3)) -> Iterator[Feeds]:
    """Random inputs, for each way to give the named axes one of `sizes`."""
    tensors = {value.name: value.type.tensor_type for value in model.graph.input}
    names = sorted({d.dim_param for t in tensors.values() for d in t.shape.dim} - {""})
    rng = np.random.default_rng(0)
    for choice in itertools.product(sizes, repeat=len(names)):
        size_of = dict(zip(names, choice, strict=True))
        feeds = {}
        for name, tensor in tensors.items():
            shape = [size_of.get(d.dim_param, d.dim_value) for d in tensor.shape.dim]
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            values = rng.normal(size=shape) if dtype.kind == "f" else rng.integers(0, 2, shape)
            feeds[name] = np.asarray(values, dtype)
        yield feeds


def results(model: ModelProto, inputs: Iterable[Feeds]) -> list[tuple[Feeds, list]]:
    """Those of the inputs on which ONNX Runtime runs the model, each with its outputs."""
    session, found = plain_session(model, threads=1), []
    for feeds in inputs:
        try:
            found.append((feeds, session.run(None, feeds)))
        except Exception as error:
            print("the original does not run:", error)
    assert found, "the original runs on no input"
    return found


def assert_same(
    result: ModelProto, expected: list[tuple[Feeds, list]], slack: float = 1e-4
) -> None:
    session = plain_session(result, threads=1)
    for feeds, outputs in expected:
        where = f"opset {judge.opset_of(result)}, { ({k: v.shape for k, v in feeds.items()}) }"
        print(where)
        for got, want in zip(session.run(None, feeds), outputs, strict=True):
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, slack, slack, err_msg=where, strict=True)
            else:
                np.testing.assert_array_equal(got, want, err_msg=where, strict=True)
