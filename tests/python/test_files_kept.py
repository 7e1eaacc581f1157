"""No run loses a file, mixes two results, or lets more people read the weights (Linux)."""

import base64
import collections
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import graphlathe
from support import tool
from support.kit import parse, sketch, weight

X = np.ones((1, 64), np.float32)
RENAMES = "rename,renameat,renameat2"
COMMANDS = {"binary": [tool.BINARY], "package": [sys.executable, "-m", "graphlathe"]}

needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")


def layer(kind: str, path: str = "", **options: object) -> Path:
    """Save the model "Relu" or "Neg". Each has other weights, so a mixed pair computes neither."""
    text = f"(float[1,64] x) => (float[1,64] y) {{ h = MatMul(x, w)  y = {kind}(h) }}"
    onnx.save(parse(17, text, w=weight(kind, 64, 64)), path or f"{kind}.onnx", **options)
    return Path(path or f"{kind}.onnx")


def external(kind: str, path: str) -> Path:
    return layer(kind, path, save_as_external_data=True, location=f"{Path(path).name}.data")


def kind_of(path: Path | str) -> str:
    """Which of the two models a file holds."""
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": X})
    wanted = {"Relu": np.maximum(X @ weight("Relu", 64, 64), 0), "Neg": -X @ weight("Neg", 64, 64)}
    return next((kind for kind in wanted if np.allclose(y, wanted[kind], atol=1e-2)), "mixed")


def kind_of_mdf(path: Path | str, npz: str = "") -> str:
    """With `npz`, or else with the one that the document names."""
    text = Path(path).read_text()
    (kind,) = set(re.findall("onnx::(Relu|Neg)", text))
    npz = npz or re.findall(r'weights"?: "?([^"\n]+)', text)[0]
    (stored,) = np.load(Path(path).with_name(npz)).values()
    return kind if np.array_equal(stored, weight(kind, 64, 64)) else "mixed"


def kind_of_bundle(path: Path | str) -> str:
    tool.run("bundle", "verify", path)
    (name,) = re.findall(r'model_path: "?([^"\n]+)', Path(path).read_text())
    return kind_of(Path(path).with_name(name))


# The command with IN for its input, the file to open, and what tells the two models apart.
Format = collections.namedtuple("Format", "command path kind")
FORMATS = {
    "onnx": Format("convert IN -o out/m.onnx --external-data", "out/m.onnx", kind_of),
    "mdf": Format(
        "convert IN -o out/m.mdf.json",
        "out/m.mdf.json",
        lambda path: kind_of_mdf(path, "m.mdf.npz"),
    ),
    "bundle": Format("bundle create m=IN -o out", "out/bundle.yaml", kind_of_bundle),
}


def writing(name: str, kind: str) -> list[str]:
    Path("out").mkdir(exist_ok=True)
    source = Path(f"{kind}.onnx")
    if not source.exists():
        external(kind, source.name)
    return FORMATS[name].command.replace("IN", source.name).split()


def contents(folder: str = ".") -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def traced(*words: object, inject: list[str], command: str = "binary") -> subprocess.Popen:
    """Start the command, with what `inject` says done to its system calls."""
    calls = ",".join(rule.split(":")[0] for rule in inject)
    flags = ["-f", "-qq", "-o", os.devnull, f"--trace={calls}", *(f"--inject={x}" for x in inject)]

    def with_default_signals():  # a background job starts with some ignored
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    line = ["strace", *flags, *COMMANDS[command], *map(str, words)]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(line, preexec_fn=with_default_signals, **pipes)


def wait_for(condition, process: subprocess.Popen) -> None:
    while not condition():
        assert process.poll() is None, "it ended first"
        time.sleep(0.001)


# Files that another model needs.
@pytest.mark.parametrize("backup", ["backup.onnx", "m.onnx.bak", "old"])
def test_data_file_of_a_copy_stays(backup):
    shutil.copy(external("Relu", "m.onnx"), backup)
    for _ in range(2):
        done = tool.run("convert", layer("Neg"), "-o", "m.onnx", "--external-data")
        assert f"in m.onnx.1.data, since {backup} still needs m.onnx.data" in done.stdout
        assert (kind_of("m.onnx"), kind_of(backup)) == ("Neg", "Relu")
    assert sorted(map(str, Path().glob("*.data"))) == ["m.onnx.1.data", "m.onnx.data"]


def test_data_file_that_is_named_deep_inside_a_newer_model_or_through_a_link_stays():
    external("Relu", "m.onnx")
    Path("link.bin").symlink_to("m.onnx.data")
    tensor = onnx.TensorProto(name="w", data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="./link.bin")
    newer = onnx.ModelProto(ir_version=99)
    branch = newer.functions.add().node.add().attribute.add().g
    branch.node.add().attribute.add().t.CopyFrom(tensor)
    Path("newer.onnx").write_bytes(newer.SerializeToString())
    os.mkfifo("pipe")
    before = Path("m.onnx.data").read_bytes()
    tool.run("convert", layer("Neg"), "-o", "m.onnx", "--external-data", timeout=60)
    assert Path("m.onnx.data").read_bytes() == before and kind_of("m.onnx") == "Neg"


def test_link_to_the_model_is_no_other_model():
    Path("latest.onnx").symlink_to(external("Relu", "m.onnx"))
    tool.run("convert", layer("Neg"), "-o", "m.onnx", "--external-data")
    assert kind_of("latest.onnx") == "Neg" and not Path("m.onnx.1.data").exists()


def test_named_output_never_replaces_the_weights_of_another_model():
    source, other = layer("Neg"), external("Relu", "other.onnx")
    for flags in ("-o other.onnx.data", "-o m.onnx --precision fp16 --save-plan other.onnx.data"):
        assert "other.onnx;" in tool.run("optimize", source, *flags.split(), status=1).stderr
    assert kind_of(other) == "Relu"


def test_mdf_documents_share_an_npz_only_while_it_is_the_same():
    tool.run("convert", layer("Relu"), "-o", "m.mdf.json")
    tool.run("convert", "Relu.onnx", "-o", "m.mdf.yaml")
    assert list(Path().glob("*.npz")) == [Path("m.mdf.npz")]
    assert "m.mdf.1.npz" in tool.run("convert", layer("Neg"), "-o", "m.mdf.json").stdout
    assert (kind_of_mdf("m.mdf.json"), kind_of_mdf("m.mdf.yaml")) == ("Neg", "Relu")


def test_second_bundle_in_a_folder_leaves_the_first_whole():
    tool.run(*writing("bundle", "Relu"))
    for _ in range(2):
        tool.run("bundle", "create", f"m={layer('Neg')}", "-o", "out/second.yaml")
        assert kind_of_bundle("out/bundle.yaml") == "Relu"
        assert kind_of_bundle("out/second.yaml") == "Neg"
    assert len(list(Path("out").glob("*.onnx"))) == 2


# Inputs, and outputs that are the same file.
CLASHES = {
    "data.npz": "-o data.npz --calibration data.npz",
    "data.json": "-o m.onnx --calibration data.json --save-plan data.json",
    "0.npz": "-o m.onnx --calibration folder --save-plan folder/0.npz",
    "link.npz": "-o m.onnx --calibration data.npz --save-plan here/link.npz",
    "m.mdf.npz": "-o m.mdf.json --calibration m.mdf.npz",
    "new.mdf.npz": "-o new.mdf.json --save-plan new.mdf.npz",
    "page.html": "-o page.html --report page.html",
}


@pytest.mark.parametrize("name", CLASHES)
def test_output_that_is_an_input_or_another_output_is_refused(name):
    Path("folder").mkdir()
    for path in ("link.npz", "folder/0.npz", "m.mdf.npz"):
        np.savez(path, x=X)
    Path("data.npz").symlink_to("link.npz")
    Path("here").symlink_to(".")
    np.save("x.npy", X)
    array = base64.b64encode(Path("x.npy").read_bytes())
    Path("data.json").write_text(json.dumps([{"x": {"array": array.decode()}}]))
    source, before = layer("Relu"), contents()
    done = tool.run("optimize", source, "--precision", "fp16", *CLASHES[name].split(), status=1)
    assert name in done.stderr and contents() == before


def test_plan_and_bundle_inputs_are_spared():
    tool.run("optimize", layer("Relu"), "-o", "m.onnx", "--precision", "fp16", "--save-plan", "p")
    tool.run(*writing("bundle", "Neg"))
    Path("episode").mkdir()
    np.savez("episode/0.npz", **{"m/x": X})
    before = contents()
    for words in (
        "optimize Relu.onnx --plan p -o p",
        "bundle run out/bundle.yaml --inputs episode -o episode/0.npz",
        "bundle run out/bundle.yaml --inputs episode/0.npz -o out/../episode/0.npz",
    ):
        assert "overwrite" in tool.run(*words.split(), status=1).stderr
    assert contents() == before


def test_package_spares_the_samples():
    np.savez("m.mdf.npz", x=X)
    source, before = layer("Relu"), contents()
    with pytest.raises(graphlathe.FileError, match="overwrite"):
        graphlathe.optimize(
            source, precision="fp16", calibration="m.mdf.npz", save_plan="m.mdf.npz"
        )
    result = graphlathe.optimize(source, calibration="m.mdf.npz")
    with pytest.raises(graphlathe.FileError, match="overwrite"):
        result.save("m.mdf.json")
    with pytest.raises(graphlathe.FileError, match="overwrite"):
        graphlathe.torch.record(source, (), path=source)
    assert contents() == before


# Permissions.
def modes(folder: str) -> set[int]:
    return {path.stat().st_mode & 0o777 for path in contents(folder)}


DERIVED = [
    "convert m.onnx -o out/m.onnx --external-data",
    "convert m.onnx -o out/m.glir",
    "convert m.onnx -o out/m.circle",
    "convert m.onnx -o out/m.mdf.yaml",
    "optimize m.onnx -o out/m.onnx --precision fp16 --save-plan out/p.json --report out/r.html",
    "extract m.onnx -o out/m.onnx --to h",
    "lighten m.onnx -o out/m.onnx",
    "stats m.onnx -o out/m.csv",
    "bundle create m.onnx -o out/robot",
    "sbs m.onnx m.onnx --replay out/cases --replay-node MatMul",
]


@pytest.mark.parametrize("command", DERIVED)
def test_what_is_made_of_private_weights_is_private(command):
    Path("out").mkdir()
    external("Relu", "m.onnx")
    Path("m.onnx.data").chmod(0o600)
    tool.run(*command.split(), umask=0o022)
    assert modes("out") == {0o600}


@pytest.mark.parametrize("name", FORMATS)
def test_replaced_files_keep_their_modes_unless_the_input_is_more_private(name):
    tool.run(*writing(name, "Relu"))
    for path in contents("out"):
        path.chmod(0o660)
    words = writing(name, "Neg")
    for path in Path().glob("Neg.*"):
        path.chmod(0o644)
    tool.run(*words)
    assert modes("out") == {0o660}
    Path("Neg.onnx").chmod(0o600)
    tool.run(*words)
    assert modes("out") == {0o600}


def test_weights_that_leave_a_private_output_stay_private():
    Path("out").mkdir()
    layer("Relu", "out/m.onnx").chmod(0o600)
    tool.run("convert", layer("Neg"), "-o", "out/m.onnx", "--external-data", umask=0o022)
    assert modes("out") == {0o600}
    tool.run("convert", "Neg.onnx", "-o", "public.onnx", umask=0o022)
    assert Path("public.onnx").stat().st_mode & 0o777 == 0o644


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_owner_and_group_stay():
    os.chown(layer("Relu", "m.onnx"), 1234, 5678)
    Path("m.onnx").chmod(0o640)
    tool.run("optimize", "m.onnx", "-o", "m.onnx", "--external-data")
    model, data = Path("m.onnx").stat(), Path("m.onnx.data").stat()
    assert (model.st_uid, model.st_gid, model.st_mode & 0o777) == (1234, 5678, 0o640)
    assert (data.st_gid, data.st_mode & 0o777) == (5678, 0o640)


def test_edited_result_of_a_private_model_is_private():
    Path("out").mkdir()
    layer("Relu").chmod(0o600)
    result = graphlathe.convert("Relu.onnx")
    result.model.doc_string = "edited"
    result.save("out/m.onnx", external_data=True)
    assert modes("out") == {0o600}


# Signals, and two runs at once.
def stop_at_each_rename(name: str, stop: str, *others: str, command: str = "binary"):
    """Replace "Relu" by "Neg", with `stop` done to the first rename, then the second, and so on."""
    for count in itertools.count(1):
        shutil.rmtree("out", ignore_errors=True)
        tool.run(*writing(name, "Relu"))
        inject = [f"{RENAMES}:{stop}:when={count}", *others]
        process = traced(*writing(name, "Neg"), inject=inject, command=command)
        message = process.communicate()[1]
        if process.returncode == 0:
            assert count > 2 and FORMATS[name].kind(FORMATS[name].path) == "Neg", message
            return
        yield process.returncode


@needs_strace
@pytest.mark.parametrize("stop", ["signal=KILL", "error=EIO"])
@pytest.mark.parametrize("name", FORMATS)
def test_stop_between_renames_leaves_one_whole_result(name, stop):
    for _ in stop_at_each_rename(name, stop):
        for hidden in Path("out").glob(".*"):
            shutil.rmtree(hidden) if hidden.is_dir() else hidden.unlink()
        assert FORMATS[name].kind(FORMATS[name].path) in ("Relu", "Neg")
        tool.run(*writing(name, "Neg"))
        assert FORMATS[name].kind(FORMATS[name].path) == "Neg"


@needs_strace
def test_without_symbolic_links_a_kill_leaves_no_mixed_pair():
    path = FORMATS["mdf"].path
    for _ in stop_at_each_rename("mdf", "signal=KILL", "symlink,symlinkat:error=EPERM"):
        assert not Path(path).exists() or FORMATS["mdf"].kind(path) == "Relu"


@needs_strace
@pytest.mark.parametrize(
    "lacking",
    [
        "--inject=link,linkat:error=EPERM",
        "--inject=flock:error=ENOLCK",
        "--inject=open,openat:error=EOPNOTSUPP:when=1 -P out",
    ],
    ids=["hard links", "locks", "unnamed files"],
)
@pytest.mark.parametrize("name", ["onnx", "mdf"])
def test_file_system_without(name, lacking):
    tool.run(*writing(name, "Relu"))
    before = {path: path.stat().st_mode for path in Path("out").iterdir()}
    line = ["strace", "-o", "trace", *lacking.split(), tool.BINARY, *writing(name, "Neg")]
    subprocess.run(line, check=True)
    assert "INJECTED" in Path("trace").read_text()
    assert FORMATS[name].kind(FORMATS[name].path) == "Neg"
    assert {path: path.stat().st_mode for path in Path("out").iterdir()} == before


@needs_strace
@pytest.mark.parametrize(
    ("command", "number"),
    [("binary", "INT"), ("binary", "TERM"), ("binary", "HUP"), ("package", "INT")],
)
@pytest.mark.parametrize("name", FORMATS)
def test_signal_during_the_renames_lets_them_finish(name, command, number):
    tool.run(*writing(name, "Relu"))
    before = set(Path("out").iterdir())
    inject = [f"{RENAMES}:signal={number}:when=1"]
    traced(*writing(name, "Neg"), inject=inject, command=command).communicate()
    assert set(Path("out").iterdir()) == before
    assert FORMATS[name].kind(FORMATS[name].path) in ("Relu", "Neg")


ENDLESS = """(float[64, 64] x) => (float[64, 64] y) <int64 n = {100000000000}> {
    y = Loop(n, , x) <body = b (int64 i, bool c, float[64, 64] s) => (bool d, float[64, 64] o)
        { d = Identity(c) p = MatMul(s, s) o = Tanh(p) }> }"""


@pytest.mark.parametrize("command", COMMANDS)
def test_signal_removes_a_staged_folder_unless_it_is_ignored(command):
    def as_under_nohup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    tool.run("bundle", "create", tool.save(parse(17, ENDLESS), "m.onnx"), "-o", "robot")
    before = set(Path().iterdir())
    words = [*COMMANDS[command], "optimize", "robot/bundle.yaml", "-o", "new", "--verify"]
    with subprocess.Popen(words, preexec_fn=as_under_nohup) as process:
        try:
            wait_for(lambda: set(Path().iterdir()) != before, process)
            process.send_signal(signal.SIGHUP)
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == -signal.SIGTERM
        finally:
            process.kill()
    assert set(Path().iterdir()) == before


def test_host_keeps_its_signals_and_its_death_leaves_nothing():
    code = """import graphlathe, re, resource, signal
handled = lambda: re.search("SigCgt:(.*)", open("/proc/self/status").read())[1]
ours = sum(1 << number - 1 for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGBUS))
graphlathe.convert("Relu.onnx", "first.onnx")
assert not int(handled(), 16) & ours
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
graphlathe.convert("Relu.onnx", "second.onnx", external_data=True)"""
    layer("Relu")
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGXFSZ
    assert sorted(os.listdir()) == ["Relu.onnx", "first.onnx"]


@needs_strace
@pytest.mark.parametrize("name", FORMATS)
def test_second_run_waits_for_the_renames_of_the_first(name):
    first, second = writing(name, "Relu"), writing(name, "Neg")
    slow = traced(*first, inject=[f"{RENAMES}:delay_exit=200000"])
    wait_for(lambda: any(path.is_file() for path in Path("out").glob("m.*")), slow)
    tool.run(*second)
    assert slow.communicate()[1] == "" and slow.returncode == 0
    assert FORMATS[name].kind(FORMATS[name].path) == "Neg"
    assert not list(Path("out").glob(".*"))


def held_at(path: str, call: str, *words: object, count: int = 1) -> subprocess.Popen:
    """Start the command, and return once it has been stopped after that call on `path`."""
    rule = f"--inject={call}:signal=STOP:when={count}"
    flags = ["-qq", "-o", "trace", "-P", Path(path).resolve(), f"--trace={call}", rule]
    line = ["strace", *flags, tool.BINARY, *map(str, words)]
    process = subprocess.Popen(line, stderr=subprocess.PIPE, text=True, start_new_session=True)
    trace = Path("trace")
    wait_for(lambda: trace.exists() and "stopped by SIGSTOP" in trace.read_text(), process)
    trace.unlink()
    return process


def resumed(process: subprocess.Popen) -> tuple[int, str]:
    os.killpg(process.pid, signal.SIGCONT)
    message = process.communicate(timeout=60)[1]
    return process.returncode, message


@needs_strace
def test_model_that_is_replaced_while_it_is_read_is_read_again():
    reader = held_at(external("Relu", "m.onnx"), "mmap", "convert", "m.onnx", "-o", "copy.onnx")
    tool.run("convert", layer("Neg"), "-o", "m.onnx", "--external-data")
    assert resumed(reader) == (0, "") and kind_of("copy.onnx") == "Neg"


# Inputs that change, and mappings.
@needs_strace
@pytest.mark.parametrize(
    "command",
    [
        "convert m.onnx -o out/m.onnx",
        "convert m.onnx -o out/m.circle",
        "bundle create m.onnx -o out/robot",
        "stats m.onnx",
    ],
)
def test_input_that_is_truncated_during_a_run_is_named(command):
    Path("out").mkdir()
    external("Relu", "m.onnx")
    process = held_at("m.onnx.data", "mmap", *command.split())
    os.truncate("m.onnx.data", 0)
    status, message = resumed(process)
    assert status == 1 and "m.onnx.data: it was truncated or changed" in message
    assert not os.listdir("out")


@needs_strace
def test_input_that_is_overwritten_during_a_run_gives_no_result():
    process = held_at(layer("Relu"), "mmap", "convert", "Relu.onnx", "-o", "m.onnx")
    with open("Relu.onnx", "r+b") as file:
        file.seek(1000)
        file.write(bytes(8))
    os.utime("Relu.onnx", (0, 0))  # the clock may not have moved on
    status, message = resumed(process)
    assert status == 1 and "changed" in message and not Path("m.onnx").exists()


def test_result_whose_input_was_truncated_raises():
    code = """import graphlathe, os, pytest
result = graphlathe.convert("Relu.onnx")
os.truncate("Relu.onnx", 0)
for use in (result.to_bytes, lambda: result.save("m.onnx"), lambda: graphlathe.stats(result)):
    pytest.raises(graphlathe.FileError, use).match("Relu.onnx: it was truncated")"""
    layer("Relu")
    subprocess.run([sys.executable, "-c", code], check=True)


@needs_strace
@pytest.mark.parametrize(
    "flags", ["optimize --precision fp16 --report r.html", "convert --external-data", "extract"]
)
def test_input_is_unmapped_before_it_is_replaced(flags):
    """Windows would refuse the rename."""
    command, *flags = flags.split()
    external("Relu", "m.onnx")
    line = ["strace", "-y", "-o", "trace", f"--trace=mmap,munmap,{RENAMES}", tool.BINARY]
    subprocess.run([*line, command, "m.onnx", "-o", "m.onnx", *flags], check=True)
    before = re.split(r"rename\w*\(", Path("trace").read_text())[0]
    mappings = list(re.finditer(r"m\.onnx(?:\.data)?>, 0\) = (0x\w+)", before))
    assert len(mappings) == 2 and kind_of("m.onnx") == "Relu"
    assert all(f"munmap({found[1]}," in before[found.end() :] for found in mappings)


def test_result_of_a_job_in_place_is_a_view_of_the_new_file():
    result = graphlathe.optimize(layer("Relu"), "Relu.onnx")
    assert f"{Path('Relu.onnx').resolve()} (deleted)" not in Path("/proc/self/maps").read_text()
    result.save("again.onnx")
    assert kind_of("again.onnx") == "Relu"


def small_model():
    return tool.save(sketch(17, "float[2,64] x", "y = MatMul(x, w)", "float[64,64] w"), "m.onnx")


def test_numbered_data_files_do_not_pile_up():
    for precision in ("fp16", "bf16") * 2:
        tool.run("convert", small_model(), "-o", "out.onnx", "--external-data")
        Path("backup.onnx").write_bytes(Path("out.onnx").read_bytes())
        tool.run(
            "optimize", "m.onnx", "-o", "out.onnx", "--external-data", "--precision", precision
        )
        Path("backup.onnx").unlink()
        tool.run("convert", "m.onnx", "-o", "out.onnx")
    assert {path.name for path in Path().glob("*.data")} == {"out.onnx.data", "out.onnx.1.data"}


@pytest.mark.parametrize(("umask", "mode"), [(0o077, 0o600), (0o022, 0o640), (0o007, 0o660)])
def test_umask_holds_for_a_model_of_a_group(umask, mode):
    small_model().chmod(0o660)
    tool.run("convert", "m.onnx", "-o", "out.onnx", umask=umask)
    assert Path("out.onnx").stat().st_mode & 0o777 == mode


def test_link_to_standard_output_is_not_replaced():
    Path("out.onnx").symlink_to("/proc/self/fd/1")
    with Path("log").open("w") as log:
        done = tool.run("convert", small_model(), "-o", "out.onnx", stdout=log, status=1)
    assert "stands for an open file" in done.stderr
    assert Path("out.onnx").is_symlink()
