#!/usr/bin/env python3
"""Run PyTorch's own samples of its modules (ModuleInfo) through tdslc: results, gradients and buffers.

    TDSLC=build/tdslc module_info.py [-k TEXT] [--samples 8] [--device cuda]

Each sample becomes a function that builds the module, loads a state_dict and calls it; a failure prints its body.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import conform
import opinfo
import program
import sampling
import torch
from torch.testing._internal.common_modules import module_db

UNSUPPORTED_MODULES = r"Lazy.*|Fractional.*|LinearCrossEntropyLoss"


def format_arguments(call: Any, tensors: list[torch.Tensor]) -> str:
    positional = [opinfo.spelled(value, tensors) for value in call.args]
    keywords = [f"{name}={opinfo.spelled(value, tensors)}" for name, value in call.kwargs.items() if name != "device"]
    return ", ".join(positional + keywords)


def run_in_pytorch(lines: list[str], tensors: list[torch.Tensor], seed: int) -> Any:
    scope: dict[str, Any] = {**program.PREDEFINED, **{f"t{i}": tensor.clone() for i, tensor in enumerate(tensors)}}
    torch.manual_seed(seed)
    exec("\n".join(lines), scope)
    return scope["y"]


def generate_source(module_class: Any, sample: Any, training: bool) -> tuple[str, list[torch.Tensor]]:
    constructor, tensors = sample.constructor_input, list[torch.Tensor]()
    lines = [f"m = torch.nn.{module_class.__name__}({format_arguments(constructor, tensors)}).train({training})"]
    state = module_class(*constructor.args, **constructor.kwargs).state_dict()
    lines.append(f"m.load_state_dict(dict({opinfo.spelled(list(state.items()), tensors)}))")
    lines.append(f"y = m({format_arguments(sample.forward_input, tensors)})")
    result = run_in_pytorch(lines, tensors, seed=0)
    try:
        torch.testing.assert_close(result, run_in_pytorch(lines, tensors, seed=1), equal_nan=True)
    except AssertionError:  # the result is random
        raise opinfo.Unwritable from None
    output, name = (result, "y") if torch.is_tensor(result) else (result[0], "y[0]")
    if output.requires_grad:
        lines.append(f"{name}.backward({opinfo.spelled(torch.randn(output.shape, dtype=output.dtype), tensors)})")
    gradients = ", ".join(f"t{i}.grad" for i, tensor in enumerate(tensors) if tensor.requires_grad)
    lines.append(f"return y, [{gradients}], [p.grad for p in m.parameters()], list(m.buffers())")
    return opinfo.format_function(lines, tensors), tensors


def generate_cases(options: argparse.Namespace) -> Iterator[tuple[str, conform.Case]]:
    for info in module_db:
        name = info.module_cls.__name__
        if options.k not in name or re.fullmatch(UNSUPPORTED_MODULES, name):
            continue
        for training in (False, True) if info.train_and_eval_differ else (True,):
            torch.manual_seed(options.seed)
            samples = info.module_inputs_func(
                info, device="cpu", dtype=torch.float32, requires_grad=True, training=training
            )
            for index in sampling.choose_indices(len(samples), options):
                try:
                    source, tensors = generate_source(info.module_cls, samples[index], training)
                except opinfo.Unwritable:
                    continue
                label = f"{name} {'train' if training else 'eval'} #{index}"
                yield label, partial(opinfo.try_sample, source, tensors, options.device)


if __name__ == "__main__":
    sys.exit(sampling.run_cases(sampling.create_parser(__doc__, sample_count=8), generate_cases))
