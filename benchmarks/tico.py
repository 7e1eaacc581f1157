#!/usr/bin/env python3
"""Convert .pt2 files to Circle beside TICO, whole process. Prints one JSON object a model.

    tico.py TOOL TICO [MODEL.pt2 ...]

TICO is a folder that holds the peer, so that it stays out of the environment:

    pip install --no-deps --target TICO tico==0.3.0 circle-schema==0.10.1

With no model, torchvision's ResNet-18 and MobileNetV2 are exported. Times are the best of several
runs, `mb` is peak resident memory, and `error` is how far our result is from TICO's in onert,
as a share of the largest output. The environment needs torch, torchvision and onert.
"""

import json
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from race import measure

MODELS = ("resnet18", "mobilenet_v2")
OUR_RUNS, PEER_RUNS = 5, 2


def export(name: str, path: Path) -> None:
    import torch
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.get_model(name).eval()
    torch.export.save(torch.export.export(model, (torch.randn(1, 3, 224, 224),)), path)


def count_operators(path: Path) -> dict[str, int]:
    from circle_schema import circle

    model = circle.Model.Model.GetRootAs(path.read_bytes())
    graph = model.Subgraphs(0)
    indices = (graph.Operators(index).OpcodeIndex() for index in range(graph.OperatorsLength()))
    codes = Counter(model.OperatorCodes(index).BuiltinCode() for index in indices)
    transposes = codes[circle.BuiltinOperator.BuiltinOperator.TRANSPOSE]
    return {"operators": codes.total(), "transposes": transposes}


def distance(ours: Path, theirs: Path) -> float:
    import numpy as np
    import onert

    sessions = [onert.infer.session(str(path)) for path in (ours, theirs)]
    shapes = [info.dims[: info.rank] for info in sessions[0].get_inputs_tensorinfo()]
    inputs = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    got, want = (session.infer(inputs)[0] for session in sessions)
    return float(np.abs(got - want).max() / np.abs(want).max())


def race(tool: Path, model: Path, folder: Path, helper: ProcessPoolExecutor) -> dict[str, object]:
    ours, theirs = folder / "ours.circle", folder / "theirs.circle"
    peer: list[object] = [sys.executable, "-m", "tico.pt2_to_circle", "-i", model, "-o", theirs]
    own = measure([tool, "convert", model, "-o", ours], OUR_RUNS)
    other = measure(peer, PEER_RUNS)
    if not own or not other:
        return {"model": model.stem, "failed": "TICO" if own else "graphlathe"}
    row: dict[str, object] = {"model": model.stem}
    for name, (seconds, mb), path in (("graphlathe", own, ours), ("tico", other, theirs)):
        row[name] = {"seconds": seconds, "mb": mb} | helper.submit(count_operators, path).result()
    row |= {"speedup": round(other[0] / own[0], 1), "memory": round(own[1] / other[1], 3)}
    return row | {"error": helper.submit(distance, ours, theirs).result()}


def main(tool: Path, peer: Path, *models: Path) -> None:
    os.environ["PYTHONPATH"] = str(peer)
    sys.path.append(str(peer))
    # A child starts with its parent's memory, so everything large happens in another process.
    fresh = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, fresh) as helper, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        exported = [] if models else [folder / f"{model}.pt2" for model in MODELS]
        for path in exported:
            helper.submit(export, path.stem, path).result()
        for model in [*models, *exported]:
            print(json.dumps(race(tool, model, folder, helper)), flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*(Path(word).resolve() for word in sys.argv[1:]))
