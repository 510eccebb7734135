"""Launch the kernels in nn.ptx as nn.json says, with the CUDA driver alone and no part of tdsl."""

import ctypes
import json
from ctypes import byref, c_double, c_int64, c_size_t, c_void_p
from pathlib import Path

driver = ctypes.CDLL("libcuda.so.1")
sizes = {"B": 2, "N": 3}


def call(name: str, *arguments: object) -> None:
    if error := driver[name](*arguments):
        raise SystemExit(f"{name} fails with error {error}")


def size(expression: int | str) -> int:
    return int(eval(str(expression), dict(sizes)))


def zeros(count: int) -> c_void_p:
    address = c_void_p()
    call("cuMemAlloc_v2", byref(address), c_size_t(max(count, 1)))
    call("cuMemsetD8Async", address, 0, c_size_t(count), None)
    return address


context, module = c_void_p(), c_void_p()
call("cuInit", 0)
call("cuDevicePrimaryCtxRetain", byref(context), 0)
call("cuCtxSetCurrent", context)
call("cuModuleLoadData", byref(module), Path("nn.ptx").read_bytes())

values = (ctypes.c_float * 6)(0, 0, 0, 2, 4, 6)
value_bytes = c_size_t(ctypes.sizeof(values))
tensors = {"x": zeros(value_bytes.value), "result": zeros(value_bytes.value)}
call("cuMemcpyAsync", tensors["x"], values, value_bytes, None)

(function,) = json.loads(Path("nn.json").read_text())["functions"]
plan = next(plan for plan in function["cuda"]["plans"] if size(plan["condition"]) >= 0)
for definition in plan["definitions"]:
    sizes[definition["define"]] = size(definition["value"])
workspace = [zeros(size(slot)) for slot in plan["workspace"]]
fault = zeros(plan["steps"][0]["arguments"][0]["fault"])


def argument(description: dict[str, int | str]) -> c_void_p | c_double | c_int64:
    ((kind, value),) = description.items()
    if kind == "size":
        return c_int64(size(value))
    if kind == "float":
        return c_double(2.0)
    if kind == "workspace":
        return workspace[int(value)]
    return fault if kind == "fault" else tensors[str(value)]


for step in plan["steps"]:
    kernel, shared_bytes = c_void_p(), size(step["shared_bytes"])
    call("cuModuleGetFunction", byref(kernel), module, step["launch"].encode())
    call("cuFuncSetAttribute", kernel, 8, shared_bytes)  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    arguments = [argument(description) for description in step["arguments"]]
    pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    call("cuLaunchKernel", kernel, size(step["grid"]), 1, 1, step["block"], 1, 1, shared_bytes, None, pointers, None)

call("cuMemcpyAsync", values, tensors["result"], value_bytes, None)
call("cuStreamSynchronize", None)
print(" ".join(f"{value:.4f}" for value in values))
