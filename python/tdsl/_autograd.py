"""Calls a function's operators so that a backward pass is either correct or raises. torch.compile traces this code."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy
import torch
from torch.autograd import forward_ad

from tdsl._arrays import raise_argument_error
from tdsl._no_backward import forbid_backward
from tdsl._overlap import check_overlap
from tdsl._recomputation import check_not_recomputed
from tdsl._signature import KINDS, Argument, FieldPath, Signature

if TYPE_CHECKING:
    from tdsl._operator import Operator


def is_differentiable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def unpack_outputs(outputs: Any) -> list[torch.Tensor]:
    return [] if outputs is None else [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)


def _get_field(owner: Any, path: FieldPath) -> Any:
    for key in path:
        owner = owner[key] if isinstance(key, int) else getattr(owner, key)
    return owner


def _flatten_arguments(signature: Signature, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
    """Returns a value for each parameter of the manifest."""
    names = signature.python_names[len(arguments) :]
    if len(arguments) > len(signature.python_names) or sorted(keywords) != sorted(names):
        raise TypeError(f"{signature.name}() takes the arguments ({', '.join(signature.python_names)})")
    objects = [*arguments, *(keywords[name] for name in names)]
    for field in signature.lists:
        length = len(_get_field(objects[field.owner], field.path))
        if length != field.length:
            raise ValueError(f"'{field.name}' must be a list of length {field.length}, but has length {length}")
    parameters = signature.arguments[: signature.parameter_count]
    return [_get_field(objects[parameter.owner], parameter.path) for parameter in parameters]


def _convert_argument(parameter: Argument, value: Any) -> Any:
    """Returns `value` as the type that the schema has."""
    if KINDS[parameter.kind] == "float":
        return float(value.detach()) if isinstance(value, torch.Tensor) else float(value)
    if KINDS[parameter.kind] == "int":
        return value if isinstance(value, (int, torch.SymInt)) else operator.index(value)
    if isinstance(value, torch.Tensor) and (value.is_contiguous() or not parameter.is_written):
        return value
    if isinstance(value, (numpy.ndarray, numpy.generic)) and not parameter.is_written:
        return torch.from_numpy(numpy.array(value))
    if isinstance(value, numpy.ndarray) and value.flags.writeable and value.flags.c_contiguous:
        return torch.from_numpy(value)
    raise_argument_error(
        value, parameter.name, parameter.type, parameter.dtype, parameter.rank, parameter.is_written, None
    )


def _get_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _is_trainable(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a leaf that requires a gradient, such as an nn.Parameter, or a view of one."""
    base = _get_base(tensor)
    return base.is_leaf if base.requires_grad else tensor.requires_grad and tensor.is_leaf


def _get_graph_input(tensor: torch.Tensor) -> torch.Tensor:
    """Returns `tensor`, or its base if autograd rejects the view, as it does a chunk of a tensor since written."""
    if not torch.compiler.is_compiling():
        try:
            _ = tensor.grad_fn
        except RuntimeError:
            return _get_base(tensor)
    return tensor


def _record_write(tensor: torch.Tensor, new_value: torch.Tensor) -> None:
    """Writes through a new view of the base. Autograd rejects a chunk, or a view older than its base's grad_fn."""
    base = _get_base(tensor)
    if not torch.compiler.is_compiling() and base is not tensor and base.dtype == tensor.dtype and not tensor.is_conj():
        tensor = base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    tensor.copy_(new_value)


def _check_recordable_write(name: str, parameter: Argument, tensor: torch.Tensor) -> None:
    if not torch.compiler.is_compiling() and tensor.is_inference():
        raise RuntimeError(
            f"'{parameter.name}' is an inference tensor, so autograd cannot record the write to it "
            f"in {name}(): pass its .clone(), or make the call under torch.no_grad()"
        )


def _list_recorded_writes(op: "Operator", inputs: list[Any]) -> list[int]:
    """Returns the indices of the inputs whose new values autograd must track."""
    return [
        index
        for index, parameter in enumerate(op.parameters)
        if parameter.name in op.signature.grad_mode_writes
        if is_differentiable(inputs[index].dtype) and not _is_trainable(inputs[index])
    ]


def _call_functionally(op: "Operator", inputs: list[Any]) -> list[torch.Tensor]:
    """Differentiates a function that writes: it gets copies, which its backward pass keeps, and returns new values."""
    recorded_indices = _list_recorded_writes(op, inputs)
    for index in recorded_indices:
        _check_recordable_write(op.signature.name, op.parameters[index], inputs[index])
    copies = [value.clone() if index in op.written_indices else value for index, value in enumerate(inputs)]
    outputs = unpack_outputs(op.functional_op(*copies))
    for index, new_value in zip(op.written_indices, outputs[len(op.results) :]):
        if index in recorded_indices:
            _record_write(inputs[index], new_value)
        else:
            inputs[index].detach().copy_(new_value.detach())
    return outputs


def _call_without_backward(op: "Operator", inputs: list[Any], values: list[Any], reason: str) -> list[torch.Tensor]:
    """Calls in place, and then gives each value that may depend on a tracked argument a grad_fn that raises."""
    message = f"the compiled function {op.signature.name}() has no backward pass: {reason}"
    tracked = [
        pair for pair in zip(op.parameters, values) if isinstance(pair[1], torch.Tensor) and pair[1].requires_grad
    ]
    # A write to a trainable tensor is an optimizer's update. PyTorch allows it only under no_grad or through `.data`,
    # so the tensor stays a leaf, and if the function has no no_grad, the tensor counts as its `.data`.
    write_inputs = [
        tensor
        for parameter, tensor in tracked
        if parameter.name not in op.signature.grad_mode_writes or not _is_trainable(tensor)
    ]
    recorded_indices = _list_recorded_writes(op, inputs) if write_inputs else []
    for index in recorded_indices:
        _check_recordable_write(op.signature.name, op.parameters[index], inputs[index])
    with torch.no_grad():
        outputs = unpack_outputs(op.op(*inputs))
    for index in recorded_indices:
        graph_inputs = [_get_graph_input(tensor) for tensor in write_inputs]
        _record_write(inputs[index], forbid_backward(inputs[index].detach(), graph_inputs, message))
    result_inputs = [_get_graph_input(tensor) for _, tensor in tracked]
    return [
        forbid_backward(output, result_inputs, message) if is_differentiable(output.dtype) else output
        for output in outputs
    ]


def _find_no_backward_reason(parameters: Sequence[Argument], values: list[Any]) -> str | None:
    """Returns the reason why a call with these values can't have a backward pass, if there is one."""
    for parameter, value in zip(parameters, values):
        if isinstance(value, torch.Tensor) and value.requires_grad:
            if KINDS[parameter.kind] != "tensor":
                return f"'{parameter.name}' is a float: declare it as f32[()] to get its gradient"
            if parameter.is_written and _is_trainable(value):
                return f"it writes '{parameter.name}', which is a leaf that requires a gradient"
    return None


def call_operator(op: "Operator", arguments: Sequence[Any], keywords: dict[str, Any]) -> list[torch.Tensor]:
    values = _flatten_arguments(op.signature, arguments, keywords)
    requires_grad = False
    for parameter, value in zip(op.parameters, values):
        if isinstance(value, torch.Tensor):
            requires_grad = requires_grad or value.requires_grad
            if forward_ad._current_level >= 0 and forward_ad.unpack_dual(value).tangent is not None:
                raise NotImplementedError(
                    f"'{parameter.name}' has a tangent, but the compiled function {op.signature.name}() "
                    "does not support forward-mode AD"
                )
    inputs = [_convert_argument(parameter, value) for parameter, value in zip(op.parameters, values)]
    if op.state_tensor is not None:
        inputs.append(op.state_tensor)

    is_tracked = requires_grad and torch.is_grad_enabled()
    if is_tracked and op.returns_random_state and not torch.compiler.is_compiling():
        check_not_recomputed(op.signature.name, is_tracked)
    if is_tracked or torch.compiler.is_compiling():  # the kernel may get copies
        check_overlap(op.parameters, inputs)
    reason = _find_no_backward_reason(op.parameters, values) if is_tracked else None
    if reason:
        outputs = _call_without_backward(op, inputs, values, reason)
    elif is_tracked and op.written_indices:
        outputs = _call_functionally(op, inputs)
    else:
        outputs = unpack_outputs(op.op(*inputs))
    return outputs[: len(op.results)]
