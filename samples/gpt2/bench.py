"""Times ./gpt2 beside PyTorch and ONNX Runtime.

Each engine is a process of its own, which compiles and warms up first. They then take turns, so that a drift in the
machine's speed falls on all alike. Times are medians, and memory is the peak resident during the turns.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import text

PROMPT_LENGTH, TOKENS, GENERATION_TURNS = 128, 32, 5
ROWS, LENGTH, RATE, TRAINING_TURNS = 4, 64, 1e-4, 3
# What a token reads of the 124M model: the weights but for the table of positions, and the cache at its mean length.
TOKEN_BYTES = 4 * (124_439_808 - 1024 * 768 + 2 * 12 * 768 * (PROMPT_LENGTH + TOKENS // 2))

GENERATED = r"(\S+) ms for the prompt, (\S+) ms for each"
TRAINED = r"loss (\S+), (\S+) ms"
PEER = [sys.executable, "-B", "-u", "peer.py"]
# Peers allocate as they go: keep freed memory mapped, and in huge pages as ours is, so that neither slows them.
MALLOC = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184:glibc.malloc.hugetlb=1"


class Engine:
    """A process that answers each line of input with output that ends in a line of figures."""

    def __init__(self, stack: ExitStack, command: list[object], pattern: str) -> None:
        self.pattern, self.output = pattern, ""
        self.turns: list[list[float]] = []
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | ({"GLIBC_TUNABLES": MALLOC} if command[0] == sys.executable else {}),
        )
        stack.enter_context(self.process)
        stack.callback(self.process.kill)

    def ask(self, line: str) -> None:
        print(line, end="", file=self.process.stdin, flush=True)

    def answer(self) -> list[float]:
        self.output = ""
        for line in self.process.stdout or ():
            if figures := re.search(self.pattern, line):
                return [float(figure) for figure in figures.groups()]
            self.output += line
        sys.exit(f"{self.process.args!r} failed:\n{self.output}")

    def median(self, figure: int) -> float:
        return median(turn[figure] for turn in self.turns)

    def forget_peak(self) -> None:
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6


def warm_up(engines: list[Engine], line: str) -> None:
    for engine in engines:
        engine.ask(line)
        engine.answer()
        engine.forget_peak()


def take_turn(engines: list[Engine], line: str) -> None:
    for engine in engines:
        time.sleep(0.1)  # for the last one's threads to stop spinning
        engine.ask(line)
        engine.turns.append(engine.answer())


def print_row(title: str, values: list[float], digits: int) -> None:
    cells = [f"{value:,.{digits}f}" for value in values] + [""] * (4 - len(values))
    print(f"| {title} | {' | '.join(cells)} | {min(values[1:]) / values[0]:.2f}x |", flush=True)


def time_training(weights: str, directory: Path, stack: ExitStack) -> None:
    first, *rest = map(text.line_of, text.batches("README.md", 1 + TRAINING_TURNS, ROWS, LENGTH))
    commands: list[list[object]] = [["./gpt2", "train", weights, directory / "unused", 1000, ROWS, RATE]]
    commands += [[*PEER, name, "train", weights, ROWS, RATE] for name in ("eager", "compile")]
    engines = [Engine(stack, command, TRAINED) for command in commands]
    warm_up(engines, first)
    for line in rest:
        take_turn(engines, line)
    losses = [engine.turns[-1][0] for engine in engines]
    if not all(abs(loss - losses[0]) < 1e-3 for loss in losses):
        sys.exit(f"the engines' losses differ: {losses}")
    print_row(f"Training step, {ROWS} x {LENGTH} tokens, ms", [engine.median(1) for engine in engines], 0)
    print_row("Peak memory in training, MB", [engine.peak_megabytes() for engine in engines], 0)


def time_generation(weights: str, directory: Path, stack: ExitStack) -> None:
    line = text.line_of(next(text.batches("README.md", 1, 1, PROMPT_LENGTH - 1)))
    subprocess.run([*PEER, "ort", "export", weights, str(directory / "gpt2.onnx")], check=True)
    commands: list[list[object]] = [["./gpt2", "generate", weights, TOKENS]]
    commands += [[*PEER, name, "generate", weights, TOKENS] for name in ("eager", "compile")]
    commands += [[*PEER, "ort", "generate", directory / "gpt2.onnx", TOKENS]]
    engines, memory = (
        [Engine(stack, command, GENERATED) for command in commands],
        Engine(stack, ["./bandwidth"], "(.*) GB"),
    )
    warm_up(engines, line)
    for _ in range(GENERATION_TURNS):
        take_turn([memory], "\n")
        take_turn(engines, line)
    if len(texts := {engine.output for engine in engines}) != 1:
        sys.exit(f"the engines' tokens differ: {texts}")
    print_row(f"Prompt of {PROMPT_LENGTH} tokens, ms", [engine.median(0) for engine in engines], 0)
    print_row("Each further token, ms", [engine.median(1) for engine in engines], 1)
    print_row("Peak memory in generation, MB", [engine.peak_megabytes() for engine in engines], 0)
    rate, limit = TOKEN_BYTES / engines[0].median(1) / 1e6, memory.median(0)
    print(f"\nGeneration reads {rate:.1f} GB/s, {rate / limit:.0%} of the {limit:.1f} GB/s that a bare loop reads.")


def main() -> None:
    print(f"On {len(os.sched_getaffinity(0))} cores. The peers take some minutes to compile.\n")
    print(
        "| | tdsl | PyTorch eager | `torch.compile` | ONNX Runtime | Best peer / tdsl |\n|---" + "|--:" * 5 + "|",
        flush=True,
    )
    for part in (time_training, time_generation):
        with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
            part(text.model_file("model.safetensors"), Path(directory), stack)


if __name__ == "__main__":
    main()
