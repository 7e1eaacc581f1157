"""Mixed precision at a model's edges: its ports, custom operators, tolerances and sample data."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from support import judge, rounding, tool
from support.kit import parse, sketch, weight
from support.tool import ENCODER, ENCODER_DATA, RESULT, SOURCE

F32, F16, BF16 = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16
FP16 = ("--precision", "fp16")


def optimized(model, *flags):
    """The result and the report."""
    onnx.save(model, SOURCE)
    done = tool.run("optimize", SOURCE, "-o", RESULT, "--json", *flags)
    onnx.checker.check_model(RESULT, full_check=True)
    return onnx.load(RESULT), json.loads(done.stdout)


def operand_types(model, op):
    """For each node of the operator, the element types of its inputs."""
    return [
        [types[name].tensor_type.elem_type for name in node.input]
        for node, types in judge.typed_nodes(model)
        if node.op_type == op
    ]


def errors(model, result, feeds):
    got, want = (rounding.run_as_device(m, feeds) for m in (result, model))
    return [judge.relative_error(*pair) for pair in zip(got, want, strict=True)]


def cached():
    text = """(float[B,8] x, float[B,8] past, int64[B] ids) => (float[B,8] y, float[B,8] present)
        <float[8,8] w, float[8,8] v, float[4,8] table> {
        e = Gather(table, ids)  s = Add(x, e)  h = MatMul(s, w)
        present = Add(past, h)  y = MatMul(present, v) }"""
    return parse(17, text)


@pytest.mark.parametrize(("precision", "low"), [("fp16", F16), ("bf16", BF16)])
@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ((), ""),
        (("--low-io",), "x past y present"),
        (("--low-io=y",), "y"),
        (("--low-io=p",), "past present"),
        (("--low-io=x", "--low-io=pre|y"), "x y present"),
    ],
    ids=str,
)
def test_low_io(flags, names, precision, low):
    model = cached()
    result, _ = optimized(model, "--precision", precision, *flags)
    wanted = judge.port_types(model) | dict.fromkeys(names.split(), low)
    assert list(judge.port_types(result).items()) == list(wanted.items())
    casts = [node for node in result.graph.node if node.op_type == "Cast"]
    assert len(casts) <= 4 - len(names.split())
    feeds = {"x": weight("x", 3, 8), "past": weight("past", 3, 8), "ids": np.array([0, 3, 1])}
    assert max(errors(model, result, feeds)) < (0.01 if low == F16 else 0.05)


@pytest.mark.parametrize("pattern", ["absent", "ast", "ids"])
def test_low_io_that_matches_no_float_port_is_refused(pattern):
    assert pattern in tool.refusal(cached(), "optimize", *FP16, f"--low-io={pattern}")


def test_low_io_around_a_node_that_stays_fp32():
    result, _ = optimized(cached(), *FP16, "--low-io", "--keep-fp32", "Add")
    assert set(judge.port_types(result).values()) == {F16, TensorProto.INT64}
    assert operand_types(result, "Add") == [[F32, F32]] * 2


def test_low_io_for_outputs_that_are_inputs_or_weights():
    text = """(float[2,8] x, float[8,8] w) => (float[2,8] y, float[2,8] x, float[8] c)
        <float[8] c> { y = MatMul(x, w) }"""
    model = parse(17, text, w=weight("w", 8, 8))
    result, _ = optimized(model, *FP16, "--low-io")
    assert judge.port_types(result) == dict.fromkeys("xwyc", F16)
    assert [v.name for v in result.graph.output] == ["y", "x", "c"]
    outputs = rounding.plain_session(result).run(None, {"x": np.eye(2, 8, dtype=np.float16)})
    np.testing.assert_allclose(outputs[0], weight("w", 8, 8)[:2], rtol=1e-3)


def test_low_output_that_overflows_is_refused():
    body = "h = MatMul(x, w)  y = Mul(h, k)"
    model = sketch(17, "float[B,8] x", body, "float[8,8] w, float k = {1e6}")
    message = tool.refusal(model, "optimize", *FP16, "--low-io=y")
    assert '"y"' in message and "infinity" in message


def with_custom_operator():
    text = """(float[B,8] x) => (float[B,8] y) <float[8,8] w, float[8,8] v> {
        h = MatMul(x, w)  g = vendor.Gate<limit=0.5, mode="soft">(h, x)  y = MatMul(g, v) }"""
    model = parse(17, text, domain="vendor")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("g", F32, ["B", 8]))
    return model


def test_custom_operator_passes_through():
    model = with_custom_operator()
    result, report = optimized(model, *FP16)
    before, after = (next(n for n in m.graph.node if n.domain) for m in (model, result))
    assert (after.domain, after.op_type, after.name) == ("vendor", "Gate", before.name)
    assert after.attribute == before.attribute
    assert ("vendor", 1) in [(o.domain, o.version) for o in result.opset_import]
    assert operand_types(result, "Gate") == [[F32, F32]]
    assert operand_types(result, "MatMul") == [[F16, F16], [F32, F32]]
    reasons = [decision["reason"] for decision in report["precision"]["decisions"]]
    assert reasons == ["heavy", "custom-operator", "unchecked"]
    assert report["check"]["partial"] and any("Gate" in note for note in report["notes"])


@pytest.mark.parametrize(
    ("spec", "inputs", "output"),
    [
        ("Gate:fp16", [F16, F16], F16),
        ("Gate:fp32", [F32, F32], F32),
        ("Gate:[fp32,fp16]:[fp16]", [F32, F16], F16),
        ("Gate:[fp16,fp16]:[fp32]", [F16, F16], F32),
    ],
)
def test_custom_precision(spec, inputs, output):
    result, _ = optimized(with_custom_operator(), *FP16, "--custom-precision", spec)
    gate = next(node for node in result.graph.node if node.domain)
    types = {value.name: value.type for value in result.graph.value_info}
    assert operand_types(result, "Gate") == [inputs]
    assert types[gate.output[0]].tensor_type.elem_type == output


def test_custom_result_of_undeclared_type_is_cast_back():
    model = with_custom_operator()
    del model.graph.value_info[:]
    result, _ = optimized(model, *FP16, "--custom-precision", "Gate:fp16")
    assert [node.op_type for node in result.graph.node][-3:] == ["Gate", "Cast", "MatMul"]


def test_custom_precision_for_no_operator_is_named():
    onnx.save(with_custom_operator(), SOURCE)
    flags = (*FP16, "--custom-precision", "Gaet:fp16")
    done = tool.run("optimize", SOURCE, "-o", RESULT, *flags, status=None)
    assert "Gaet" in done.stdout + done.stderr


def test_custom_operator_cannot_be_forced():
    result, _ = optimized(with_custom_operator(), *FP16, "--force-low", ".*")
    assert operand_types(result, "Gate") == [[F32, F32]]


def two_heads():
    body = "a = MatMul(x, w)  b = MatMul(x, v)"
    return sketch(17, "float[B,8] x", body, "float[8,8] w, float[8,8] v")


@pytest.mark.parametrize(
    ("given", "tolerances"),
    [
        ((), [0.01, 0.01]),
        (("b=0.5",), [0.01, 0.5]),
        (("a=0.5", "0.1"), [0.5, 0.1]),
        (("a=0.5", "a=0.2"), [0.2, 0.01]),
    ],
)
def test_tolerance_of_each_output(given, tolerances):
    _, report = optimized(two_heads(), *FP16, *(f"--tolerance={text}" for text in given))
    assert [output["tolerance"] for output in report["check"]["outputs"]] == tolerances


def test_tight_tolerance_widens_only_its_output():
    result, _ = optimized(two_heads(), *FP16, "--tolerance", "b=1e-6")
    a, b = errors(two_heads(), result, {"x": weight("x", 5, 8)})
    assert b < 1e-6 < a < 0.01


def test_only_the_output_that_misses_is_named():
    flags = (*FP16, "--force-low", "MatMul", "--tolerance", "b=1e-6")
    message = tool.refusal(two_heads(), "optimize", *flags)
    assert '"b"' in message and '"a"' not in message


def test_tolerance_for_no_output_is_refused():
    assert '"c"' in tool.refusal(two_heads(), "optimize", *FP16, "--tolerance", "c=0.1")


def test_validate_takes_a_tolerance_for_each_output():
    optimized(two_heads(), *FP16)
    done = tool.run("validate", SOURCE, RESULT, "--tolerance", "b=1e-6", status=1)
    assert [line.split()[0] for line in done.stdout.splitlines()[:2]] == ["ok", "MISS"]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.01), ("bf16", 0.05)])
def test_no_data_gives_a_model_that_is_right_on_real_data(precision, tolerance):
    model = onnx.load(ENCODER)
    result, report = optimized(model, "--precision", precision)
    assert report["check"]["generated_inputs"] and report["precision"]["low_weight_share"] == 1
    assert 0 < max(errors(model, result, dict(np.load(ENCODER_DATA)))) < tolerance
    assert optimized(model, "--precision", precision)[0] == result


def test_no_data_leaves_more_headroom():
    body = "s = Add(x, k)  y = MatMul(s, w)"
    model = sketch(17, "float[B,8] x", body, "float[8,8] w, float k = {5000}")
    np.save("x.npy", weight("x", 4, 8))
    assert operand_types(optimized(model, *FP16)[0], "MatMul") == [[F32, F32]]
    calibrated, _ = optimized(model, *FP16, "--calibration", "x.npy")
    assert operand_types(calibrated, "MatMul") == [[F16, F16]]


def test_model_that_fails_on_generated_inputs_asks_for_data():
    body = "r = Reshape(x, sevens)  y = MatMul(r, w)"
    model = sketch(17, "float[N] x", body, "float[7,7] w, int64[2] sevens = {-1, 7}")
    assert "--calibration" in tool.refusal(model, "optimize", *FP16)


def polygraphy(*feeds):
    """The flags for these feeds, saved as `polygraphy run --save-inputs` saves them."""

    def encoded(array):
        np.save(file := io.BytesIO(), array)
        return {"array": base64.b64encode(file.getvalue()).decode(), "polygraphy_class": "ndarray"}

    saved = [{name: encoded(array) for name, array in feed.items()} for feed in feeds]
    Path("inputs.json").write_text(json.dumps(saved, indent=4))
    return "--calibration", "inputs.json"


def test_polygraphy_data_does_what_npz_does():
    model = onnx.load(ENCODER)
    result, report = optimized(model, *FP16, *polygraphy(dict(np.load(ENCODER_DATA))))
    wanted, wanted_report = optimized(model, *FP16, "--calibration", ENCODER_DATA)
    assert result == wanted and report["check"] == wanted_report["check"]


def test_every_polygraphy_feed_calibrates():
    feeds = [{"x": np.full((rows, 8), value)} for rows, value in [(1, 1.0), (3, 1e5), (2, 1.0)]]
    result, report = optimized(two_heads(), *FP16, *polygraphy(*feeds))
    assert report["check"]["batches"] == 3 and not report["check"]["generated_inputs"]
    assert operand_types(result, "MatMul") == [[F32, F32]] * 2


@pytest.mark.parametrize(
    ("feeds", "culprit"),
    [
        ([], "no samples"),
        ([{"p": np.ones((1, 8)), "q": np.ones((1, 8))}], '"x"'),
        ([{"x": np.ones((1, 8))}, {"x": np.ones((1, 9))}], "[1, 9]"),
        ([{"x": np.full((1, 8), np.nan)}], "NaN"),
    ],
    ids=["empty", "other-names", "other-shape", "nan"],
)
def test_bad_polygraphy_data_is_named(feeds, culprit):
    message = tool.refusal(two_heads(), "optimize", *FP16, *polygraphy(*feeds))
    assert "inputs.json" in message and culprit in message


def test_plain_json_lists_are_refused():
    Path("inputs.json").write_text(json.dumps({"x": [[1.0] * 8]}))
    message = tool.refusal(two_heads(), "optimize", *FP16, "--calibration", "inputs.json")
    assert "inputs.json" in message and "Polygraphy" in message
