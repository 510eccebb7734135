"""Times calls of tiny functions, which is nearly all the package's own overhead."""

import tempfile
import timeit
from functools import partial
from pathlib import Path

import tdsl
import torch

SOURCE = """
def softmax(x: f32[B, N]):
    return x.softmax(1)

def add(x: f32[B, N], y: f32[B, N]):
    return x + y

def accumulate(x: f32[B, N], y: f32[B, N], a: float):
    y += a * x
"""
CALLS = 20_000


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "tiny.tdsl").write_text(SOURCE)
        tiny = tdsl.load(Path(directory, "tiny.tdsl"))
    tensors = torch.zeros(2, 8), torch.zeros(2, 8)
    for library, (x, y) in ("NumPy", [tensor.numpy() for tensor in tensors]), ("PyTorch", tensors):
        for call in partial(tiny.softmax, x), partial(tiny.add, x, y), partial(tiny.accumulate, x, y, 0.5):
            seconds = min(timeit.repeat(call, number=CALLS, repeat=7)) / CALLS
            print(f"{library:8}{call.func.__name__:12}{seconds * 1e6:.2f} µs")


if __name__ == "__main__":
    main()
