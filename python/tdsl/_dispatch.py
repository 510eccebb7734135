"""The methods of tdsl._call.Function that are written in Python. None of them is on the path of a direct call."""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tdsl._call import Function
    from tdsl._operator import Operator


def call_function(function: "Function", /, *arguments: Any, **keywords: Any) -> Any:
    """Is `Function.__call__`, which torch.compile traces. The interpreter calls the type's C slot instead."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.compiler.is_compiling():
        return function(*arguments, **keywords)
    return function._operator.call(*arguments, **keywords)


def create_operator(function: "Function") -> "Operator":
    from tdsl._operator import Operator

    return Operator(function._program, function.__name__, function._program.state)


def reduce_function(function: "Function") -> tuple[Any, ...]:
    return type(function._program).create_function, (function._program, function.__name__)


METHODS = {
    "__call__": call_function,
    "__reduce__": reduce_function,
    "op": property(lambda function: function._operator.op, doc="The function's torch.library operator."),
    "state_tensor": property(lambda function: function._operator.state_tensor, doc="The last argument of `op`."),
}
