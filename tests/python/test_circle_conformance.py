"""The operator tests of the `onnx` package, as Circle: each must be right or refused."""

import numpy as np

from support.circle import convert
from test_conformance import Case, cases, freeze, same, tally, usable  # noqa: F401

# Inputs that say how an operator works. A real model has them as constants.
ARGUMENTS = (
    "scale",
    "roi",
    "zero_point",
    "value",
    "depth",
    "min",
    "max",
    "start",
    "limit",
    "delta",
)


def as_circle(case: Case) -> str:
    feeds = case.feeds()
    data = next(iter(feeds.values()), None)
    arguments = [x for name, x in feeds.items() if any(word in name for word in ARGUMENTS)]
    model = freeze(
        case,
        lambda x: (
            any(x is argument for argument in arguments)
            or (x is not data and x.dtype.kind == "i" and x.size <= 8)
        ),
    )
    converted = convert(model)
    inputs = [widened(feeds[value.name]) for value in model.graph.input]
    for runtime, outputs in converted.results(inputs).items():
        narrowed = [
            got.astype(want.dtype) if want.dtype == np.float16 else got
            for got, want in zip(outputs, case.outputs, strict=True)
        ]
        assert same(narrowed, case.outputs), f"results differ in {runtime}"
    return "good"


def widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype == np.float16 else array


def test_right_or_refused(usable):  # noqa: F811
    assert tally(as_circle, zip(usable))["good"] >= 1050
