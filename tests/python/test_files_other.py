"""Awkward files, damaged files and failing writes, for the formats other than ONNX."""

import base64
import io
import json
import resource
import signal
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from support import bundles, pt2, tool
from support.kit import parse

STAND_INS = {
    "Git LFS pointer": f"version https://git-lfs.github.com/spec/v1\noid sha256:{'5e' * 32}\n",
    "web page": "\n<!doctype html>\n<html><title>Sign in</title></html>\n",
}
X = np.arange(4, dtype=np.float32).reshape(1, 4)
RELU = parse(17, "(float[1,4] x) => (float[1,4] y) { y = Relu(x) }")


def refusal(*words: object) -> str:
    return tool.run(*words, status=1, timeout=20).stderr


def npy(array: np.ndarray) -> bytes:
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


def zipped(entries: dict[str, bytes], method: int = zipfile.ZIP_DEFLATED) -> bytes:
    with zipfile.ZipFile(out := io.BytesIO(), "w", method) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return out.getvalue()


def by_finder(entries: dict[str, bytes]) -> dict[str, bytes]:
    """With the folders and the resource forks that macOS adds."""
    forks = {str(Path(name).with_name(f"._{Path(name).name}")): b"\0\5" for name in entries}
    return {"__MACOSX/": b""} | {f"__MACOSX/{name}": b"\0\5" for name in forks} | forks | entries


def claiming(size: int, archive: bytes) -> bytes:
    """The archive, with its directory saying that each entry unpacks to `size` bytes."""
    head, *records = archive.split(b"PK\1\2")
    return b"PK\1\2".join([head, *(r[:20] + struct.pack("<I", size) + r[24:] for r in records)])


@pytest.fixture(scope="module")
def entries():
    torch.export.save(
        torch.export.export(torch.nn.Linear(4, 4), (torch.ones(1, 4),)), out := io.BytesIO()
    )
    with zipfile.ZipFile(out) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def archive(data: bytes) -> Path:
    pt2.ARCHIVE.write_bytes(data)
    return pt2.ARCHIVE


REPACKED = {
    "macOS": by_finder,
    "backslashes": lambda old: {name.replace("/", "\\"): data for name, data in old.items()},
    "another folder": lambda old: {f"x/{name}": data for name, data in old.items()},
    "BOM": lambda old: {n: b"\xef\xbb\xbf" * n.endswith(".json") + d for n, d in old.items()},
}


@pytest.mark.parametrize("how", REPACKED)
def test_archive_from_another_packer(entries, how):
    wanted = pt2.convert(archive(zipped(entries, zipfile.ZIP_STORED)))
    assert pt2.convert(archive(zipped(REPACKED[how](entries)))) == wanted


def test_archive_that_cannot_be_unpacked(entries):
    assert "than deflate" in pt2.refusal(archive(zipped(entries, zipfile.ZIP_BZIP2)))
    assert "unpack it" in pt2.refusal(archive(zipped({"model.pt2": zipped(entries)})))
    plain = {name: data for name, data in entries.items() if not name.endswith(".pt")}
    assert "the limit for its size" in pt2.refusal(archive(claiming(1 << 26, zipped(plain))))


def samples(name: str, data: bytes) -> tuple[object, ...]:
    """A command that reads the samples."""
    Path(name).write_bytes(data)
    tool.run("bundle", "create", tool.save(RELU, "m.onnx"), "-o", "one")
    return "bundle", "run", "one/bundle.yaml", "--inputs", name, "-o", "result.npz"


POLYGRAPHY = json.dumps([{"m/x": {"array": base64.b64encode(npy(X)).decode()}}], indent=2)
SAMPLES = {
    "finder.npz": zipped(by_finder({"arr_0.npy": npy(X)})),
    "archive.npy": zipped({"arr_0.npy": npy(X)}),
    "array.NPZ": npy(X),
    "notepad.json": POLYGRAPHY.replace("\n", "\r\n").encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_samples_as_people_have_them(name):
    tool.run(*samples(name, SAMPLES[name]))
    np.testing.assert_array_equal(np.load("result.npz")["m/y"], [X])


def header(shape: str) -> bytes:
    text = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\2\0" + struct.pack("<I", len(text)) + text


DAMAGED_ARRAYS = {
    "empty or truncated": b"",
    "shape is too large": header(f"({2**32}, {2**32}, 4)"),
    "it is truncated": header(f"({2**40}, 4)"),
    "header is damaged": header("(" * 50 + "1" + ",)" * 50),
    "the limit is 10000": b"\x93NUMPY\2\0\xff\xff\xff\xff{",
    "cut short": zipped({"x.npy": npy(X)})[:-30],
    "the limit for its size": claiming(2**32 - 2, zipped({"a.npy": npy(X), "b.npy": npy(X)})),
}


@pytest.mark.parametrize("cause", DAMAGED_ARRAYS)
def test_damaged_samples(cause):
    assert cause in refusal(*samples("data.npz", DAMAGED_ARRAYS[cause]))


@pytest.fixture
def robot():
    return bundles.create(*bundles.WIRES, pre=bundles.PRE, policy=bundles.POLICY)


@pytest.mark.parametrize("cause", STAND_INS)
def test_failed_download_is_named_in_every_format(robot, cause):
    text = STAND_INS[cause].encode()
    assert cause in pt2.refusal(archive(text))
    for name in ("data.npz", "data.npy", "data.json"):
        assert cause in refusal(*samples(name, text))
    for name in ("pre.onnx", "bundle_initial_values.safetensors", "bundle.yaml"):
        robot.with_name(name).write_bytes(text)
        lines = refusal("bundle", "verify", robot).splitlines()
        assert any(name in line and cause in line for line in lines)


def test_bundle_whose_files_are_links_into_a_cache(robot):
    Path("blobs").mkdir()
    for number, file in enumerate(list(robot.parent.iterdir())):
        file.symlink_to(file.rename(f"blobs/{number}").resolve())
    tool.run("bundle", "verify", robot.rename(robot.with_suffix(".YML")))


def test_merge_keys_of_merged_mappings(robot):
    anchors = """
base: &base {dtype: float32}
port: &port {<<: *base}
other: &other {dtype: int8}
"""
    robot.write_text(anchors + robot.read_text().replace("dtype: float32", "<<: [*port, *other]"))
    tool.run("bundle", "verify", robot)


EXCESSES = {
    "many values": ("limit of 64 MiB", f"a: &a [{'x,' * 9000}]\nb: [{'*a,' * 9000}]"),
    "long text": ("limit of 64 MiB", f"a: &a {'x' * 10**6}\nb: [{'*a,' * 9000}]"),
    "brackets": ("limit of 128", f"a: {'[' * 10**5}{']' * 10**5}"),
    "lists": ("recursion limit", f"a:\n{'- ' * 10**4}x"),
}


@pytest.mark.parametrize("name", EXCESSES)
def test_manifest_past_a_limit(robot, name):
    cause, text = EXCESSES[name]
    robot.write_text(robot.read_text() + text)
    assert cause in refusal("bundle", "verify", robot)


def contents() -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


WRITES = {
    "circle": ("convert", "m.onnx", "-o", "out/m.circle"),
    "mdf": ("convert", "m.onnx", "-o", "out/m.mdf.json"),
    "text": ("convert", "m.onnx", "-o", "out/m.glir"),
    "bundle": ("bundle", "create", "m.onnx", "-o", "out"),
}


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_write_that_stops_midway_loses_nothing(name, killed):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    def layer(width):
        text = f"""(float[1,256] x) => (float[1,{width}] y) <float[256,{width}] w> {{
            y = MatMul(x, w) }}"""
        tool.save(parse(17, text), "m.onnx")

    Path("out").mkdir()
    layer(128)
    tool.run(*WRITES[name])
    before = contents()
    layer(256)
    if killed:
        with pytest.raises(AssertionError, match=f"status -{signal.SIGXFSZ:d}"):
            tool.run(*WRITES[name], preexec_fn=limit)
        assert contents().items() >= before.items()
    else:
        assert "too large" in tool.run(*WRITES[name], status=1, preexec_fn=limit).stderr
        assert contents() == before
