#!/usr/bin/env python3
"""Check the invariants in docs/architecture.md that the Rust compiler cannot see.

    check_structure.py [CRATE ...]

No crate is longer than MAX_LINES, the modules of a crate form no circle, and no code outside
tables, parsers and tests names an operator by a string.

A file uses another if it names an item that the other defines, through any re-exports. To declare
a module or to re-export an item is no use of it. Calls of methods are not followed.
"""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

CRATES = Path(__file__).resolve().parent.parent / "crates"
MAX_LINES = 12_000
OPERATOR_TABLES = [
    *CRATES.glob("ir/src/dialect/tables/*.tsv"),
    *CRATES.glob("backend-circle/src/**/operators.tsv"),
]
# Ends a line on which a string is spelled like an operator but names something else.
NOT_AN_OPERATOR = "// not an operator"

COMMENT_OR_LITERAL = re.compile(
    r"""
      //[^\n]*
    | /\*.*?\*/
    | \bb?r(?P<hashes>\#*)".*?"(?P=hashes)
    | "(?:\\.|[^"\\])*"
    | '(?:\\.|[^'\\])'
    """,
    re.VERBOSE | re.DOTALL,
)
UNIT_TESTS = re.compile(r"^#\[cfg\(test\)\]\nmod \w+ \{.*?^\}", re.MULTILINE | re.DOTALL)
USE = re.compile(
    r"^(?P<indent> *)(?P<public>pub(?:\([^)]+\))? )?use (?P<tree>[^;]+);", re.MULTILINE
)
# Neither a field or a method, nor the rest of a longer path.
PATH = re.compile(r"(?<!\w)(?<!::)(?<![^.]\.)[A-Za-z_]\w*(?:::\w+)*")

# The segments of a path. Those of a module start at the root of its crate.
Segments = tuple[str, ...]


def blanked(match: re.Match[str]) -> str:
    """Only the line breaks, so that what follows keeps its line numbers."""
    return "\n" * match[0].count("\n")


def module_of(file: Path, source: Path) -> Segments:
    parts = file.relative_to(source).with_suffix("").parts
    is_root = parts == ("lib",) or (parts == ("main",) and not (source / "lib.rs").exists())
    return parts[:-1] if is_root or parts[-1] == "mod" else parts


def imports(tree: str) -> Iterator[tuple[str, Segments]]:
    """Each name that the tree of a `use` binds, with its path. The name of a glob is `*`."""
    innermost = re.compile(r"([\w:]*)\{([^{}]*)\}")
    tree = re.sub(r"\s", "", re.sub(r"\s+as\s+", "=", tree))
    while group := innermost.search(tree):
        paths = ",".join(group[1] + item for item in group[2].split(",") if item)
        tree = tree[: group.start()] + paths + tree[group.end() :]
    for item in tree.split(","):
        path, _, alias = item.partition("=")
        segments = tuple(part for part in path.split("::") if part != "self")
        yield alias or segments[-1], segments


class File:
    """One source file, without its unit tests."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.text = UNIT_TESTS.sub(blanked, path.read_text())
        code = COMMENT_OR_LITERAL.sub(blanked, self.text)
        body = re.sub(r"\bmod \w+;", "", USE.sub("", code))
        # What the imports at the top level stand for, and every path that the file uses.
        self.imported: dict[str, Segments] = {}
        self.paths = {tuple(path.removeprefix("self::").split("::")) for path in PATH.findall(body)}
        for use in USE.finditer(code):
            for name, segments in imports(use["tree"]):
                if not use["indent"]:
                    self.imported[name] = segments
                if not use["public"]:
                    self.paths.add(segments)

    def strings(self) -> Iterator[tuple[int, str]]:
        """Each plain string with the number of its line, but for lines that are exempted."""
        lines = self.text.split("\n")
        for token in COMMENT_OR_LITERAL.finditer(self.text):
            if token[0].startswith('"'):
                index = self.text.count("\n", 0, token.start())
                if NOT_AN_OPERATOR not in lines[index]:
                    yield index + 1, token[0][1:-1]


class Crate:
    """The files of a crate, and which of them each one uses."""

    def __init__(self, folder: Path) -> None:
        source = folder / "src"
        paths = [path for path in sorted(source.rglob("*.rs")) if path.name != "tests.rs"]
        self.files = {module_of(path, source): File(path) for path in paths}

    def definer(self, module: Segments, path: Segments) -> Segments | None:
        """The module that defines what `path` names in `module`; `None` if another crate does."""
        if not path:
            return module
        first, rest = path[0], path[1:]
        if first == "crate":
            return self.definer((), rest)
        if first == "super":
            return self.definer(module[:-1], rest)
        if (*module, first) in self.files:
            return self.definer((*module, first), rest)
        imported = self.files[module].imported.get(first)
        if imported is None:
            return module
        is_own = imported[0] in ("crate", "super") or (*module, imported[0]) in self.files
        return self.definer(module, imported + rest) if is_own else None

    def used_by(self, module: Segments) -> set[Segments]:
        file = self.files[module]
        # A word alone is a local name, unless it is imported.
        paths = [path for path in file.paths if len(path) > 1 or path[0] in file.imported]
        definers = {self.definer(module, path) for path in paths}
        return {other for other in definers if other is not None and other != module}

    def circles(self) -> Iterator[list[Segments]]:
        """Files that use one another in a circle. No two of these circles share a use."""
        uses = {module: sorted(self.used_by(module)) for module in self.files}
        while circle := find_circle(uses):
            yield circle
            for user, used in pairwise(circle):
                uses[user].remove(used)


def find_circle(uses: dict[Segments, list[Segments]]) -> list[Segments] | None:
    """Some circle, in which each module uses the next, and the last is the first again."""
    try:
        TopologicalSorter(uses).prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return None


def problems(folder: Path) -> Iterator[str]:
    lines = sum(len(path.read_text().splitlines()) for path in folder.rglob("*.rs"))
    if lines > MAX_LINES:
        yield f"{folder.name} has {lines} lines"
    crate = Crate(folder)
    for circle in crate.circles():
        names = " -> ".join("::".join(module) or "crate" for module in circle)
        yield f"{folder.name} has a circle: {names}"
    rows = [row for table in OPERATOR_TABLES for row in table.read_text().splitlines()]
    operators = {row.split("\t")[0] for row in rows}
    for file in crate.files.values():
        for number, string in file.strings():
            name = string.removeprefix("com.microsoft.").removeprefix("circle.")
            if name in operators:
                path = file.path.relative_to(CRATES.parent)
                yield f'{path}:{number} names the operator "{name}" by a string'


def main() -> int:
    folders = [CRATES / name for name in sys.argv[1:]] or sorted(CRATES.iterdir())
    found = [problem for folder in folders for problem in problems(folder)]
    print("\n".join(found), end="\n" if found else "")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
