#!/usr/bin/env python3
"""Check, with the simulated Hopper's counters, that contractions fill the GPU and waste neither cycles nor flops.

    LD_LIBRARY_PATH=build/simulator TDSLC=build/tdslc tests/cuda/check_contractions.py FILE.tdsl [FUNCTION ...]

Each function runs at small sizes, with the plan that it has at its full sizes. A kernel with over a tenth of the
tensor-core flops, or with none and over a tenth of the instructions, needs 128 blocks at full size. No kernel with a
contraction may have a bank conflict, and wgmma must do 95% of the tensor-core flops.

    #: full B=8192             the full sizes
    #: simulated B=16          the arguments of `tdslc bench`
    #: flops 1.15 2 * T * T    tensor cores do at most 1.15 times these flops, at the simulated sizes
"""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import check_traffic
from check_traffic import Directives, evaluate_size, parse_sizes

MIN_WGMMA_SHARE = 0.95
MMA_SYNC_FLOPS = 2 * 16 * 8 * 16  # a warp's part of a wgmma has more


@dataclass
class KernelCounts:
    name: str
    conflict_count: int = 0
    tensor_instructions: int = 0
    tensor_flops: int = 0
    instructions: int = 0


def parse_counts(table: str) -> list[KernelCounts]:
    """Returns a record for each distinct kernel, and then the total."""
    counts: dict[str, KernelCounts] = {}
    for fields in (line.split() for line in table.splitlines()[3:-1]):
        record = counts.setdefault(fields[0], KernelCounts(fields[0]))
        record.conflict_count += int(fields[7]) + int(fields[8])
        record.tensor_instructions += int(fields[9])
        record.tensor_flops += int(fields[10])
        record.instructions += int(fields[11])
    return list(counts.values())


def compute_work_share(kernel: KernelCounts, total: KernelCounts) -> float:
    return kernel.tensor_flops / total.tensor_flops if kernel.tensor_flops else kernel.instructions / total.instructions


def check_function(path: str, name: str, directives: Directives) -> bool:
    source, simulated = [path, "--entry", name], directives["simulated"]
    full_sizes = parse_sizes(directives.get("full", []))
    plans = check_traffic.load_manifest(source)["cuda"]["plans"]
    plan = next(plan for plan in plans if evaluate_size(plan["condition"], full_sizes) >= 0)
    disabled_optimization = "multiversion" if plan is plans[-1] else ""
    table = check_traffic.run_compiler(["bench", *source, *simulated], disabled_optimization, "sm_90a")
    *kernels, total = parse_counts(table)

    min_block_count = min(
        block_count
        for kernel, block_count in zip(kernels, check_traffic.compute_block_counts(plan, full_sizes), strict=True)
        if compute_work_share(kernel, total) > 0.1
    )
    conflict_count = sum(kernel.conflict_count for kernel in kernels if "_product_" in kernel.name)
    has_passed = min_block_count >= check_traffic.MIN_BLOCK_COUNT and conflict_count == 0
    summary = f"{name}: at least {min_block_count} blocks, {conflict_count} bank conflicts"
    if total.tensor_flops:
        wgmma_flops = sum(k.tensor_flops for k in kernels if k.tensor_flops > MMA_SYNC_FLOPS * k.tensor_instructions)
        has_passed &= wgmma_flops >= MIN_WGMMA_SHARE * total.tensor_flops
        summary += f", {wgmma_flops / total.tensor_flops:.0%} of the tensor-core flops by wgmma"
    if "flops" in directives:
        max_ratio, *formula = directives["flops"]
        ratio = total.tensor_flops / evaluate_size(" ".join(formula), parse_sizes(simulated))
        has_passed &= 1 <= ratio <= float(max_ratio)
        summary += f", {ratio:.3f} times the flops"
    print(summary if has_passed else f"{summary}\nFAILED\n{table}", flush=True)
    return has_passed


def main() -> int:
    path, *names = sys.argv[1:]
    os.environ["TDSL_SIMULATED_GPU"] = "90"
    functions = check_traffic.parse_directives(Path(path).read_text())
    results = [check_function(path, name, functions[name]) for name in names or functions]
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
