"""Small models with the habits of trained ones, their data, and judges of quantized results."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from support import judge, tool
from support.kit import parse, weight

Feeds = dict[str, np.ndarray]
SAMPLES = Path("samples")


@dataclass
class Subject:
    model: onnx.ModelProto
    feeds: Callable[[np.random.Generator], Feeds]

    def batch(self, seed: int) -> Feeds:
        return self.feeds(np.random.default_rng(seed))

    def unseen(self) -> list[Feeds]:
        return [self.batch(seed) for seed in range(1000, 1003)]


def with_outliers(name: str, size: int) -> np.ndarray:
    """Gains around 1, of which two are large, as the norms of transformers have."""
    gains = 1 + 0.1 * weight(name, size)
    gains[[3, 17]] = 12, -9
    return gains


def tokens(rng: np.random.Generator) -> Feeds:
    return {"ids": rng.integers(0, 200, (4, 24))}


def language_model() -> Subject:
    """A table that is also the last layer, attention, and both kinds of feed-forward layer."""
    text = """(int64[batch,length] ids) => (float[batch,length,200] logits)
    <float[64] beta, float[64] bv, float[64] bo, float[128] b1> {
        x = Gather(table, ids)
        n = LayerNormalization(x, gamma, beta)
        q = MatMul(n, wq)  k = MatMul(n, wk)  plain = MatMul(n, wv)  v = Add(plain, bv)
        heads = Attention<q_num_heads = 4, kv_num_heads = 4, is_causal = 1>(q, k, v)
        mixed = MatMul(heads, wo)  biased = Add(bo, mixed)  x1 = Add(x, biased)
        n1 = LayerNormalization(x1, gamma1)
        h = MatMul(n1, w1)  hb = Add(h, b1)  act = Gelu(hb)  down = MatMul(act, w2)
        x2 = Add(n1, down)
        n2 = RMSNormalization(x2, gamma2)
        gate = MatMul(n2, wg)  up = MatMul(n2, wu)  s = Sigmoid(gate)  silu = Mul(gate, s)
        gated = Mul(silu, up)  back = MatMul(gated, wd)  x3 = Add(x2, back)
        last = RMSNormalization(x3, gamma3)
        head = Transpose<perm = [1, 0]>(table)  logits = MatMul(last, head) }"""
    shapes = dict.fromkeys(("wq", "wk", "wv", "wo"), (64, 64))
    shapes |= dict.fromkeys(("w1", "wg", "wu"), (64, 128)) | dict.fromkeys(("w2", "wd"), (128, 64))
    weights = {name: weight(name, *shape) for name, shape in shapes.items()}
    gains = {name: with_outliers(name, 64) for name in ("gamma", "gamma1")}
    gains |= {name: 1 + 0.1 * weight(name, 64) for name in ("gamma2", "gamma3")}
    for name in ("wq", "wk", "wv", "w1"):
        weights[name][[3, 17]] /= 10
    table = 14 * weight("table", 200, 64)
    return Subject(parse(23, text, table=table, **weights, **gains), tokens)


def smooth_images(rng: np.random.Generator) -> Feeds:
    coarse = rng.normal(size=(4, 3, 8, 8)).repeat(4, 2).repeat(4, 3)
    return {"x": np.tanh(coarse + 0.3 * rng.normal(size=coarse.shape)).astype("f")}


def cnn(batch: int | str = "batch") -> Subject:
    """A residual block, pools, a depthwise convolution, a Concat and a classifier."""
    text = f"""(float[{batch},3,32,32] x) => (float[{batch},32] y)
    <float[32,3,3,3] w0, float[32] b0, float[32,32,3,3] w1, float[32] b1, float[32,32,3,3] w2,
     float[32,1,3,3] wd, float[32] bd, float[64,64,1,1] w3, float[64] b3, float[32,64] w4,
     float[32] b4, float zero = {{0}}, float six = {{6}}> {{
        c0 = Conv<pads = [1,1,1,1]>(x, w0, b0)  r0 = Relu(c0)
        p = MaxPool<kernel_shape = [2,2], strides = [2,2]>(r0)
        c1 = Conv<pads = [1,1,1,1]>(p, w1, b1)  r1 = Relu(c1)
        c2 = Conv<pads = [1,1,1,1]>(r1, w2)  sum = Add(c2, p)  r2 = Relu(sum)
        d = Conv<pads = [1,1,1,1], group = 32>(r2, wd, bd)  r3 = Clip(d, zero, six)
        both = Concat<axis = 1>(r2, r3)
        c3 = Conv(both, w3, b3)  r4 = Relu(c3)
        mean = GlobalAveragePool(r4)  flat = Flatten(mean)
        y = Gemm<transB = 1>(flat, w4, b4) }}"""
    rows = 4 if batch == "batch" else int(batch)
    return Subject(parse(17, text), lambda rng: {"x": smooth_images(rng)["x"][:rows]})


def rows(width: int, count: int = 64) -> Callable[[np.random.Generator], Feeds]:
    """Correlated channels of unlike sizes."""
    mixing = weight("mixing", 8, width) * np.exp(weight("sizes", width))

    def feeds(rng: np.random.Generator) -> Feeds:
        x = rng.normal(size=(count, 8)) @ mixing + 0.1 * rng.normal(size=(count, width))
        return {"x": x.astype("f")}

    return feeds


def mlp() -> Subject:
    """It has no bias, so its output falls with its input."""
    text = """(float[batch,128] x) => (float[batch,64] y)
    <float[128,256] w1, float[256,256] w2, float[256,64] w3> {
        a = MatMul(x, w1)  b = Relu(a)  c = MatMul(b, w2)  d = Relu(c)  y = MatMul(d, w3) }"""
    return Subject(parse(17, text), rows(128))


def write_samples(subject: Subject, count: int = 12) -> Path:
    SAMPLES.mkdir(exist_ok=True)
    for seed in range(count):
        np.savez(SAMPLES / f"{seed:02}.npz", **subject.batch(seed))
    return SAMPLES


def quantize(
    subject: Subject, *flags: object, precision: str = "int8", samples: int = 12
) -> tuple[onnx.ModelProto, Any]:
    """The result, and the report."""
    onnx.save(subject.model, tool.SOURCE)
    data = ("--calibration", write_samples(subject, samples)) if samples else ()
    words = ("optimize", tool.SOURCE, "-o", tool.RESULT, "--precision", precision, *data, *flags)
    report = tool.report(*words)
    result = onnx.load(tool.RESULT)
    onnx.checker.check_model(result, full_check=True)
    assert judge.port_types(result) == judge.port_types(subject.model)
    return result, report


def forms(report: Any) -> Counter[str]:
    return Counter(layer["form"] for layer in report["quantization"]["layers"])


def session(model: onnx.ModelProto, optimized: bool = True, keep: str = "") -> ort.InferenceSession:
    """With its optimizations, the runtime uses its integer kernels. `keep` gets what it runs."""
    options = ort.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 3, keep
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def error(result: onnx.ModelProto, original: onnx.ModelProto, batches: list[Feeds]) -> float:
    """Of the worst output on the worst batch, as users run the result."""
    got, want = session(result), session(original)
    return max(
        judge.relative_error(a, b)
        for feeds in batches
        for a, b in zip(got.run(None, feeds), want.run(None, feeds), strict=True)
    )


def kernels(result: onnx.ModelProto) -> Counter[str]:
    """The operators that the runtime makes of it."""
    session(result, keep="optimized.onnx")
    counted = judge.operators(onnx.load("optimized.onnx").graph)
    return Counter(name.removeprefix("ms.") for name in counted.elements())
