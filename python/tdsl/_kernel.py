"""The implementation of an operator: it adapts real tensors to what the compiled code takes, and calls that."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from tdsl import _cuda
from tdsl._call import Function
from tdsl._errors import CallError
from tdsl._overlap import check_overlap
from tdsl._program import Program, load_program
from tdsl._recomputation import check_not_recomputed
from tdsl._signature import Argument, read_signature
from tdsl._state import ModuleState


def _needs_copy(parameter: Argument, value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    if not value.is_contiguous():
        return not parameter.is_written
    return value.is_cuda and value.data_ptr() % _cuda.ALIGNMENT != 0


class Kernel:
    """One function's code, for each device. It takes a value for each field of a record."""

    def __init__(self, program: Program, name: str, state: ModuleState | None) -> None:
        self.program, self.name, self.state = program, name, state
        self.entry = program.entries[name]
        self.signature = read_signature(self.entry, program.is_cuda, is_kernel=True)
        self.parameters = self.signature.arguments[: self.signature.parameter_count]
        self.lock = threading.RLock()  # for the scratch state, and from setting the random state until its use
        self._functions: dict[tuple[Program, ModuleState | None], Function] = {}
        self._scratch_state: ModuleState | None = None

    def select_program(self, values: Sequence[Any]) -> tuple[Program, torch.device | None]:
        """Returns the code for the tensors' device, and that device if it is a GPU."""
        devices = {value.device for value in values if isinstance(value, torch.Tensor) and value.is_cuda}
        if len(devices) > 1:
            raise ValueError(f"the tensors of {self.name}() are on several devices: {sorted(map(str, devices))}")
        if not devices or self.program.is_cuda:
            return self.program, next(iter(devices), None)
        if "state" in self.entry or not self.program.compile_command:
            raise ValueError(
                f"{self.name}() was given a CUDA tensor, but its state or its .so is for the CPU: "
                'load the source with device="cuda"'
            )
        return self.program.get_cuda_variant(), devices.pop()

    def run(
        self, values: Sequence[Any], state_tensor: torch.Tensor | None, random_state: torch.Tensor | None
    ) -> list[torch.Tensor]:
        """Returns the results, and then the random state that the call used, if it draws numbers and was given none."""
        program, device = self.select_program([*values, state_tensor])
        copied_indices = [i for i, pair in enumerate(zip(self.parameters, values)) if _needs_copy(*pair)]
        if copied_indices:
            check_overlap(self.parameters, values)
        arguments = list(values)
        for index in copied_indices:
            arguments[index] = values[index].clone(memory_format=torch.contiguous_format)
        if random_state is None:
            if self.entry.get("random"):
                check_not_recomputed(self.name)
            outputs = self._call_with_state(program, device, arguments, state_tensor)
            if self.entry.get("random"):
                outputs.append(torch.tensor(program.library.get_last_random_state(), device="cpu"))
        else:
            if program.is_cuda and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(f"{self.name}() repeats a call's random numbers, so a CUDA graph cannot capture it")
            with self.lock:
                program.library.set_random_state(*random_state.tolist())
                outputs = self._call_with_state(program, device, arguments, state_tensor)
        for index in copied_indices:
            if self.parameters[index].is_written:
                values[index].copy_(arguments[index])
        return outputs

    def _call_with_state(
        self, program: Program, device: torch.device | None, arguments: list[Any], state_tensor: torch.Tensor | None
    ) -> list[torch.Tensor]:
        """`state_tensor` is the module's own, or else a copy that autograd or torch.compile has made."""
        if state_tensor is None or not self.state or state_tensor.data_ptr() == self.state.get_tensor().data_ptr():
            return self._call(program, device, arguments, self.state)
        with self.lock:
            # A second instance of the library runs the initializer, so that the first draws no random numbers for it.
            self._scratch_state = self._scratch_state or load_program(program.name, program.read_code(), None).state
            assert self._scratch_state
            scratch_tensor = self._scratch_state.get_tensor().copy_(state_tensor)
            outputs = self._call(program, device, arguments, self._scratch_state)
            if self.signature.writes_state:
                state_tensor.copy_(scratch_tensor)
            return outputs

    def _call(
        self, program: Program, device: torch.device | None, arguments: list[Any], state: ModuleState | None
    ) -> list[torch.Tensor]:
        entry = program.entries[self.name]
        if (program, state) not in self._functions:
            self._functions[program, state] = program.create_kernel(entry, state)
        function = self._functions[program, state]
        if program.is_cuda:
            with _cuda.use_current_stream(program.library, device):
                results = function(*arguments)
                # Until a fault is collected, the results are undefined and later kernels do nothing.
                if entry["cuda"]["may_fault"] and not torch.cuda.is_current_stream_capturing():
                    program.library.synchronize(CallError)
        else:
            results = function(*arguments)
        outputs = [] if results is None else list(results) if isinstance(results, tuple) else [results]
        # An operator may not return a view, which a result with a computed size is.
        return [output.clone() for output in outputs] if self.signature.computed_count else outputs
