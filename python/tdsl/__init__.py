"""Call functions compiled by tdslc with NumPy arrays or PyTorch tensors, without copying them.

>>> model = tdsl.load("model.tdsl")
>>> loss = model.train_step(x, y, w, lr=0.1)
"""

import os
import shutil
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tdsl._compiler import CompileCommand
from tdsl._defines import format_define
from tdsl._errors import CallError, CompileError
from tdsl._export import ExportError, export
from tdsl._program import Program, create_library_path
from tdsl._state import ModuleState
from tdsl._types import bf16, c64, c128, f16, f32, f64, i8, i16, i32, i64, requires_grad, u8

__all__ = ["CallError", "CompileError", "ExportError", "Module", "export", "load", "manual_seed"]
__all__ += ["bf16", "c64", "c128", "f16", "f32", "f64", "i8", "i16", "i32", "i64", "requires_grad", "u8"]


class Module(types.ModuleType):
    """A file's exported functions, as attributes, and the state that they share."""

    def __init__(self, program: Program) -> None:
        super().__init__(program.name)
        self._program, self._state = program, program.state
        for name in program.entries:
            setattr(self, name, program.create_function(name))

    def __reduce__(self) -> tuple[Any, ...]:
        return Module, (self._program,)

    def state_dict(self) -> dict[str, Any]:
        """Returns the state's tensors under all of their names, such as "net.0.weight". They share its memory.

        They are PyTorch tensors if the program has imported torch or one of them is bf16, and otherwise NumPy arrays.
        """
        return self._state.create_views() if self._state else {}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, variable: str | None = None) -> None:
        """Copies arrays or tensors into the state, with the rules of load_checkpoint()."""
        if state_dict or self._state:
            self._get_state().load_mapping(state_dict, variable, not strict)

    def load_checkpoint(self, path: str | os.PathLike[str], strict: bool = True, variable: str | None = None) -> None:
        """Loads a safetensors file or an index of shards into the state, or only into its top-level `variable`.

        If `strict`, each variable must be there in full or not at all. A failed load changes nothing.
        """
        self._get_state().load_file(path, variable, not strict)

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Atomically writes the state, and that of the random number generator, as a safetensors file."""
        self._get_state().save_file(path)

    def _get_state(self) -> ModuleState:
        if not self._state:
            raise ValueError(f"the module '{self.__name__}' has no state")
        return self._state


def load(
    path: str | os.PathLike[str],
    *,
    defines: Mapping[str, object] | None = None,
    options: Sequence[str | os.PathLike[str]] = (),
    device: str | None = None,
) -> Module:
    """Compiles a .tdsl file for this processor, or opens a .so that tdslc built.

    `defines` are tdslc's -D, `device` its --device, and `options` any others. The compiler is $TDSLC, or else tdslc on
    the PATH.
    """
    source, compile_command = Path(path), None
    with create_library_path() as library:
        if source.suffix != ".so":
            settings = [format_define(name, value) for name, value in (defines or {}).items()]
            settings += ["--device", str(device)] if device else []
            settings += [os.fspath(option) for option in options]
            compile_command = CompileCommand.compile(source, ["--cpu", "native", *settings], library)
        elif defines or options or device:
            raise ValueError(f"{source} is already compiled, so it takes no defines, options or device")
        else:
            shutil.copyfile(source, library)
        program = Program(source.stem, library, compile_command)
    program.create_state()
    return Module(program)


def manual_seed(module: Module, seed: int) -> None:
    """Seeds the module's random number generator."""
    module._program.set_seed(seed)
