#!/usr/bin/env python3
"""Hold the Rust sources against the invariants in docs/architecture.md that the compiler cannot see.

    check_structure.py [CRATE ...]

No crate is longer than MAX_LINES, the modules of a crate form no circle, and no code outside
tables, parsers and tests names an operator by a string.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

CRATES = Path(__file__).resolve().parent.parent / "crates"
MAX_LINES = 12_000
OPERATOR_TABLES = [
    *CRATES.glob("ir/src/dialect/tables/*.tsv"),
    *CRATES.glob("backend-circle/src/**/operators.tsv"),
]
# Ends a line on which a string is spelled like an operator but names something else.
NOT_AN_OPERATOR = "// not an operator"

Module = tuple[str, ...]


def code_of(file: Path) -> str:
    """Without its unit tests and its comments."""
    text = file.read_text().split("#[cfg(test)]\nmod tests")[0]
    lines = text.splitlines()
    return "\n".join(
        "" if line.lstrip().startswith("//") or NOT_AN_OPERATOR in line else line for line in lines
    )


def module_of(file: Path, source: Path) -> Module:
    parts = file.relative_to(source).with_suffix("").parts
    return parts[:-1] if parts[-1] in ("lib", "main", "mod") else parts


def flatten(tree: str) -> Iterator[Module]:
    """The paths in the tree of a `use`."""
    innermost = re.compile(r"([\w:]*)\{([^{}]*)\}")
    tree = re.sub(r"\s+as\s+\w+|\s", "", tree)
    while group := innermost.search(tree):
        paths = ",".join(group[1] + item for item in group[2].split(",") if item)
        tree = tree[: group.start()] + paths + tree[group.end() :]
    for path in tree.split(","):
        yield tuple(part for part in path.split("::") if part != "self")


class Crate:
    """The files of a crate, and which of them each one uses."""

    def __init__(self, folder: Path) -> None:
        source = folder / "src"
        self.files = {module_of(file, source): file for file in sorted(source.rglob("*.rs"))}
        self.code = {module: code_of(file) for module, file in self.files.items()}
        self.exports: dict[Module, dict[str, Module]] = defaultdict(dict)
        for module, code in self.code.items():
            for tree in re.findall(r"^(?:pub(?:\(\w+\))? )?use ([^;]+);", code, re.MULTILINE):
                for path in flatten(tree):
                    self.exports[module][path[-1]] = path

    def definer(self, module: Module, path: Module) -> Module | None:
        """The module that defines what `path` names in `module`, through any re-exports."""
        if path[0] == "crate":
            return self.definer((), path[1:]) if path[1:] else ()
        if path[0] == "super":
            return self.definer(module[:-1], path[1:]) if path[1:] else module[:-1]
        child = (*module, path[0])
        if child in self.files:
            return self.definer(child, path[1:]) if path[1:] else child
        imported = self.exports[module].get(path[0])
        if imported is None:
            return module
        is_own = imported[0] in ("crate", "super") or (*module, imported[0]) in self.files
        return self.definer(module, imported + path[1:]) if is_own else None

    def used_by(self, module: Module) -> set[Module]:
        code = self.code[module]
        trees = re.findall(r"^ *use ([^;]+);", code, re.MULTILINE)
        paths = [path for tree in trees for path in flatten(tree)]
        body = re.sub(r"^(pub(\(\w+\))? )?use [^;]+;", "", code, flags=re.MULTILINE)
        paths += [tuple(path.split("::")) for path in re.findall(r"\b[a-z]\w*(?:::\w+)+", body)]
        definers = {self.definer(module, path) for path in paths}
        return {other for other in definers if other is not None and other != module}

    def circle(self) -> list[Module] | None:
        """Some files that use one another in a circle."""
        try:
            TopologicalSorter({module: self.used_by(module) for module in self.files}).prepare()
        except CycleError as error:
            return list(reversed(error.args[1]))
        return None


def problems(folder: Path) -> Iterator[str]:
    lines = sum(len(file.read_text().splitlines()) for file in folder.rglob("*.rs"))
    if lines > MAX_LINES:
        yield f"{folder.name} has {lines} lines"
    crate = Crate(folder)
    if circle := crate.circle():
        names = " -> ".join("::".join(module) or "crate" for module in circle)
        yield f"{folder.name} has a circle: {names}"
    rows = [row for table in OPERATOR_TABLES for row in table.read_text().splitlines()]
    operators = {row.split("\t")[0] for row in rows}
    for module, code in crate.code.items():
        for number, line in enumerate(code.splitlines(), 1):
            for name in re.findall(r'"(?:com\.microsoft\.|circle\.)?(\w+)"', line):
                if name in operators:
                    file = crate.files[module].relative_to(CRATES.parent)
                    yield f'{file}:{number} names the operator "{name}" by a string'


def main() -> int:
    folders = [CRATES / name for name in sys.argv[1:]] or sorted(CRATES.iterdir())
    found = [problem for folder in folders for problem in problems(folder)]
    print("\n".join(found), end="\n" if found else "")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
