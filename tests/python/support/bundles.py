"""A small policy of two models with state, and both ways of stepping a bundle."""

from pathlib import Path

import numpy as np
import onnx
import torch
from leapp import InferenceManager

from support import tool
from support.kit import parse

Arrays = dict[str, np.ndarray]

PRE = parse(
    17,
    """(float[1,48] obs) => (float[1,64] feat) <float[48,64] w, float[64] b> {
        h = Gemm(obs, w, b)  feat = Relu(h) }""",
)
POLICY = parse(
    17,
    """(float[1,64] feat, float[1,64] h_in) => (float[1,12] action, float[1,64] h_out)
       <float[64,64] u, float[64,64] r, float[64,12] head> {
        a = MatMul(feat, u)  b = Gemm<alpha=0.8>(h_in, r, a)  h_out = Tanh(b)
        action = MatMul(h_out, head) }""",
)
WIRES = ("--connect", "pre/feat=policy/feat", "--feedback", "policy/h_out=policy/h_in")


def save(**models: onnx.ModelProto) -> list[str]:
    """Save each model under its name, and return the files."""
    for name, model in models.items():
        onnx.save(model, f"{name}.onnx")
    return [f"{name}.onnx" for name in models]


def create(*flags: object, **models: onnx.ModelProto) -> Path:
    tool.run("bundle", "create", *save(**models), "-o", "robot", *flags)
    return Path("robot/bundle.yaml")


def episode(steps: int = 100, key: str = "pre/obs", size: int = 48, seed: int = 0) -> Arrays:
    return {key: np.random.default_rng(seed).standard_normal((steps, 1, size), np.float32)}


def ours(bundle: Path, inputs: Arrays, *flags: object) -> Arrays:
    np.savez("episode.npz", **inputs)  # type: ignore[arg-type]
    tool.run("bundle", "run", bundle, "--inputs", "episode.npz", "-o", "result.npz", *flags)
    return dict(np.load("result.npz"))


def theirs(bundle: Path, inputs: Arrays) -> Arrays:
    manager, steps = InferenceManager(str(bundle)), len(next(iter(inputs.values())))
    results = [
        manager.run_policy({key: torch.as_tensor(x[step]) for key, x in inputs.items()})
        for step in range(steps)
    ]
    return {key: np.stack([r[key].cpu().numpy() for r in results]) for key in results[0]}


def assert_same(got: Arrays, want: Arrays, tolerance: float = 1e-6) -> None:
    assert got.keys() == want.keys()
    for key, array in want.items():
        np.testing.assert_allclose(got[key], array, rtol=0, atol=tolerance, strict=True)
