#!/usr/bin/env python3
"""Time the Python package beside the command and beside the peers' libraries, after all imports.

    python_api.py TOOL FOLDER ...

Prints one JSON object for each model and job, with the best seconds. `on_a_path` is to be held
against `command`, and `on_a_proto` against that plus `protobuf`: serializing the model and parsing
the result.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx

import graphlathe


def best(job: Callable[[Path], object], runs: int = 5) -> float:
    times = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            kept = job(Path(folder, "out.onnx"))
            times.append(time.perf_counter() - start)
            del kept
    return round(min(times), 4)


def race(tool: str, folder: Path, options: dict[str, Any]) -> dict[str, object]:
    path = folder / "model.onnx"
    flags = [f"--{key}={value}" for key, value in options.items()]
    model, result = onnx.load(path), graphlathe.optimize(path, **options).to_bytes()
    row: dict[str, object] = {
        "model": folder.name,
        "job": options.get("precision", "optimize"),
        "command": best(
            lambda out: subprocess.check_output([tool, "optimize", path, "-o", out, *flags])
        ),
        "on_a_path": best(lambda out: graphlathe.optimize(path, out, **options)),
        "on_a_proto": best(lambda _: graphlathe.optimize(model, **options).model),
        "protobuf": best(lambda _: (model.SerializeToString(), onnx.ModelProto.FromString(result))),
    }
    if not options:
        import onnxslim

        row["onnxslim_on_a_proto"] = best(lambda _: onnxslim.slim(model), 1)
    return row


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    for folder in map(Path, sys.argv[2:]):
        for options in ({}, {"precision": "fp16", "calibration": folder / "calibration.npz"}):
            print(json.dumps(race(sys.argv[1], folder, options)), flush=True)
