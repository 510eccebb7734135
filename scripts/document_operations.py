#!/usr/bin/env python3
"""Write the tables of docs/operations.md from the definitions in frontend/library/, torch.linalg and torch.fft."""

from __future__ import annotations

import argparse
import ast
import sys
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "operations.md"
DIRECTORIES = [ROOT / "frontend" / name for name in ("library", "modules/torch.linalg", "modules/torch.fft")]
MARKER = "<!-- scripts/document_operations.py writes what follows. -->\n"
PUBLIC_NAMESPACES = {"torch", "Tensor", "F", "math"}
SYMBOLS = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**", "matmul": "@"},
    **{"neg": "-x", "pos": "+x", "invert": "~x", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}


def operation_decorator(function: ast.FunctionDef) -> ast.Call | None:
    calls = (d for d in function.decorator_list if isinstance(d, ast.Call) and ast.unparse(d.func) == "op")
    return next(calls, None)


def operation_row(function: ast.FunctionDef, decorator: ast.Call) -> list[str]:
    options = {keyword.arg: ast.literal_eval(keyword.value) for keyword in decorator.keywords}
    forms = [ast.unparse(namespace) for namespace in decorator.args]
    if options.get("inplace"):
        forms.append(f"`{function.name}_`")
    if "operator" in options:
        forms.append(f"`{SYMBOLS[options['operator']]}`")
    signature = function.name if options.get("property") else f"{function.name}({ast.unparse(function.args)})"
    meaning = ast.get_docstring(function)
    if not meaning:
        sys.exit(f"{function.name} has no docstring")
    return [f"`{signature}`", ", ".join(forms), " ".join(meaning.split())]


def assigned_names(statement: ast.Assign) -> Iterator[str]:
    """The public names that an assignment defines, such as aliases and constants."""
    (target,) = statement.targets
    if "_namespace(" in ast.unparse(statement.value):
        return
    for name in map(ast.unparse, target.elts if isinstance(target, ast.Tuple) else [target]):
        if name.split(".")[0] in PUBLIC_NAMESPACES and "__" not in name:
            yield f"`{name}`"


def section(path: Path) -> str:
    """A file's part of the page. The first sentence of its opening comment is the title."""
    text = path.read_text()
    rows: list[list[str]] = []
    names: list[str] = []
    for statement in ast.parse(text).body:
        if isinstance(statement, ast.FunctionDef) and (decorator := operation_decorator(statement)):
            rows.append(operation_row(statement, decorator))
        elif isinstance(statement, ast.Assign):
            names += assigned_names(statement)
    if not rows:
        return ""
    opening = " ".join(line[2:] for line in takewhile(lambda line: line.startswith("# "), text.splitlines()))
    title, _, remark = f"{opening} ".partition(". ")
    table = ["| Operation | Forms | Gives |", "|---|---|---|"]
    table += ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows]
    parts = [f"## {title}", remark.strip(), "\n".join(table), f"Also {', '.join(names)}." if names else ""]
    return "".join(f"\n{part}\n" for part in parts if part)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the page is out of date")
    options = parser.parse_args()
    current = PAGE.read_text()
    sections = (section(path) for directory in DIRECTORIES for path in sorted(directory.glob("*.tdsl")))
    expected = current[: current.index(MARKER)] + MARKER + "".join(sections)
    if not options.check:
        PAGE.write_text(expected)
    elif current != expected:
        sys.exit("docs/operations.md is out of date: run scripts/document_operations.py")
    return 0


if __name__ == "__main__":
    sys.exit(main())
