"""The oldest ONNX Runtime that is supported, one that is too old, and telemetry.

GRAPHLATHE_RUNTIMES is a folder with those wheels, each under its version. scripts/test makes it.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from support import bundles, tool
from support.tool import ENCODER, ENCODER_DATA, RESULT

OLDEST, TOO_OLD = "1.22.0", "1.21.1"


def wheel(version: str) -> Path:
    if "GRAPHLATHE_RUNTIMES" not in os.environ:
        pytest.skip("GRAPHLATHE_RUNTIMES is not set")
    return Path(os.environ["GRAPHLATHE_RUNTIMES"], version)


def library(version: str) -> Path:
    return max(wheel(version).glob("onnxruntime/capi/libonnxruntime.*"))


@pytest.mark.parametrize(
    "flags", ["--verify", "--precision fp16", "--precision bf16", "--verify --opset 23"]
)
def test_oldest_runtime_checks_a_result(flags):
    words = ("optimize", ENCODER, "-o", RESULT, "--calibration", ENCODER_DATA, *flags.split())
    report = tool.report(*words, "--ort-library", library(OLDEST))
    assert report["check"]["evaluator"] == f"ONNX Runtime {OLDEST} (cpu)"


def test_oldest_runtime_serves_the_other_commands():
    oldest = ("--ort-library", library(OLDEST))
    tool.run("optimize", ENCODER, "-o", RESULT)
    assert tool.report("sbs", ENCODER, RESULT, *oldest)["outputs_agree"]
    tool.run("bench", ENCODER, RESULT, "--runs", 2, *oldest)
    robot = bundles.create(*bundles.WIRES, pre=bundles.PRE, policy=bundles.POLICY)
    np.savez("episode.npz", **bundles.episode(3))
    assert tool.report("bundle", "run", robot, "--inputs", "episode.npz", *oldest)["steps"] == 3


def test_older_runtime_is_refused():
    done = tool.run("validate", ENCODER, ENCODER, "--ort-library", library(TOO_OLD), status=1)
    assert f"is ONNX Runtime {TOO_OLD}, and graphlathe needs ONNX Runtime 1.22" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="the cache folder is Linux's")
def test_older_package_is_passed_over():
    cache = Path("graphlathe", f"onnxruntime-{onnxruntime.__version__}")
    cache.mkdir(parents=True)
    (cache / "libonnxruntime.so").symlink_to(os.environ["ORT_DYLIB_PATH"])
    places = {"PYTHONPATH": str(wheel(TOO_OLD)), "XDG_CACHE_HOME": os.getcwd()}
    environment = os.environ | places | {"ORT_DYLIB_PATH": ""}
    done = tool.run("validate", ENCODER, ENCODER, "--offline", "--json", env=environment)
    assert onnxruntime.__version__ in json.loads(done.stdout)["evaluator"]


READER_OF_THE_ENVIRONMENT = """import ctypes, itertools, sys, graphlathe
libc = ctypes.CDLL(None)
libc.getenv.restype = ctypes.c_char_p
def entries(address):
    array = ctypes.cast(address, ctypes.POINTER(ctypes.c_char_p))
    return list(itertools.takewhile(bool, (array[index] for index in itertools.count())))
old = ctypes.c_void_p.in_dll(libc, "environ").value
before = entries(old)
graphlathe.validate(sys.argv[1], sys.argv[1])
assert libc.getenv(b"ORT_DISABLE_TELEMETRY") == b"1" and libc.getenv(b"OTHER") == b"kept"
assert entries(old) == before, "the list changed under a thread that may be reading it"
libc.setenv(b"LATER", b"set", 1)
assert libc.getenv(b"ORT_DISABLE_TELEMETRY") == b"1" and libc.getenv(b"LATER") == b"set"
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads C's environ")
@pytest.mark.parametrize("given", [{}, {"ORT_DISABLE_TELEMETRY": "0"}])
def test_telemetry_is_turned_off_without_disturbing_other_threads(given):
    """On a release that has no telemetry, so that a failure sends nothing."""
    environment = {"ORT_DYLIB_PATH": str(library(OLDEST)), "OTHER": "kept", **given}
    command = [sys.executable, "-c", READER_OF_THE_ENVIRONMENT, ENCODER]
    subprocess.run(command, env=environment, check=True)
