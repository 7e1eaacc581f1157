#!/usr/bin/env python3
"""Quantize models and judge them on unseen inputs: holds.py BINARY FOLDER ... [-- FLAGS]

Each folder has model.onnx, samples/ and unseen/, as wild.py and architectures.py write them. Each
model is quantized with its samples, and with no data. FLAGS are `--precision int8 --target ort-cpu`
unless others are given. The result runs in ONNX Runtime with all its optimizations, so that the
integer kernels are the real ones.

The error is the worst relative L2 of any float output on any unseen batch. An output that stays
within 0..1 is taken as probabilities, and measured against a mean size of at least 0.1.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import quality


def error(got: np.ndarray, want: np.ndarray) -> float:
    if got.shape != want.shape or not np.isfinite(got).all():
        return float("inf")
    floor = 0.1 * want.size**0.5 if want.min() >= 0 and want.max() <= 1 else 1e-30
    return float(np.linalg.norm(got - want) / max(np.linalg.norm(want), floor))


def judge(binary: str, folder: Path, result: Path, flags: list[str]) -> tuple[str, str]:
    source = folder / "model.onnx"
    start = time.perf_counter()
    command = [binary, "optimize", str(source), "-o", str(result), "--json", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - start
    if done.returncode:
        return "refused", " ".join(done.stderr.split())[-300:]
    report = json.loads(done.stdout)
    tolerance = max(output["tolerance"] for output in report["check"]["outputs"])
    forms = Counter(layer["form"] for layer in report["quantization"]["layers"])

    original, quantized = quality.session(source), quality.session(result)
    batches = [dict(np.load(path)) for path in sorted((folder / "unseen").iterdir())]
    worst = 0.0
    for feeds in batches:
        for got, want in zip(quantized.run(None, feeds), original.run(None, feeds), strict=True):
            worst = max(worst, error(got, want) if want.dtype.kind == "f" else 0)
    size = result.stat().st_size / sum(file.stat().st_size for file in folder.glob("model.onnx*"))
    speed = quality.speedup(original, quantized, batches[0])
    detail = f"error {worst:.3f} size {size:.2f} speed {speed} in {seconds:.1f} s {dict(forms)}"
    return "right" if worst <= tolerance else "wrong", detail


def main(binary: str, *arguments: str) -> None:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    flags = list(arguments[split + 1 :]) or ["--precision", "int8", "--target", "ort-cpu"]
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for folder in map(Path, arguments[:split]):
            with_data = ["--calibration", str(folder / "samples")]
            for mode, data in (("data", with_data), ("nodata", [])):
                verdict, detail = judge(binary, folder, Path(scratch, "out.onnx"), flags + data)
                counts[f"{mode} {verdict}"] += 1
                print(folder.name, mode, verdict, detail, flush=True)
    print(dict(sorted(counts.items())))


if __name__ == "__main__":
    main(*(sys.argv[1:] if len(sys.argv) > 2 else sys.exit(__doc__)))
