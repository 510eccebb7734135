#!/usr/bin/env python3
"""Run PyTorch's own samples of every operator that the language has, with their inputs changed.

    TDSLC=build/tdslc operator_edges.py values|gradients|strides [-k TEXT] [--dtype f32] [--samples 2]

values     some elements are NaN, infinite or zero
gradients  the same, and the gradients are compared too
strides    the inputs are permuted views; the results must have PyTorch's strides, and share storage as they do there

A compile error or a status passes. Only a wrong value fails.
"""

from __future__ import annotations

import argparse
import math
import random
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import conform
import opinfo
import program
import sampling
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

OPERATIONS_PAGE = Path(__file__).resolve().parents[2] / "docs" / "operations.md"
RANDOM = r"rand.*|bernoulli|multinomial|normal|uniform|exponential|.*dropout.*|.*empty.*"
UNSPECIFIED_INDICES = "topk|kthvalue|median|nanmedian|mode"  # among ties
# With values that aren't finite, PyTorch leaves these undefined: casts to integers, and searches of unsorted data.
UNDEFINED = "byte|char|short|int|long|bucketize|searchsorted"
FACTORIZING = (
    r"(cholesky|lu|ldl|solve|inv|pinv|eig|svd|lstsq|matrix_|tensorinv|tensorsolve).*|triangular_solve|(s?log)?det"
    r"|cond|qr|geqrf|ormqr|householder_product"
)
# Whether these give NaN, an infinity or zero there depends on the order of PyTorch's operations, or on its back end.
ORDER_DEPENDENT = {
    "values": f"var_mean|std_mean|group_norm|batch_norm|conv[123]d|stft|scaled_dot_product_attention|{FACTORIZING}",
    "gradients": "prod|cumprod|binary_cross_entropy_with_logits",
}
# PyTorch's own kernel reads out of bounds when a coordinate is not finite, so only the first tensor has any.
FINITE_COORDINATES = {"values": "fractional_max_pool[23]d", "gradients": "fractional_max_pool[23]d|grid_sample.*"}
SPECIAL_VALUES = (math.nan, math.inf, -math.inf, 0.0)


def find_callee(op: Any, documented: str) -> str | None:
    """Return how the language spells the operator, in opinfo.py's notation, or None if it has no such operation."""
    name = op.name.rpartition(".")[2]
    if not re.search(rf"[`.]{re.escape(name)}[`(]", documented) or re.fullmatch(RANDOM, name):
        return None
    if op.name.startswith("nn.functional."):
        return f"F.{name}"
    if op.name.startswith(("linalg.", "special.")) or callable(getattr(torch, op.name, None)):
        return f"torch.{op.name}"
    return f".{name}" if op.name == name else None


def insert_special_values(tensors: list[torch.Tensor], generator: random.Random) -> None:
    floats = [t for t in tensors if t.is_floating_point() and t.numel()]
    for tensor in generator.sample(floats, min(len(floats), generator.choice([1, 2]))):
        for _ in range(generator.choice([1, 2, 4])):
            tensor.view(-1)[generator.randrange(tensor.numel())] = generator.choice(SPECIAL_VALUES)


def run_in_pytorch(lines: list[str], tensors: list[torch.Tensor]) -> dict[str, Any]:
    scope = {f"t{i}": t.detach().clone().requires_grad_(t.requires_grad) for i, t in enumerate(tensors)}
    try:
        exec("\n".join(lines), {**program.PREDEFINED}, scope)
    except Exception:
        raise opinfo.Unwritable from None
    return scope


def format_results(y: Any) -> list[tuple[str, torch.Tensor]]:
    items = [(f"y[{i}]", item) for i, item in enumerate(y)] if isinstance(y, (tuple, list)) else [("y", y)]
    return [(name, item) for name, item in items if torch.is_tensor(item)]


def build_value_test(call: str, tensors: list[torch.Tensor], name: str) -> list[str]:
    tracked = [t.requires_grad for t in tensors]
    lines = [f"y = {call}"]
    results = format_results(run_in_pytorch(lines, tensors)["y"])
    returned = ["y[0]" if re.fullmatch(UNSPECIFIED_INDICES, name) and len(results) > 1 else "y"]
    if results and results[0][1].requires_grad:
        lines.append(f"{results[0][0]}.backward(torch.full_like({results[0][0]}, 1.5))")
        scope = run_in_pytorch(lines, tensors)
        returned += [f"t{i}.grad" for i, flag in enumerate(tracked) if flag and scope[f"t{i}"].grad is not None]
    return [*lines, f"return {', '.join(returned)}"]


def build_stride_test(call: str, tensors: list[torch.Tensor], generator: random.Random) -> list[str]:
    lines = []
    for i, tensor in enumerate(tensors):
        order = generator.sample(range(tensor.ndim), tensor.ndim)
        if tensor.ndim == 4 and generator.random() < 0.5:
            order = [0, 2, 3, 1]  # channels last
        if generator.random() < 0.75:
            tensors[i] = tensor.permute(order).contiguous()
            lines.append(f"t{i} = t{i}.permute({[order.index(axis) for axis in range(tensor.ndim)]})")
    lines.append(f"y = {call}")
    results = format_results(run_in_pytorch(lines, tensors)["y"])
    returned = [f"{name}.permute({list(item.dim_order())}).is_contiguous()" for name, item in results if item.ndim]
    returned += [f"{name}.is_contiguous()" for name, _ in results]
    lines += [f"{name}.fill_(1)" for name, item in results if 0 not in item.stride()]
    return [*lines, f"return [{', '.join(returned)}]"]


def generate_cases(options: argparse.Namespace) -> Iterator[tuple[str, conform.Case]]:
    dtype, documented = program.DTYPES[options.dtype], OPERATIONS_PAGE.read_text()
    for op in op_db:
        callee = find_callee(op, documented)
        if not callee or options.k not in op.name or dtype not in op.supported_dtypes("cpu"):
            continue
        excluded = "|".join([UNDEFINED, ORDER_DEPENDENT["values"], ORDER_DEPENDENT.get(options.mode, UNDEFINED)])
        if options.mode != "strides" and re.fullmatch(excluded, op.name.rpartition(".")[2]):
            continue
        has_coordinates = re.fullmatch(FINITE_COORDINATES.get(options.mode, ""), op.name.rpartition(".")[2])
        torch.manual_seed(options.seed)
        generator = random.Random(f"{options.seed} {op.name}")
        tracked = options.mode == "gradients" and op.supports_autograd
        samples = list(op.sample_inputs("cpu", dtype, requires_grad=tracked))
        samples = [s for s in samples if any(torch.is_tensor(t) and t.numel() > 1 for t in tree_leaves(s.input))]
        for index in range(options.samples if samples else 0):
            try:
                call, tensors = opinfo.format_call(callee, generator.choice(samples))
                tensors = [t.detach().clone().contiguous().requires_grad_(t.requires_grad) for t in tensors]
                if options.mode == "strides":
                    lines = build_stride_test(call, tensors, generator)
                else:
                    insert_special_values([t.detach() for t in tensors[: 1 if has_coordinates else None]], generator)
                    lines = build_value_test(call, tensors, op.name)
            except opinfo.Unwritable:
                continue
            text = "#: may_refuse\n" + opinfo.format_function(lines, tensors)
            yield f"{op.name} #{index}", partial(opinfo.try_sample, text, tensors, options.device)


def main() -> int:
    parser = sampling.create_parser(__doc__, sample_count=2)
    parser.add_argument("mode", choices=["values", "gradients", "strides"])
    parser.add_argument("--dtype", choices=program.DTYPES, default="f32")
    return sampling.run_cases(parser, generate_cases)


if __name__ == "__main__":
    sys.exit(main())
