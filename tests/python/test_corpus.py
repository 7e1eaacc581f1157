"""The real models that benchmarks/build.py writes."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from support import judge, tool
from support.rounding import plain_session
from support.shapes import Claims

CORPUS = os.environ.get("GRAPHLATHE_CORPUS")
NAMES = ("minilm", "minilm-int8", "piper", "whisper", "resnet50", "vit", "bert", "flan-t5", "gpt2",
         "smollm2")  # fmt: skip
FOLDERS = [Path(CORPUS or "", name).resolve() for name in NAMES]

pytestmark = [
    pytest.mark.skipif(not CORPUS, reason="set GRAPHLATHE_CORPUS to benchmarks/build.py's folder"),
    pytest.mark.parametrize("folder", FOLDERS, ids=NAMES),
]


def test_roundtrip(folder):
    tool.run("convert", folder / "model.onnx", "-o", tool.RESULT)
    before, after = (judge.canonical(onnx.load(p)) for p in (folder / "model.onnx", tool.RESULT))
    same = before == after  # a diff of the two would take minutes
    assert same


def test_shapes(folder):
    tool.run("transform", folder / "model.onnx", "-o", tool.RESULT, "--passes", "infer-shapes")
    inferred = onnx.load(tool.RESULT, load_external_data=False)
    claims = Claims(onnx.load(folder / "model.onnx"), inferred)
    for data in ("calibration.npz", "inputs.npz"):
        assert not claims.faults(dict(np.load(folder / data)))[:10]
    assert folder.name == "piper" or not claims.gaps()[:10]


def test_opsets(folder):
    feeds = dict(np.load(folder / "inputs.npz"))
    expected = plain_session(onnx.load(folder / "model.onnx")).run(None, feeds)
    for opset in (13, 24):
        tool.run("convert", folder / "model.onnx", "-o", tool.RESULT, "--opset", opset)
        onnx.checker.check_model(tool.RESULT, full_check=True)
        result = onnx.load(tool.RESULT)
        assert judge.opset_of(result) == opset
        for node in result.graph.node:
            # ONNX Runtime has no kernel for version 22, and piper's noise is scaled to zero.
            if node.op_type == "RandomNormalLike" and opset >= 22:
                node.op_type = "Tanh"
                del node.attribute[:]
        actual = plain_session(result).run(None, feeds)
        assert max(map(judge.relative_error, actual, expected)) < 1e-4


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_cuda_target(folder, precision):
    if folder.name in ("piper", "minilm-int8"):
        pytest.skip("it is neither a float transformer nor ResNet-50")
    flags = ("--precision", precision, "--calibration", folder / "calibration.npz")
    words = ("optimize", folder / "model.onnx", "-o", tool.RESULT, "--target", "ort-cuda", *flags)
    assert "no kernel" not in tool.run(*words).stdout
    nodes = judge.walk(onnx.load(tool.RESULT).graph, {})
    assert all(node.op_type != "Softmax" for node, _ in nodes)
