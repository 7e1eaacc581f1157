"""Pictures, pages and tables. Whatever a model's names are, they stay text in all of them."""

import csv
import itertools
import json
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import onnx
import openpyxl
import pytest
from playwright.sync_api import sync_playwright

from support import tool
from support.kit import parse
from support.tool import ENCODER, ENCODER_DATA, report, save

SVG = "{http://www.w3.org/2000/svg}"
NAMES = [
    '</title></svg><script>document.title="ran"</script>',
    '"><img src=x onerror="document.title=\'ran\'">',
    '=HYPERLINK("x")',
    "@SUM(1)",
    '"]; evil [label="x\\',
    "../../escape",
    "\x1b[2J\x07\u202eend\r\n-1",
    "1e5",
    "&lt;名前",
]
FP16 = ("--precision", "fp16", "--calibration", ENCODER_DATA)


@pytest.fixture
def hostile():
    """Two files whose nodes, values and axes have such names, and whose last weights differ."""
    steps = " ".join(f"v{i + 1} = Mul(v{i}, w{i})" for i in range(len(NAMES)))
    for path, last in (("a.onnx", 1), ("b.onnx", 2)):
        factors = enumerate([1] * (len(NAMES) - 1) + [last])
        weights = ", ".join(f"float[2] w{i} = {{1, {factor}}}" for i, factor in factors)
        model = parse(
            17, f"(float[n, 2] v0) => (float[n, 2] y) <{weights}> {{ {steps} y = Exp(v9) }}"
        )
        nodes = model.graph.node
        for (node, reader), name in zip(itertools.pairwise(nodes), NAMES, strict=True):
            node.name = node.output[0] = reader.input[0] = name
        for tensor, node in zip(model.graph.initializer, nodes, strict=False):
            tensor.name = node.input[1] = node.name + "w"
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = NAMES[6]
        model.producer_name = model.graph.name = NAMES[6]
        model.metadata_props.add(key=NAMES[6], value=NAMES[6])
        save(model, path)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


def show(browser, path):
    """The page, once it is known to load nothing else and to raise no error."""
    page, events = browser.new_context(bypass_csp=True).new_page(), []
    page.on("request", lambda request: events.append(request.url))
    page.on("pageerror", events.append)
    page.goto(Path(path).resolve().as_uri())
    assert events == [page.url]
    return page


def boxes(path):
    groups = ElementTree.parse(path).findall(f"{SVG}g[{SVG}title]")
    sizes = ("x", "y", "width", "height")
    return [(g.find(f"{SVG}text").text, *(float(g[1].get(key)) for key in sizes)) for g in groups]


def test_every_node_is_drawn_and_no_two_overlap():
    tool.run("dot", ENCODER, "-o", "m.svg")
    graph, drawn = onnx.load(ENCODER).graph, boxes("m.svg")
    wanted = [node.op_type for node in graph.node if node.op_type != "Constant"]
    assert sorted(box[0] for box in drawn) == sorted(
        wanted + [port.name for port in (*graph.input, *graph.output)]
    )
    for (_, x, y, w, h), (_, u, v, p, q) in itertools.combinations(drawn, 2):
        assert x + w <= u or u + p <= x or y + h <= v or v + q <= y


def test_a_neighbourhood_is_small_and_coloured_by_precision():
    tool.run("optimize", ENCODER, "-o", "m.onnx", *FP16)
    softmax = next(n.name for n in onnx.load("m.onnx").graph.node if n.op_type == "Softmax")
    flags = ("--around", softmax, "--depth", 1, "--colour", "precision")
    tool.run("dot", "m.onnx", "-o", "m.svg", *flags)
    assert 3 <= len(boxes("m.svg")) <= 8 and "Softmax" in [box[0] for box in boxes("m.svg")]
    assert ">fp16<" in Path("m.svg").read_text()
    assert "names no node" in tool.run("dot", "m.onnx", "--around", "nowhere", status=1).stderr


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
@pytest.mark.usefixtures("hostile")
def test_graphviz_reads_names_as_text():
    dot = tool.run("dot", "a.onnx").stdout
    done = subprocess.run(["dot", "-Tsvg"], input=dot, capture_output=True, text=True, check=True)
    root = ElementTree.fromstring(done.stdout)
    kinds = [group.get("class") for group in root.iter(f"{SVG}g")]
    assert (kinds.count("node"), kinds.count("edge")) == (len(NAMES) + 3, len(NAMES) + 2)
    assert {NAMES[4], NAMES[8]} <= {text.text for text in root.iter(f"{SVG}text")}


@pytest.mark.usefixtures("hostile")
@pytest.mark.parametrize("words", [
    "print a.onnx --origins", "print a.onnx --summary", "find a.onnx .", "stats a.onnx",
    "diff a.onnx b.onnx", "sbs a.onnx b.onnx", "dot a.onnx", "check a.onnx",
    "optimize b.onnx -o o.onnx --precision fp16 --explain --trace", "extract a.onnx -o o.onnx",
])  # fmt: skip
def test_names_cannot_drive_a_terminal(words):
    done = tool.run(*words.split())
    assert done.stdout and not set(done.stdout + done.stderr) & set("\x1b\x07\u202e")


@pytest.mark.usefixtures("hostile")
def test_names_are_no_formulas_and_no_paths():
    tool.run("sbs", "a.onnx", "b.onnx", "-o", "t.csv", "--replay", "r", "--replay-node", "Mul")
    tool.run("sbs", "a.onnx", "b.onnx", "-o", "t.xlsx")
    with open("t.csv", newline="") as file:
        nodes = [row["node"] for row in csv.DictReader(file)]
    assert nodes[2:4] + nodes[7:8] == ["'" + NAMES[i] for i in (2, 3, 7)]
    assert [row["node"] for row in report("agg", "t.csv")][:6] == NAMES[:6]
    column = openpyxl.load_workbook("t.xlsx")["values"]["A"]
    assert {cell.data_type for cell in column} == {"s"} and column[3].value == NAMES[2]
    assert sorted(path.name for path in Path("r").iterdir()) == [f"{i:05}-Mul" for i in range(9)]
    assert len(report("validate", "r", status=1)) == len(NAMES)


@pytest.mark.usefixtures("hostile")
@pytest.mark.parametrize("words", [
    "sbs a.onnx b.onnx --report out.html",
    "optimize b.onnx -o o.onnx --precision fp16 --keep-fp32 Mul --skip simplify --report out.html",
    "dot a.onnx -o out.svg",
])  # fmt: skip
def test_names_stay_text_in_a_browser(browser, words):
    tool.run(*words.split())
    page = show(browser, words.split()[-1])
    assert page.title() != "ran" and page.evaluate("document.querySelector('script, img')") is None
    assert "onerror=" in page.evaluate("document.documentElement.textContent")


def test_the_page_of_a_conversion(browser):
    flags = ("--keep-fp32", "Softmax", "--report", "out.html")
    decisions = report("optimize", ENCODER, "-o", "m.onnx", *FP16, *flags)["precision"]["decisions"]
    page = show(browser, "out.html")
    assert "passed its check" in page.locator(".verdict").inner_text()
    assert page.locator("svg.plot").count() == 2 and page.locator("svg.plot circle").count() > 100
    assert page.get_by_text("fp16 limit").is_visible()
    wide = [decision for decision in decisions if not decision["low"]]
    assert page.locator("details").count() == page.locator("details svg").count() == len(wide) > 1
    last = page.locator("details").last
    assert not last.locator("svg").is_visible()
    last.locator("summary").click()
    assert last.locator("svg").is_visible()
    assert any(f"{d['node']}: {d['why']}" in last.inner_text() for d in wide)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_text_fits_its_box(browser):
    tool.run("dot", ENCODER, "-o", "m.svg")
    spilled = """[...document.querySelectorAll('g > text')].filter(text =>
        text.getBBox().width > text.parentNode.querySelector('rect').getBBox().width).length"""
    assert show(browser, "m.svg").evaluate(spilled) == 0


def test_a_report_never_replaces_an_input():
    shutil.copy(ENCODER, "m.html")
    message = tool.run("optimize", "m.html", "-o", "o.onnx", "--report", "m.html", status=1).stderr
    assert "file of the model" in message and not Path("o.onnx").exists()
    assert ".csv" in tool.run("stats", ENCODER, "-o", "s.txt", status=1).stderr


@pytest.fixture
def reports():
    for name, flags in {"plain": (), "half": FP16}.items():
        found = report("optimize", ENCODER, "-o", "m.onnx", *flags)
        Path(f"{name}.json").write_text(json.dumps(found))
    return [json.loads(Path(f"{name}.json").read_text()) for name in ("plain", "half")]


def test_agg_gives_a_row_for_each_report_and_a_sheet_for_each_list(reports):
    files = ("plain.json", "half.json")
    rows = report("agg", *files, "--columns", "file,after.nodes,^precision.casts")
    assert rows == [
        {"file": file, "after.nodes": own["after"]["nodes"],
         "precision.casts": own["precision"] and own["precision"]["casts"]}
        for file, own in zip(files, reports, strict=True)
    ]  # fmt: skip
    tool.run("agg", *files, "-o", "all.xlsx")
    book = openpyxl.load_workbook("all.xlsx")
    assert book["reports"].max_row == 3
    assert book["passes"].max_row == 1 + sum(len(own["passes"]) for own in reports)
    groups = report("agg", *files, "--table", "passes", "--by", "file", "--columns", "nodes")
    for group, own in zip(groups, reports, strict=True):
        nodes = [record["nodes"] for record in own["passes"]]
        assert (group["rows"], group["nodes.max"]) == (len(nodes), max(nodes))
        assert group["nodes.mean"] == pytest.approx(sum(nodes) / len(nodes))


@pytest.mark.parametrize(("name", "text"), [
    ("r.csv", "model,seconds\na,1.5\nb,2\n"),
    ("r.CSV", '\ufeffmodel, seconds,\r\n"a",1.5E+00,\r\n,,\r\nb,2,'),
    ("r.json", '\ufeff[{"model": "a", "seconds": 1.5}, {"seconds": 2, "model": "b"}]'),
    ("r.jsonl", '{"model": "a", "seconds": 1.5}\r\n{"model": "b", "seconds": 2}\r\n'),
])  # fmt: skip
def test_agg_reads_files_as_they_are_saved(name, text):
    Path(name).write_bytes(text.encode())
    assert [(row["model"], row["seconds"]) for row in report("agg", name)] == [("a", 1.5), ("b", 2)]


@pytest.mark.parametrize(("name", "text", "cause"), [
    ("r.csv", "model;seconds\na;1,5\n", "commas"), ("r.csv", "a,a\n1,2\n", "two columns"),
    ("r.csv", "Title\nmodel,seconds\n", "line 2"), ("r.json", '{"a": ', "not JSON"),
    ("r.json", "[" * 9999, "recursion"), ("r.json", "", "empty"), ("r.txt", "", ".csv"),
])  # fmt: skip
def test_agg_says_what_it_cannot_read(name, text, cause):
    Path(name).write_text(text)
    message = tool.run("agg", name, status=1).stderr
    assert name in message and cause in message


def test_agg_loses_no_column():
    Path("r.csv").write_text("file,k,seconds\na,1,2\nb,1.0,NaN\nc,1,4\n")
    assert [(row["file"], row["report.file"]) for row in report("agg", "r.csv")][0] == (
        "r.csv",
        "a",
    )
    (group,) = report("agg", "r.csv", "--by", "k")
    assert (group["rows"], group["seconds.mean"]) == (3, 3)
    Path("r.csv").write_text('k,seconds\n1,2\n1,"1,234.5"\n')
    assert "1,234.5" in tool.run("agg", "r.csv", "--by", "k", status=1).stderr


@pytest.mark.parametrize("cells", [
    ("1,200", "3,400"), ("1,200", "950", "3,400"), ("1,5", "2,25"), ("1 200", "12\u00a0000"),
    ("1.200,5", "3.400,5"), ("12,00,000", "1,00,000"), ("12%", "7.5%"), ("$5", "$1,200.50"),
    ("12 ms", "3ms"), ("(3)", "(4)"), ("\u22123", "\u22124"), (".5", "+2"), ("n/a", "2", "3"),
])  # fmt: skip
def test_agg_refuses_numbers_that_it_would_leave_out(cells):
    Path("r.csv").write_text("k,tokens\n" + "".join(f'a,"{x}"\n' for x in cells), "utf-8")
    Path("r.json").write_text(json.dumps([{"k": "a", "tokens": x} for x in cells]))
    for name in ("r.csv",) if "n/a" in cells else ("r.csv", "r.json"):
        message = tool.run("agg", name, "--by", "k", status=1).stderr
        assert '"tokens"' in message and cells[0] in message


def test_agg_names_the_columns_of_text_that_it_leaves_out():
    row = {"k": "a", "node": "123", "version": "1.32.0", "day": "2024-01-02", "seconds": 2}
    Path("r.json").write_text(json.dumps(row))
    done = tool.run("agg", "r.json", "--by", "k")
    assert "seconds.mean" in done.stdout and '["node", "version", "day"]' in done.stderr


def test_agg_takes_names_of_which_one_looks_like_a_number():
    Path("r.csv").write_text("k,gpu,seconds\na,A100,1\na,4090,2\na,H100,3\n")
    done = tool.run("agg", "r.csv", "--by", "k")
    assert "seconds.mean" in done.stdout and '["gpu"]' in done.stderr
