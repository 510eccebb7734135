#!/usr/bin/env python3
"""Check, with the simulated GPU's counters, that functions move few bytes and launch enough blocks.

    LD_LIBRARY_PATH=build/simulator TDSLC=build/tdslc tests/cuda/check_traffic.py FILE.tdsl [FUNCTION ...]

Each function runs at small sizes, with the plan that it has at its full sizes. It may move at most 1.15 times the bytes
of its arguments and results. A kernel with over a tenth of its sectors or instructions needs 128 blocks at full size.

    #: full B=8192          the full sizes
    #: simulated B=16       the arguments of `tdslc bench`
    #: arange NAME 256      this argument is 0, 1, ..., 255
    #: again NAME           this tensor's bytes count twice
    #: counts requested     the limit holds even for loads that hit the L1 cache
    #: unbounded            there is no limit on the bytes
"""

from __future__ import annotations

import json
import math
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MAX_TRAFFIC_RATIO = 1.15
MIN_BLOCK_COUNT = 128
SECTOR_BYTES = 32

Directives = dict[str, list[str]]


@dataclass
class KernelCounts:
    requested_sectors: int
    moved_sectors: int
    instructions: int


def parse_directives(source: str) -> dict[str, Directives]:
    return {
        name: {line.split()[1]: line.split()[2:] for line in lines.splitlines()}
        for lines, name in re.findall(r"((?:^#: .*\n)+)def (\w+)", source, re.MULTILINE)
    }


def parse_sizes(arguments: list[str]) -> dict[str, int]:
    return {match[1]: int(match[2]) for text in arguments if (match := re.fullmatch(r"(\w+)=(\d+)", text))}


def evaluate_size(expression: str | int, sizes: dict[str, int]) -> int:
    return int(eval(str(expression), {}, sizes))


def run_compiler(arguments: list[str], disabled_optimization: str = "", architecture: str = "compute_80") -> str:
    command = [os.environ["TDSLC"], *arguments, "--device", "cuda", "--gpu-arch", architecture]
    environment = {**os.environ, "TDSL_DISABLE": disabled_optimization}
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def load_manifest(arguments: list[str]) -> Any:
    with tempfile.TemporaryDirectory() as directory:
        run_compiler([*arguments, "-o", f"{directory}/kernels.cu", "--manifest", f"{directory}/manifest.json"])
        return json.loads(Path(directory, "manifest.json").read_text())["functions"][0]


def compute_block_counts(plan: Any, sizes: dict[str, int]) -> list[int]:
    """Returns the grid of each distinct kernel, in the order of the launches."""
    sizes = dict(sizes)
    for definition in plan["definitions"]:
        sizes[definition["define"]] = evaluate_size(definition["value"], sizes)
    grids = {step["launch"]: evaluate_size(step["grid"], sizes) for step in plan["steps"]}
    return list(grids.values())


def count_required_bytes(manifest: Any, sizes: dict[str, int], repeated_names: list[str]) -> int:
    """A parameter that is updated is both read and written."""
    return sum(
        math.prod(evaluate_size(extent, sizes) for extent in tensor["shape"])
        * int(re.sub(r"\D", "", tensor["dtype"]))
        // 8
        * (1 + tensor.get("written", False) + (tensor["name"] in repeated_names))
        for tensor in manifest["parameters"] + manifest["results"]
        if tensor.get("kind", "tensor") == "tensor"
    )


def parse_counts(table: str) -> list[KernelCounts]:
    """Returns a record for each distinct kernel, and then the total."""
    counts: dict[str, KernelCounts] = {}
    for fields in (line.split() for line in table.splitlines()[3:-1]):
        record = counts.setdefault(fields[0], KernelCounts(0, 0, 0))
        record.requested_sectors += int(fields[5])
        record.moved_sectors += int(fields[6])
        record.instructions += int(fields[11])
    return list(counts.values())


def check_function(path: str, name: str, directives: Directives) -> bool:
    source, simulated = [path, "--entry", name], directives["simulated"]
    full_sizes = parse_sizes(directives.get("full", []))
    plans = load_manifest(source)["cuda"]["plans"]
    plan = next(plan for plan in plans if evaluate_size(plan["condition"], full_sizes) >= 0)
    indices = [f"{arange[0]}={list(range(int(arange[1])))}"] if (arange := directives.get("arange")) else []
    table = run_compiler(["bench", *source, *simulated, *indices], "multiversion" if plan is plans[-1] else "")
    *kernels, total = parse_counts(table)

    min_block_count = min(
        block_count
        for kernel, block_count in zip(kernels, compute_block_counts(plan, full_sizes), strict=True)
        if 10 * kernel.moved_sectors > total.moved_sectors or 10 * kernel.instructions > total.instructions
    )
    manifest = load_manifest(source + [argument for argument in simulated if argument.startswith("-D")])
    sectors = total.requested_sectors if directives.get("counts") == ["requested"] else total.moved_sectors
    ratio = sectors * SECTOR_BYTES / count_required_bytes(manifest, parse_sizes(simulated), directives.get("again", []))
    has_passed = min_block_count >= MIN_BLOCK_COUNT and (ratio <= MAX_TRAFFIC_RATIO or "unbounded" in directives)
    print(f"{name}: {ratio:.2f} times the bytes, at least {min_block_count} blocks", flush=True)
    if not has_passed:
        print(f"FAILED\n{table}", flush=True)
    return has_passed


def main() -> int:
    path, *names = sys.argv[1:]
    functions = parse_directives(Path(path).read_text())
    results = [check_function(path, name, functions[name]) for name in names or functions]
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
