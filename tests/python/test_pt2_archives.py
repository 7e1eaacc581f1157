"""How weights lie in a .pt2 archive, and archives that are damaged or something else."""

import json
import random
import re
import zipfile
from pathlib import Path

import pytest
import torch
import torchgen
from torch import nn

from support import pt2, tool
from support.torch_models import arrays

MODEL, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"
X = torch.linspace(-1, 1, 36).reshape(1, 4, 3, 3)


class Layouts(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 3, 2, padding=1).to(memory_format=torch.channels_last)
        self.first, self.tied = nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        self.register_buffer("whole", torch.randn(6, 8))
        self.register_buffer("part", self.whole[1:5, 2::3].T)
        self.register_buffer("rows", self.whole[2:4], persistent=False)
        self.register_buffer("empty", torch.zeros(0, 2))
        self.plain = torch.arange(3).expand(2, 3)
        self.turns = torch.randn(3, 4, dtype=torch.complex64)[1:].T

    def forward(self, x):
        y = self.tied(self.first(self.conv(x).relu_()))
        y[:, 1:] += nn.functional.max_pool2d(y, 1).mean((2, 3), keepdim=True)[:, :2]
        return (
            y.flatten(1).softmax(1),
            self.whole + 1,
            self.part + 1,
            self.rows * 2,
            self.empty,
            -self.plain,
            self.turns * 2,
        )


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A module, and the archive of it."""
    module, path = Layouts(), tmp_path_factory.mktemp("pt2") / "sound.pt2"
    torch.export.save(torch.export.export(module, (X,)), path)
    return module, path


def repacked(path, edits, compression=zipfile.ZIP_STORED):
    """A copy in which each edit has changed an entry's JSON in place, or replaced its bytes."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(pt2.ARCHIVE, "w", compression) as new:
        for entry in reversed(old.namelist()):
            data = old.read(entry)
            edit = edits.get(entry.split("/", 1)[1], data)
            if callable(edit):
                tree = json.loads(data)
                edit(tree)
                edit = json.dumps(tree)
            if edit is not None:
                new.writestr(entry, edit)
    return pt2.ARCHIVE


def test_strides_offsets_and_ties_are_honoured(sound):
    module, path = sound
    model = pt2.convert(path)
    pt2.assert_agree(pt2.run(model, X), arrays(module(X)))
    assert [weight.dims for weight in model.graph.initializer].count([4, 4]) == 1


def test_an_archive_zipped_again_gives_the_same_model(sound):
    assert pt2.convert(repacked(sound[1], {}, zipfile.ZIP_DEFLATED)) == pt2.convert(sound[1])


def weight(**changes):
    return {WEIGHTS: lambda tree: tree["config"]["conv.bias"].update(changes)}


def meta(**changes):
    return {WEIGHTS: lambda tree: tree["config"]["conv.bias"]["tensor_meta"].update(changes)}


def graph(edit):
    return {MODEL: lambda tree: edit(tree["graph_module"]["graph"])}


NEW_ARGUMENT = {"name": "novel", "arg": {"as_int": 1}}
DAMAGE = {
    "no archive_format entry": {"archive_format": None},
    'archive_version is "1"': {"archive_version": b"1"},
    'byteorder is "big"': {"byteorder": b"big"},
    "holds no exported program": {MODEL: None},
    "EOF while parsing": {MODEL: b'{"graph_module": {'},
    "schema is version 9.0": {MODEL: b'{"schema_version": {"major": 9, "minor": 0}}'},
    'model_weights_config.json": it is missing': {WEIGHTS: None},
    '"conv.bias" is not listed': {WEIGHTS: lambda tree: tree["config"].pop("conv.bias")},
    "nothing is unpickled": weight(use_pickle=True),
    '"data/weights/gone": it is missing': weight(path_name="gone"),
    "does not fit the 12 bytes": meta(storage_offset={"as_int": 1}),
    "does not fit": meta(sizes=[{"as_int": 2**62}], strides=[{"as_int": 0}]),
    "impossible sizes, strides or offset": meta(strides=[{"as_int": -1}]),
    "stored with another type": meta(dtype=4),
    "element type 99": meta(dtype=99),
    '"conv2d" is not defined': graph(lambda tree: tree["nodes"].pop(0)),
    "does not fit the graph": graph(lambda tree: tree["inputs"].pop()),
    'argument "novel" has no translation': graph(
        lambda tree: tree["nodes"][0]["inputs"].append(NEW_ARGUMENT)
    ),
    "PyTorch gives f32[1, 3, 4], but": graph(
        lambda tree: tree["tensor_values"]["conv2d"]["sizes"].pop()
    ),
    "aten.\\u{1b}[2J": graph(lambda tree: tree["nodes"][0].update(target="aten.\x1b[2J")),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(sound, cause):
    assert cause in pt2.refusal(repacked(sound[1], DAMAGE[cause]))


def test_other_files_are_told_apart(sound):
    data = sound[1].read_bytes()
    for length in (0, 3, len(data) // 2, len(data) - 30):
        pt2.ARCHIVE.write_bytes(data[:length])
        assert "cut short" in pt2.refusal(pt2.ARCHIVE)
    pt2.ARCHIVE.write_bytes(data.replace(b"aten.relu_", b"aten.tanh_"))
    assert "checksum" in pt2.refusal(pt2.ARCHIVE)
    torch.save(sound[0].state_dict(), pt2.ARCHIVE)
    assert "use torch.export.save" in pt2.refusal(pt2.ARCHIVE)
    assert "missing.pt2" in pt2.refusal(Path("missing.pt2"))


def test_every_core_operator_for_inference_has_a_rule(sound):
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = table.read_text().split("\n- func: ")[1:]
    core = {
        re.split("[.(]", entry)[0] for entry in entries if re.search(r"\n  tags:.*\bcore\b", entry)
    }
    assert len(core) > 150
    nodes = [
        {"target": f"torch.ops.aten.{name}.default", "inputs": [], "outputs": []} for name in core
    ]
    message = pt2.refusal(repacked(sound[1], graph(lambda tree: tree["nodes"].extend(nodes))))
    # An operator that has a rule is listed with a reason: here, that it lacks its arguments.
    unknown = set(re.findall(r"aten\.(\w+)\.default$", message, re.MULTILINE))
    assert {name for name in unknown if "backward" not in name} == {"resize_", "sym_is_contiguous"}


def places(tree):
    """Each (container, key) in a tree of JSON."""
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        if key not in ("metadata", "device", "module_call_graph"):
            yield tree, key
            yield from places(tree[key])


def scramble(tree, dice):
    numbers = [place for place in places(tree) if type(place[0][place[1]]) is int]
    lists = [
        holder[key] for holder, key in places(tree) if isinstance(holder[key], list) and holder[key]
    ]
    holder, key = dice.choice(numbers)
    if dice.random() < 0.7:
        holder[key] = dice.choice([0, 1, -1, 5, -7, 2**31 - 1, 2**62, 2**63 - 1, -(2**63)])
    else:
        dice.choice(lists).pop()


def test_scrambled_programs_end_in_order(sound):
    dice, statuses = random.Random(0), set()
    for _ in range(150):
        archive = repacked(
            sound[1], {dice.choice([MODEL] * 4 + [WEIGHTS]): lambda t: scramble(t, dice)}
        )
        statuses.add(tool.run("convert", archive, "-o", tool.RESULT, status=None).returncode)
    assert statuses == {0, 1}
