#!/usr/bin/env python3
"""Fuzz each parser for some seconds, from seeds made of our own test models.

    fuzz.py BINARY SECONDS [PARSER ...]

It needs cargo-fuzz, and the packages of the tests. What it finds lands in .ci/fuzz/artifacts; once
mended, each finding becomes a case in tests/rust/findings.rs.
"""

import io
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
FUZZ = ROOT / ".ci/fuzz"
FIXTURES = ROOT / "tests/rust/fixtures"
sys.path.insert(0, str(ROOT / "tests/python"))

Seeds = Iterator[bytes]


def command(*words: object) -> bytes:
    return subprocess.run([BINARY, *map(str, words)], capture_output=True).stdout


def onnx_models() -> Seeds:
    from support import cases, kit

    models = (case.model.SerializeToString() for case in kit.collect(cases))
    return (model for model in models if len(model) < 20_000)


def text_models() -> Seeds:
    yield (FIXTURES / "everything.v1.glir").read_bytes()
    for model in onnx_models():
        Path("m.onnx").write_bytes(model)
        command("convert", "m.onnx", "-o", "m.glir")
        yield Path("m.glir").read_bytes()


def archives() -> Seeds:
    import torch
    from torch import nn

    layers = [
        nn.Sequential(nn.Conv1d(2, 2, 3), nn.BatchNorm1d(2), nn.ReLU(True), nn.MaxPool1d(2)),
        nn.Sequential(nn.Linear(4, 2), nn.LayerNorm(2), nn.GELU(), nn.Flatten(), nn.Softmax(1)),
        nn.Sequential(nn.Upsample(scale_factor=2), nn.ConstantPad1d(1, 0), nn.AdaptiveAvgPool1d(2)),
        nn.GRU(4, 2, batch_first=True),
    ]
    for layer in layers:
        sizes = ({0: torch.export.Dim.AUTO},)
        program = torch.export.export(layer.eval(), (torch.ones(3, 2, 4),), dynamic_shapes=sizes)
        for form in (program, program.run_decompositions()):
            torch.export.save(form, buffer := io.BytesIO())
            archive = zipfile.ZipFile(buffer)
            names = (name for name in archive.namelist() if "sample_inputs" not in name)
            yield b"".join(b"%s\n%s\n--\n" % (name.encode(), archive.read(name)) for name in names)


def arrays() -> Seeds:
    for dtype in ("<f4", ">i2", "?", "U3", "S2", "c8"):
        for order in ("C", "F"):
            np.save(buffer := io.BytesIO(), np.ones((2, 3), dtype, order))
            yield buffer.getvalue()


def pipelines() -> Seeds:
    yield b'fix-shapes{input="x=1,4",dim=batch=1},fixpoint(simplify,share),convert-opset{to=17}'
    yield b'mixed-precision{type=bf16,keep="a""b",tolerance=y=0.1,custom="G:[fp16]:[fp32]"}'
    yield b",".join(line.split()[0] for line in command("passes").splitlines() if line[:1] != b" ")


def reports() -> Seeds:
    yield command("stats", FIXTURES / "layers.v1.glir", "--json")
    yield b'model,\'=a,seconds\r\n"a,b",TRUE,1.5E+00\r\n'


def bundles() -> Seeds:
    command("bundle", "create", f"a={FIXTURES}/layers.v1.glir", "-o", "made", "--dim", "batch=1")
    yield Path("made/bundle.yaml").read_bytes()


PARSERS: dict[str, Callable[[], Seeds]] = {
    "onnx": onnx_models,
    "text": text_models,
    "pt2": archives,
    "npy": arrays,
    "pipeline": pipelines,
    "plan": lambda: iter([(FIXTURES / "layers.v1.plan.json").read_bytes()]),
    "reports": reports,
    "bundle": bundles,
}


def fuzz(fuzzer: Path, parser: str, seconds: str) -> int:
    corpus = FUZZ / "corpus" / parser
    if not corpus.exists():
        seeds = list(PARSERS[parser]())
        corpus.mkdir(parents=True)
        for index, seed in enumerate(seeds):
            (corpus / f"seed-{index}").write_bytes(seed)
    limits = [f"-max_total_time={seconds}", "-timeout=10", "-rss_limit_mb=2048", "-verbosity=0"]
    words = [fuzzer, corpus, *limits, "-print_final_stats=1", f"-artifact_prefix={FUZZ}/artifacts/"]
    print("==", parser, flush=True)
    return subprocess.call([*map(str, words)], env=os.environ | {"PARSER": parser})


def build() -> Path:
    # The code is safe Rust, so overflow checks find more than a sanitizer would, on stable too.
    flags = ["--sanitizer=none", "--debug-assertions", "--codegen-units=16"]
    subprocess.check_call(["cargo", "fuzz", "build", "--fuzz-dir", str(FUZZ), *flags], cwd=ROOT)
    (FUZZ / "artifacts").mkdir(exist_ok=True)
    return next(FUZZ.glob("target/*/release/parsers"))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    BINARY, fuzzer = Path(sys.argv[1]).resolve(), build()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        sys.exit(max(fuzz(fuzzer, parser, sys.argv[2]) for parser in sys.argv[3:] or PARSERS))
