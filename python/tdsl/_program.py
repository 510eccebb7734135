"""A loaded library and its state, which a module and its functions share."""

import contextlib
import inspect
import json
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tdsl._call import Function, Library
from tdsl._compiler import CompileCommand
from tdsl._errors import CallError, CompileError
from tdsl._signature import Entry, read_signature
from tdsl._state import ModuleState


@contextlib.contextmanager
def create_library_path() -> Iterator[Path]:
    """The dynamic loader opens a path only once, so each load gets a file of its own."""
    with tempfile.TemporaryDirectory(prefix="tdsl-") as directory:
        yield Path(directory, "module.so")


class Program:
    """It refers to none of its functions, so the last reference to one of them unloads the library at once."""

    def __init__(
        self, name: str, path: Path, compile_command: CompileCommand | None, extra_options: Sequence[str] = ()
    ) -> None:
        self.name, self.compile_command, self.extra_options = name, compile_command, tuple(extra_options)
        self.library = Library(path)
        self.manifest = json.loads(self.library.get_manifest())
        self.entries: dict[str, Entry] = {entry["name"]: entry for entry in self.manifest["functions"]}
        self.is_cuda = self.manifest["device"] == "cuda"
        self.state: ModuleState | None = None
        self._seed: int | None = None
        self._cuda_variant: Program | None = None
        self._descriptor = os.open(path, os.O_RDONLY)  # for pickling, after the file has been unlinked
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def create_state(self) -> None:
        if "state" in self.manifest:
            self.state = ModuleState(self.library, self.manifest["state"], self.is_cuda)

    def create_function(self, name: str) -> Function:
        entry = self.entries[name]
        function = self.create_kernel(entry, self.state, is_kernel=False)
        function.__name__, function.__doc__, function._program = name, entry.get("docstring"), self
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        names = dict.fromkeys(parameter["name"].partition(".")[0] for parameter in entry["parameters"])
        function.__signature__ = inspect.Signature([inspect.Parameter(parameter, kind) for parameter in names])
        return function

    def create_kernel(self, entry: Entry, state: ModuleState | None, is_kernel: bool = True) -> Function:
        signature = read_signature(entry, self.is_cuda, is_kernel)
        state_argument = [state.handle] if state and "state" in entry else []
        return Function(signature, self.library, entry["packed_symbol"], CallError, *state_argument)

    def set_seed(self, seed: int) -> None:
        self._seed = seed
        self.library.set_random_state(seed, 0)
        if self._cuda_variant:
            self._cuda_variant.set_seed(seed)

    def recompile(self, extra_options: Sequence[str]) -> "Program":
        """Returns the same source compiled with `extra_options`, with no state of its own."""
        if not self.compile_command:
            raise CompileError(f"{self.name} was loaded from a .so, which has no source")
        with create_library_path() as path:
            self.compile_command.recompile(extra_options, path)
            return Program(self.name, path, self.compile_command, extra_options)

    def get_cuda_variant(self) -> "Program":
        if not self._cuda_variant:
            self._cuda_variant = self.recompile([*self.extra_options, "--device", "cuda"])
            if self._seed is not None:
                self._cuda_variant.set_seed(self._seed)
        return self._cuda_variant

    def read_code(self) -> bytes:
        with open(f"/proc/self/fd/{self._descriptor}", "rb") as file:
            return file.read()

    def __reduce__(self) -> tuple[Any, ...]:
        return load_program, (self.name, self.read_code(), self.compile_command, self.state and self.state.read_bytes())


def load_program(
    name: str, code: bytes, compile_command: CompileCommand | None, state_bytes: bytes | None = None
) -> Program:
    """Loads the shared library `code`, with a new state."""
    with create_library_path() as path:
        path.write_bytes(code)
        program = Program(name, path, compile_command)
    program.create_state()
    if program.state and state_bytes is not None:
        program.state.write_bytes(state_bytes)
    return program
