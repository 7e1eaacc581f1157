"""Each PyTorch operator's translation against PyTorch, in one export for each family."""

import ast

import pytest
import torch
from torch.export import Dim

from support import pt2
from support.pt2_cases import FAMILIES, NAMES, inputs
from support.torch_models import arrays, decompose

EXPORTED, OTHER = (3, 9, 10), (5, 11, 8)


def expressions(family: str) -> list[str]:
    lines = [ast.parse(f"({line},)", mode="eval") for line in FAMILIES[family].strip().split("\n")]
    return [ast.unparse(item) for line in lines for item in line.body.elts]


def evaluate(cases: list[str], *tensors: torch.Tensor) -> list:
    names = NAMES | dict(zip("xabikm", tensors, strict=True))
    return [eval(case, names) for case in cases]


def export(cases: list[str], dynamic: bool):
    module = pt2.Function(lambda *tensors: evaluate(cases, *tensors))
    example = inputs(*EXPORTED)
    axes = [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}, *[{0: Dim.DYNAMIC}] * 5]
    return torch.export.export(
        module, (*example.values(),), dynamic_shapes=(tuple(axes),) if dynamic else None
    )


def check(program, cases: list[str], sizes: tuple[int, int, int], commands: list[str]) -> None:
    tensors = inputs(*sizes).values()
    results = zip(cases, evaluate(cases, *tensors), strict=True)
    wanted = [(case, array) for case, result in results for array in arrays(result)]
    torch.export.save(program, pt2.ARCHIVE)
    for command in commands:
        found = pt2.run(pt2.convert(pt2.ARCHIVE, *pt2.COMMANDS[command]), *tensors)
        pairs = zip(wanted, found, strict=True)
        assert [case for (case, theirs), ours in pairs if not pt2.agree(ours, theirs)] == [], (
            command
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_fixed_sizes_as_exported_and_decomposed(family):
    cases = expressions(family)
    commands = [name for name in pt2.COMMANDS if (family, name) != ("fixed", "opset17")]
    program = export(cases, dynamic=False)
    check(program, cases, EXPORTED, commands)
    check(decompose(program), cases, EXPORTED, commands)


@pytest.mark.parametrize(
    "family", [name for name in FAMILIES if name not in ("fixed", "quantization")]
)
def test_dynamic_sizes(family):
    cases = expressions(family)
    check(export(cases, dynamic=True), cases, OTHER, list(pt2.COMMANDS))
