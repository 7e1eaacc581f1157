#!/usr/bin/env python3
"""Print docs/pass-list.md from a binary's registry: pass_list.py BINARY > docs/pass-list.md"""

import json
import subprocess
import sys
from typing import Any

HEAD = """# List of passes

`scripts/pass_list.py` writes this page from the registry. [Passes](passes.md) explains pipelines
and the rules. A pass with a * works on the [canonical form](architecture.md#canonical-form).

| Pass | Does | Options | Rules |
| --- | --- | --- | --- |"""


def describe(option: dict[str, Any]) -> str:
    return f"`{option['name']}`: {option['help']}" + "; repeatable" * option["repeatable"]


def row(info: dict[str, Any]) -> str:
    name = f"`{info['name']}`" + " *" * info["needs_canonical"]
    options = "<br>".join(map(describe, info["options"]))
    rules = ", ".join(f"`{rule}`" for rule in info["rules"])
    return f"| {name} | {info['summary']} | {options} | {rules} |"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    passes = json.loads(subprocess.check_output([sys.argv[1], "passes", "--json"]))
    print(HEAD, *map(row, passes), sep="\n")
