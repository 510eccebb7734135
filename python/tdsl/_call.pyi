from inspect import Signature as PythonSignature
from typing import Any

from tdsl._signature import Signature

class Function:
    __name__: str
    __signature__: PythonSignature
    def __init__(self, signature: Signature, entry: int, message: int, error: type[Exception], /) -> None: ...
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...
