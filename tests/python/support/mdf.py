"""Exports models to MDF, and runs them in the engine of the modeci-mdf package."""

import contextlib
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from modeci_mdf.execution_engine import EvaluableGraph
from modeci_mdf.utils import load_mdf

from support import tool

JSON, YAML = Path("model.mdf.json"), Path("model.mdf.yaml")


def export(model: onnx.ModelProto | Path, target: Path = JSON) -> list[str]:
    """Convert the model, and return the notes on it."""
    if isinstance(model, onnx.ModelProto):
        tool.SOURCE.write_bytes(model.SerializeToString())
        model = tool.SOURCE
    report = tool.run("convert", model, "-o", target, "--json").stdout
    return json.loads(report)["output"]["notes"]


def unrunnable(notes: list[str]) -> list[str]:
    return [note for note in notes if "cannot run" in note]


def evaluate(path: Path, feeds: dict[str, Any]) -> list[np.ndarray]:
    """The outputs in order. `feeds` has the names of the original model."""
    model = load_mdf(str(path))
    graph = model.graphs[0]
    ports = {entry["name"]: entry["port"] for entry in graph.metadata["inputs"]}
    weights = model.metadata.get("weights")
    initializer = dict(np.load(path.parent / weights)) if weights else {}
    initializer |= {ports[name]: value for name, value in feeds.items()}
    with contextlib.redirect_stdout(io.StringIO()):  # it prints every value
        engine = EvaluableGraph(graph)
        engine.evaluate(initializer=initializer)
    return [np.asarray(node.get_output()) for node in engine.output_enodes]
