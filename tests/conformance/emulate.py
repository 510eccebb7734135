#!/usr/bin/env python3
"""Run the cases for another target, under its emulator.

    TDSLC=build/tdslc emulate.py --target TRIPLE [FILE_OR_DIRECTORY ...] [-k TEXT] [--part K N]

`make conformance-TRIPLE` installs the tools, builds the target's runtime and runs this. Each case becomes an archive
that is linked with call_packed.c. The other arguments are those of conform.py.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import struct
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import conform
import torch
from compiled import Call, Compiled, Failure
from program import Arguments, Dims, Function

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
ALIGNMENT = 64
IMAGE_HEADER, IMAGE_WORD = struct.Struct("<qQQ"), struct.Struct("<QQ")  # as in call_packed.c
NOT_CALLED = -1


@dataclass(frozen=True)
class Toolchain:
    compiler: list[str]
    libraries: list[str]
    emulator: list[str]  # runs in the case's directory, and is followed by the program's and the image's names
    program_suffix: str = ""


TOOLCHAINS = {
    "aarch64-linux-gnu": Toolchain(["aarch64-linux-gnu-gcc", "-static"], ["-lm", "-pthread"], ["qemu-aarch64"]),
    "x86_64-w64-mingw32": Toolchain(
        ["x86_64-w64-mingw32-gcc"], ["-lsynchronization"], [str(ROOT / "scripts/run-wine")], ".exe"
    ),
    "wasm32-wasi": Toolchain(
        ["clang-19", "--target=wasm32-wasi"],
        ["-Wl,--stack-first,-z,stack-size=1048576"],
        [str(ROOT / "scripts/run-wasi")],
    ),
    "thumbv7em-none-eabihf": Toolchain(
        [str(ROOT / "scripts/cortex-m-cc")], ["-lm"], [str(ROOT / "scripts/run-cortex-m")]
    ),
}


def run_tool(command: list[str], directory: Path) -> None:
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise Failure(f"{Path(command[0]).name} exits {done.returncode}: {done.stderr.strip()[:400]}")


class EmulatedProgram(Compiled):
    """An executable that calls one function's packed entry."""

    library_suffix = ".a"
    toolchain: Toolchain

    def __init__(self, function: Function, directory: Path, device: str = "cpu") -> None:
        super().__init__(function, directory, device)
        self.path = directory / f"program{self.toolchain.program_suffix}"
        options = [f"-DENTRY={self.signature['packed_symbol']}", f"-I{ROOT}", "-o", str(self.path)]
        inputs = [str(HERE / "call_packed.c"), str(self.library_path)]
        run_tool([*self.toolchain.compiler, *options, *inputs, *self.toolchain.libraries], directory)

    def prepare(self, dims: Dims, arguments: Arguments, alignment: int = 1) -> Call:
        return EmulatedCall(self, dims, arguments, alignment)


class EmulatedCall(Call):
    """Passes the arguments and the buffers to the program in a file, and copies the buffers back from it."""

    def connect(self, compiled: Compiled, values: list[object]) -> None:
        assert isinstance(compiled, EmulatedProgram)
        self.launch = lambda: self.run_program(compiled, values[1:])

    def finish(self) -> int:
        return 0

    def run_program(self, program: EmulatedProgram, values: list[object]) -> int:
        buffers = [*self.inputs.values(), *self.outputs]
        sizes = [torch.frombuffer(size, dtype=torch.uint8) for size in self.computed.values()]
        regions = [buffer.bytes for buffer in buffers] + sizes
        image, offsets = bytearray(IMAGE_HEADER.size + len(values) * IMAGE_WORD.size), []
        for region in regions:
            image += bytes(-len(image) % ALIGNMENT)
            offsets.append(len(image))
            image += region.numpy().tobytes()

        starts = {id(b.pointer): offset + b.start for b, offset in zip(buffers, offsets) if b.pointer.value}
        words = [
            (starts[id(value)], True) if id(value) in starts else (int.from_bytes(bytes(value), "little"), False)
            for value in values
            if isinstance(value, (ctypes.c_void_p, ctypes.c_int64, ctypes.c_double))
        ] + [(offset, True) for offset in offsets[len(buffers) :]]
        IMAGE_HEADER.pack_into(image, 0, NOT_CALLED, len(image), len(words))
        for index, word in enumerate(words):
            IMAGE_WORD.pack_into(image, IMAGE_HEADER.size + index * IMAGE_WORD.size, *word)

        path = program.path.with_name("image")
        path.write_bytes(image)
        run_tool([*program.toolchain.emulator, program.path.name, path.name], path.parent)
        image = bytearray(path.read_bytes())
        status: int = IMAGE_HEADER.unpack_from(image)[0]
        if status == NOT_CALLED:
            raise Failure("the program exits without storing a status")
        for region, offset in zip(regions, offsets):
            region.copy_(torch.frombuffer(image, dtype=torch.uint8, count=len(region), offset=offset))
        return status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", choices=TOOLCHAINS, required=True)
    options, sys.argv[1:] = parser.parse_known_args()
    EmulatedProgram.toolchain = TOOLCHAINS[options.target]
    os.environ["TDSLC"] = f"{os.environ.get('TDSLC', 'tdslc')} --target {options.target}"
    with mock.patch("conform.Compiled", EmulatedProgram):
        return conform.main()


if __name__ == "__main__":
    sys.exit(main())
