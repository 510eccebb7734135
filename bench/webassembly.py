#!/usr/bin/env python3
"""Time a model under Node, with and without SIMD, beside native code on one thread, and check each result.

    TDSLC=build/tdslc webassembly.py FILE.tdsl [--directory DIRECTORY]

The file is in the format of the conformance cases. Its last function takes tensors of fixed shapes and returns one.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests/conformance"))

import compare  # noqa: E402
import program  # noqa: E402
import safetensors.torch  # noqa: E402
import torch  # noqa: E402
from compiled import Compiled, tdslc  # noqa: E402


def build_module(function: program.Function, path: Path, *options: str | Path) -> Path:
    done = tdslc(
        function.path, "--entry", function.name, "--prefix", "model", "--target", "wasm32-wasi", "-o", path, *options
    )
    if done.returncode:
        sys.exit(done.stderr)
    return path


def time_module(path: Path, symbol: str, inputs: list[torch.Tensor], result: torch.Tensor) -> float:
    """Return the least time of a call in milliseconds, and overwrite `result`."""
    input_paths = [path.with_name(f"input{index}") for index in range(len(inputs))]
    for input_path, tensor in zip(input_paths, inputs):
        input_path.write_bytes(tensor.detach().numpy().tobytes())
    output_path = path.with_name("output")
    command = ["node", HERE / "time_wasm.mjs", path, symbol, output_path, result.nbytes, *input_paths]
    milliseconds = float(subprocess.check_output([str(argument) for argument in command]))
    result.copy_(torch.frombuffer(bytearray(output_path.read_bytes()), dtype=result.dtype).view(result.shape))
    return milliseconds


def measure_function(function: program.Function, directory: Path) -> None:
    dims = function.runs[0]
    arguments = function.arguments(dims)
    call = Compiled(function, directory).prepare(dims, arguments, alignment=64)
    native_time = 1000 * min(timeit.repeat(call.launch, number=1, repeat=50))
    (result,), inputs = call.read()
    compare.check(function, dims, arguments, [result], inputs, 0.0)
    print(f"native, one thread: {native_time:.2f} ms")

    weights = {name: arguments[name] for name in function.bound}
    safetensors.torch.save_file(weights, directory / "weights.safetensors")
    bind_options: list[str | Path] = ["--bind", directory / "weights.safetensors"] if weights else []
    for cpu in ("simd128", "scalar"):
        path = build_module(function, directory / f"{cpu}.wasm", "--cpu", cpu, *bind_options)
        milliseconds = time_module(path, f"model_{function.name}", list(inputs.values()), result)
        compare.check(function, dims, arguments, [result], inputs, 0.0)
        print(f"--cpu {cpu}: {milliseconds:.2f} ms, {path.stat().st_size} bytes")
    print(f"the bound weights: {sum(weight.nbytes for weight in weights.values())} bytes")
    print(f"with the weights as arguments: {build_module(function, directory / 'unbound.wasm').stat().st_size} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--directory", type=Path, help="keeps the modules; by default a temporary one")
    options = parser.parse_args()
    os.environ["TDSL_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as directory:
        measure_function(list(program.load(options.path))[-1], options.directory or Path(directory))


if __name__ == "__main__":
    main()
