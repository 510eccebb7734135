"""Turns a function's entry in the manifest into the tables that the extension reads."""

import functools
import math
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from tdsl._arrays import DTYPES, format_type
from tdsl._recomputation import check_not_recomputed

Entry = dict[str, Any]
Size = int | str
FieldPath = tuple[int | str, ...]  # the indices and attribute names that lead from a Python argument to a field
Sizes = tuple[int, ...]  # the run-time sizes, the `int` parameters and any computed sizes
Shapes = Callable[[Sizes], tuple[tuple[int, ...], ...]]

KINDS = ("tensor", "float", "int")


class Argument(NamedTuple):
    name: str
    type: str
    kind: int
    dtype: int
    buffer_formats: str
    dlpack_code: int
    element_bytes: int
    rank: int
    is_written: bool
    owner: int
    path: FieldPath
    is_cuda: bool = False
    accepts_subclass: bool = False  # of Tensor, other than nn.Parameter


class ListArgument(NamedTuple):
    name: str
    length: int
    owner: int
    path: FieldPath


class Signature(NamedTuple):
    name: str
    python_names: tuple[str, ...]  # a record is one parameter in Python, and one for each field in the manifest
    axes: tuple[tuple[int, int], ...]  # the parameters and their axes that give the run-time sizes
    arguments: tuple[Argument, ...]  # the parameters, and then the results
    parameter_count: int
    computed_count: int
    needs_torch: bool
    shapes: Shapes
    trim: Callable[[tuple[Any, ...], Sizes, Sizes], Any]  # cuts the results to their computed sizes
    lists: tuple[ListArgument, ...]  # each before the lists that it contains
    grad_mode_writes: frozenset[str]  # the names of the parameters that are written outside no_grad
    result_shapes: Shapes  # also takes the computed sizes
    writes_state: bool
    is_kernel: bool  # it implements an operator: it takes the manifest's parameters, and returns tensors
    is_cuda: bool
    before_call: Callable[[], None] | None  # may raise to reject a direct call


def _parse_name(name: str, python_names: tuple[str, ...]) -> tuple[int, FieldPath]:
    """Returns the index of the Python parameter that a dotted name starts with, or -1, and the path from there."""
    owner, *parts = name.split(".")
    path = tuple(int(part) if part.isdigit() else sys.intern(part) for part in parts)
    return python_names.index(owner) if owner in python_names else -1, path


def _read_lists(function: Entry, python_names: tuple[str, ...]) -> tuple[ListArgument, ...]:
    """Returns the lists that the caller passes, which excludes those that --bind has replaced with constants."""
    names = [entry["name"] for entry in function["parameters"]]
    containers = {name[: dot.start()] for name in names for dot in re.finditer(r"\.", name)}
    return tuple(
        ListArgument(name, length, *_parse_name(name, python_names))
        for name, length in function["list_lengths"].items()
        if name in containers or (length == 0 and name.rpartition(".")[0] in containers)
    )


def _read_argument(entry: Entry, python_names: tuple[str, ...]) -> Argument:
    name, kind, shape = entry["name"], entry.get("kind", "tensor"), entry["shape"]
    owner, path = _parse_name(name, python_names)
    index = next(i for i, dtype in enumerate(DTYPES) if dtype.name == entry["dtype"]) if kind == "tensor" else 0
    return Argument(
        name=name,
        type=format_type(entry["dtype"], shape) if kind == "tensor" else kind,
        kind=KINDS.index(kind),
        dtype=index,
        buffer_formats=DTYPES[index].buffer_formats,
        dlpack_code=DTYPES[index].dlpack_code,
        element_bytes=DTYPES[index].bytes,
        rank=len(shape),
        is_written=entry.get("written", False),
        owner=owner,
        path=path,
    )


def _compile_shapes(names: list[str], shapes: list[list[Size]]) -> Shapes:
    """The manifest's sizes are Python expressions, so together they make one quick function."""

    def format_size(size: Size) -> str:
        text = re.sub(r"[^\W\d][\w.]*(?![\w.(])", lambda name: f"sizes[{names.index(name[0])}]", str(size))
        # Sizes that break a condition may make an expression negative. The function itself will say which.
        return text if isinstance(size, int) or size in names else f"max({text}, 0)"

    body = "".join("(" + "".join(format_size(size) + "," for size in shape) + ")," for shape in shapes)
    return eval(f"lambda sizes: ({body})", {})


def _find_axis(dim: str, shapes: list[list[Size]]) -> tuple[int, int]:
    return next((index, shape.index(dim)) for index, shape in enumerate(shapes) if dim in shape)


def read_signature(function: Entry, is_cuda: bool, is_kernel: bool) -> Signature:
    parameters, results = function["parameters"], function["results"]
    python_names = tuple(dict.fromkeys(sys.intern(entry["name"].partition(".")[0]) for entry in parameters))
    names = function["dims"] + [entry["name"] for entry in parameters if entry["kind"] == "int"]
    bounds = {dim["name"]: dim["max"] for dim in function["computed_dims"]}
    shapes = [entry["shape"] for entry in parameters]
    capacities = [[bounds.get(size, size) for size in entry["shape"]] for entry in results]
    final_shapes = _compile_shapes(names + list(bounds), [entry["shape"] for entry in results])

    arguments = [_read_argument(entry, python_names)._replace(is_cuda=is_cuda) for entry in parameters + results]
    if is_kernel:
        arguments = [entry._replace(owner=i, path=(), accepts_subclass=True) for i, entry in enumerate(arguments)]

    def trim(buffers: tuple[Any, ...], sizes: Sizes, computed_sizes: Sizes) -> Any:
        pairs = zip(buffers, final_shapes(sizes + computed_sizes))
        trimmed = tuple(buffer.reshape(-1)[: math.prod(shape)].reshape(shape) for buffer, shape in pairs)
        return trimmed[0] if len(trimmed) == 1 else trimmed

    is_direct_random_call = function.get("random") and not is_kernel
    return Signature(
        name=function["name"],
        python_names=tuple(entry["name"] for entry in parameters) if is_kernel else python_names,
        axes=tuple(_find_axis(dim, shapes) for dim in function["dims"]),
        arguments=tuple(arguments),
        parameter_count=len(parameters),
        computed_count=len(bounds),
        needs_torch=is_kernel or any(result["dtype"] == "bf16" for result in results),
        shapes=_compile_shapes(names, shapes + capacities),
        trim=trim,
        lists=() if is_kernel else _read_lists(function, python_names),
        grad_mode_writes=frozenset(function["grad_mode_writes"]),
        result_shapes=final_shapes,
        writes_state=function.get("state") == "written",
        is_kernel=is_kernel,
        is_cuda=is_cuda,
        before_call=functools.partial(check_not_recomputed, function["name"]) if is_direct_random_call else None,
    )
