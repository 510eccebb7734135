#!/usr/bin/env python3
"""Compile each case with tdslc, call it through the C interface, and compare with PyTorch.

    TDSLC=build/tdslc conform.py [FILE_OR_DIRECTORY ...] [-k TEXT] [--device cuda]

A file with a line that ends in `# error: WORD` must be refused with a message that points at that
line and contains WORD. Any other file's exported functions are cases: program.py has the directives.
`--device simulated` compiles for CUDA and passes host memory, for a test double of the CUDA driver.
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import compare
import program
import torch
from compiled import Compiled, CompileError, Failure, tdslc

CASES = Path(__file__).resolve().parent / "cases"
EXPECTED_ERROR = re.compile(r"# error: (.+)$")
SECONDS = 600
DEVICES = ["cpu", "cuda", "simulated"]

Case = Callable[[Path], None]


def try_function(function: program.Function, device: str, directory: Path, floor: float = 0.0) -> None:
    try:
        compiled = Compiled(function, directory, device)
    except CompileError:
        if function.may_refuse:
            return
        raise
    for dims in function.runs:
        arguments = function.arguments(dims)
        call = compiled.prepare(dims, arguments)
        status = call.launch() or call.finish()
        if status and function.may_refuse:
            continue
        if bool(status) != function.fails:
            raise Failure(f"status {status} at {dims}")
        if function.fails:
            if not all(b.intact() for b in [*call.inputs.values(), *call.outputs]):
                raise Failure("wrote outside a buffer")
            if not all(torch.equal(b.tensor.cpu(), arguments[name]) for name, b in call.inputs.items()):
                raise Failure("a failed call changed an argument")
            continue
        try:
            compare.check(function, dims, arguments, *call.read(), floor)
        except Failure as failure:
            raise Failure(f"{failure} at {dims}") from None


def try_refusal(path: Path, line: int, word: str, directory: Path) -> None:
    output = directory / "refused.o"
    done = tdslc(path, "-o", output)
    message = re.search(rf"{re.escape(path.name)}:{line}:\d+: error: (.*)", done.stderr)
    if done.returncode != 1 or output.exists():
        raise Failure(f"exit status {done.returncode}, output {'written' if output.exists() else 'absent'}")
    if not message or word.lower() not in message[1].lower():
        raise Failure(f"expected '{word}' at line {line}, got: {done.stderr.strip().partition(chr(10))[0]}")


def cases(paths: list[Path], device: str) -> Iterator[tuple[str, Case]]:
    for path in (file for p in paths for file in (sorted(p.rglob("*.tdsl")) if p.is_dir() else [p])):
        marks = [
            (i, m[1]) for i, text in enumerate(path.read_text().splitlines(), 1) if (m := EXPECTED_ERROR.search(text))
        ]
        if marks:
            yield f"errors.{path.stem}", partial(try_refusal, path, *marks[0])
        else:
            for function in program.load(path):
                yield function.label, partial(try_function, function, device)


def _attempt(case: Case) -> str:
    with tempfile.TemporaryDirectory() as directory:
        try:
            case(Path(directory))
        except Exception as error:
            return str(error) if isinstance(error, Failure) else f"{type(error).__name__}: {error}"
    return ""


def _attempt_in_child(case: Case) -> str:
    """A crash or a hang in compiled code fails one case, not the run."""

    def child(pipe: Connection) -> None:
        pipe.send(_attempt(case))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child, args=(sender,))
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(SECONDS) else f"no answer in {SECONDS} s"
    except EOFError:
        process.join()
        return f"crashed with exit code {process.exitcode}"
    finally:
        process.kill()
        process.join()


def run_case(case: Case, device: str) -> str:
    """Return what went wrong, or an empty string."""
    return _attempt(case) if device == "cuda" else _attempt_in_child(case)  # a CUDA context does not survive fork


def run(selected: list[tuple[str, Case]], device: str) -> int:
    torch.set_num_threads(1)
    failed = 0
    for label, case in selected:
        if problem := run_case(case, device):
            failed += 1
            print(f"FAIL {label}: {problem}", flush=True)
    print(f"{len(selected) - failed} passed, {failed} failed")
    return int(failed > 0 or not selected)


def preload_transforms() -> None:
    """Load what torch.func imports on first use, which would otherwise take seconds in each case's process."""
    torch.set_num_threads(1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.func.hessian(torch.sin)(torch.zeros(()))
        torch.func.grad(torch.sin)(torch.zeros(()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="*", type=Path, default=[CASES])
    parser.add_argument("-k", default="", help="only the cases whose name contains this text")
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    parser.add_argument(
        "--part", nargs=2, type=int, default=[1, 1], metavar=("K", "N"), help="the Kth of every N cases"
    )
    options = parser.parse_args()
    part, part_count = options.part
    selected = [case for case in cases(options.paths, options.device) if options.k in case[0]]
    if any("transform" in label for label, _ in selected):
        preload_transforms()
    return run(selected[part - 1 :: part_count], options.device)


if __name__ == "__main__":
    sys.exit(main())
