"""Time single operations, forward and backward, beside PyTorch eager.

    bench/run sweep [-k TEXT] [--sizes small,medium,large] [--keep DIRECTORY]

Each is compiled once with run-time sizes, and its answer is checked at each size. The rows that are more than 10%
slower than PyTorch, or wrong, are listed again at the end.
"""

from __future__ import annotations

import argparse
import ast
import functools
import math
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import program
import torch
from compiled import Compiled, Failure
from operations import ARGUMENTS, OPERATIONS, RANDOM, SIZES

from bench import is_close

SAMPLES, SAMPLE_SECONDS, ENOUGH_SECONDS = 5, 0.001, 0.05
SETTLE_SECONDS = 0.02  # for the other engine's spinning threads to go to sleep
LEAST_SPEEDUP = 1 / 1.1


@dataclass
class Case:
    label: str
    source: str
    is_random: bool


@functools.cache
def argument(name: str, size: str) -> torch.Tensor:
    dtype, shape, values = ARGUMENTS[name]
    if not values:
        values = {"bool": "torch.rand(shape) < 0.5", "i32": "torch.randint(-999, 999, shape)"}.get(dtype, "")
    names = {**SIZES[size], "torch": torch, "shape": eval(f"[{shape}]", dict(SIZES[size]))}
    torch.manual_seed(list(ARGUMENTS).index(name))
    return eval(values or "torch.randn(shape)", names).to(program.DTYPES[dtype])


def names_in(expression: str) -> list[str]:
    used = {node.id for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.Name)}
    return [name for name in ARGUMENTS if name in used]


def differentiable_in(expression: str) -> list[str]:
    """The arguments that PyTorch gives a gradient."""
    values = {name: argument(name, "small").clone() for name in names_in(expression)}
    leaves = {name: value.requires_grad_() for name, value in values.items() if value.is_floating_point()}
    result = eval(expression, {**program.PREDEFINED, **values})
    if result.requires_grad:
        result.sum().backward()
    return [name for name, leaf in leaves.items() if leaf.grad is not None]


def source(expression: str, tracked: list[str]) -> str:
    names = names_in(expression)
    parameters = [f"{n}: {ARGUMENTS[n][0]}[{ARGUMENTS[n][1]}{', requires_grad' * (n in tracked)}]" for n in names]
    if "state" in names:
        body = [expression]
    elif tracked:
        gradients = ", ".join(f"{name}.grad" for name in tracked)
        body = [f"result = {expression}", "result.backward(result.detach())", f"return result, {gradients}"]
    else:
        body = [f"return {expression}"]
    return "\n    ".join([f"def operation({', '.join(parameters)}):", *body]) + "\n"


def cases() -> Iterator[Case]:
    for group, operations in OPERATIONS.items():
        for name, expression in operations.items():
            label = f"{group}.{name}"
            yield Case(label, source(expression, []), label in RANDOM)
            if group != "writes" and (tracked := differentiable_in(expression)):
                yield Case(f"{label}.grad", source(expression, tracked), label in RANDOM)


def seconds_per_call(launch: Callable[[], object]) -> float:
    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            launch()
        return (time.perf_counter() - start) / calls

    time.sleep(SETTLE_SECONDS)
    best = batch(1)
    for _ in range(min(SAMPLES, math.ceil(ENOUGH_SECONDS / best))):
        best = min(best, batch(math.ceil(SAMPLE_SECONDS / best)))
    return best


def measure(case: Case, function: program.Function, compiled: Compiled, size: str) -> tuple[float, float]:
    """Seconds per call, in tdsl and in PyTorch."""
    dims = {name: SIZES[size][name] for name in function.dim_names}
    arguments = {parameter.name: argument(parameter.name, size) for parameter in function.parameters}
    call = compiled.prepare(dims, arguments, alignment=64)
    if status := call.launch():
        raise Failure(f"status {status}")
    ours = [*call.read()[0], *(buffer.tensor for name, buffer in call.inputs.items() if name == "state")]

    arguments |= {name: value.clone() for name, value in arguments.items() if name == "state"}
    eager = functools.partial(function.callable(dims), *arguments.values())
    theirs = [*eager(), *(value for name, value in arguments.items() if name == "state")]
    if not case.is_random and not all(is_close(*pair) for pair in zip(ours, theirs, strict=True)):
        raise Failure("wrong result")
    return seconds_per_call(call.launch), seconds_per_call(eager)


def rows(case: Case, sizes: list[str], directory: Path) -> Iterator[tuple[float, str]]:
    """The speed-up and a line of the table for each size. A failure has a speed-up of 0."""
    path = directory / f"{case.label.replace('.', '_')}.tdsl"
    path.write_text(case.source)
    (function,) = program.load(path)
    try:
        compiled = Compiled(function, directory)
        for size in sizes:
            ours, theirs = measure(case, function, compiled, size)
            yield theirs / ours, f"{case.label:42}{size:8}{ours * 1e6:11.1f}{theirs * 1e6:11.1f}{theirs / ours:9.2f}x"
    except Failure as failure:
        yield 0, f"{case.label:42}{failure}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", default="", help="only the rows whose name matches this regular expression")
    parser.add_argument("--sizes", default=",".join(SIZES))
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="where to leave the programs and their code")
    options = parser.parse_args()
    sizes = options.sizes.split(",")
    if not set(sizes) <= set(SIZES):
        parser.error(f"the sizes are {', '.join(SIZES)}")

    print(f"{'microseconds':50}{'tdsl':>11}{'eager':>11}{'speed-up':>10}")
    table = []
    with tempfile.TemporaryDirectory() as scratch:
        directory = options.keep or Path(scratch)
        directory.mkdir(parents=True, exist_ok=True)
        for case in (case for case in cases() if re.search(options.k, case.label)):
            for speedup, line in rows(case, sizes, directory.resolve()):
                print(line, flush=True)
                table.append((speedup, line))
    losers = [line for speedup, line in sorted(table) if speedup < LEAST_SPEEDUP]
    print(f"\n{len(losers)} of {len(table)} rows are wrong or more than 10% slower than PyTorch", *losers, sep="\n")
    return int(bool(losers) or not table)


if __name__ == "__main__":
    sys.exit(main())
