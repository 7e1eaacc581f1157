"""Commands, flags, reports and exit statuses."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper

from support import judge, tool
from support.kit import Case, parse, sketch
from support.tool import ENCODER, ENCODER_DATA, RESULT, SOURCE, apply, refusal, run

WRITE = (ENCODER, "-o", RESULT)


@pytest.fixture
def encoder():
    return onnx.load(ENCODER)


def shape(value):
    return [d.dim_param or d.dim_value for d in value.type.tensor_type.shape.dim]


@pytest.mark.parametrize("command", ["convert", "optimize"])
@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("--input-shape input_ids=2,7 --input-shape attention_mask=2,7", [2, 7]),
        ("--dim batch=1", [1, "sequence"]),
        ("--dim batch=N --dim sequence=16", ["N", 16]),
        ("--dim batch=sequence --dim sequence=batch", ["sequence", "batch"]),
    ],
)
def test_dimensions_are_fixed(encoder, command, flags, sizes):
    result = apply(encoder, command, *flags.split())
    onnx.checker.check_model(result, full_check=True)
    assert [shape(value) for value in result.graph.input] == [sizes, sizes]
    assert shape(result.graph.output[0]) == [*sizes, 48]
    run("validate", RESULT, ENCODER)


@pytest.mark.parametrize(
    ("flags", "culprit"),
    [
        ("--input-shape pixels=1,3", "pixels"),
        ("--input-shape input_ids=1,2,3", "input_ids"),
        ("--input-shape input_ids=-4,2", "-4"),
        ("--dim rows=1", "rows"),
        ("--dim batch=-1", "-1"),
        ("--skip no-such-pass", "no-such-pass"),
        ("--precision fp4", "fp4"),
        ("--precision fp16 --calibration absent.npz", "absent.npz"),
        ("--provider abacus", "abacus"),
        ("--verify --ort-library absent.so", "absent.so"),
    ],
)
def test_bad_flag_is_named(flags, culprit):
    done = run("optimize", *WRITE, *flags.split(), status=None)
    assert done.returncode and culprit in done.stderr
    assert not RESULT.exists()


@pytest.mark.parametrize("words", ["", "compile", "convert a.onnx", "check", "passes --loud"])
def test_wrong_usage(words):
    assert "Usage" in run(*words.split(), status=2).stderr


def test_missing_input():
    assert "absent.onnx" in run("convert", "absent.onnx", "-o", RESULT, status=1).stderr


def test_lowest_ir_version_is_chosen(encoder):
    encoder.ir_version = onnx.IR_VERSION
    assert apply(encoder, "optimize").ir_version == 8
    assert apply(encoder, "convert").ir_version == onnx.IR_VERSION


def test_max_ir_version(encoder):
    encoder.ir_version = 10
    encoder.graph.node[0].metadata_props.add(key="source", value="model.py:3")
    result = apply(encoder, "convert", "--max-ir-version", 8)
    assert result.ir_version <= 8 and not result.graph.node[0].metadata_props
    assert "IR" in refusal(encoder, "convert", "--opset", 21, "--max-ir-version", 8)


def test_external_data(encoder):
    result = apply(encoder, "convert", "--external-data")
    assert (
        RESULT.stat().st_size < ENCODER.stat().st_size / 4 < Path(f"{RESULT}.data").stat().st_size
    )
    assert judge.canonical(result) == judge.canonical(encoder)
    run("validate", ENCODER, RESULT, "--inputs", ENCODER_DATA, "--tolerance", 1e-9)


@pytest.mark.parametrize(
    "words",
    [
        ("optimize", *WRITE),
        ("optimize", *WRITE, "--precision", "fp16", "--calibration", ENCODER_DATA, "--explain"),
        ("convert", *WRITE, "--timings"),
        ("transform", *WRITE, "--passes", "sort", "--dump", "ir"),
        ("validate", ENCODER, ENCODER),
        ("check", ENCODER),
        ("print", ENCODER),
        ("passes",),
    ],
    ids=lambda words: words[0],
)
def test_json_is_all_that_is_printed(words):
    assert json.loads(run(*words, "--json").stdout)


def test_report_counts_are_true(encoder):
    report = json.loads(run("optimize", *WRITE, "--json").stdout)
    for key, model in (("before", encoder), ("after", onnx.load(RESULT))):
        assert report[key]["nodes"] == len(model.graph.node)
        assert report[key]["opset"] == judge.opset_of(model)


def test_reported_pipeline_gives_the_same_model(encoder):
    pipeline = json.loads(run("optimize", *WRITE, "--json").stdout)["pipeline"]
    optimized = onnx.load(RESULT)
    assert apply(encoder, "transform", "--passes", pipeline) == optimized


def test_the_list_of_passes_in_the_manual_is_the_registrys():
    script = [sys.executable, tool.ROOT / "scripts/pass_list.py", tool.BINARY]
    assert (
        subprocess.check_output(script, text=True) == (tool.ROOT / "docs/pass-list.md").read_text()
    )


def commands(*path):
    listed = re.search(r"Commands:\n(.*?)\n\n", run(*path, "--help").stdout, re.S)
    for name in re.findall(r"^  (?!help)(\S+)", listed[1] if listed else "", re.M):
        yield (*path, name)
        yield from commands(*path, name)


def test_every_command_has_an_example_that_parses_and_completes():
    paths = list(commands())
    assert len(paths) > 20
    scripts = [run("completions", shell).stdout for shell in ("bash", "zsh", "fish")]
    for path in paths:
        example = run(*path, "--help").stdout.split("Example:\n")[1].splitlines()[0]
        program, *words = shlex.split(re.split(r" [|>] ", example)[0])
        assert (program, *words[: len(path)]) == ("graphlathe", *path)
        assert run(*words, status=None).returncode != 2, example
        assert all(path[-1] in script for script in scripts)


def test_bash_completes_a_flag():
    Path("script").write_text(run("completions", "bash").stdout)
    ask = "COMP_WORDS=(graphlathe sbs --rep); COMP_CWORD=2; _graphlathe graphlathe --rep sbs"
    shell = ["bash", "-c", f'. ./script; {ask}; echo "${{COMPREPLY[@]}}"']
    assert {"--replay", "--report"} <= set(subprocess.check_output(shell, text=True).split())


def test_every_listed_pass_runs_alone():
    names = set(re.findall(r"^[a-z0-9-]+", run("passes").stdout, re.M))
    assert {"infer-shapes", "fuse-layer-norm", "convert-opset"} <= names
    options = {
        "convert-opset": "{to=17}",
        "cap-ir-version": "{at=10}",
        "mixed-precision": "{type=fp16}",
        "quantize": "{type=int8}",
    }
    # Circle's passes need one another, and leave no ONNX.
    for name in sorted(name for name in names if not name.startswith("circle-")):
        pipeline = name + options.get(name, "")
        run("transform", *WRITE, "--passes", pipeline, "--verify", "--inputs", ENCODER_DATA)
        onnx.checker.check_model(RESULT, full_check=True)


@pytest.mark.parametrize(
    ("pipeline", "culprit"),
    [("sort,polish", "polish"), ("convert-opset{too=17}", "too"), ("fixpoint(sort", ")")],
)
def test_bad_pipeline(pipeline, culprit):
    done = run("transform", *WRITE, "--passes", pipeline, status=None)
    assert done.returncode and culprit in done.stderr


@pytest.mark.parametrize("limit", [0, 2])
def test_stop_after(encoder, limit):
    pipeline = "canonicalize,fixpoint(fuse-layer-norm),legalize"
    result = apply(encoder, "transform", "--passes", pipeline, "--stop-after", limit, "--verify")
    assert sum(node.op_type == "LayerNormalization" for node in result.graph.node) == limit


def test_disconnected_output_is_removed():
    model = parse(17, "(float[2] x) => (float[2] y, float[2] lost, float[2] x) { y = Neg(x) }")
    assert [value.name for value in apply(model, "optimize").graph.output] == ["y", "x"]


def test_custom_operator_is_reported():
    onnx.save(parse(17, "(float[2] x) => (float[2] y) { y = acme.Gate(x) }", "acme"), SOURCE)
    done = run("optimize", SOURCE, "-o", RESULT)
    assert re.search("acme.*Gate", done.stdout + done.stderr)


def test_check_lists_every_error_by_node():
    text = """(float[2,3] x, int64[2,3] i) =>
        (float[2,3] a, float[2,3] b, float[2,3] c, float[2,3] d) {
        a = MatMul(x, x)  b = Relu(x)  c = Add(x, i)  d = Softmax<axis=5>(x) }"""
    model = parse(17, text)
    onnx.save(model, SOURCE)
    done = run("check", SOURCE, status=1)
    named = [node.name in done.stdout + done.stderr for node in model.graph.node]
    assert named == [True, False, True, True]
    assert len(json.loads(run("check", SOURCE, "--json", status=1).stdout)["errors"]) == 3


@pytest.mark.parametrize(
    "node",
    [
        "Transpose<perm=[0,0]>(x)",
        "Transpose<perm=[0,7]>(x)",
        "Concat(x, x)",
        "Concat<axis=-9>(x, x)",
        "Relu(x, x)",
        "Relu<slope=1>(x)",
        "Cast<to=99>(x)",
        "Reshape(x, pair)",
        "Unsqueeze(x, zeros)",
        'Slice(x, zeros, pair, "", zeros)',
        "Flatten<axis=9223372036854775807>(x)",
        "MaxPool<kernel_shape=[2], strides=[0]>(cube)",
        "Conv<group=0>(cube, cube)",
        "DepthToSpace<blocksize=0>(x)",
        'Einsum<equation="ij,jk->ik">(x)',
    ],
)
def test_invalid_node_is_named(node):
    text = f"""(float[2,3] x, float[1,2,3] cube) => (float[?,?] y)
        <int64[2] pair = {{4, 5}}, int64[2] zeros = {{0, 0}}> {{ t = {node}  y = Neg(t) }}"""
    model = parse(17, text)
    assert model.graph.node[0].name in refusal(model, "optimize")


def test_check_names_a_misspelt_operator():
    onnx.save(parse(17, "(float[2] x) => (float[2] y) { y = Rellu(x) }"), SOURCE)
    assert "Rellu" in run("check", SOURCE, status=None).stdout


def test_printed_model_parses_back():
    onnx.save(sketch(17, "float[B,4] x", "h = Mul(x, k)  y = Relu(h)", "float k = {3}"), SOURCE)
    text = run("print", SOURCE).stdout
    assert "Relu" in text
    Path("model.glir").write_text(text)
    run("validate", SOURCE, "model.glir")


@pytest.mark.parametrize("body", ["y = Abs(x)", "y = Sqrt(x)", "y = Concat<axis=0>(x, x)"])
def test_validate_names_the_output_that_differs(body):
    for path, text in ((SOURCE, "y = Identity(x)"), (RESULT, body)):
        onnx.save(sketch(17, "float[4] x", f"same = Neg(x)  {text}"), path)
    np.savez("data.npz", x=np.array([1, -2, 3, 4], "f4"))
    done = run("validate", SOURCE, RESULT, "--inputs", "data.npz", status=1)
    assert re.search(r"\by\b", done.stdout + done.stderr)


def test_metadata_survives_a_change_of_precision():
    model = sketch(17, "float[B,8] x", "y = MatMul(x, w)", "float[8,8] w")
    helper.set_model_props(model, {"labels": "a,b"})
    model.doc_string = model.graph.input[0].doc_string = "kept"
    result = judge.check(Case("fp16", model))
    assert result.doc_string == result.graph.input[0].doc_string == "kept"


def test_offline_with_no_runtime(tmp_path):
    bare = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "PATH": str(tmp_path)}
    run("optimize", *WRITE, "--offline", env=bare)  # exact rewrites need no runtime
    done = run("validate", ENCODER, RESULT, "--offline", env=bare, status=None)
    if done.returncode == 0:
        pytest.skip("the system has an ONNX Runtime library")
    assert done.returncode == 1 and "--offline" in done.stderr and "ORT_DYLIB_PATH" in done.stderr


def test_library_flag_comes_before_the_environment():
    flags = ("--ort-library", os.environ["ORT_DYLIB_PATH"], "--json")
    done = run("validate", ENCODER, ENCODER, *flags, env={"ORT_DYLIB_PATH": "absent.so"})
    assert ort.__version__ in json.loads(done.stdout)["evaluator"]


@pytest.mark.skipif("CUDAExecutionProvider" in ort.get_available_providers(), reason="has CUDA")
def test_cuda_on_a_cpu_library_is_an_error():
    assert "CUDA" in run("validate", ENCODER, ENCODER, "--provider", "cuda", status=1).stderr
