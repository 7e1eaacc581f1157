"""What surrounds a program's operators: its interface, state, control flow, names and messages."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim, export

from graphlathe.torch import record
from support import pt2, tool, torch_models
from support.torch_models import arrays, decompose

both_forms = pytest.mark.parametrize("form", [lambda x: x, decompose], ids=["exported", "core"])


def names(ports):
    return [port.name for port in ports]


class Interface(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3))

    def forward(self, pair, factor, count, *, shift, unused):
        y = pair["a"] * factor + shift + count
        return {"y": y, "none": None, "more": (y, pair["b"], self.weight, y.shape[0] // 2, 7)}


@both_forms
def test_nested_constant_and_keyword_arguments(form):
    def arguments(rows, count):
        pair = {"a": torch.randn(rows, 3), "b": torch.ones(2)}
        return (pair, 2.5, count), {"shift": torch.randn(3), "unused": torch.ones(1)}

    module = Interface()
    shapes = ({"a": {0: 2 * Dim("half")}, "b": None}, None, Dim.DYNAMIC, None, None)
    program = form(export(module, *arguments(4, 5), dynamic_shapes=shapes))
    args, kwargs = arguments(6, -3)
    for command in pt2.COMMANDS.values():
        model = pt2.convert(program, *command)
        assert names(model.graph.input) == ["pair_a", "pair_b", "count", "shift", "unused"]
        found = pt2.run(model, *args[0].values(), -3, *kwargs.values())
        pt2.assert_agree(found, arrays(module(*args, **kwargs)))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(4, 3))
        self.register_buffer("step", torch.tensor(1), persistent=False)

    def forward(self, x):
        self.cache.index_copy_(0, self.step[None], x[None])
        with torch.no_grad():
            self.step += 1
        x[1:].mul_(2)
        return self.cache.sum(0) * self.step + x


@both_forms
def test_what_a_program_writes_becomes_inputs_and_outputs(form):
    model = pt2.convert(form(export(Stateful(), (torch.ones(3),))), "optimize")
    updated = ["b_cache/updated", "b_step/updated", "x/updated"]
    assert names(model.graph.output)[1:] == updated
    module, state = Stateful(), {}
    for _ in range(3):
        x = torch.randn(3)
        found = pt2.run(model, x.clone(), **state)
        pt2.assert_agree(found, arrays([module(x), module.cache, module.step, x]))
        state = {"b_cache": found[1], "b_step": found[2]}


def test_writes_that_cannot_be_followed_are_refused():
    def through_grid(x):
        y = x * 1
        grid, _ = torch.meshgrid(y, x, indexing="ij")
        y.add_(1)
        return grid * 1

    assert "meshgrid" in pt2.refusal(export(pt2.Function(through_grid), (torch.ones(3),)))


def flow(x):
    with torch.no_grad():
        doubled = x * 2
        doubled[0].add_(1)
    with torch.autocast("cpu", dtype=torch.float16):
        product = doubled @ x.T
    picked = torch.cond(
        x.sum() > 0, lambda a: (a.cos(), a + 1), lambda a: (a * a.shape[0], -a), (x,)
    )
    sized = torch.cond(x.shape[0] > 3, torch.sin, torch.tanh, (x,))
    start = torch.tensor(0), x.abs() + 1
    looped = while_loop(lambda i, y: y.sum() < 500, lambda i, y: (i + 1, y * 2 + x.abs()), start)
    summed = scan(lambda total, row: (total + row, total * 2), torch.zeros(3), x)
    return doubled, product, picked, sized, looped, summed, map_rows(lambda row: row.softmax(0), x)


def test_regions_branches_and_loops():
    shapes = (({0: Dim.DYNAMIC},),)
    program = export(pt2.Function(flow), (torch.randn(4, 3),), dynamic_shapes=shapes)
    samples = [torch.rand(2, 3), -torch.rand(5, 3), torch.full((4, 3), 99.0)]
    wanted = [arrays(program.module()(x)) for x in samples]
    for form in (program, decompose(program)):
        for command in pt2.COMMANDS.values():
            model = pt2.convert(form, *command)
            assert {"If", "Loop", "Scan"} <= set(pt2.kinds(model))
            for x, results in zip(samples, wanted, strict=True):
                pt2.assert_agree(pt2.run(model, x), results)


class Unsupported(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x):
        inverse = torch.linalg.inv(x)
        gamma = inverse.relu().lgamma()
        _, mean, _ = torch.native_layer_norm(x, (3,), None, None, 1e-5)
        return self.norm(gamma), x.lgamma(), mean


def test_unsupported_operators_are_listed_together_with_their_lines():
    first = Unsupported.forward.__code__.co_firstlineno
    here = "    at test_pt2_programs.py"
    assert pt2.refusal(export(Unsupported(), (torch.eye(3),))).splitlines()[1:] == [
        "  aten.linalg_inv.default",
        f"{here}:{first + 1}: inverse = torch.linalg.inv(x)",
        "  aten.lgamma.default",
        f"{here}:{first + 2}: gamma = inverse.relu().lgamma()",
        f"{here}:{first + 4}: return self.norm(gamma), x.lgamma(), mean",
        "  aten.batch_norm.default: it was exported in training mode; "
        "call eval() on the module first",
        f"{here}:{first + 4}: return self.norm(gamma), x.lgamma(), mean",
        "  aten.native_layer_norm.default: its result 1 has no translation",
        f"{here}:{first + 3}: _, mean, _ = torch.native_layer_norm(x, (3,), None, None, 1e-5)",
    ]


def test_nodes_know_their_lines():
    torch.export.save(export(Stateful(), (torch.ones(3),)), pt2.ARCHIVE)
    line = Stateful.forward.__code__.co_firstlineno + 5
    printed = tool.run("print", pt2.ARCHIVE, "--origins").stdout.splitlines()
    assert [f"test_pt2_programs.py:{line}" in row for row in printed if "ReduceSum(" in row] == [
        True
    ]


@pytest.mark.parametrize("name", ["mobilenet", "llama"])
def test_recorded_values_have_the_names_of_ours(name):
    subject = torch_models.small(name)
    model, inputs = pt2.convert(subject.export()), subject.inputs()
    record(pt2.ARCHIVE, (), dict(reversed(inputs.items())), path="recorded.npz")
    recorded = np.load("recorded.npz")
    results = [result for node in model.graph.node for result in node.output]
    # The steps inside one operator's translation end in the name of an ONNX operator.
    results = [result for result in results if not result.split("/")[-1][0].isupper()]
    assert len(results) > 40 and set(results) <= set(recorded)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=result) for result in results)
    found = pt2.run(model, **{key: recorded[key] for key in inputs})
    pt2.assert_agree(found, [recorded[result] for result in results])
    assert results[-1] in tool.run("sbs", "recorded.npz", pt2.ARCHIVE).stdout


def test_recording_changes_no_argument_or_buffer():
    module, x = Stateful().bfloat16(), torch.ones(3, dtype=torch.bfloat16)
    record(export(module, (x.clone(),)), (x,), path="recorded.npz")
    recorded = np.load("recorded.npz")
    assert (recorded["x"].dtype, recorded["x"].tolist()) == (np.float32, [1, 1, 1])
    assert recorded["mul_"].tolist() == [2, 2]
    assert x.tolist() == [1, 1, 1] and module.step == 1 and not module.cache.any()
