"""Identifiers, literals and comments. Every name or string from the module enters the source through this file."""

import itertools
import keyword
import math
import re
from collections.abc import Container, Sequence
from typing import NamedTuple

import torch

from tdsl._export import ExportError

LINE_LENGTH = 120


class DtypeNames(NamedTuple):
    annotation: str
    safetensors: str


DTYPES = {
    torch.float16: DtypeNames("f16", "F16"),
    torch.bfloat16: DtypeNames("bf16", "BF16"),
    torch.float32: DtypeNames("f32", "F32"),
    torch.float64: DtypeNames("f64", "F64"),
    torch.complex64: DtypeNames("c64", "C64"),
    torch.complex128: DtypeNames("c128", "C128"),
    torch.int8: DtypeNames("i8", "I8"),
    torch.int16: DtypeNames("i16", "I16"),
    torch.int32: DtypeNames("i32", "I32"),
    torch.int64: DtypeNames("i64", "I64"),
    torch.uint8: DtypeNames("u8", "U8"),
    torch.bool: DtypeNames("bool", "BOOL"),
}
# The global names that generated code uses, which nothing may shadow.
RESERVED_NAMES = frozenset(
    ["torch", "F", "math", "forward", "requires_grad", "abs", "min", "max", "round", "int", "float", "list", "tuple"]
    + [names.annotation for names in DTYPES.values()]
)


class Expression(NamedTuple):
    text: str
    is_primary: bool = True  # False if it needs parentheses as an operand

    def format_operand(self) -> str:
        return self.text if self.is_primary else f"({self.text})"


def create_identifier(text: str, used_names: Container[str] = ()) -> str:
    """Returns an ASCII identifier that resembles `text` and is not in `used_names`."""
    stem = re.sub(r"^__+|^(?=\d|$)", "_", re.sub(r"\W", "_", text, flags=re.ASCII))
    stem += "_" if keyword.iskeyword(stem) else ""
    candidates = itertools.chain([stem], (f"{stem.rstrip('_')}_{suffix}" for suffix in itertools.count(2)))
    return next(name for name in candidates if name not in used_names)


def format_comment(text: str) -> str:
    return "# " + "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_literal(value: object) -> Expression:
    if isinstance(value, float) and not math.isfinite(value):
        text = float.__repr__(value).replace("inf", "math.inf").replace("nan", "math.nan")
    elif value is None or isinstance(value, bool) or (isinstance(value, torch.dtype) and value in DTYPES):
        text = repr(value)
    elif isinstance(value, (int, float)):
        text = repr(int(value) if isinstance(value, int) else float(value))
    elif isinstance(value, str):
        text = '"' + value.encode("unicode_escape").decode().replace('"', '\\"') + '"'
    else:
        raise ExportError(f"the language has no value like {value!r}")
    return Expression(text, not text.startswith("-"))


def format_tensor_type(name: str, dtype: torch.dtype, sizes: Sequence[object]) -> str:
    if dtype not in DTYPES:
        raise ExportError(f"{name!r} has the unsupported dtype {dtype}")
    return f"{DTYPES[dtype].annotation}[{', '.join(map(str, sizes)) or '()'}]"
