"""Precision plans: saving, editing and applying them."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from support import judge, tool
from support.kit import sketch
from support.tool import ENCODER, ENCODER_DATA, RESULT, SOURCE, run

PLAN, REPEATED = Path("plan.json"), Path("repeated.onnx")
DATA = ("--calibration", ENCODER_DATA)
FP16 = ("--precision", "fp16", *DATA)
NO_RUNTIME = {"ORT_DYLIB_PATH": "absent.so"}


def save(*flags, model=ENCODER):
    run("optimize", model, "-o", RESULT, "--save-plan", PLAN, *flags)
    return json.loads(PLAN.read_text())


def repeat(*flags, model=ENCODER, **options):
    return run("optimize", model, "-o", REPEATED, "--plan", PLAN, *flags, **options)


def refusal(*flags, model=ENCODER):
    message = repeat(*flags, model=model, status=1).stderr
    assert not REPEATED.exists()
    return message


def first_product(plan):
    return next(entry for entry in plan["nodes"] if entry["op"] == "MatMul")


def wide_products(path):
    return [
        node.name
        for node, types in judge.typed_nodes(onnx.load(path))
        if node.op_type == "MatMul"
        and types[node.input[0]].tensor_type.elem_type == TensorProto.FLOAT
    ]


@pytest.fixture
def plan():
    return save(*FP16)


@pytest.mark.parametrize(
    "flags",
    [
        FP16,
        ("--precision", "bf16", *DATA),
        ("--precision", "fp16"),
        (*FP16, "--opset", 23),
        (*FP16, "--opset", 13),
        (*FP16, "--low-io"),
        (*FP16, "--dim", "batch=1"),
        (*FP16, "--max-ir-version", 7),
        (*FP16, "--keep-fp32", r"/layer\.[0]{1,2}"),
        (*FP16, "--activation-max", 4),
        (*FP16, "--tolerance", 0.0015),
        (*FP16, "--skip", "layer-norm"),
    ],
    ids=lambda flags: " ".join(str(word) for word in flags if word not in DATA),
)
def test_unedited_plan_gives_the_same_bytes_with_no_runtime(flags):
    save(*flags)
    report = json.loads(repeat("--json", env=NO_RUNTIME).stdout)
    assert REPEATED.read_bytes() == RESULT.read_bytes()
    assert report["plan_is_unedited"] is True and report["check"] is None


@pytest.mark.parametrize(
    "body",
    [
        """h = MatMul(x, w)  y = Loop(n, go, h) <body = b (int64 i, bool c, float[B,8] s) =>
            (bool d, float[B,8] t) { d = Identity(c)  t = MatMul(s, w) }>""",
        """h = MatMul(x, w)  large = Mul(h, k)  s = Add(large, h)
            t = LayerNormalization(s, gain)  y = MatMul(t, w)""",
    ],
    ids=["loop", "rescaled-stream"],
)
def test_plan_of_a_restructured_model(body):
    weights = "float[8,8] w, float[8] gain, int64 n = {3}, bool go = {1}, float k = {1e5}"
    model = sketch(17, "float[B,8] x", body, weights)
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    for node in model.graph.node:
        node.name = ""
    onnx.save(model, SOURCE)
    save("--precision", "fp16", model=SOURCE)
    repeat(model=SOURCE, env=NO_RUNTIME)
    assert REPEATED.read_bytes() == RESULT.read_bytes()


def test_plan_says_what_the_report_says():
    done = run("optimize", ENCODER, "-o", RESULT, *FP16, "--save-plan", PLAN, "--json")
    report, plan = json.loads(done.stdout), json.loads(PLAN.read_text())
    assert (plan["plan_version"], plan["pipeline"]) == (2, report["pipeline"])
    assert [(n["node"], n["precision"] == "fp16", n["reason"]) for n in plan["nodes"]] == [
        (d["node"], d["low"], d["why"]) for d in report["precision"]["decisions"]
    ]


def test_edit_is_applied_and_reported_as_unchecked(plan):
    first_product(plan)["precision"] = "fp32"
    PLAN.write_text(json.dumps(plan))
    assert "NOT RUN" in repeat(env=NO_RUNTIME).stdout
    assert wide_products(REPEATED) == [first_product(plan)["node"]]
    report = json.loads(repeat(*DATA, "--json").stdout)
    assert report["plan_is_unedited"] is False
    assert 0 < report["check"]["outputs"][0]["error"] < 0.01


@pytest.mark.parametrize("key", ["opset", "pipeline", "peaks"])
def test_edit_outside_the_nodes_is_not_taken_as_checked(key):
    plan = save(*FP16, "--opset", 17)
    plan[key] = {
        "opset": 18,
        "pipeline": plan["pipeline"].replace("type=fp16", 'type=fp16,low-io=".*"'),
        "peaks": plan["peaks"] | {"/embeddings/Add_8_output": 1e7},
    }[key]
    PLAN.write_text(json.dumps(plan))
    done = repeat("--json", status=None)
    assert done.returncode == 1 or json.loads(done.stdout)["plan_is_unedited"] is False


def test_unlisted_node_stays_fp32(plan):
    dropped = first_product(plan)
    plan["nodes"].remove(dropped)
    PLAN.write_text(json.dumps(plan))
    repeat()
    assert wide_products(REPEATED) == [dropped["node"]]


def test_layout_and_comments_are_no_edit(plan):
    plan["nodes"] = [{"precision": n["precision"], "node": n["node"]} for n in plan["nodes"][::-1]]
    PLAN.write_text(json.dumps(plan, indent="\t"), encoding="utf-8-sig", newline="\r\n")
    assert json.loads(repeat("--json").stdout)["plan_is_unedited"] is True
    assert REPEATED.read_bytes() == RESULT.read_bytes()


def test_edit_that_misses_the_tolerance_writes_nothing():
    weights = "float[8,8] w, float k = {1e5}"
    onnx.save(sketch(17, "float[B,8] x", "h = Mul(x, k)  y = MatMul(h, w)", weights), SOURCE)
    np.save("x.npy", np.full((2, 8), 3, np.float32))
    plan = save("--precision", "fp16", "--calibration", "x.npy", model=SOURCE)
    for entry in plan["nodes"]:
        entry["precision"] = "fp16"
    PLAN.write_text(json.dumps(plan))
    assert "tolerance" in refusal("--calibration", "x.npy", model=SOURCE)


def test_check_of_a_plan_fits_samples_to_its_fixed_shapes():
    save(*FP16, "--dim", "batch=1")
    rows = len(np.load(ENCODER_DATA)["input_ids"])
    assert json.loads(repeat(*DATA, "--json").stdout)["check"]["batches"] == rows


@pytest.mark.usefixtures("plan")
@pytest.mark.parametrize("change", ["weight", "operator", "attribute"])
def test_other_model_is_refused(change):
    model = onnx.load(ENCODER)
    nodes = {node.op_type: node for node in model.graph.node}
    if change == "weight":
        weight = model.graph.initializer[0]
        values = numpy_helper.to_array(weight).copy()
        values.flat[values.size // 2] += 1e-3
        weight.CopyFrom(numpy_helper.from_array(values, weight.name))
    elif change == "operator":
        nodes["Erf"].op_type = "Tanh"
    else:
        nodes["Softmax"].attribute[0].i = 2
    onnx.save(model, SOURCE)
    assert "another model" in refusal(model=SOURCE)


@pytest.mark.usefixtures("plan")
@pytest.mark.parametrize("stored", [("copy.onnx", "--external-data"), ("copy.glir",)], ids=str)
def test_same_model_stored_another_way_is_accepted(stored):
    run("convert", ENCODER, "-o", *stored)
    repeat(model=stored[0])
    assert REPEATED.read_bytes() == RESULT.read_bytes()


def test_newer_version_is_refused(plan):
    PLAN.write_text(json.dumps({"new_key": 1, **plan, "plan_version": 4}))
    message = refusal()
    assert PLAN.name in message and "version 4" in message


@pytest.mark.parametrize(
    ("damage", "culprit"),
    [
        (lambda text: "", "the file is empty"),
        (lambda text: text[: len(text) // 2], "EOF"),
        (lambda text: text.replace('"opset": null,', '"opset": null'), "line 7"),
        (lambda text: text.replace('"peaks"', '"peeks"'), "peeks"),
        (lambda text: "{}", "plan_version"),
    ],
    ids=["empty", "truncated", "missing-comma", "misspelt-key", "no-plan"],
)
@pytest.mark.usefixtures("plan")
def test_bad_json_is_named(damage, culprit):
    PLAN.write_text(damage(PLAN.read_text()))
    message = refusal()
    assert PLAN.name in message and culprit in message


@pytest.mark.parametrize(
    ("edit", "culprit"),
    [
        ({"node": "absent"}, "absent"),
        ({"precision": "bf16"}, "bf16"),
        ({"node": "/embeddings/Add_8"}, "twice"),
    ],
)
def test_bad_entry_is_named(plan, edit, culprit):
    first_product(plan).update(edit)
    PLAN.write_text(json.dumps(plan))
    assert culprit in refusal()


def test_missing_plan_is_named():
    assert PLAN.name in refusal()


@pytest.mark.parametrize("flags", [("--precision", "bf16"), ("--opset", 18), ("--dim", "batch=1")])
def test_flags_that_a_plan_holds_are_wrong_usage(flags):
    assert flags[0] in repeat(*flags, status=2).stderr


def test_a_forced_miss_writes_all_but_the_model_and_says_what_to_try():
    flags = (*FP16, "--force-low", "MatMul", "--tolerance", 1e-7, "--json")
    files = ("--save-plan", PLAN, "--report", "page.html")
    done = run("optimize", ENCODER, "-o", RESULT, *flags, *files, status=1)
    report = json.loads(done.stdout)
    assert report["output"] is None and report["check"]["outputs"][0]["error"] > 1e-7
    assert "--force-low" in done.stderr and not RESULT.exists()
    assert "No model was written" in Path("page.html").read_text()

    apply = ("optimize", ENCODER, "-o", RESULT, "--plan", PLAN)
    assert "missed its check" in run(*apply, status=1).stderr
    done = run(*apply, "--calibration", tool.ENCODER_DATA, "--json", status=1)
    assert "plan's nodes" in done.stderr and json.loads(done.stdout)["check"]["outputs"]
    assert not RESULT.exists()


@pytest.mark.parametrize("path", [str(SOURCE), "refused.onnx", "absent/plan.json"])
def test_plan_that_cannot_be_saved_writes_no_model(path):
    model = onnx.load(ENCODER)
    assert path in tool.refusal(model, "optimize", *FP16, "--save-plan", path)
    assert onnx.load(SOURCE) == model


def test_a_plan_of_the_first_release_is_fitted_to_todays_fusions():
    PLAN.write_bytes((tool.ROOT / "tests/rust/fixtures/encoder.v1.plan.json").read_bytes())
    report = json.loads(repeat("--json", env=NO_RUNTIME).stdout)
    assert report["plan_was_fitted"]
    types = {
        node.op_type: types[node.input[0]].tensor_type.elem_type
        for node, types in judge.typed_nodes(onnx.load(REPEATED))
    }
    assert (types["Gelu"], types["Attention"]) == (TensorProto.FLOAT, TensorProto.FLOAT16)
    assert not wide_products(REPEATED)
    assert "NOT RUN" in repeat().stdout
    assert json.loads(repeat("--json", *DATA).stdout)["check"]["batches"] == 1
    PLAN.write_text(PLAN.read_text().replace("/embeddings/Add_8", "/embeddings/Ad_8"))
    assert 'are ignored: "/embeddings/Ad_8"' in repeat().stdout
