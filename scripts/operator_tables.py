#!/usr/bin/env python3
"""Regenerate the operator tables from the registries of the installed onnx and onnxruntime.

The columns are described in crates/ir/src/dialect/table.rs.
"""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

TABLES = Path(__file__).resolve().parent.parent / "crates/ir/src/dialect/tables"
SHORT = {"double": "f64", "float": "f32", "string": "str", "complex64": "c64", "complex128": "c128"}
CONTAINERS = {
    "tensor": "tensor",
    "seq(tensor": "seq",
    "optional(tensor": "opt",
    "optional(seq(tensor": "optseq",
}


def element(name: str) -> str:
    if name in SHORT:
        return SHORT[name]
    for long, short in (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i")):
        if name.startswith(long):
            return short + name.removeprefix(long)
    return name


def type_set(types: list[str]) -> str:
    groups: dict[str, set[str]] = defaultdict(set)
    for text in types:
        head, _, tail = text.rpartition("(")
        if head in CONTAINERS:
            groups[CONTAINERS[head]].add(element(tail.rstrip(")")))
        else:
            groups["other"] = set()
    return "+".join(f"{kind}:{','.join(sorted(names))}" for kind, names in sorted(groups.items()))


def either(item: Any, *names: str) -> Any:
    """The two registries spell the same fields differently."""
    return next(getattr(item, name) for name in names if hasattr(item, name))


def parameters(items: list[Any], constraints: dict[str, str]) -> str:
    words = []
    for item in items:
        variable = either(item, "type_str", "typeStr")
        if variable not in constraints:
            fixed = type_set([variable])
            variable = re.sub(r"\W+", "_", variable).strip("_")
            constraints[variable] = fixed
        variadic = "*" if either(item, "is_homogeneous", "isHomogeneous") else "~"
        mark = {"Single": "", "Optional": "?", "Variadic": variadic}[item.option.name]
        words.append(f"{item.name.replace(' ', '_')}:{variable}{mark}")
    return " ".join(words)


def attribute(name: str, item: Any) -> str:
    word = f"{name}:{item.type.name.lower()}"
    default = onnx.AttributeProto.FromString(item._default_value)
    if item.required:
        return f"{word}!"
    if not default.name or default.type == onnx.AttributeProto.TENSOR:
        return word
    value = onnx.helper.get_attribute_value(default)
    values = value if isinstance(value, list) else [value]
    texts = [v.decode() if isinstance(v, bytes) else repr(v) for v in values]
    return word if any(" " in text for text in texts) else f"{word}={','.join(texts)}"


def row(schema: Any) -> str:
    constraints = {c.type_param_str: type_set(c.allowed_type_strs) for c in schema.type_constraints}
    columns = [
        schema.name,
        f"{schema.since_version}{'-' if schema.deprecated else ''}",
        f"{schema.min_input} {schema.min_output}",
        parameters(schema.inputs, constraints),
        parameters(schema.outputs, constraints),
        " ".join(attribute(*pair) for pair in sorted(schema.attributes.items())),
        " ".join(f"{name}={types}" for name, types in constraints.items()),
    ]
    return "\t".join(columns)


def write(name: str, schemas: list[Any]) -> None:
    ordered = sorted(schemas, key=lambda schema: (schema.name, schema.since_version))
    (TABLES / f"{name}.tsv").write_text("".join(f"{row(schema)}\n" for schema in ordered))


def main() -> None:
    onnx_schemas, runtime_schemas = (
        onnx.defs.get_all_schemas_with_history(),
        get_all_operator_schema(),
    )
    standard = [schema for schema in onnx_schemas if schema.domain == ""]
    TABLES.mkdir(exist_ok=True)
    write("ai.onnx", standard)
    write("ai.onnx.ml", [schema for schema in onnx_schemas if schema.domain == "ai.onnx.ml"])
    write("com.microsoft", [s for s in runtime_schemas if s.domain == "com.microsoft"])

    # TensorRT's plugins and the copies between devices load at every opset, and stay opaque.
    defined = {(schema.name, schema.since_version) for schema in standard}
    added = [
        s for s in runtime_schemas if s.domain == "" and (s.name, s.since_version) not in defined
    ]
    write("legacy", [s for s in added if not re.search("_TRT$|^Memcpy", s.name)])


if __name__ == "__main__":
    main()
