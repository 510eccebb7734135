"""Runs tdslc, and records its inputs so that a later compilation, such as a backward pass, sees the same program."""

import dataclasses
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from tdsl._errors import CompileError

SOURCE_SUFFIXES = (".tdsl", ".py")
Snapshot = bytes | tuple[int, int] | None  # a source's text, another file's size and time, or None if it is unreadable


def _run_compiler(source: Path, arguments: Sequence[str | Path], directory: Path | None = None) -> None:
    name = os.environ.get("TDSLC", "tdslc")
    compiler = shutil.which(name)
    if not compiler:
        raise CompileError(f"cannot find the compiler '{name}': put tdslc on the PATH, or set TDSLC to it")
    command = [os.path.abspath(compiler), *arguments, "--", source]
    done = subprocess.run(command, cwd=directory, stderr=subprocess.PIPE, text=True, errors="replace")
    if done.returncode:
        raise CompileError(done.stderr.rstrip() or f"{name} ended with status {done.returncode}")
    sys.stderr.write(done.stderr)


def _take_snapshot(path: Path) -> Snapshot:
    try:
        if path.suffix in SOURCE_SUFFIXES:
            return path.read_bytes()
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _compile_and_list_inputs(source: Path, options: Sequence[str], output: Path, directory: Path | None) -> list[Path]:
    """Returns the absolute paths of the source, its imports and the bound files."""
    depfile = output.with_suffix(".d")
    _run_compiler(source, ["-o", output, "-MF", depfile, *options], directory)
    rules = os.fsdecode(depfile.read_bytes()).split("\n")[1:-1]  # an empty one for each input but the source
    names = [re.sub(r"\\(.)|\$(\$)|\$\(if ,,(.)\)", r"\1\2\3", rule.removesuffix(":")) for rule in rules]
    paths = [(directory or Path.cwd()) / name for name in (str(source), *names)]
    return [path for path in paths if path.name != "libtdsl.a"]


@dataclasses.dataclass(frozen=True)
class CompileCommand:
    """The command that compiled a library, and its input files as they were then."""

    source: Path
    options: tuple[str, ...]
    working_directory: Path
    snapshots: dict[Path, Snapshot]  # by absolute path

    @classmethod
    def compile(cls, source: Path, options: Sequence[str], output: Path) -> "CompileCommand":
        paths = _compile_and_list_inputs(source, options, output, None)
        return cls(source, tuple(options), Path.cwd(), {path: _take_snapshot(path) for path in paths})

    def _check_unchanged(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path not in self.snapshots or _take_snapshot(path) != self.snapshots[path]:
                raise CompileError(f"{path} has changed since {self.source} was loaded")

    def recompile(self, extra_options: Sequence[str], output: Path) -> None:
        """Compiles the same program with more options. If a source has changed, this compiles its snapshot."""
        options = [*self.options, *extra_options]
        directory = self.working_directory if self.working_directory.is_dir() else None
        if directory and all(_take_snapshot(path) == snapshot for path, snapshot in self.snapshots.items()):
            return self._check_unchanged(_compile_and_list_inputs(self.source, options, output, directory))
        source_directory = (self.working_directory / self.source).parent
        texts = {
            path: snapshot
            for path, snapshot in self.snapshots.items()
            if isinstance(snapshot, bytes) and path.is_relative_to(source_directory)
            if ".." not in path.relative_to(source_directory).parts
        }
        self._check_unchanged(path for path in self.snapshots if path not in texts)
        with tempfile.TemporaryDirectory(prefix="tdsl-") as copy_directory:
            for path, text in texts.items():
                copy = Path(copy_directory, path.relative_to(source_directory))
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(text)
            paths = _compile_and_list_inputs(Path(copy_directory, self.source.name), options, output, directory)
            # An import that -I finds is read from its original directory.
            self._check_unchanged(path for path in paths if not path.is_relative_to(copy_directory))
