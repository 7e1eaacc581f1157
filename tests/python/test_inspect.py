"""`print --summary`, `find`, `stats`, `diff`, `extract`, `lighten` and `unlighten`."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from support import tool
from support.kit import parse, sketch, weight
from support.rounding import plain_session
from support.tool import ENCODER, ENCODER_DATA, report, save

CHAIN = """(float[n, 4] x, float[n, 4] z) => (float[n, 2] y, float[n, 4] other) <float[4, 4] w> {
    a = MatMul(x, w)  b = Relu(a)  l, r = Split<axis = 1>(b)  y = Add(l, r)  other = Neg(z) }"""
BRANCHES = """(float[2] x, bool c) => (float[2] y) { a = Neg(x)
    y = If(c) <then_branch = t () => (float[2] p) <float[2] x = {1, 2}> { p = Add(a, x) },
               else_branch = e () => (float[2] q) { q = Abs(a) }> }"""


def arrays(model):
    return {w.name: numpy_helper.to_array(w) for w in model.graph.initializer}


def ports(model):
    return [[port.name for port in side] for side in (model.graph.input, model.graph.output)]


def test_the_summary_has_the_interface():
    summary = report("print", save(parse(17, CHAIN), "m.onnx"), "--summary")
    assert [(port["name"], port["type"]) for port in summary["outputs"]] == [
        ("y", "f32[n, 2]"), ("other", "f32[n, 4]")]  # fmt: skip
    assert (summary["opsets"], summary["nodes"]) == ({"ai.onnx": 17}, 5)


def test_find_takes_names_operators_and_expressions():
    path = save(parse(17, CHAIN), "m.onnx")
    (hit,) = report("find", path, "a")
    assert (hit["producer"], hit["operands"]) == ('MatMul "main/MatMul_0"', ["x", "w"])
    assert (hit["consumers"], hit["type"]) == (['Relu "main/Relu_1"'], "f32[n__1, 4]")
    for pattern in ("Split", "main/Split_2", "^[lr]$"):
        assert [hit["name"] for hit in report("find", path, pattern)] == ["l", "r"]
    assert "not a valid" in tool.run("find", path, "(", status=1).stderr


def test_find_sees_into_subgraphs():
    path = save(parse(17, BRANCHES), "m.onnx")
    assert len(report("find", path, "a")[0]["consumers"]) == 2
    (hit,) = report("find", path, "--shadowed")
    assert (hit["name"], hit["scope"]) == ("x", 'then_branch of If "main/If_1"')
    assert report("find", ENCODER, "--shadowed") == []


@pytest.mark.parametrize(("inputs", "body", "weights", "count"), [
    ("float[2, 3, 4] x", "y = MatMul(x, w)", "float[4, 5] w", 2 * 3 * 4 * 5),
    ("float[4, 3] x", "y = Gemm<transA = 1>(x, w)", "float[4, 5] w", 3 * 4 * 5),
    ("float[1, 4, 8, 8] x", "y = Conv<group = 2>(x, w)", "float[6, 2, 3, 3] w", 6 * 36 * 18),
    ("float[1, 4, 8, 8] x", "y = ConvTranspose(x, w)", "float[4, 2, 3, 3] w", 256 * 18),
    ("float[7, 2, 3] x", 'y = Einsum<equation = "...ij,jk->...ik">(x, w)', "float[3, 5] w", 210),
    ("float[5, 2, 3] x", "y = LSTM<hidden_size = 4>(x, w, r)",
     "float[1, 16, 3] w, float[1, 16, 4] r", 10 * 16 * 7),
    ("float[2, 3, 5, 8] q, float[2, 3, 7, 8] k", "y = Attention(q, k, k)", "", 2 * 2 * 3 * 35 * 8),
])  # fmt: skip
def test_multiply_adds(inputs, body, weights, count):
    stats = report("stats", save(sketch(23, inputs, body, weights), "m.onnx"))
    assert (stats["multiply_adds"], stats["uncounted"]) == (count, 0)


def test_multiply_adds_follow_the_named_axes():
    path = save(parse(17, CHAIN), "m.onnx")
    assert report("stats", path)["multiply_adds_formula"] == "16*n"
    assert report("stats", path, "--dim", "n=10")["multiply_adds"] == 160


def test_weight_statistics_agree_with_numpy():
    w = 5 + weight("w", 700, 500)
    w[0, :6] = [7e4, -1e5, 1e-9, 1e-6, np.inf, np.nan]
    model = parse(17, "(float[1, 700] x) => (float[1, 500] y) { y = MatMul(x, w) }", w=w)
    stats = report("stats", save(model, "m.onnx"))
    (own,), finite = stats["weights"], w[np.isfinite(w)].astype(np.float64)
    assert (stats["parameters"], stats["bytes"], own["non_finite"]) == (w.size, w.nbytes, 2)
    wanted = [finite.min(), finite.max(), finite.mean(), finite.std()]
    assert [own[key] for key in ("min", "max", "mean", "std")] == pytest.approx(wanted)
    fits = finite[np.abs(finite) < 65504]
    error = np.linalg.norm(fits.astype(np.float16) - fits) / np.linalg.norm(fits)
    assert own["fp16"] == {
        "overflow": 2,
        "vanish": 1,
        "subnormal": 1,
        "error": pytest.approx(error),
    }


def changes(a, b):
    found = report("diff", save(a, "a.onnx"), save(b, "b.onnx"))
    return [(change["change"], change["part"], change["name"]) for change in found["changes"]]


@pytest.mark.parametrize(("old", "new", "wanted"), [
    ("Relu", "Tanh", [("changed", "node", "main/Tanh_1")]),
    ("Add(l, r)", "Add(l, l)", [("changed", "node", "main/Add_3")]),
    ("axis = 1", "axis = -1", [("changed", "node", "main/Split_2")]),
    ("other = Neg(z)", "t = Abs(z) other = Neg(t)",
     [("added", "node", "main/Abs_4"), ("changed", "node", "main/Neg_5")]),
    ("b = Relu(a)  l, r = Split<axis = 1>(b)", "l, r = Split<axis = 1>(a)",
     [("changed", "node", "main/Split_1"), ("removed", "node", "main/Relu_1")]),
    ("float[n, 4] other", "float[m, 4] other", [("changed", "output", "other")]),
    ("b = Relu(a)  l, r = Split<axis = 1>(b)", "k = Relu(a)  l, r = Split<axis = 1>(k)", []),
])  # fmt: skip
def test_diff_names_each_change_of_structure(old, new, wanted):
    assert changes(parse(17, CHAIN), parse(17, CHAIN.replace(old, new))) == wanted


def test_diff_finds_one_bit_of_a_weight_also_in_a_subgraph():
    a, b = onnx.load(ENCODER), onnx.load(ENCODER)
    assert changes(a, b) == []
    tool.run("diff", "a.onnx", "b.onnx", "--exit-code")
    tensor = b.graph.initializer[5]
    tensor.raw_data = bytes([tensor.raw_data[0] ^ 1]) + tensor.raw_data[1:]
    assert changes(a, b) == [("changed", "weight", tensor.name)]
    assert "1 of " in tool.run("diff", "a.onnx", "b.onnx", "--exit-code", status=1).stdout
    other = parse(17, BRANCHES.replace("{1, 2}", "{1, 3}"))
    assert changes(parse(17, BRANCHES), other) == [("changed", "weight", "x")]


@pytest.mark.parametrize(("flags", "interface", "operators"), [
    ("--from a --to b", [["a"], ["b"]], "Relu"),
    ("--to main/Relu_1", [["x"], ["b"]], "MatMul Relu"),
    ("--from l --to y", [["x", "l"], ["y"]], "MatMul Relu Split Add"),
    ("--from w --to a", [["x", "w"], ["a"]], "MatMul"),
    ("--add-output b --drop-output y", [["x", "z"], ["other", "b"]], "MatMul Relu Neg"),
    ("--rename y=other other=a x=q", [["q", "z"], ["other", "a"]], "MatMul Relu Split Add Neg"),
])  # fmt: skip
def test_extract(flags, interface, operators):
    part = tool.apply(parse(17, CHAIN), "extract", *flags.split())
    onnx.checker.check_model(part, full_check=True)
    assert ports(part) == interface
    assert [node.op_type for node in part.graph.node] == operators.split()


def test_two_halves_give_the_whole():
    whole, feeds = onnx.load(ENCODER), dict(np.load(ENCODER_DATA))
    cut = next(node.output[0] for node in whole.graph.node if node.op_type == "Softmax")
    head, tail = (tool.apply(whole, "extract", flag, cut) for flag in ("--to", "--from"))
    given = feeds | {cut: plain_session(head).run(None, feeds)[0]}
    got = plain_session(tail).run(None, {name: given[name] for name in ports(tail)[0]})
    np.testing.assert_allclose(got[0], plain_session(whole).run(None, feeds)[0], atol=1e-5)


@pytest.mark.parametrize(("flags", "cause"), [
    ("--to nothing", "no value"), ("--to p", "subgraph"), ("--drop-output y", "no output would"),
    ("--from y --to a", "no output depends"), ("--rename y=x", "two inputs or outputs"),
])  # fmt: skip
def test_extract_refuses(flags, cause):
    assert cause in tool.refusal(parse(17, BRANCHES), "extract", *flags.split())


def test_a_light_model_has_no_large_weight_and_comes_back_alike():
    rng = np.random.default_rng(0)
    weights = {
        "w": weight("w", 300, 200),
        "variance": rng.exponential(0.1, 400).astype(np.float32) + 1e-4,
        "half": weight("h", 64, 64).astype(np.float16),
        "quantized": rng.normal(100, 20, 5000).clip(0, 255).astype(np.uint8),
        "outlier": np.append(weight("o", 100, 100), np.float32(40)),
    }
    kept = {"small": weight("s", 4, 4), "mask": np.triu(np.full((32, 32), -np.inf, np.float32))}
    names = [*weights, *kept]
    body = " ".join(f"o_{name} = Identity({name})" for name in names)
    model = parse(17, f"(float[1] x) => () {{ {body} }}", **weights, **kept)
    model.graph.output.extend(onnx.shape_inference.infer_shapes(model).graph.value_info)
    light = tool.apply(model, "lighten")
    onnx.checker.check_model(light, full_check=True)
    assert set(arrays(light)) == set(kept) and light.ByteSize() < 8000
    assert "already" in tool.refusal(light, "lighten")

    back = tool.apply(light, "unlighten")
    assert ports(back) == ports(model) and not back.metadata_props
    assert back == tool.apply(light, "unlighten") != tool.apply(light, "unlighten", "--seed", 1)
    for name, old in weights.items():
        new = arrays(back)[name]
        assert (new.dtype, new.shape, new.min(), new.max()) == (
            old.dtype, old.shape, old.min(), old.max())  # fmt: skip
        old, new = old.astype(np.float64).ravel(), new.astype(np.float64).ravel()
        assert (new.mean(), new.std()) == pytest.approx(
            (old.mean(), old.std()), abs=0.02 * old.std()
        )
        assert abs(np.corrcoef(old, new)[0, 1]) < 0.2


def test_weights_in_constants_subgraphs_and_functions_are_taken_out_too():
    constant = "Constant<value = float[300] {" + ", ".join(["0.12345", "2"] * 150) + "}>()"
    model = parse(17, f"""(float[300] x, bool c) => (float[300] y) {{ a = {constant} b = own.F(a)
        y = If(c) <then_branch = t () => (float[300] p) {{ p = {constant} }},
                   else_branch = e () => (float[300] q) <float[300] w> {{ q = Sum(b, w, x) }}> }}
        <domain: "own", opset_import: ["": 17]> F (v) => (u) {{ k = {constant} u = Mul(v, k) }}
        """, "own")  # fmt: skip
    light = tool.apply(model, "lighten")
    assert light.ByteSize() < 1200
    back = tool.apply(light, "unlighten")
    onnx.checker.check_model(back, full_check=True)
    for c in (True, False):
        (y,) = plain_session(back).run(None, {"x": np.ones(300, np.float32), "c": np.array(c)})
        assert np.isfinite(y).all() and y.std() > 0.1


def test_lighten_never_replaces_its_input_and_unlighten_wants_its_own_files():
    path = save(onnx.load(ENCODER), "m.onnx")
    assert "lose its weights" in tool.run("lighten", path, "-o", path, status=1).stderr
    assert path.read_bytes() == Path(ENCODER).read_bytes()
    assert "not been lightened" in tool.refusal(onnx.load(path), "unlighten")
    light = tool.apply(onnx.load(path), "lighten")
    light.metadata_props[-1].value = '{"version": 3}'
    assert "version 3" in tool.refusal(light, "unlighten")


def test_a_stored_light_model_of_version_1_opens():
    light = parse(17, "(float[2, 9] x, float[9, 90] w) => (float[2, 90] y) { y = MatMul(x, w) }")
    stored = '{"version":1,"weights":[{"name":"w","statistics":[-1.0,3.0,1.0,0.5]}]}'
    light.metadata_props.add(key="graphlathe.lightened", value=stored)
    w = arrays(tool.apply(light, "unlighten"))["w"]
    assert (w.min(), w.max(), w.mean(), w.std()) == pytest.approx((-1, 3, 1, 0.5), abs=0.01)


LOOP = """(float[2] x, int64 n) => (float[2] y, float[2] z) { y, z = Loop(n, , x, x)
    <body = b (int64 i, bool c, float[2] s, float[2] t) => (bool d, float[2] u, float[2] v)
        { d = Identity(c) u = Sub(s, t) v = Neg(t) }> }"""
CALL = """(float[2] x, float[2] z) => (float[2] y, float[2] w) { y, w = own.F(x, z) }
    <domain: "own", opset_import: ["": 17]> F (s, t) => (u, v) { u = Sub(s, t) v = Neg(t) }"""


@pytest.mark.parametrize(("text", "old", "new"), [
    (CHAIN, "l, r = Split", "r, l = Split"), (LOOP, "y, z = Loop", "z, y = Loop"),
    (LOOP, "s, float[2] t)", "t, float[2] s)"), (LOOP, "u, float[2] v)", "v, float[2] u)"),
    (CALL, "F (s, t)", "F (t, s)"), (CALL, "=> (u, v)", "=> (v, u)"),
    (BRANCHES.replace("then_", "A_").replace("else_", "B_"), None, None),
    ("(float[2] x) => (int64 y) <int64 c = {9007199254740992}> { y = Abs(c) }", "992", "993"),
])  # fmt: skip
def test_diff_sees_what_only_changes_places(text, old, new):
    if old:
        texts = text, text.replace(old, new)
    else:
        orders = ("then_", "else_"), ("else_", "then_")
        texts = (text.replace("A_", first).replace("B_", second) for first, second in orders)
    a, b = (parse(17, text, "own" if "own" in text else None) for text in texts)
    assert changes(a, a) == [] != changes(a, b)


def test_diff_ignores_the_names_of_casts_and_the_order_of_branches():
    text = "(float[2] x) => (float[2] y) <float c = {2}> { k = CastLike(c, x) y = Mul(x, k) }"
    assert changes(parse(17, text), parse(17, text.replace("k =", "j =").replace("k)", "j)"))) == []
    a, b = parse(17, BRANCHES), parse(17, BRANCHES)
    b.graph.node[1].attribute.reverse()
    assert changes(a, b) == []


def test_multiply_adds_of_broadcasts_and_of_axes_that_cannot_be_1():
    product = 'y = Einsum<equation = "...ij,...jk->...ik">(x, w)'
    model = sketch(17, "float[1, 5, 2, 3] x", product, "float[8, 1, 3, 4] w")
    assert report("stats", save(model, "m.onnx"))["multiply_adds"] == 8 * 5 * 2 * 3 * 4
    path = save(sketch(17, "float[1, 2, n] x", "y = Conv(x, w)", "float[3, 2, 5] w"), "m.onnx")
    assert report("stats", path)["multiply_adds"] is None
    assert report("stats", path, "--dim", "n=9")["multiply_adds"] == 5 * 30


def test_a_weight_that_a_call_passes_is_counted_and_taken_out():
    tensor = "float[300] {" + ", ".join(["0.5", "2"] * 150) + "}"
    text = f"""(float[300] x) => (float[300] y) {{ y = own.F<w = {tensor}>(x) }}
        <domain: "own", opset_import: ["": 17]>
        F <w> (v) => (u) {{ k = Constant<value: tensor = @w>() u = Mul(v, k) }}"""
    model = parse(17, text, "own")
    assert report("stats", save(model, "m.onnx"))["parameters"] == 300
    assert tool.apply(model, "lighten").ByteSize() < 600
