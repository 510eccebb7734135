"""The exceptions of compiling and calling."""


class CompileError(Exception):
    """tdslc refused the file, or could not be run. The text is its diagnostics."""

    __module__ = "tdsl"


class CallError(RuntimeError):
    """A compiled function returned a status, and left its arguments as they were."""

    __module__ = "tdsl"

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, status)
        self.status = status

    def __str__(self) -> str:
        return self.args[0]
