"""A compiled function as torch.library operators: their schemas, fake implementations and backward passes.

An operator takes a value for each parameter of the manifest, then the state's bytes if the function uses them, and for
a backward pass the random state of the forward pass. It returns the results, and then the random state if it drew one.
Autograd differentiates only an operator that writes nothing, so a function that writes has a functional one too, which
returns the new values after the results.
"""

import re
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tdsl import _autograd
from tdsl._arrays import DTYPES, raise_argument_error
from tdsl._errors import CompileError
from tdsl._kernel import Kernel
from tdsl._no_backward import raise_no_backward
from tdsl._program import Program
from tdsl._signature import KINDS, Argument, read_signature
from tdsl._state import ModuleState

SCHEMA_TYPES = {"tensor": "Tensor", "float": "float", "int": "SymInt"}

# A compiled graph may outlive a function, so operators stay registered. They refer to it weakly.
_library = torch.library.Library("tdsl", "FRAGMENT")


def _bind_weakly(method: Callable[..., Any], *bound_arguments: Any) -> Callable[..., Any]:
    reference = weakref.WeakMethod(method)

    def call_method(*arguments: Any, **keywords: Any) -> Any:
        live_method = reference()
        if live_method is None:
            raise ReferenceError("the tdsl function of this operator has been garbage collected")
        return live_method(*bound_arguments, *arguments, **keywords)

    return call_method


def _format_identifier(name: str) -> str:
    return re.sub(r"^(?=[\d_])|[^A-Za-z0-9_]", "x", name.replace(".", "_"))


def _get_dtype(argument: Argument) -> torch.dtype:
    return getattr(torch, DTYPES[argument.dtype].long_name)


def _pack_outputs(outputs: Sequence[torch.Tensor]) -> Any:
    return None if not outputs else outputs[0] if len(outputs) == 1 else tuple(outputs)


class Operator:
    def __init__(
        self,
        program: Program,
        name: str,
        state: ModuleState | None,
        request: str = "",
        takes_random_state: bool = False,
    ) -> None:
        """`request` is the argument of --backward that compiled `program`, if it is a backward pass."""
        self.kernel = Kernel(program, name, state)
        self.signature = read_signature(self.kernel.entry, program.is_cuda, is_kernel=bool(request))
        self.parameters = self.kernel.parameters
        self.results = self.signature.arguments[len(self.parameters) :]
        self.request = request or name
        self.state_tensor = state.get_tensor() if state and "state" in self.kernel.entry else None
        self.takes_random_state = takes_random_state
        self.returns_random_state = self.kernel.entry.get("random", False) and not takes_random_state
        written_indices = [index for index, parameter in enumerate(self.parameters) if parameter.is_written]
        # Among the operator's inputs. The state follows the parameters.
        self.written_indices = tuple(written_indices + [len(self.parameters)] * self.signature.writes_state)
        self._backward_operators: dict[tuple[int, ...], Operator] = {}

        # The name is unique across processes too, since torch.compile caches code on disk by it.
        unique_name = f"{_format_identifier(name)}_{uuid.uuid4().hex[:12]}"
        self.op = self.functional_op = self._register(unique_name, is_functional=not self.written_indices)
        if self.written_indices:
            self.functional_op = self._register(f"{unique_name}_functional", is_functional=True)

    def call(self, /, *arguments: Any, **keywords: Any) -> Any:
        """Takes and returns what the loaded function does."""
        return _pack_outputs(_autograd.call_operator(self, arguments, keywords))

    def _format_schema(self, is_functional: bool) -> str:
        inputs = [(SCHEMA_TYPES[KINDS[parameter.kind]], parameter.name) for parameter in self.parameters]
        inputs += [("Tensor", "state")] * (self.state_tensor is not None)
        inputs += [("Tensor", "random_state")] * self.takes_random_state
        declarations = []
        for index, (type_name, name) in enumerate(inputs):
            annotation = f"(a{index}!)" if index in self.written_indices and not is_functional else ""
            declarations.append(f"{type_name}{annotation} {_format_identifier(name)}_{index}")
        output_count = len(self.results) + is_functional * len(self.written_indices) + self.returns_random_state
        return f"({', '.join(declarations)}) -> ({', '.join(['Tensor'] * output_count)})"

    def _register(self, name: str, is_functional: bool) -> Any:
        tags = [torch.Tag.pt2_compliant_tag] + [torch.Tag.nondeterministic_seeded] * self.returns_random_state
        _library.define(name + self._format_schema(is_functional), tags=tags)
        _library.impl(name, _bind_weakly(self._run, is_functional), "CompositeExplicitAutograd")
        op = getattr(torch.ops.tdsl, name).default
        torch.library.register_fake(op, _bind_weakly(self._run_fake, is_functional), lib=_library)
        if is_functional and op._schema.returns:
            backward, setup_context = _bind_weakly(self._run_backward), _bind_weakly(self._save_inputs)
            torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_library)
        return op

    def _split_inputs(self, inputs: Sequence[Any]) -> tuple[list[Any], torch.Tensor | None, torch.Tensor | None]:
        count = len(self.parameters)
        state_tensor = None if self.state_tensor is None else inputs[count]
        return list(inputs[:count]), state_tensor, inputs[-1] if self.takes_random_state else None

    def _run(self, is_functional: bool, *inputs: Any) -> Any:
        indices = self.written_indices if is_functional else ()
        copies = {index: inputs[index].clone(memory_format=torch.contiguous_format) for index in indices}
        outputs = self.kernel.run(*self._split_inputs([copies.get(i, value) for i, value in enumerate(inputs)]))
        outputs[len(self.results) : len(self.results)] = copies.values()
        return _pack_outputs(outputs)

    def _infer_result_shapes(self, values: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
        tensors = [pair for pair in zip(self.parameters, values) if KINDS[pair[0].kind] == "tensor"]
        for parameter, tensor in tensors:
            if tensor.dtype != _get_dtype(parameter) or tensor.ndim != parameter.rank:
                raise_argument_error(
                    tensor, parameter.name, parameter.type, parameter.dtype, parameter.rank, False, None
                )
        sizes = tuple(values[index].shape[axis] for index, axis in self.signature.axes)
        sizes += tuple(value for parameter, value in zip(self.parameters, values) if KINDS[parameter.kind] == "int")
        for parameter, value, shape in zip(self.parameters, values, self.signature.shapes(sizes)):
            message = f"'{parameter.name}' must be {parameter.type}"
            for axis, size in enumerate(shape):
                torch._check_value(value.shape[axis] == size, message.__str__)
        sizes += tuple(torch.library.get_ctx().new_dynamic_size() for _ in range(self.signature.computed_count))
        return self.signature.result_shapes(sizes)

    def _run_fake(self, is_functional: bool, *inputs: Any) -> Any:
        default_device = "cuda" if self.kernel.program.is_cuda else "cpu"
        device = next((value.device for value in inputs if isinstance(value, torch.Tensor)), default_device)
        pairs = zip(self.results, self._infer_result_shapes(inputs[: len(self.parameters)]))
        outputs = [torch.empty(shape, dtype=_get_dtype(result), device=device) for result, shape in pairs]
        if is_functional:
            outputs += [inputs[index].new_empty(inputs[index].shape) for index in self.written_indices]
        if self.returns_random_state:
            outputs.append(torch.empty(2, dtype=torch.int64, device="cpu"))
        return _pack_outputs(outputs)

    # ---- The backward pass runs the function again, so it needs only the inputs and the random state.

    def _save_inputs(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        outputs = output if isinstance(output, tuple) else (output,)
        ctx.operator = self  # keeps the function loaded
        ctx.numbers = [None if isinstance(value, torch.Tensor) else value for value in inputs]
        tensors = [value if isinstance(value, torch.Tensor) else None for value in inputs]
        ctx.save_for_backward(*tensors, outputs[-1] if self.returns_random_state else None)

    def _get_backward_operator(self, indices: tuple[int, ...]) -> "Operator":
        """Compiles the backward pass for the parameters at `indices`, on first use."""
        if indices not in self._backward_operators:
            request = f"{self.request}:{','.join(self.parameters[index].name for index in indices)}"
            program = self.kernel.program.recompile(["--backward", request])
            has_random_state = self.takes_random_state or self.returns_random_state
            (name,) = program.entries
            self._backward_operators[indices] = Operator(program, name, self.kernel.state, request, has_random_state)
        return self._backward_operators[indices]

    def _select_gradients(self, output_gradients: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the gradients that the backward pass takes: of the results, and of the writes outside no_grad."""
        written = [parameter for parameter in self.parameters if parameter.is_written]
        return [
            gradient
            for output, gradient in zip([*self.results, *written], output_gradients)
            if _autograd.is_differentiable(_get_dtype(output))
            if not output.is_written or output.name in self.signature.grad_mode_writes
        ]

    def _run_backward(self, ctx: Any, *output_gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        *tensors, drawn_random_state = ctx.saved_tensors
        inputs = [number if tensor is None else tensor for tensor, number in zip(tensors, ctx.numbers)]
        values, state_tensor, random_state = self._split_inputs(inputs)
        indices = tuple(index for index in range(len(values)) if ctx.needs_input_grad[index])
        gradients = self._select_gradients(output_gradients)
        if not gradients:
            return (None,) * len(inputs)
        try:
            backward = self._get_backward_operator(indices)
        except CompileError as error:
            message = f"the compiled function {self.signature.name}() has no backward pass: {error}"
            results = [raise_no_backward(gradients[0], values[i].shape, values[i].dtype, message) for i in indices]
        else:
            for gradient, parameter in zip(gradients, backward.parameters[len(values) :]):
                values.append(gradient.reshape(-1) if parameter.rank == 1 else gradient)  # if it has a computed size
            if backward.state_tensor is not None:
                values.append(backward.state_tensor if state_tensor is None else state_tensor)
            if backward.takes_random_state:
                values.append(drawn_random_state if random_state is None else random_state)
            results = _autograd.unpack_outputs(backward.op(*values))
        gradients_by_index = dict(zip(indices, results))
        return tuple(gradients_by_index.get(index) for index in range(len(inputs)))
