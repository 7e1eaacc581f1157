"""Values and spellings at the edge of the specification, whose results `optimize` must keep."""

import numpy as np
import onnxruntime
import pytest

from support import tool
from support.kit import parse

INFINITIES = "<float[2] a = {-1, 1}, float zero = {0}> { i = Div(a, zero)"
GRAPHS = {
    "clip without limits": f"""(float[2] x) => (float[2] y) {INFINITIES}
        c = Clip(i)  y = Mul(x, c) }}""",
    "clip with one limit": f"""(float[2] x) => (float[2] y) {INFINITIES}
        c = Clip(i, zero)  y = Mul(x, c) }}""",
    "limits that are vectors": """(float[2,3,4] x) => (float[2,3,4] y)
        <float[1] low = {0}, float[1] high = {1}> {
        t = Transpose<perm = [2,0,1]>(x)  c = Clip(t, low, high)
        y = Transpose<perm = [1,2,0]>(c) }""",
    "product that overflows": """(int64[1] x) => (int64[1] y) <int32[2] a = {65536, 65537}> {
        p = ReduceProd(a)  c = Cast<to = 7>(p)  y = Add(x, c) }""",
    "sum that overflows": """(int32[1] x) => (int32[1] y) <int32[2] a = {2147483647, 5}> {
        s = ReduceSum(a)  y = Add(x, s) }""",
    "size of a dilated pool": """(float[1,1,9] x) => (int64[3] y) {
        p = MaxPool<kernel_shape = [3], dilations = [2], auto_pad = "SAME_UPPER">(x)
        y = Shape(p) }""",
    "celu with a negative alpha": """(float[2] x) => (float[2] y) <float[2] c = {-1, 2}> {
        e = Celu<alpha = -0.5>(c)  y = Add(x, e) }""",
    "negative threshold": """(float[3] x) => (float[3] y) <float[3] c = {-1, 0.2, 2}> {
        s = Shrink<lambd = -0.5, bias = 1.0>(c)  y = Add(x, s) }""",
}


def result(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    (port,) = session.get_inputs()
    dtype = port.type.removeprefix("tensor(").removesuffix(")").replace("float", "float32")
    x = np.random.default_rng(0).uniform(-0.9, 0.9, port.shape).astype(dtype)
    return session.run(None, {"x": x})[0]


@pytest.mark.parametrize("name", GRAPHS)
def test_result_stays(name):
    model = parse(17, GRAPHS[name])
    np.testing.assert_allclose(result(tool.apply(model, "optimize")), result(model), rtol=1e-6)
