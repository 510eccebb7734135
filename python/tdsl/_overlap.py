"""The compiled code's check that no written argument overlaps another, for calls in which it sees only copies."""

from collections.abc import Sequence
from typing import Any

import torch

from tdsl._errors import CallError
from tdsl._signature import Argument

ERROR_BUFFER = 2  # TDSL_ERROR_BUFFER

# torch.compile runs it on fake tensors, which alias as the real ones do, and then removes it as dead code. Later it
# would be wrong, since a functional graph may keep a tensor and its clone in one buffer.
_library = torch.library.Library("tdsl", "FRAGMENT")
_library.define("check_overlap(Tensor[] written, Tensor[] read, str[] names) -> ()")


def _get_byte_range(tensor: torch.Tensor, start: int) -> tuple[int, int]:
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return start, start + (length * tensor.element_size() if tensor.numel() else 0)


def _do_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not isinstance(a, torch._subclasses.FakeTensor) and not a.is_meta:
        starts = [tensor.data_ptr() for tensor in (a, b)]
    elif torch._C._is_alias_of(a, b):
        starts = [tensor.storage_offset() * tensor.element_size() for tensor in (a, b)]
    else:
        return False
    (a_start, a_end), (b_start, b_end) = map(_get_byte_range, (a, b), starts)
    return a_start < b_end and b_start < a_end and a_start < a_end and b_start < b_end


def _check_tensors(written: Sequence[torch.Tensor], read: Sequence[torch.Tensor], names: Sequence[str]) -> None:
    """`names` has those of `written`, and then those of `read`."""
    tensors = [*written, *read]
    for index, tensor in enumerate(written):
        for other_index in range(index + 1, len(tensors)):
            if _do_overlap(tensor, tensors[other_index]):
                raise CallError(f"'{names[index]}' is written, but overlaps '{names[other_index]}'", ERROR_BUFFER)


def check_overlap(parameters: Sequence[Argument], values: Sequence[Any]) -> None:
    pairs = [pair for pair in zip(parameters, values) if isinstance(pair[1], torch.Tensor)]
    written = [tensor for parameter, tensor in pairs if parameter.is_written]
    if not written or len(pairs) < 2:
        return
    read = [tensor for parameter, tensor in pairs if not parameter.is_written]
    names = [parameter.name for parameter, _ in pairs if parameter.is_written]
    names += [parameter.name for parameter, _ in pairs if not parameter.is_written]
    if torch.compiler.is_compiling():
        torch.ops.tdsl.check_overlap(written, read, names)
    else:
        _check_tensors(written, read, names)


_library.impl("check_overlap", _check_tensors, "CompositeExplicitAutograd")
torch.library.register_fake("tdsl::check_overlap", _check_tensors, lib=_library)
