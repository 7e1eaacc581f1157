"""What surrounds a quantization: its figures, `validate` and `sbs`, its page and the package."""

import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import graphlathe
import graphlathe.autocast
from support import bundles, tool
from support.kit import parse, weight
from support.tool import RESULT, SOURCE, report

DYNAMIC = ("--precision", "int8", "--target", "ort-cpu")
STATIC = ("--precision", "int8")
INT4 = ("--precision", "int4", "--target", "ort-cpu")


def dense(end="y = Identity(s)", output="y", classes=32, offset=0.0):
    """Four layers, with rows enough for a product of integers to be faster."""
    text = f"""(float[256, 64] x) => (float[256, {classes}] {output})
        <float[64, 64] w1, float[64, 64] w2, float[64, 64] w3, float[64, {classes}] w4> {{
        a = MatMul(x, w1)  b = Tanh(a)  c = LayerNormalization(b, gain)
        d = MatMul(c, w2)  e = Tanh(d)  f = MatMul(e, w3)  g = Tanh(f)
        h = MatMul(g, w4)  s = Add(h, bias)  {end} }}"""
    gain = np.where(np.arange(64) % 16 == 0, 30, 1).astype(np.float32)
    model = parse(17, text, gain=gain, bias=0.1 * weight("bias", classes) + np.float32(offset))
    scale(model, "w2", 1 / gain[:, None])
    return model


def convolutional():
    return parse(
        17,
        """(float[n, 16, 12, 12] x) => (float[n, 32, 4, 4] y) <float[32, 16, 3, 3] w1,
            float[32, 32, 3, 3] w2, float[32, 32, 3, 3] w3, float[32, 32, 3, 3] w4,
            float[32] b1, float[32] b2, float[32] b3, float[32] b4> {
            a = Conv(x, w1, b1)  b = Relu(a)  c = Conv(b, w2, b2)  d = Tanh(c)
            e = Conv(d, w3, b3)  f = Tanh(e)  y = Conv(f, w4, b4) }""",
    )


def graphs(graph):
    yield graph
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from graphs(attribute.g)


def operators(model):
    return {node.op_type for graph in graphs(model.graph) for node in graph.node}


def scale(model, name, factor):
    (tensor,) = (w for graph in graphs(model.graph) for w in graph.initializer if w.name == name)
    array = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array((array * factor).astype(array.dtype), name))


def samples(model, folder="samples", seed=0):
    """Writes batches into a folder, and returns them."""
    dims = model.graph.input[0].type.tensor_type.shape.dim
    shape = [dim.dim_value or 8 for dim in dims]
    batches = np.random.default_rng(seed).standard_normal((12, *shape), np.float32)
    Path(folder).mkdir(exist_ok=True)
    for index, x in enumerate(batches):
        np.savez(f"{folder}/{index:02}.npz", x=x)
    return batches


def command(model, *flags):
    tool.save(model, SOURCE)
    samples(model)
    return ("optimize", SOURCE, "-o", RESULT, "--calibration", "samples", *flags)


def outputs(path, batches):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return np.concatenate([session.run(None, {"x": x})[0] for x in batches]).astype(np.float64)


def softmax(logits):
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("model", "distribution"),
    [
        (dense(), softmax),
        (dense("logits = Mul(s, s)", "logits", classes=4), softmax),
        (dense("y = Softmax(s)"), lambda rows: rows / rows.sum(-1, keepdims=True)),
    ],
    ids=["linear", "named", "probabilities"],
)
def test_the_divergence_is_that_of_numpy(model, distribution):
    run = command(model, *INT4)
    assert re.search(r"KL divergence \d\.\de-\d", tool.run(*run).stdout)
    batches = samples(model, "others", seed=1)
    flags = ("--inputs", "others", "--tolerance", 1)
    (output,) = report("validate", SOURCE, RESULT, *flags)["outputs"]
    p, q = (distribution(outputs(path, batches)) for path in (SOURCE, RESULT))
    assert output["kl_divergence"] == pytest.approx((p * np.log(p / q)).sum(-1).mean(), rel=2e-3)


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (dense(), ("--precision", "fp16")),
        (dense("y = Tanh(s)"), DYNAMIC),
        (dense("y = Sigmoid(s)"), DYNAMIC),
        (dense(classes=4), DYNAMIC),
        (convolutional(), DYNAMIC),
    ],
    ids=["fp16", "features", "sigmoid", "coordinates", "image"],
)
def test_other_outputs_have_no_divergence(model, flags):
    assert report(*command(model, *flags))["check"]["outputs"][0]["kl_divergence"] is None


def test_the_summary_has_the_divergence_of_logits_that_are_not_the_worst_output():
    model = dense("y = Identity(s)  z = Sin(s)")
    model.graph.output.append(onnx.helper.make_tensor_value_info("z", 1, [256, 32]))
    printed = tool.run(*command(model, *DYNAMIC, "--tolerance", "y=0.9")).stdout
    assert re.search(r'^checked .* on "z"', printed, re.M)
    assert re.search(r'on "y": .*KL divergence', printed)


def test_the_summary_shows_the_error_that_decides():
    run = command(dense(offset=5), *DYNAMIC)
    (output,) = report(*run)["check"]["outputs"]
    assert output["centred_error"] > 3 * output["error"]
    line = r"checked +error (\S+) without each row's mean \(tolerance 0.05; (\S+) as a whole\)"
    shown = map(float, re.search(line, tool.run(*run).stdout).groups())
    assert list(shown) == pytest.approx([output["centred_error"], output["error"]], rel=0.05)


# A model, its flags, an operator that shows the form, and the default tolerance.
FORMS = {
    "dynamic": (dense, DYNAMIC, "MatMulIntegerToFloat", 0.05),
    "static": (dense, STATIC, "QuantizeLinear", 0.05),
    "guarded": (convolutional, DYNAMIC, "If", 0.05),
    "convolutions": (convolutional, STATIC, "QuantizeLinear", 0.05),
    "int4": (dense, INT4, "MatMulNBits", 0.25),
    "standard-int4": (dense, ("--precision", "int4"), "DequantizeLinear", 0.25),
    "fp8": (dense, ("--precision", "fp8"), "DequantizeLinear", 0.05),
}


@pytest.fixture(params=FORMS)
def tolerance(request):
    """Writes a model and its quantized result."""
    build, flags, operator, tolerance = FORMS[request.param]
    tool.run(*command(build(), *flags))
    assert operator in operators(onnx.load(RESULT))
    return tolerance


def sbs():
    return report("sbs", SOURCE, RESULT, "--inputs", "samples")


def test_a_result_agrees_with_its_original_by_default(tolerance):
    (output,) = report("validate", SOURCE, RESULT, "--inputs", "samples")["outputs"]
    assert output["tolerance"] == tolerance and output["error"] > 1e-3
    found = sbs()
    assert (found["tolerance"], found["outputs_agree"], found["culprit"]) == (tolerance, True, None)
    by_name = {row["a"]["name"] for row in found["values"] if row["matched_by"] == "name"}
    assert by_name >= {"e", "f"}
    for row in found["values"]:
        assert re.fullmatch(rf"(usual_level/)?{row['a']['name']}(_exact)?", row["b"]["name"])


def test_the_layer_with_damaged_scales_is_the_culprit(tolerance):
    layer = next(node for node in onnx.load(SOURCE).graph.node if "w3" in node.input)
    result = onnx.load(RESULT)
    scale(result, "w3_scales", 2)
    onnx.save(result, RESULT)
    tool.run("validate", SOURCE, RESULT, "--inputs", "samples", status=1)
    culprit = sbs()["culprit"]
    assert (culprit["node"].removeprefix("usual_level/"), culprit["fault"]) == (layer.name, "error")


def test_a_scaled_value_is_not_compared_and_its_layer_is_named_with_the_next():
    model = parse(
        17,
        """(float[256, 64] x) => (float[256, 64] y) <float[64, 64] w1, float[64, 64] w2> {
            a = MatMul(x, w1)  b = Relu(a)  y = MatMul(b, w2) }""",
    )
    loudness = np.where(np.arange(64) % 16 == 0, 30, 1)
    scale(model, "w1", loudness)
    scale(model, "w2", 1 / loudness[:, None])
    tool.run(*command(model, *DYNAMIC))
    result = onnx.load(RESULT)
    assert "b_scaled" in {name for node in result.graph.node for name in node.output}
    assert [row["b"]["name"] for row in sbs()["values"]] == ["y"]
    scale(result, "w1_scales", 0.5)
    onnx.save(result, RESULT)
    culprit = sbs()["culprit"]
    assert culprit["node"] == "main/MatMul_2" and "main/MatMul_0" in culprit["why"]


def test_the_branch_for_other_levels_is_matched_too():
    tool.run(*command(convolutional(), *DYNAMIC))
    np.savez("quiet.npz", x=1e-3 * samples(convolutional())[0])
    rows = report("sbs", SOURCE, RESULT, "--inputs", "quiet.npz")["values"]
    assert ("other_level/f", "f") in {(row["b"]["name"], row["a"]["name"]) for row in rows}


def test_weights_that_are_only_stored_in_int8_count_as_quantized():
    tool.save(convolutional(), SOURCE)
    tool.run("optimize", SOURCE, "-o", RESULT, *DYNAMIC)
    assert operators(onnx.load(RESULT)) == {"Cast", "Mul", "Conv", "Relu", "Tanh"}
    assert report("validate", SOURCE, RESULT)["outputs"][0]["tolerance"] == 0.05


def test_two_quantized_models_must_agree_exactly():
    tool.run(*command(dense(), *DYNAMIC))
    assert report("validate", RESULT, RESULT)["outputs"][0]["tolerance"] == 1e-4


def section(page, heading):
    return page.split(f"<h2>{heading}</h2>")[1].split("<h2>")[0]


def rows_of(markup):
    table = ElementTree.fromstring(re.search("<table>.*</table>", markup, re.S)[0])
    headings, *rows = ([cell.text for cell in row] for row in table)
    return [dict(zip(headings, row, strict=True)) for row in rows]


def plots_of(page):
    found = re.findall("<svg.*?</svg>", section(page, "Size and time against error"), re.S)
    return [ElementTree.fromstring(plot) for plot in found]


def marks(plot, kind):
    circles = [c for c in plot.iter("circle") if c.findtext("title", "").startswith(kind)]
    return np.array([(float(circle.get("cx")), float(circle.get("cy"))) for circle in circles])


def test_the_page_plots_the_choices():
    flags = (*DYNAMIC, "--tolerance", 0.012, "--report", "page.html")
    curve = report(*command(dense(), *flags))["quantization"]["curve"]
    errors = np.array([point["estimated_error"] for point in curve])
    plots = plots_of(Path("page.html").read_text())
    for plot, cost in zip(plots, ("bytes", "time"), strict=True):
        x, y = marks(plot, "estimated").T
        assert np.corrcoef(x, [point[cost] for point in curve])[0, 1] > 0.9999
        shown = errors > 1e-3
        height = np.polynomial.Polynomial.fit(np.log(errors[shown]), y[shown], 1)
        measured = [p["measured_error"] for p in curve if p["measured_error"] is not None]
        assert len(marks(plot, "measured")) == len(measured) > 0
        (chosen,) = (index for index, point in enumerate(curve) if point["is_chosen"])
        error = curve[chosen]["measured_error"] or errors[chosen]
        np.testing.assert_allclose(
            marks(plot, "chosen"), [[x[chosen], height(np.log(error))]], 0, 1
        )
        limit = plot.find("path[@stroke-dasharray]").get("d")
        assert float(re.split("[ H]", limit)[1]) == pytest.approx(height(np.log(0.012)), abs=1)


def test_the_page_lists_the_layers_and_their_names_stay_text():
    model, name = dense(), "</td></table><script>alert('&amp;')</script>"
    model.graph.node[3].name = name
    flags = (*DYNAMIC, "--keep-fp32", "</td>", "--report", "page.html")
    layers = report(*command(model, *flags))["quantization"]["layers"]
    page = Path("page.html").read_text()
    assert "<script" not in page
    listed = [(row["node"], row["form"]) for row in rows_of(section(page, "Forms of all layers"))]
    assert listed == [(layer["node"], layer["form"]) for layer in layers]
    wider = [(row["node"], row["reason"]) for row in rows_of(section(page, "Kept wider"))]
    assert wider == [(layer["node"], layer["why"]) for layer in layers if layer["is_wider"]]
    assert name in dict(wider) and len(wider) < len(layers)


def test_a_page_for_a_size_has_no_tolerance():
    tool.run(*command(dense(), *DYNAMIC, "--max-size", "30kB", "--report", "page.html"))
    for plot in plots_of(Path("page.html").read_text()):
        assert len(marks(plot, "chosen")) == 1 and plot.find("path[@stroke-dasharray]") is None


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        (DYNAMIC, {"precision": "int8", "target": "ort-cpu"}),
        (INT4, {"precision": "int4", "target": "ort-cpu"}),
        (("--precision", "fp8"), {"precision": "fp8"}),
        ((*STATIC, "--max-size", "30kB"), {"precision": "int8", "max_size": "30kB"}),
        ((*STATIC, "--max-size", "30kB"), {"precision": "int8", "max_size": 30_000}),
    ],
)
def test_python_gives_what_the_command_does(flags, keywords):
    reported = report(*command(dense(), *flags))
    result = graphlathe.optimize(SOURCE, calibration="samples", **keywords)
    assert result.to_bytes() == RESULT.read_bytes()
    assert result.report["quantization"] == reported["quantization"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_size": "1MB"}, "need `precision`"),
        ({"precision": "int8", "max_size": "large"}, "such as 100MB"),
        ({"precision": "int8", "max_size": 0}, "such as 100MB"),
    ],
)
def test_python_refuses_a_size_that_means_nothing(keywords, message):
    with pytest.raises(graphlathe.OptionError, match=message):
        graphlathe.optimize(dense(), **keywords)


def deep(layers, width):
    weights = ", ".join(f"float[{width}, {width}] w{i}" for i in range(layers))
    body = " ".join(f"p{i} = MatMul(v{i}, w{i})  v{i + 1} = Tanh(p{i})" for i in range(layers))
    ports = f"(float[n, {width}] x) => (float[n, {width}] v{layers})"
    return parse(17, f"{ports} <{weights}> {{ v0 = Identity(x) {body} }}")


def test_progress_comes_as_text_a_few_times_a_second():
    model, steps, start = deep(24, 64), [], time.monotonic()
    samples(model)
    graphlathe.optimize(model, precision="int8", calibration="samples", progress=steps.append)
    shares = [step for step in steps if re.fullmatch(r"(fit|probe|search) \d+%", step)]
    assert 1 <= len(shares) <= 1 + 4 * (time.monotonic() - start)
    assert steps[steps.index(shares[0]) - 1].startswith("quantize") and "legalize" in steps


def test_ctrl_c_stops_a_fit():
    code = """import signal, sys, graphlathe
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
def watch(step):
    if step.startswith("fit "):
        print("fitting", flush=True)
try:
    graphlathe.optimize(sys.argv[1], "out.onnx", precision="int8", target="ort-cpu",
                        calibration="samples", progress=watch)
except KeyboardInterrupt:
    print("interrupted")"""
    model = deep(24, 512)
    samples(model)
    words = [sys.executable, "-c", code, tool.save(model, SOURCE)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "fitting\n"
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0].endswith("interrupted\n")
        finally:
            child.kill()
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize("precision", ["int8", "int4", "fp8"])
def test_autocast_and_bundles_do_not_quantize(precision):
    bundle = bundles.create(*bundles.WIRES, pre=bundles.PRE, policy=bundles.POLICY)
    before = set(Path().iterdir())
    flags = ("--onnx_path", "pre.onnx", "--low_precision_type", precision)
    assert "fp16 or bf16; `optimize` quantizes" in tool.run("autocast", *flags, status=2).stderr
    with pytest.raises(graphlathe.OptionError, match="fp16 or bf16; `optimize` quantizes"):
        graphlathe.autocast.convert_to_mixed_precision("pre.onnx", precision)
    done = tool.run("optimize", bundle, "-o", "new", "--precision", precision, status=2)
    assert f"fp16 or bf16, but not quantized to {precision}" in done.stderr
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("precision", "target", "used"),
    [
        ("int8", "ort-cpu", {"MatMulIntegerToFloat"}),
        ("int4", "ort-cpu", {"MatMulNBits", "GatherBlockQuantized"}),
        ("int4", "ort-cuda", {"MatMulNBits", "GatherBlockQuantized"}),
        ("int4", "ort-webgpu", {"MatMulNBits", "GatherBlockQuantized"}),
    ],
)
def test_a_targets_own_operators_are_not_called_custom(precision, target, used):
    model = parse(
        17,
        """(int64[256] x) => (float[256, 64] y) <float[100, 64] table, float[64, 64] w> {
            rows = Gather(table, x)  y = MatMul(rows, w) }""",
    )
    flags = ("-o", RESULT, "--precision", precision, "--target", target)
    printed = tool.run("optimize", tool.save(model, SOURCE), *flags).stdout
    assert "custom operators" not in printed
    if target == "ort-cpu":
        oldest = "1.23.2" if "GatherBlockQuantized" in used else "1.22"
        assert f"ONNX Runtime {oldest} or later" in printed
    assert used <= operators(onnx.load(RESULT))
    without_target = tool.run("optimize", RESULT, "-o", "again.onnx").stdout
    assert all(f"com.microsoft.{operator}" in without_target for operator in used)
