"""What the extension needs to know of NumPy and PyTorch, and what it says of an argument that it can't take."""

import sys
from typing import Any, NamedTuple, NoReturn

import numpy


class DType(NamedTuple):
    name: str
    long_name: str  # in NumPy and in PyTorch
    buffer_formats: str
    bytes: int
    dlpack_code: int  # a DLDataTypeCode


DTYPES = (
    DType("bool", "bool", "?", 1, 6),
    DType("u8", "uint8", "B", 1, 1),
    DType("i8", "int8", "b", 1, 0),
    DType("i16", "int16", "h", 2, 0),
    DType("i32", "int32", "il", 4, 0),
    DType("i64", "int64", "lq", 8, 0),
    DType("f16", "float16", "e", 2, 2),
    DType("bf16", "bfloat16", "", 2, 4),  # NumPy has none
    DType("f32", "float32", "f", 4, 2),
    DType("f64", "float64", "d", 8, 2),
    DType("c64", "complex64", "f", 8, 5),  # a buffer's format has "Z" before the component's
    DType("c128", "complex128", "d", 16, 5),
)


def get_numpy_symbols() -> tuple[Any, ...]:
    dtypes = tuple(numpy.dtype(dtype.long_name) if dtype.buffer_formats else None for dtype in DTYPES)
    attributes: tuple[str, ...] = ("data_ptr", "dtype", "is_contiguous", "is_cpu", "is_cuda", "is_neg", "is_conj")
    attributes += ("shape", "requires_grad", "_current_level")
    return numpy.empty, dtypes, *map(sys.intern, attributes), ("dtype", "device")


def _increment_each_version(tensors: tuple[Any, ...]) -> None:
    for tensor in tensors:
        if not tensor.is_inference():  # which has no version counter
            sys.modules["torch"].autograd.graph.increment_version(tensor)


def get_torch_symbols() -> tuple[Any, ...]:
    import torch
    from torch.autograd import forward_ad

    dtypes = tuple(getattr(torch, dtype.long_name) for dtype in DTYPES)
    exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    # Before PyTorch 2.5, increment_version() takes a single tensor.
    increment = torch.autograd.graph.increment_version if torch.__version__ >= "2.5" else _increment_each_version
    autograd = torch.is_grad_enabled, vars(forward_ad), increment
    devices = torch.device("cpu"), torch.device("cuda")
    return torch.Tensor, torch.nn.Parameter, torch.empty, dtypes, *devices, *autograd, exchange


def format_type(dtype: str, shape: Any) -> str:
    return f"{dtype}[{', '.join(map(str, shape)) or '()'}]"


def _describe_tensor_error(tensor: Any, is_cuda: bool) -> str:
    if not (tensor.is_cuda if is_cuda else tensor.is_cpu or tensor.is_cuda and not tensor.is_contiguous()):
        return f"is on the device '{tensor.device}', not {'a CUDA device' if is_cuda else 'the CPU'}"
    if str(tensor.layout) != "torch.strided":
        return "is not dense: pass its .to_dense()"
    if tensor.is_neg():
        return "is a negated view: pass its .resolve_neg()"
    if tensor.is_conj():
        return "is a conjugated view: pass its .resolve_conj()"
    return "has no memory of its own" if tensor.is_contiguous() else "is not contiguous, and the function writes to it"


def _describe_array_error(array: Any, is_written: bool) -> str:
    if is_written and not array.flags.writeable:
        return "is read-only, and the function writes to it"
    if not array.flags.c_contiguous:
        return "is not contiguous: pass numpy.ascontiguousarray() of it"
    return "is not aligned to its elements: pass its .copy()"


def raise_argument_error(
    value: Any,
    name: str,
    expected: str,
    dtype: int,
    rank: int,
    is_written: bool,
    shape: tuple[int, ...] | None,
    is_cuda: bool = False,
) -> NoReturn:
    """Raises TypeError for the wrong kind of object or dtype, and ValueError for the wrong shape or layout."""
    requirement = f"'{name}' must be {expected}"
    is_tensor = "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
    if not is_tensor and not isinstance(value, numpy.ndarray | numpy.generic):
        raise TypeError(f"{requirement}, as a NumPy array or a PyTorch tensor, but is {type(value).__name__}") from None

    long_name = str(value.dtype).removeprefix("torch.")
    given = format_type(next((d.name for d in DTYPES if d.long_name == long_name), long_name), value.shape)
    if long_name != DTYPES[dtype].long_name:
        raise TypeError(f"{requirement}, but is {given}")
    if shape is not None and (here := format_type(DTYPES[dtype].name, shape)) != expected:
        requirement += f", which here is {here}"
    if shape is not None or value.ndim != rank:
        raise ValueError(f"{requirement}, but is {given}")
    error = _describe_tensor_error(value, is_cuda) if is_tensor else _describe_array_error(value, is_written)
    raise ValueError(f"'{name}' {error}")
