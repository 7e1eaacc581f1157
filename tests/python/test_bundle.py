"""`bundle create`, `verify` and `run`, judged by LEAPP's own InferenceManager."""

import json
import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import leapp
import numpy as np
import onnx
import pytest
import torch
import yaml
from leapp import annotate
from safetensors.numpy import load_file, save_file

from support import tool
from support.bundles import POLICY, PRE, WIRES, assert_same, create, episode, ours, save, theirs
from support.kit import parse, weight
from test_targets import needs_cuda

STEP = parse(17, "(float[1] x, float[1] s) => (float[1] y) { y = Add(x, s) }")
NEGATE = parse(17, "(float[1] x) => (float[1] y) { y = Neg(x) }")
COUNTING = {"a/x": np.arange(1, 5, dtype=np.float32).reshape(4, 1)}


@pytest.fixture
def robot() -> Path:
    save_file({"policy/h_in": weight("h", 1, 64)}, "state.safetensors")
    return create(*WIRES, "--initial-values", "state.safetensors", policy=POLICY, pre=PRE)


def edit(bundle: Path, change) -> None:
    tree = yaml.safe_load(bundle.read_text())
    change(tree)
    bundle.write_text(yaml.dump(tree, sort_keys=False))


def problems(bundle: Path) -> str:
    report = json.loads(tool.run("bundle", "verify", bundle, "--json", status=1).stdout)
    return "\n".join(report["problems"])


def test_leapp_runs_our_bundle(robot):
    assert list(yaml.safe_load(robot.read_text())["models"]) == ["pre", "policy"]
    got = ours(robot, episode())
    assert got["policy/action"].shape == (100, 1, 12)
    assert_same(got, theirs(robot, episode()))
    state = load_file("robot/bundle_initial_values.safetensors")
    assert np.array_equal(state["policy/h_in"], weight("h", 1, 64))
    assert Path("robot/pre.onnx").read_bytes() == Path("pre.onnx").read_bytes()
    picture = "".join(ElementTree.parse("robot/bundle.svg").getroot().itertext())
    assert all(word in picture for word in ("pre", "policy", "obs", "action", "h_in"))


@pytest.mark.parametrize("backend", ["onnx-torchscript", "onnx-dynamo"])
def test_we_run_and_optimize_what_leapp_exports(backend):
    torch.manual_seed(0)
    encoder, cell = torch.nn.Linear(48, 16), torch.nn.Linear(32, 16)
    leapp.start("exported")
    meaning = leapp.TensorSemantics("obs", torch.randn(1, 48), kind="on", extra={"gain": 1e-7})
    obs = annotate.input_tensors("pre", [meaning])
    feat = torch.relu(encoder(obs))
    annotate.output_tensors("pre", {"feat": feat}, export_with=backend)
    feat = annotate.input_tensors("policy", {"feat": feat})
    hidden = annotate.state_tensors("policy", {"hidden": torch.full((1, 16), 0.5)})
    hidden = torch.tanh(cell(torch.cat([feat, hidden], 1)))
    annotate.update_state("policy", {"hidden": hidden})
    annotate.output_tensors("policy", {"action": hidden * 2}, export_with=backend)
    leapp.stop()
    leapp.compile_graph(visualize=False)

    exported, optimized = Path("exported/exported.yaml"), Path("half/exported.yaml")
    assert "no checksum" in tool.run("bundle", "verify", exported).stdout
    want = theirs(exported, episode())
    assert_same(ours(exported, episode()), want)
    tool.run("optimize", exported, "-o", "half", "--precision", "fp16", "--inputs", "episode.npz")
    assert_same(theirs(optimized, episode()), want, 1e-2)
    before, after = (yaml.safe_load(path.read_text()) for path in (exported, optimized))
    assert after["models"]["pre"]["inputs"] == before["models"]["pre"]["inputs"]
    assert after["system information"] == before["system information"]


def test_model_from_pt2_becomes_onnx():
    layer, inputs = torch.nn.Linear(48, 3), episode(4, "head/input")
    torch.export.save(torch.export.export(layer, (torch.zeros(1, 48),)), "head.pt2")
    [got] = theirs(create("head.pt2"), inputs).values()
    want = layer(torch.as_tensor(inputs["head/input"])).detach().numpy()
    np.testing.assert_allclose(got, want, atol=1e-5)


@needs_cuda
def test_cuda_gives_the_same(robot):
    assert_same(ours(robot, episode(), "--provider", "cuda"), ours(robot, episode()), 2e-2)


def test_feedback_between_models_arrives_one_step_later():
    wires = ("--connect", "a/y=b/x", "--feedback", "b/y=a/s", "--pipeline-output", "a/y")
    bundle = create(*wires, b=NEGATE, a=STEP)
    assert ours(bundle, COUNTING)["a/y"].ravel().tolist() == [1, 1, 2, 2]
    assert_same(ours(bundle, COUNTING), theirs(bundle, COUNTING))


def test_model_that_only_gets_feedback_runs_before_its_source():
    bundle = create("--feedback", "a/y=b/x", a=NEGATE, b=NEGATE)
    assert theirs(bundle, COUNTING)["b/y"].ravel().tolist() == [0, 1, 2, 3]
    assert_same(ours(bundle, COUNTING), theirs(bundle, COUNTING))


def test_states_that_swap_and_a_pipeline_without_inputs():
    text = "(int64 p, int64 q) => (int64 r, int64 s) { r = Identity(q)  s = Add(p, q) }"
    np.savez("state.npz", **{"f/p": 0, "f/q": 1})
    wires = ("--feedback", "f/r=f/p", "--feedback", "f/s=f/q", "--pipeline-output", "f/r")
    bundle = create(*wires, "--initial-values", "state.npz", f=parse(17, text))
    tool.run("bundle", "run", bundle, "--steps", 7, "-o", "result.npz")
    assert np.load("result.npz")["f/r"].tolist() == [1, 1, 2, 3, 5, 8, 13]


def test_dynamic_shapes_slashes_and_awkward_names():
    model = parse(17, "(float[batch,2] x) => (float[batch,2] y) { y = Neg(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = "/in/0"
    [file] = save(model=model)
    assert "--dim" in tool.run("bundle", "create", file, "-o", "robot", status=1).stderr
    for sizes in (("--dim", "batch=1"), ("--input-shape", "off <&>/_in_0=1,2")):
        tool.run("bundle", "create", f"off <&>={file}", "-o", "robot", *sizes)
        inputs, bundle = episode(3, "off <&>/_in_0", 2), Path("robot/bundle.yaml")
        assert_same(ours(bundle, inputs), theirs(bundle, inputs))
    ElementTree.parse("robot/bundle.svg")


WRONG_WIRING = {
    "--connect pre/feat=a/x": '"pre/feat" is f32[1,64], but "a/x" is f32[1]',
    "--connect a/z=b/x": '"a/z" is not an output of a model; it has ["y"]',
    "--connect c/y=b/x": "the models are",
    "--connect a/y=b/x --connect b/y=a/s": "form a cycle",
    "--connect a/y=a/s": "form a cycle",
    "--connect a/y=b/x --feedback a/y=b/s": "no order of the models",
    "--connect a/y=b/x --feedback b/y=b/x": '"b/x" has 2 sources',
    "--pipeline-input a/x": 'nothing feeds "a/s"',
    "--pipeline-output a/y": '"b/y" leads nowhere',
    "--dim batch=1": "fits no input",
    "--feedback a/y=a/s --initial-values stray.safetensors": '"a/t" is not a state',
    "--feedback a/y=a/s --initial-values long.safetensors": "is f32[2], but the port is f32[1]",
    "a=b.onnx": 'two models are named "a"',
}


@pytest.mark.parametrize("flags", WRONG_WIRING)
def test_wrong_wiring_is_refused(flags):
    files = save(a=STEP, b=STEP, pre=PRE)
    save_file({"a/t": np.ones(1, np.float32)}, "stray.safetensors")
    save_file({"a/s": np.ones(2, np.float32)}, "long.safetensors")
    before = sorted(os.listdir())
    done = tool.run("bundle", "create", *files, *flags.split(), "-o", "robot", status=1)
    assert WRONG_WIRING[flags] in done.stderr.replace(", ", ",").replace(",but", ", but")
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize("damage", ["has changed", "is missing"])
@pytest.mark.parametrize("name", ["pre.onnx", "pre.onnx.data", "bundle_initial_values.safetensors"])
def test_changed_or_missing_file_is_named(name, damage):
    copy = onnx.ModelProto.FromString(PRE.SerializeToString())
    onnx.save(copy, "pre.onnx", save_as_external_data=True, location="weights.bin")
    bundle, path = create("pre.onnx", *WIRES, policy=POLICY), Path("robot", name)
    assert name in tool.run("bundle", "verify", bundle).stdout
    assert_same(ours(bundle, episode(3)), theirs(bundle, episode(3)))
    if damage == "is missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-1] + b"\x07")
    assert f'"{name}" {damage}' in problems(bundle)
    assert name in tool.run("bundle", "run", bundle, "--inputs", "episode.npz", status=1).stderr


EDITS = {
    "a step late": lambda t: t.update(models=dict(reversed(t["models"].items()))),
    "leads nowhere": lambda t: t["pipeline"].update(outputs={}),
    "bind by position": lambda t: t["models"]["policy"]["inputs"].reverse(),
    "is listed as i32": lambda t: t["models"]["pre"]["inputs"][0].update(dtype="int32"),
    "2^30 elements": lambda t: t["models"]["pre"]["inputs"][0].update(shape=[2**40, 2**40]),
    "its MD5": lambda t: t["models"]["pre"]["parameters"].update(md5sum="0a"),
    "needs a model_path": lambda t: t["models"]["pre"]["parameters"].update(model_path=None),
    "outside the": lambda t: t["models"]["pre"]["parameters"].update(model_path="../pre.onnx"),
    "is outside": lambda t: t["pipeline"].update(initial_values="../state.safetensors"),
    "has no checksum": lambda t: t["graphlathe"].update(sha256={}),
    "section has version 2": lambda t: t["graphlathe"].update(version=2, sha256=[]),
    "config version": lambda t: t["system information"].update({"leapp config version": "2.0"}),
    "missing field `pipeline`": lambda t: t.pop("pipeline"),
    "not a list of sizes": lambda t: t["models"]["pre"]["inputs"][0].update(shape=[-1, 48]),
}


@pytest.mark.parametrize("message", EDITS)
def test_wrong_manifest_is_refused(robot, message):
    edit(robot, EDITS[message])
    assert message in tool.run("bundle", "verify", robot, status=1).stderr


def test_prebuilt_model_that_leapp_left_outside_is_found(robot):
    want = ours(robot, episode(5))
    edit(robot, lambda tree: tree.pop("graphlathe"))
    edit(robot, EDITS["outside the"])
    assert "outside" in tool.run("bundle", "verify", robot).stdout
    assert_same(ours(robot, episode(5)), want)


def test_manifest_as_editors_save_it(robot):
    want = ours(robot, episode(5))
    edit(robot, lambda tree: tree["models"]["pre"]["inputs"][0].update(shape="[1, 48]"))
    robot.write_bytes(b"\xef\xbb\xbf# edited\r\n" + robot.read_bytes().replace(b"\n", b"\r\n"))
    assert_same(ours(robot, episode(5)), want)


def test_torchscript_is_verified_but_left_to_leapp(robot):
    edit(robot, lambda tree: tree["models"]["pre"]["parameters"].update(backend="jit"))
    tool.run("bundle", "verify", robot)
    assert '"jit"' in tool.run("optimize", robot, "-o", "new", status=1).stderr


def test_output_is_the_same_every_time_and_spares_its_inputs(robot):
    shutil.copytree("robot", "first")
    create(*WIRES, "--initial-values", "state.safetensors", policy=POLICY, pre=PRE)
    swapped = ("pre=robot/policy.onnx", "policy=robot/pre.onnx")
    assert "overwrite" in tool.run("bundle", "create", *swapped, "-o", "robot", status=1).stderr
    assert {p.name: p.read_bytes() for p in Path("robot").iterdir()} == {
        p.name: p.read_bytes() for p in Path("first").iterdir()
    }


def test_run_reports_and_refuses_inputs_that_do_not_fit(robot):
    np.savez("episode.npz", **episode(3))
    words = ("bundle", "run", robot, "--inputs", "episode.npz")
    report = json.loads(tool.run(*words, "--steps", 10, "--json").stdout)
    assert report["steps"] == 10 and list(report["outputs"]) == ["policy/action"]
    np.savez("episode.npz", **episode(3, size=47))
    assert "pre/obs" in tool.run(*words, status=1).stderr
    assert "pre/obs" in tool.run(*words[:3], status=2).stderr
