"""Runs model.py in PyTorch or ONNX Runtime, and reads and prints as ./gpt2 does.

peer.py eager|compile|ort generate WEIGHTS COUNT   for ort, WEIGHTS is the file that export wrote
peer.py eager|compile train WEIGHTS BATCH RATE
peer.py ort export WEIGHTS FILE.onnx
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy

Next = Callable[[list[int], int], int]  # from tokens and the position of the first, to the most probable next token


def ort_generator(path: str) -> Next:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(path, options)
    names = [given.name for given in session.get_inputs()]
    _, heads, _, width = session.get_inputs()[1].shape
    past: list[Any] = []

    def next_token(tokens: list[int], position: int) -> int:
        if position == 0:
            past[:] = [numpy.zeros((1, heads, 0, width), numpy.float32)] * (len(names) - 1)
        logits, *past[:] = session.run(None, dict(zip(names, [numpy.array([tokens]), *past])))
        return int(logits.argmax())

    return next_token


def generate(next_token: Next, count: int) -> None:
    for line in sys.stdin:
        prompt = [int(word) for word in line.split()]
        start = time.perf_counter()
        tokens = [next_token(prompt, 0)]
        prompted = time.perf_counter()
        for position in range(len(prompt), len(prompt) + count - 1):
            tokens.append(next_token(tokens[-1:], position))
        each = (time.perf_counter() - prompted) / (count - 1)
        print(*tokens)
        print(f"{1e3 * (prompted - start):.1f} ms for the prompt, {1e3 * each:.2f} ms for each further token")


def train(step: Callable[[list[int]], float]) -> None:
    for line in sys.stdin:
        tokens = [int(word) for word in line.split()]
        start = time.perf_counter()
        loss = step(tokens)
        print(f"loss {loss:.5f}, {1e3 * (time.perf_counter() - start):.1f} ms")


def main(engine: str, command: str, weights: str, *rest: str) -> None:
    if (engine, command) == ("ort", "generate"):  # without PyTorch, whose memory would count against it
        return generate(ort_generator(weights), int(rest[0]))
    import in_pytorch

    model = in_pytorch.load_model(weights)
    if command == "export":
        in_pytorch.export(model, rest[0])
    elif command == "train":
        train(in_pytorch.trainer(model, int(rest[0]), float(rest[1]), is_compiled=engine == "compile"))
    else:
        generator = in_pytorch.compiled_generator if engine == "compile" else in_pytorch.eager_generator
        generate(generator(model), int(rest[0]))


if __name__ == "__main__":
    main(*sys.argv[1:])
