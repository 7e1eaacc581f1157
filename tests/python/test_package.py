"""The Python package, as installed from its wheel."""

import concurrent.futures
import importlib.metadata
import inspect
import logging
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import graphlathe
from support import tool
from support.kit import parse, sketch
from support.tool import ENCODER, ENCODER_DATA

FEEDS = dict(np.load(ENCODER_DATA))
# It would run for hours, so whatever ends it has interrupted ONNX Runtime.
ENDLESS = """(float[64, 64] x) => (float[64, 64] y) <int64 n = {100000000000}> {
    y = Loop(n, , x) <body = b (int64 i, bool c, float[64, 64] s) => (bool d, float[64, 64] o)
        { d = Identity(c) p = MatMul(s, s) o = Tanh(p) }> }"""


def python(code, *words, **options):
    command = [sys.executable, "-c", code, *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


@pytest.fixture(scope="module")
def from_the_command(tmp_path_factory):
    path = tmp_path_factory.mktemp("command") / "out.onnx"
    tool.run("optimize", ENCODER, "-o", path, "--precision", "fp16", "--calibration", ENCODER_DATA)
    return path.read_bytes()


class Reader:
    def __init__(self):
        self.batches = iter([FEEDS])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("given", [str, Path, Path.read_bytes, onnx.load, graphlathe.convert])
def test_every_kind_of_model_gives_what_the_command_does(from_the_command, given):
    result = graphlathe.optimize(given(ENCODER), "out.onnx", precision="fp16", calibration=FEEDS)
    assert Path("out.onnx").read_bytes() == result.to_bytes() == from_the_command
    assert result.model == onnx.load("out.onnx")
    assert result.report["check"]["outputs"][0]["error"] < 0.01 and "fp16" in str(result)


@pytest.mark.parametrize("data", [
    lambda: ENCODER_DATA, lambda: [FEEDS], lambda: iter([FEEDS]), Reader,
    lambda: np.load(ENCODER_DATA), lambda: {name: a.tolist() for name, a in FEEDS.items()},
    lambda: {name: np.asfortranarray(a) for name, a in FEEDS.items()},
])  # fmt: skip
def test_every_kind_of_data(from_the_command, data):
    result = graphlathe.optimize(ENCODER, precision="fp16", calibration=data())
    assert result.to_bytes() == from_the_command


def test_one_input_needs_no_name():
    model, x = sketch(17, "float[n, 4] x", "y = MatMul(x, w)", "float[4, 4] w"), np.ones((2, 4))
    assert graphlathe.validate(model, model, x)["batches"] == 1
    assert graphlathe.validate(model, model, [x, x])["batches"] == 2


def test_options_reach_the_compiler():
    model = sketch(17, "float[n, 4] x", "a = MatMul(x, w) y = Softmax(a)", "float[4, 4] w")
    fixed = graphlathe.convert(model, opset=13, input_shapes={"x": [5, 4]}, verify=True)
    assert fixed.report["after"]["opset"] == 13 and fixed.report["check"]
    assert graphlathe.summary(fixed)["outputs"][0]["type"] == "f32[5, 4]"
    half = graphlathe.optimize(
        model, precision="bf16", keep_fp32="Softmax", low_io="x", tolerance={"y": 0.2},
        save_plan="plan.json", report="page.html",
    )  # fmt: skip
    low = {decision["op"]: decision["low"] for decision in half.report["precision"]["decisions"]}
    assert low["MatMul"] and not low["Softmax"]
    assert half.report["check"]["outputs"][0]["tolerance"] == 0.2
    assert graphlathe.summary(half)["inputs"][0]["type"] == "bf16[n, 4]"
    assert graphlathe.optimize(model, plan="plan.json").to_bytes() == half.to_bytes()
    assert "Kept in fp32" in Path("page.html").read_text()
    fused = graphlathe.transform(ENCODER, passes=["infer-shapes", "fuse-layer-norm"])
    assert "LayerNormalization" in {node.op_type for node in fused.model.graph.node}
    assert fused.save("m.onnx", external_data=True)["external_data"]
    assert graphlathe.diff(fused, "m.onnx")["same"]


def test_the_reports_are_those_of_the_command():
    a, b = (sketch(17, "float[2, 4] x", f"a = Neg(x) y = {op}(a)") for op in ("Relu", "Abs"))
    paths = tool.save(a, "a.onnx"), tool.save(b, "b.onnx")
    assert graphlathe.stats(a) == tool.report("stats", paths[0])
    assert graphlathe.check(a) == tool.report("check", paths[0])
    misfit = tool.save(sketch(17, "float[4] x", "y = Softmax(x)"), "misfit.onnx")
    for_target = tool.report("check", misfit, "--target", "tensorrt", status=1)
    assert graphlathe.check(misfit, target="tensorrt") == for_target != graphlathe.check(misfit)
    assert graphlathe.diff(a, b) == tool.report("diff", *paths)
    assert graphlathe.side_by_side(a, b) == tool.report("sbs", *paths)
    assert graphlathe.side_by_side(a, b, atol=100)["outputs_agree"]
    validation = graphlathe.validate(a, b)
    assert not validation and validation == tool.report("validate", *paths, status=1)
    assert str(validation).startswith("MISS") and graphlathe.validate(a, a)
    assert pickle.loads(pickle.dumps(validation)).passed is False


@pytest.mark.parametrize(("arguments", "kind", "cause"), [
    ({"model": "absent.onnx"}, FileNotFoundError, "absent.onnx"),
    ({"output": "absent/out.onnx"}, graphlathe.MissingFileError, "folder"),
    ({"calibration": "absent.npz"}, FileNotFoundError, "absent.npz"),
    ({"model": b"no model"}, graphlathe.ModelError, "ONNX"),
    ({"model": onnx.GraphProto()}, TypeError, "GraphProto"),
    ({"calibration": {"other": [1], "more": [2]}}, graphlathe.DataError, "no array for"),
    ({"calibration": {"x": [[1], [2, 3]]}}, graphlathe.DataError, "no array of"),
    ({"calibration": []}, graphlathe.DataError, "none"),
    ({"precision": "fp4"}, graphlathe.OptionError, "fp16, bf16, int8"),
    ({"keep_fp32": "Add"}, graphlathe.OptionError, "need `precision`"),
    ({"target": "tpu"}, ValueError, "ort-cuda"),
    ({"runtime": "tpu"}, graphlathe.OptionError, "cuda"),
    ({"presicion": "fp16"}, TypeError, "presicion"),
    ({"opset": "high"}, graphlathe.OptionError, "opset"),
    ({"dims": {"nothing": 1}}, graphlathe.RefusedError, "nothing"),
    ({"precision": "fp16", "tolerance": 1e-9, "force_low": "MatMul"},
     graphlathe.ToleranceError, "misses"),
])  # fmt: skip
def test_errors(arguments, kind, cause, capfd):
    with pytest.raises(kind) as raised:
        graphlathe.optimize(**{"model": ENCODER, "output": "out.onnx", **arguments})
    assert cause in str(raised.value) + str(raised.value.__cause__)
    assert not list(Path().iterdir()) and capfd.readouterr() == ("", "")
    if kind is graphlathe.ToleranceError:
        assert pickle.loads(pickle.dumps(raised.value)).check["outputs"][0]["error"] > 1e-9


def test_each_flag_of_precision_is_a_keyword():
    section = tool.run("optimize", "--help").stdout.split("\nPrecision:")[1].split("\n\n")[0]
    flags = re.findall(r"^ +--([\w-]+)", section, re.MULTILINE)
    keywords = set(inspect.signature(graphlathe.optimize).parameters)
    assert {flag.replace("-", "_") for flag in flags} == keywords - {"model", "output", "options"}


def test_advice_names_keywords_and_not_flags():
    report = graphlathe.optimize(ENCODER).report
    assert any(note.endswith("; pass opset=23") for note in report["notes"])
    assert "verify=True" in str(report) and "--" not in str(report)
    with pytest.raises(graphlathe.FileError, match=r'dims=\{"batch": 1\}'):
        graphlathe.convert(ENCODER, "model.circle")


def test_numpy_scalars_serve_as_options():
    result = graphlathe.convert(ENCODER, opset=np.int64(18), verify=np.True_)
    assert result.report["after"]["opset"] == 18 and result.report["check"]


def test_it_logs_and_never_prints(caplog, capfd):
    model = parse(17, "(float[2] x) => (float[2] y, float[2] lost) { y = Neg(x) }")
    with caplog.at_level(logging.DEBUG, "graphlathe"):
        graphlathe.optimize(model, verify=True)
    levels = {record.levelname: record.getMessage() for record in caplog.records}
    assert "lost" in levels["WARNING"] and "checked" in levels["INFO"] and levels["DEBUG"]
    assert capfd.readouterr() == ("", "")


def test_an_exception_in_the_callback_stops_the_run():
    def stop(step):
        if step == "check":
            raise LookupError(threading.current_thread().name)

    with pytest.raises(LookupError, match="MainThread"):
        graphlathe.convert(parse(17, ENDLESS), "out.onnx", verify=True, progress=stop)
    assert not Path("out.onnx").exists()


def test_ctrl_c_is_honoured_while_other_threads_run():
    code = """import signal, sys, threading, time, graphlathe
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
def announce():  # it needs the GIL, long after the run has begun
    time.sleep(0.5)
    print("running", flush=True)
try:
    watch = lambda step: step == "check" and threading.Thread(target=announce).start()
    graphlathe.convert(sys.argv[1], "out.onnx", verify=True, progress=watch)
except KeyboardInterrupt:
    print("interrupted", graphlathe.validate(sys.argv[2], sys.argv[2]).passed)"""
    with python(code, tool.save(parse(17, ENDLESS), "m.onnx"), ENCODER) as child:
        try:
            assert child.stdout.readline() == "running\n"
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0] == "interrupted True\n"
        finally:
            child.kill()
    assert not Path("out.onnx").exists()


def convert_the_encoder(_=None):
    return graphlathe.optimize(ENCODER, precision="fp16", calibration=FEEDS).to_bytes()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_forked_processes(from_the_command):
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert set(pool.map(convert_the_encoder, range(3))) == {from_the_command}
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(convert_the_encoder).get(120) == from_the_command


def test_it_works_beside_a_live_session_of_onnxruntime():
    session = onnxruntime.InferenceSession(ENCODER)
    before = session.run(None, FEEDS)[0]
    half = onnxruntime.InferenceSession(convert_the_encoder())
    np.testing.assert_array_equal(session.run(None, FEEDS)[0], before)
    np.testing.assert_allclose(half.run(None, FEEDS)[0], before, atol=0.02 * np.abs(before).max())


def test_it_finds_its_own_interpreters_runtime_and_imports_nothing_heavy():
    code = """import sys, graphlathe
print(graphlathe.validate(sys.argv[1], sys.argv[1], runtime=graphlathe.Runtime(offline=True))["evaluator"])
print({"numpy", "onnx", "onnxruntime", "torch"} & set(sys.modules))"""  # noqa: E501
    with python(code, ENCODER, env={"PATH": "", "HOME": os.getcwd()}) as child:
        assert child.stdout.read() == f"ONNX Runtime {onnxruntime.__version__} (cpu)\nset()\n"


def test_no_onnxruntime_package_is_a_dependency():
    assert sorted(importlib.metadata.requires("graphlathe")) == ["numpy", "onnx"]


def test_a_job_for_a_gpu_is_done_in_a_process_of_its_own():
    steps, cleaned = [], graphlathe.optimize(ENCODER)
    result = graphlathe.convert(cleaned, opset=18, runtime="cuda", progress=steps.append)
    assert result.to_bytes() == graphlathe.convert(cleaned, opset=18).to_bytes()
    assert "legalize" in steps
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        assert "cuda" in graphlathe.validate(ENCODER, result, FEEDS, runtime="cuda")["evaluator"]
    else:
        with pytest.raises(graphlathe.RunError, match="onnxruntime-gpu"):
            graphlathe.validate(ENCODER, result, FEEDS, runtime="cuda")


def test_the_wheel_has_the_command_and_true_stubs(from_the_command):
    command = Path(sys.executable).with_name("graphlathe")
    flags = ["-o", "out.onnx", "--precision", "fp16", "--calibration", ENCODER_DATA]
    subprocess.run([command, "optimize", ENCODER, *flags], check=True, capture_output=True)
    assert Path("out.onnx").read_bytes() == from_the_command
    assert subprocess.run([command, "nonsense"], capture_output=True).returncode == 2
    assert graphlathe.__version__ in tool.run("--version").stdout
    stubtest = [sys.executable, "-m", "mypy.stubtest", "graphlathe._native"]
    checked = subprocess.run(stubtest, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_edits_to_the_message_are_saved():
    result = graphlathe.convert(ENCODER)
    result.model.doc_string = "edited"
    result.save("out.onnx")
    assert (
        onnx.load("out.onnx").doc_string == graphlathe.convert(result).model.doc_string == "edited"
    )
