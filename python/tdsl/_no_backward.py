"""Operators for a backward pass that can't be compiled. They raise when it runs, and not while it is traced."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

_library = torch.library.Library("tdsl", "FRAGMENT")
_library.define("forbid_backward(Tensor value, Tensor[] inputs, str message) -> Tensor")
_library.define("raise_no_backward(Tensor gradient, SymInt[] shape, ScalarType dtype, str message) -> Tensor")

# Returns a copy of `value` that depends on `inputs`, through a node whose backward raises `message`.
forbid_backward = torch.ops.tdsl.forbid_backward.default
# Stands for a gradient of that shape and dtype.
raise_no_backward = torch.ops.tdsl.raise_no_backward.default


def _copy_value(value: torch.Tensor, inputs: Sequence[torch.Tensor], message: str) -> torch.Tensor:
    return value.clone()


def _raise_error(gradient: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, message: str) -> NoReturn:
    raise NotImplementedError(message)


def _create_fake_gradient(gradient: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, _: str) -> torch.Tensor:
    return gradient.new_empty(shape, dtype=dtype)


def _save_input_types(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, tensors, ctx.message = inputs
    ctx.input_types = [(tensor.shape, tensor.dtype) for tensor in tensors]


def _run_backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, list[torch.Tensor], None]:
    return None, [raise_no_backward(gradient, shape, dtype, ctx.message) for shape, dtype in ctx.input_types], None


_library.impl("forbid_backward", _copy_value, "CompositeExplicitAutograd")
_library.impl("raise_no_backward", _raise_error, "CompositeExplicitAutograd")
torch.library.register_fake(forbid_backward, _copy_value, lib=_library)
torch.library.register_fake(raise_no_backward, _create_fake_gradient, lib=_library)
torch.library.register_autograd(forbid_backward, _run_backward, setup_context=_save_input_types, lib=_library)
