"""A module's state: its memory, views of its tensors, and loading it from a mapping."""

import contextlib
import json
import math
import os
import sys
import tempfile
from collections.abc import Mapping
from typing import IO, Any

import numpy

from tdsl._arrays import DTYPES
from tdsl._call import Library, State
from tdsl._errors import CallError

DTYPES_BY_NAME = {dtype.name: dtype for dtype in DTYPES}
SAFETENSORS_DTYPES = {dtype.long_name: dtype.name.upper() for dtype in DTYPES}


class ModuleState:
    """A NumPy array or a CUDA tensor owns the memory, so a view of a tensor may outlive the module."""

    def __init__(self, library: Library, description: dict[str, Any], is_cuda: bool) -> None:
        self.library, self.is_cuda, self.tensors = library, is_cuda, description["tensors"]
        byte_count, alignment = description["bytes"], description["alignment"]
        memory: Any
        if is_cuda:
            import torch

            with torch.inference_mode(False):
                memory = torch.empty(byte_count, dtype=torch.uint8, device="cuda")
        else:
            memory = numpy.zeros(byte_count, numpy.uint8)
        address = memory.data_ptr() if is_cuda else memory.ctypes.data
        self.storage = memory[-address % alignment :][: byte_count - alignment]
        with self._use_device():
            self.handle = State(library, description["create_in_symbol"], memory, address, byte_count, CallError)

    def _use_device(self) -> contextlib.AbstractContextManager[None]:
        if not self.is_cuda:
            return contextlib.nullcontext()
        from tdsl._cuda import use_current_stream

        return use_current_stream(self.library, self.storage.device)

    def get_tensor(self) -> Any:
        """Returns the state's bytes, as operators take them. From then on, each write increments its version."""
        if self.handle.tensor is None:
            import torch
            from torch.utils._python_dispatch import _disable_current_modes

            with torch.inference_mode(False), _disable_current_modes():
                self.handle.tensor = self.storage if self.is_cuda else torch.from_numpy(self.storage)
        return self.handle.tensor

    def read_bytes(self) -> bytes:
        return (self.storage.cpu().numpy() if self.is_cuda else self.storage).tobytes()

    def write_bytes(self, contents: bytes) -> None:
        array = numpy.frombuffer(contents, numpy.uint8)
        self.storage[:] = sys.modules["torch"].from_numpy(array.copy()) if self.is_cuda else array

    def load_file(self, path: str | os.PathLike[str], variable: str | None, allows_partial: bool) -> None:
        with self._use_device():
            self.handle.load(path, variable, allows_partial)
        if self.handle.tensor is not None:
            sys.modules["torch"].autograd.graph.increment_version(self.handle.tensor)

    def save_file(self, path: str | os.PathLike[str]) -> None:
        with self._use_device():
            self.handle.save(path)

    def create_views(self) -> dict[str, Any]:
        uses_torch = "torch" in sys.modules or any(tensor["dtype"] == "bf16" for tensor in self.tensors)
        views: dict[str, Any] = {}
        for tensor in self.tensors:
            views |= dict.fromkeys(tensor["names"], self._create_view(tensor, uses_torch))
        return views

    def _create_view(self, tensor: dict[str, Any], uses_torch: bool) -> Any:
        dtype = DTYPES_BY_NAME[tensor["dtype"]]
        data = self.storage[tensor["offset"] :][: math.prod(tensor["shape"]) * dtype.bytes]
        if self.is_cuda:
            import torch.utils.dlpack

            # DLPack gives the view a storage of its own, which torch.save() needs.
            view = data.view(getattr(torch, dtype.long_name)).view(tensor["shape"])
            return self._share_version(torch.from_dlpack(torch.utils.dlpack.to_dlpack(view)))
        array = data.view("int16" if dtype.name == "bf16" else dtype.long_name).reshape(tensor["shape"])
        if not uses_torch:
            return array
        import torch

        return self._share_version(torch.from_numpy(array).view(getattr(torch, dtype.long_name)))

    def _share_version(self, view: Any) -> Any:
        """Returns `view` with the state's version counter, so that a backward pass detects a write through it."""
        with sys.modules["torch"].inference_mode(False):
            alias = self.get_tensor().detach()
        alias.data = view
        return alias

    def load_mapping(self, tensors: Mapping[str, Any], variable: str | None, allows_partial: bool) -> None:
        """Goes through a temporary file, so that the runtime's matching and validation apply."""
        with tempfile.TemporaryDirectory(prefix="tdsl-") as directory:
            path = os.path.join(directory, "state.safetensors")
            with open(path, "wb") as file:
                _write_safetensors(file, tensors)
            try:
                self.load_file(path, variable, allows_partial)
            except CallError as error:
                message, status = error.args
                raise CallError(message.replace(path, "state_dict"), status) from None


def _convert_to_array(name: str, value: Any) -> tuple[str, Any]:
    """Returns the safetensors dtype of `value`, and a NumPy array with its bits."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        if value.dtype == torch.bfloat16:
            return "BF16", value.detach().resolve_neg().view(torch.int16).numpy(force=True)
        value = value.numpy(force=True)
    array = numpy.asarray(value)
    if array.dtype.name not in SAFETENSORS_DTYPES:
        raise TypeError(f"state_dict[{name!r}] must be an array or a tensor of a supported dtype, not {array.dtype}")
    return SAFETENSORS_DTYPES[array.dtype.name], array.astype(array.dtype.name, copy=False)


def _write_safetensors(file: IO[bytes], tensors: Mapping[str, Any]) -> None:
    header, arrays, offset = {}, [], 0
    for name, value in tensors.items():
        dtype, array = _convert_to_array(name, value)
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [offset, offset + array.nbytes]}
        arrays.append(array)
        offset += array.nbytes
    text = json.dumps(header).encode()
    file.write(len(text).to_bytes(8, "little") + text)
    for array in arrays:
        file.write(numpy.ascontiguousarray(array).reshape(-1).data)
