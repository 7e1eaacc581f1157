"""Seeded random graphs: optimizing keeps them valid and their results the same, and is final.

GRAPHLATHE_SEEDS  other seeds to try, as FIRST:END
"""

import copy
import itertools
import os

import numpy as np
import onnx
import pytest

from support import judge, tool
from support.random_graphs import RUNS, Generator, feeds
from support.rounding import plain_session, subgraphs

SEEDS = range(*map(int, os.environ.get("GRAPHLATHE_SEEDS", "0:1200").split(":")))
ODD_RUNS = 8


def operators_in_order(model):
    return [node.op_type for node, _ in judge.walk(model.graph, {})]


def relabelled(model, label):
    """A copy in which `label` names each dynamic axis of the inputs."""
    model = copy.deepcopy(model)
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param = label(dim.dim_param)
    return model


def make_concat_strict(graph):
    """ONNX Runtime's Concat skips an empty operand of any shape, and can leave part of its result
    unwritten. Such a run is made to fail, by a Gather out of range."""
    for body in [body for node in graph.node for body in subgraphs(node)]:
        make_concat_strict(body)
    for node in [node for node in graph.node if node.op_type == "Concat"]:
        names = (f"{node.output[0]}/{number}" for number in itertools.count())

        def add(op, *inputs, names=names):
            graph.node.append(onnx.helper.make_node(op, inputs, [next(names)]))
            return graph.node[-1].output[0]

        rest = total = add("Size", node.output[0])
        for part in node.input:
            rest = add("Sub", rest, add("Size", part))
        add("Gather", add("Shape", add("Shape", total)), rest)


def compare(model, result, runs, *, may_fail=False):
    original, optimized = plain_session(model, threads=1), plain_session(result, threads=1)
    for arrays in runs:
        try:
            expected = original.run(None, arrays)
        except Exception:  # ONNX Runtime's errors have no common base
            if may_fail:
                continue
            raise
        actual = optimized.run(None, arrays)
        for value, want, got in zip(model.graph.output, expected, actual, strict=True):
            where = f"{value.name} at {[array.shape for array in arrays.values()]}"
            assert got.shape == want.shape, f"{where}: shape {got.shape}, not {want.shape}"
            scale = np.abs(want[np.isfinite(want)]).max(initial=1)
            np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * scale, err_msg=where)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed):
    generator = Generator(seed)
    model, flags = generator.model(), ("--opset", 23) if seed % 4 == 3 else ()
    onnx.checker.check_model(model, full_check=True)
    # The tool sees one name for axes of different sizes, or the generator's own.
    given = relabelled(model, lambda name: generator.pick(name, "dynamic", "dynamic"))
    result = tool.apply(given, "optimize", "--verify-each", *flags)
    onnx.checker.check_model(result, full_check=True)
    judge.check_interface(given, result)

    # The reference has no names, by which ONNX Runtime would plan its buffers.
    reference = relabelled(model, lambda _: "")
    make_concat_strict(reference.graph)
    compare(reference, result, [feeds(model, sizes) for sizes in RUNS])
    odd_runs = [feeds(model, sizes) for sizes in generator.empty_runs]
    sizes = (0, 1, 1, 2, 3, 4) if generator.empty_runs else (1, 1, 2, 3, 4)
    odd_runs += [feeds(model, lambda _: generator.pick(*sizes)) for _ in range(ODD_RUNS)]
    compare(reference, result, odd_runs, may_fail=True)
    assert operators_in_order(tool.apply(result, "optimize", *flags)) == operators_in_order(result)
