#!/usr/bin/env python3
"""Time each command that race.py does not, beside its peer, whole process.

    commands.py TOOL FOLDER ...

Prints one JSON object for each model and command, with seconds and peak megabytes. A peer that
fails is null. `onnx.load` is the yardstick for what only reads, and `both` (loading two models in
ONNX Runtime and running each once) for what compares.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
from race import measure

BOTH = """import sys, numpy, onnxruntime
for path in sys.argv[1:3]:
    onnxruntime.InferenceSession(path).run(None, dict(numpy.load(sys.argv[3])))"""
OPSET = """import sys, onnx
onnx.save(onnx.version_converter.convert_version(onnx.load(sys.argv[1]), 21), "out.onnx")"""
SHAPES = "import sys, onnx; onnx.shape_inference.infer_shapes_path(sys.argv[1], 'out.onnx')"
CHECK = "import sys, onnx; onnx.checker.check_model(sys.argv[1], full_check=True)"
EXTRACT = """import sys, onnx
onnx.utils.extract_model(sys.argv[1], "out.onnx", sys.argv[3:], sys.argv[2:3], check_model=False)"""

Words = list[object]


def jobs(tool: Path, folder: Path, scratch: Path) -> dict[str, tuple[Words, Words]]:
    model, data = folder / "model.onnx", folder / "inputs.npz"
    clean, light, report = scratch / "clean.onnx", scratch / "light.onnx", scratch / "report.json"
    report.write_bytes(subprocess.check_output([tool, "optimize", model, "-o", clean, "--json"]))
    subprocess.check_output([tool, "lighten", model, "-o", light])
    graph = onnx.load(model, load_external_data=False).graph
    products = [node.output[0] for node in graph.node if node.op_type in ("MatMul", "Conv", "Add")]
    middle, inputs = products[len(products) // 2], [value.name for value in graph.input]
    python: Words = [sys.executable, "-c"]
    peer: Words = [sys.executable, "-m", "onnx_diagnostic"]
    both, out = [*python, BOTH, model, clean, data], ["-o", "out.onnx"]
    return {
        "onnx.load": ([], [*python, "import sys, onnx; onnx.load(sys.argv[1])", model]),
        "print": (["print", model], [*peer, "print", "pretty", model]),
        "find": (["find", model, middle], [*peer, "find", "-i", model, "-n", middle]),
        "dot": (["dot", model], [*peer, "dot", model, "-o", "out.dot"]),
        "svg": (["dot", model, "-o", "out.svg"], []),
        "stats": (["stats", model], [*peer, "stats", "-i", model, "-o", "out.csv"]),
        "diff": (["diff", model, clean], [*peer, "compare", model, clean]),
        "check": (["check", model], [*python, CHECK, model]),
        "lighten": (["lighten", model, *out], [*peer, "lighten", "-i", model, *out]),
        "unlighten": (["unlighten", light, *out], []),
        "extract": (
            ["extract", model, *out, "--to", middle],
            [*python, EXTRACT, model, middle, *inputs],
        ),
        "opset": (["convert", model, *out, "--opset", 21], [*python, OPSET, model]),
        "shapes": (
            ["transform", model, *out, "--passes", "infer-shapes"],
            [*python, SHAPES, model],
        ),
        "validate": (["validate", model, clean, "--inputs", data], both),
        "sbs": (["sbs", model, clean, "--inputs", data], both),
        "agg": (["agg", *[report] * 100, "-o", "out.xlsx"], []),
    }


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    tool = Path(sys.argv[1]).resolve()
    for folder in (Path(name).resolve() for name in sys.argv[2:]):
        with tempfile.TemporaryDirectory() as scratch:
            for name, (ours, theirs) in jobs(tool, folder, Path(scratch)).items():
                times = {
                    "ours": ours and measure([tool, *ours], 3),
                    "peer": theirs and measure(theirs),
                }
                row = {"model": folder.name, "command": name}
                print(
                    json.dumps(row | {side: time for side, time in times.items() if time != []}),
                    flush=True,
                )
