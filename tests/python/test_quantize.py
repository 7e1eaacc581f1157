"""--precision int8, int4 and fp8, judged on unseen inputs with the runtime's integer kernels."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from support import circle, judge, tool
from support.kit import parse, weight
from support.quantized import (
    SAMPLES,
    Subject,
    cnn,
    error,
    forms,
    kernels,
    language_model,
    mlp,
    quantize,
    rows,
    session,
    write_samples,
)
from support.tool import RESULT, SOURCE

CPU = ("--target", "ort-cpu")
SUBJECTS = {"language": language_model, "cnn": cnn, "mlp": mlp}


def size_share():
    return RESULT.stat().st_size / SOURCE.stat().st_size


def scaled(feeds, factor):
    return {name: x * np.float32(factor) for name, x in feeds.items()}


@pytest.mark.parametrize("samples", [12, 0])
@pytest.mark.parametrize("target", [CPU, ("--target", "onnx"), ()])
@pytest.mark.parametrize("name", SUBJECTS)
def test_int8_holds_on_unseen_inputs(name, target, samples):
    subject = SUBJECTS[name]()
    result, report = quantize(subject, *target, samples=samples)
    assert 0 < error(result, subject.model, subject.unseen()) <= 0.05
    assert report["quantization"]["quantized_weight_share"] > 0.7
    assert size_share() < 0.55
    if target != CPU:
        assert not any(name.startswith("ms.") for name in judge.operators(result.graph))


@pytest.mark.parametrize("samples", [12, 0])
@pytest.mark.parametrize("target", [CPU, ()])
@pytest.mark.parametrize("name", SUBJECTS)
def test_int4_holds_on_unseen_inputs(name, target, samples):
    subject = SUBJECTS[name]()
    result, report = quantize(subject, *target, precision="int4", samples=samples)
    assert 0 < error(result, subject.model, subject.unseen()) <= 0.25
    assert forms(report)["int4-blocks"]


@pytest.mark.parametrize("name", SUBJECTS)
def test_fp8_holds_on_unseen_inputs(name):
    subject = SUBJECTS[name]()
    result, report = quantize(subject, "--tolerance", 0.15, precision="fp8")
    assert 0 < error(result, subject.model, subject.unseen()) <= 0.15
    assert forms(report)["fp8-static"]


def test_products_and_convolutions_get_integer_kernels():
    operators = kernels(quantize(language_model(), *CPU, "--tolerance", 0.5)[0])
    assert operators["MatMulIntegerToFloat"] + operators["DynamicQuantizeMatMul"] == 10
    operators = kernels(quantize(cnn(), "--tolerance", 0.5)[0])
    assert (operators["QLinearConv"], operators["QLinearAdd"], operators["QLinearConcat"]) == (
        5,
        1,
        1,
    )
    assert (operators["Conv"], operators["Relu"], operators["Clip"]) == (0, 0, 0)


def with_form(subject, form, *flags, precision="int8"):
    """The result of a plan that has been edited to give `form` to every layer that can take it."""
    quantize(subject, *flags, "--tolerance", 0.9, "--save-plan", "plan.json", precision=precision)
    plan = json.loads(Path("plan.json").read_text())
    for layer in plan["quantization"]["layers"]:
        layer["precision"] = form
    Path("plan.json").write_text(json.dumps(plan))
    tool.run("optimize", SOURCE, "-o", RESULT, "--plan", "plan.json", "--calibration", SAMPLES)
    return onnx.load(RESULT)


def test_each_dearer_form_has_less_error():
    subject = language_model()
    ladder = ["int8-dynamic", "int8-tokens", "int8-weights", "fp16-weights", "float"]
    results = {form: with_form(subject, form, *CPU) for form in [*ladder, "int8-rotated"]}
    errors = {form: error(x, subject.model, subject.unseen()) for form, x in results.items()}
    assert [errors[form] for form in ladder] == sorted((errors[x] for x in ladder), reverse=True)
    assert errors["int8-rotated"] < errors["int8-dynamic"] < 0.06
    assert errors["float"] < 1e-5


def test_a_rotation_spreads_single_large_numbers():
    def spikes(rng):
        x = rng.normal(size=(64, 128))
        x[np.arange(64), rng.integers(0, 128, 64)] = 60 * rng.choice([-1, 1], 64)
        return {"x": x.astype("f")}

    text = "(float[batch,128] x) => (float[batch,64] y) <float[128,64] w> { y = MatMul(x, w) }"
    subject = Subject(parse(17, text), spikes)
    tokens, rotated = (
        error(with_form(subject, form, *CPU), subject.model, subject.unseen())
        for form in ("int8-tokens", "int8-rotated")
    )
    assert rotated < 0.6 * tokens


@pytest.mark.parametrize("form", ["int8-dynamic", "int8-tokens", "int8-rotated"])
def test_empty_and_silent_inputs(form):
    subject = mlp()
    result = session(with_form(subject, form, *CPU))
    assert result.run(None, {"x": np.zeros((0, 128), "f")})[0].shape == (0, 64)
    assert not result.run(None, {"x": np.zeros((3, 128), "f")})[0].any()


def test_fitting_beats_rounding_to_nearest():
    subject = mlp()
    flags = (*CPU, "--force-low", "MatMul", "--tolerance", 0.9)
    blind, fitted = (
        error(
            quantize(subject, *flags, precision="int4", samples=n)[0],
            subject.model,
            subject.unseen(),
        )
        for n in (0, 12)
    )
    assert fitted < 0.4 * blind


def integer_weights(result):
    return [
        numpy_helper.to_array(w).astype(int)
        for w in result.graph.initializer
        if w.data_type == onnx.TensorProto.INT8 and len(w.dims) > 1
    ]


@pytest.mark.parametrize("target", [CPU, ()])
@pytest.mark.parametrize("name", ["cnn", "mlp"])
def test_no_pair_of_products_can_saturate(name, target):
    """Without VNNI, x86 adds two neighbouring products of a byte and a weight in 16 bits."""
    flags = (
        "--force-low",
        "Conv",
        "--force-low",
        "MatMul",
        "--keep-fp32",
        "Gemm",
        "--tolerance",
        0.9,
    )
    weights = integer_weights(quantize(SUBJECTS[name](), *target, *flags)[0])
    sums = [
        w.T if w.ndim == 2 else np.moveaxis(w, 1, -1).reshape(len(w), -1)
        for w in weights
        if w.shape[1] > 1
    ]
    assert len(sums) >= 3
    for terms in sums:
        assert 255 * np.abs(terms[:, :-1:2] + terms[:, 1::2]).max() < 2**15
        assert np.abs(terms).max() > 100


@pytest.mark.parametrize("kept", ["c1", "c2", "d"])
def test_runtime_quantizes_no_layer_that_was_kept(kept):
    subject = cnn()
    (node,) = (node for node in subject.model.graph.node if node.output[0] == kept)
    node.name = "kept"
    result, report = quantize(subject, "--keep-fp32", "kept", "--tolerance", 0.5)
    (layer,) = (x for x in report["quantization"]["layers"] if x["node"] == "kept")
    assert (layer["form"], layer["reason"], layer["is_wider"]) == ("float", "requested", True)
    assert kernels(result)["QLinearConv"] == 4


@pytest.mark.parametrize("factor", [4, 100, 0.03, 1e-4])
@pytest.mark.parametrize("name", ["cnn", "mlp"])
def test_other_levels_on_the_cpu(name, factor):
    subject = SUBJECTS[name]()
    result, report = quantize(subject, *CPU)
    assert report["quantization"]["quantized_work_share"] > 0.5
    assert error(result, subject.model, [scaled(x, factor) for x in subject.unseen()]) < 0.05


@pytest.mark.parametrize("dtype", ["float", "double", "int16"])
def test_the_level_is_tested_on_both_sides_and_in_any_type(dtype):
    text = f"""({dtype}[batch,32,16,16] x) => (float[batch,32,16,16] y)
    <float[32,32,3,3] w1, float[32,32,3,3] w2> {{
        f = Cast<to = 1>(x)  c = Conv<pads = [1,1,1,1]>(f, w1)  r = Relu(c)
        y = Conv<pads = [1,1,1,1]>(r, w2) }}"""

    def feeds(rng, low=0, high=4000):
        x = rng.integers(low, high, (2, 32, 16, 16))
        return {"x": x.astype(dtype.replace("float", "float32"))}

    subject = Subject(parse(17, text), feeds)
    result, report = quantize(subject, *CPU)
    assert forms(report)["int8-static"]
    rng = np.random.default_rng(0)
    assert error(result, subject.model, [feeds(rng, low=-4000), feeds(rng, high=40)]) < 0.05


def test_a_second_branch_does_not_make_the_file_larger():
    subject = cnn()
    for node in subject.model.graph.node:
        node.name += "/scope" * 1000
    _, report = quantize(subject, *CPU)
    assert report["quantization"]["quantized_weight_share"] > 0.7
    assert "int8-static" not in forms(report)


def test_a_cnn_without_biases_is_right_on_quiet_inputs():
    """What corrects the mean error at the usual level would be all that such an output holds."""
    subject = cnn()
    for node in subject.model.graph.node:
        if node.op_type in ("Conv", "Gemm"):
            del node.input[2:]
    result, report = quantize(subject, *CPU)
    assert forms(report)["int8-static"] >= 2
    assert error(result, subject.model, [scaled(x, 1e-4) for x in subject.unseen()]) < 0.05


def test_fixed_scales_hold_louder_inputs_unless_a_range_is_stated():
    subject = cnn()
    louder = [scaled(feeds, 4) for feeds in subject.unseen()]
    result, report = quantize(subject, "--tolerance", 0.2)
    assert forms(report)["int8-static"] >= 5
    assert "If" not in judge.operators(result.graph)
    assert error(result, subject.model, louder) < 0.05
    stated, _ = quantize(subject, "--tolerance", 0.2, "--range", "x=-1..1")
    assert error(stated, subject.model, subject.unseen()) < error(
        result, subject.model, subject.unseen()
    )
    assert error(stated, subject.model, louder) > 0.2


def test_the_sensitive_layer_is_kept_wider_and_named():
    """The second layer's result is nearly cancelled, so its error counts many times."""
    text = """(float[batch,128] x) => (float[batch,128] y)
    <float[128,128] w1, float[128,128] w3, float most = {0.98}> {
        a = MatMul(x, w1)  t = Tanh(a)  b = MatMul(t, w2)  c = Mul(t, most)  d = Sub(b, c)
        e = Abs(d)  y = MatMul(e, w3) }"""
    w2 = np.eye(128, dtype="f") + 0.02 * weight("w2", 128, 128)
    subject = Subject(parse(17, text, w2=w2), rows(128))
    subject.model.graph.node[2].name = "cancelled"
    result, report = quantize(subject, *CPU)
    first, cancelled, last = report["quantization"]["layers"]
    assert (cancelled["node"], cancelled["reason"]) == ("cancelled", "sensitive")
    assert cancelled["form"] in ("fp16-weights", "float")
    assert first["form"].startswith("int8")
    assert last["form"].startswith("int8")
    assert error(result, subject.model, subject.unseen()) < 0.05


def test_a_tolerance_that_nothing_meets_leaves_the_model_as_it_is():
    subject = mlp()
    onnx.save(subject.model, SOURCE)
    words = ("optimize", SOURCE, "-o", RESULT, "--precision", "int8", "--tolerance", 1e-5)
    assert "NOTHING was quantized" in tool.run(*words).stdout
    assert error(onnx.load(RESULT), subject.model, subject.unseen()) < 1e-5


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_max_size(precision):
    subject = language_model()
    errors = []
    for limit in (130_000, 200_000):
        result, _ = quantize(subject, *CPU, "--max-size", f"{limit / 1000}kB", precision=precision)
        assert 0.9 * limit < RESULT.stat().st_size <= limit
        errors.append(error(result, subject.model, subject.unseen()))
    assert errors[1] < errors[0] < 0.1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--precision int8 --max-size 20kB", "the smallest result in int8 has"),
        ("--precision fp16 --max-size 1MB", "does not apply to fp16"),
        ("--precision fp8 --target ort-cpu", "the target has no fp8"),
        ("--precision int4 --opset 17", "int4 needs opset 21"),
        ("--precision int8 --low-io", "does not apply to int8"),
        ("--precision int8 --keep-fp32 misspelt", "no node's name starts with it"),
        ("--precision int4 --force-low MatMul --tolerance 0.001", "misses the tolerance"),
    ],
)
def test_refusals(flags, message):
    assert message in tool.refusal(mlp().model, "optimize", *flags.split())


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("target", [CPU, ()])
def test_a_tied_table_is_stored_once(target, precision):
    result, _ = quantize(language_model(), *target, "--tolerance", 0.9, precision=precision)
    tables = [w for w in result.graph.initializer if 200 in w.dims and np.prod(w.dims) > 2000]
    assert [len(w.raw_data) for w in tables] == [200 * 64 // (2 if precision == "int4" else 1)]


SHARED = """(float[batch,128] x) => (float[batch,128] y) <float[128,128] w> {
    a = MatMul(x, w)  b = Tanh(a)  c = MatMul(b, w)  d = Tanh(c)  y = MatMul(d, w) }"""
BRANCHES = """(float[batch,128] x, bool flag) => (float[batch,128] y) <float[128,128] w> {
    y = If(flag) <
        then_branch = t () => (float[batch,128] a) { a = MatMul(x, w) },
        else_branch = e () => (float[batch,128] c) { b = Relu(x)  c = MatMul(b, w) }> }"""
RECURRENT = """(float[batch,128] x) => (float[batch,1,1,64] y)
    <float[1,256,128] w, float[1,256,64] r, int64[1] one = {1}> {
    steps = Unsqueeze(x, one)  y = LSTM<hidden_size = 64>(steps, w, r) }"""
ODD = """(float[batch,128] x) => (float[batch,33] y)
    <float[128,77] a, float[33,77] b, float[1,33] c> {
    h = Gemm<alpha = 0.5>(x, a)  t = Tanh(h)  y = Gemm<transB = 1>(t, b, c) }"""


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("target", [CPU, ()])
@pytest.mark.parametrize(
    "text", [SHARED, BRANCHES, RECURRENT, ODD], ids=["shared", "if", "lstm", "odd"]
)
def test_other_readers_of_weights(text, target, precision):
    flag = {"flag": np.array(True)} if "flag" in text else {}
    subject = Subject(parse(17, text), lambda rng: rows(128)(rng) | flag)
    tolerance = 0.3 if precision == "int4" else 0.1
    result, _ = quantize(subject, *target, "--tolerance", tolerance, precision=precision)
    others = [feeds | {name: np.array(False) for name in flag} for feeds in subject.unseen()]
    assert error(result, subject.model, subject.unseen() + others) < tolerance
    assert size_share() < 0.4


@pytest.mark.parametrize(
    "between",
    [
        "AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1, count_include_pad=1>(r)",
        "AveragePool<kernel_shape = [2,2], dilations = [2,2]>(r)",
        "AveragePool<kernel_shape = [3,3], pads = [1,1,1,1]>(r)",
        'Resize<mode = "cubic">(r, , scales)',
        'Resize<mode = "nearest">(r, , scales)',
        "MatMul(r, mix)",
    ],
)
def test_what_lies_between_convolutions_holds_on_other_sizes(between):
    text = f"""(float[batch,32,h,16] x) => (float[batch,32,h2,w2] y)
    <float[32,32,3,3] w1, float[32,32,3,3] w2, float[16,16] mix, float[4] scales = {{1,1,2,2}}> {{
        c = Conv<pads = [1,1,1,1]>(x, w1)  r = Relu(c)  p = {between}
        d = Conv<pads = [1,1,1,1]>(p, w2)  y = Relu(d) }}"""

    def feeds(rng, height=14):
        return {"x": rng.uniform(-1, 1, (2, 32, height, 16)).astype("f")}

    subject = Subject(parse(19, text), feeds)
    result, report = quantize(subject, "--range", "x=-1..1", "--tolerance", 0.5)
    assert forms(report)["int8-static"] >= 2
    assert error(result, subject.model, [feeds(np.random.default_rng(0), 7)]) < 0.06


def test_a_dead_channel_keeps_its_bias():
    """In the steps of its sums, that bias would be far beyond 32 bits."""
    subject = cnn()
    (kernel,) = (w for w in subject.model.graph.initializer if w.name == "w3")
    array = numpy_helper.to_array(kernel).copy()
    array[:8], array[8:16] = 0, 1e-9 * array[8:16]
    kernel.CopyFrom(numpy_helper.from_array(array, "w3"))
    result, report = quantize(subject, "--tolerance", 0.2)
    assert forms(report)["int8-static"] >= 5
    assert error(result, subject.model, subject.unseen()) < 0.05


def test_copies_of_two_rows_do_not_make_a_column_look_quiet():
    """The envelope repeats the rows. Of 1,000 columns, some are near zero in both by chance."""
    text = """(float[batch,128] x) => (float[batch,1000] y)
    <float[128,256] w1, float[256,1000] w2> {
        a = MatMul(x, w1)  b = Relu(a)  y = MatMul(b, w2) }"""
    subject = Subject(parse(17, text), lambda rng: {"x": rng.normal(size=(2, 128)).astype("f")})
    _, report = quantize(subject, *CPU, samples=64)
    assert report["quantization"]["quantized_weight_share"] == 1


def test_circle_refuses_int4_at_once():
    onnx.save(cnn(batch=1).model, SOURCE)
    done = tool.run("optimize", SOURCE, "-o", "m.circle", "--precision", "int4", status=1)
    assert "the target has no int4" in done.stderr


def test_samples_are_divided_between_fitting_and_the_check():
    _, report = quantize(cnn(), *CPU, samples=16)
    assert (report["quantization"]["fitted_batches"], report["check"]["batches"]) == (12, 4)


def test_one_batch_is_cut_if_its_rows_are_independent():
    _, report = quantize(mlp(), *CPU, samples=1)
    assert report["quantization"]["fitted_batches"] > 0


def test_too_few_samples_are_said_to_be_so():
    _, report = quantize(cnn(batch=1), samples=1)
    assert "int8-static" not in forms(report)
    assert any("two batches of samples or more" in note for note in report["notes"])


@pytest.mark.parametrize("name", ["language", "cnn"])
def test_result_does_not_depend_on_the_threads(name):
    subject = SUBJECTS[name]()
    onnx.save(subject.model, SOURCE)
    words = (
        "optimize",
        SOURCE,
        "--precision",
        "int8",
        *CPU,
        "--calibration",
        write_samples(subject),
    )
    for threads in ("1", "5"):
        tool.run(*words, "-o", f"{threads}.onnx", env=os.environ | {"RAYON_NUM_THREADS": threads})
    assert Path("1.onnx").read_bytes() == Path("5.onnx").read_bytes()


@pytest.mark.parametrize("samples", [12, 0])
@pytest.mark.parametrize("target", ["ort-cpu", "onnx", "tensorrt"])
@pytest.mark.parametrize("name", ["language", "cnn"])
def test_a_plan_gives_the_same_bytes(name, target, samples):
    subject = SUBJECTS[name]()
    subject.model.graph.node[3].name = "kept"
    flags = ("--target", target, "--keep-fp32", "kept", "--save-plan", "plan.json")
    quantize(subject, *flags, samples=samples)
    words = ("optimize", SOURCE, "-o", "again.onnx", "--plan", "plan.json")
    if samples:
        assert "needs those again" in tool.run(*words, status=1).stderr
    tool.run(*words, *(("--calibration", SAMPLES) if samples else ()))
    assert Path("again.onnx").read_bytes() == RESULT.read_bytes()


def test_a_plan_with_an_impossible_form_is_refused():
    with pytest.raises(tool.Refused, match="can only have int8-dynamic, int8-tokens"):
        with_form(mlp(), "int4-blocks", *CPU)


@pytest.mark.parametrize("precision", ["int8", "int4", "fp8"])
@pytest.mark.parametrize("name", SUBJECTS)
def test_tensorrt_builds_the_result(tensorrt, name, precision):
    subject = SUBJECTS[name]()
    result, report = quantize(
        subject, "--target", "tensorrt", "--tolerance", 0.4, precision=precision
    )
    assert forms(report)["int4-blocks" if precision == "int4" else f"{precision}-static"]
    assert report["precision"]["precision"] == "fp16"
    assert not tool.report("check", RESULT, "--target", "tensorrt")["errors"]
    tensorrt(result, subject.batch(0))


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("target", ["ort-cuda", "ort-webgpu"])
def test_a_gpu_gets_weights_in_blocks_and_the_rest_in_fp16(target, precision):
    subject = language_model()
    result, _ = quantize(subject, "--target", target, "--tolerance", 0.5, precision=precision)
    products = [(n, types) for n, types in judge.typed_nodes(result) if n.op_type == "MatMulNBits"]
    assert len(products) >= 10
    halves = {w.name for w in result.graph.initializer if w.data_type == onnx.TensorProto.FLOAT16}
    if target == "ort-cuda":
        assert all(node.input[2] in halves for node, _ in products)
    assert error(result, subject.model, subject.unseen()) < (0.3 if precision == "int4" else 0.03)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_webgpu_runs_the_result(webgpu, precision):
    subject = language_model()
    result, _ = quantize(subject, "--target", "ort-webgpu", precision=precision)
    feeds = subject.batch(1000)
    (got,), (want,) = webgpu(result, feeds), session(subject.model).run(None, feeds)
    assert judge.relative_error(got, want) < (0.25 if precision == "int4" else 0.05)


@pytest.mark.parametrize("flags", [(), ("--range", "x=-1..1")])
def test_an_int8_cnn_runs_as_circle(flags):
    subject = cnn(batch=1)
    words = ("--precision", "int8", "--calibration", write_samples(subject), *flags)
    converted = circle.convert(subject.model, *words, command="optimize")
    layers = [inputs for name, inputs, _ in converted.nodes() if "CONV_2D" in name]
    assert len(layers) >= 5
    assert all(circle.TYPES[x.type] in ("INT8", "UINT8") for x, *_ in layers)
    for feeds in subject.unseen():
        (want,) = session(subject.model).run(None, feeds)
        results = converted.results([feeds["x"]])
        assert {"LiteRT", "onert"} <= results.keys()
        assert all(judge.relative_error(got, want) < 0.05 for (got,) in results.values())
