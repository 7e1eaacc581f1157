"""Holds inferred types against the values that ONNX Runtime produces."""

import ast
import operator
import re
from collections import Counter
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, ValueInfoProto, helper

from support.rounding import plain_session

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
FUNCTIONS: dict[str, Any] = {
    "div": operator.floordiv,
    "min": min,
    "max": max,
    "broadcast": lambda *sizes: np.broadcast_shapes(*zip(sizes))[0],
    "nonzero": lambda a, b: a or b,
    "float": lambda size, bits: int({11: np.float16, 24: np.float32, 53: np.float64}[bits](size)),
}
FRESH = re.compile(r"unk__\d+")


def evaluate(text: str, sizes: dict[str, int]) -> int:
    """The value of a dimension's expression. Raises KeyError for a symbol not in `sizes`."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.Constant(value=str(name)) | ast.Name(id=name):
                return sizes[name]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -value(operand)
            case ast.BinOp(left=left, op=op, right=right):
                return OPERATORS[type(op)](value(left), value(right))
            case ast.Call(func=ast.Name(id=name), args=args):
                return FUNCTIONS[name](*map(value, args))
        raise ValueError(f"not a dimension: {text}")

    return sizes[text] if text in sizes else value(ast.parse(text, mode="eval").body)


def axis_symbols(inputs: list[ValueInfoProto], feeds: dict[str, np.ndarray]) -> dict[str, int]:
    """The size that each symbol stands for. Axes that share a name are numbered."""
    axes = [
        (dim.dim_param, size)
        for value in inputs
        if value.name in feeds
        for dim, size in zip(value.type.tensor_type.shape.dim, feeds[value.name].shape, strict=True)
        if dim.dim_param
    ]
    uses = Counter(label for label, _ in axes)
    sizes: dict[str, int] = {}
    seen: Counter[str] = Counter()
    for label, size in axes:
        word = re.sub(r"[^\w.]", "_", label)
        seen[label] += 1
        sizes[label if uses[label] == 1 and word == label else f"{word}__{seen[label]}"] = size
    # A declared output keeps its exporter's name, which holds where that name has one size.
    for label in uses:
        if len(own := {size for name, size in axes if name == label}) == 1:
            sizes[label] = own.pop()
    return sizes


class Claims:
    """What `inferred` says of each value in the main graph of `original`."""

    def __init__(self, original: ModelProto, inferred: ModelProto) -> None:
        graph = inferred.graph
        declared = {v.name: v.type for v in (*graph.value_info, *graph.output)}
        names = [name for node in original.graph.node for name in node.output if name]
        self.types = {name: declared.get(name, onnx.TypeProto()) for name in names}
        self.inputs = list(original.graph.input)
        # The original runs, so that the runtime's own inference is not led by the claims.
        probe = ModelProto()
        probe.CopyFrom(original)
        del probe.graph.output[:], probe.graph.value_info[:]
        probe.graph.output.extend(ValueInfoProto(name=name) for name in names)
        self.session = plain_session(probe, threads=1)

    def gaps(self) -> list[str]:
        """The values whose shape is not given in terms of the inputs' dimensions."""
        return [
            name
            for name, kind in self.types.items()
            if not kind.HasField("sequence_type")
            and (
                not kind.tensor_type.HasField("shape")
                or any(
                    not d.WhichOneof("value") or FRESH.search(d.dim_param)
                    for d in kind.tensor_type.shape.dim
                )
            )
        ]

    def faults(self, feeds: dict[str, np.ndarray]) -> list[str]:
        """The claims that are untrue for these feeds."""
        sizes = axis_symbols(self.inputs, feeds)
        faults, dims = [], []
        values = self.session.run(None, feeds)
        for (name, kind), value in zip(self.types.items(), values, strict=True):
            if isinstance(value, list):
                kind = kind.sequence_type.elem_type
            tensor = kind.tensor_type
            for array in value if isinstance(value, list) else [value]:
                if tensor.elem_type != helper.np_dtype_to_tensor_dtype(array.dtype):
                    faults.append(f"{name} is {array.dtype}, not type {tensor.elem_type}")
                if tensor.HasField("shape") and len(tensor.shape.dim) != array.ndim:
                    faults.append(f"{name} is {array.shape}, not of rank {len(tensor.shape.dim)}")
                else:
                    dims += [(name, *p) for p in zip(tensor.shape.dim, array.shape, strict=False)]
        given = dict(sizes)
        for _, dim, size in dims:
            if FRESH.fullmatch(dim.dim_param):
                sizes.setdefault(dim.dim_param, size)
        for name, dim, size in dims:
            claim = dim.dim_param or str(dim.dim_value)
            hidden = set(FRESH.findall(claim)) - set(sizes)  # bound only inside a subgraph
            if dim.WhichOneof("value") and not hidden and evaluate(claim, sizes) != size:
                faults.append(f"{name} has an axis of {size}, not {claim}, at {given}")
        return faults
