"""Compares ./gpt2 with the transformers library: logits, greedy tokens, training losses and the checkpoint."""

import copy
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
import text
import torch
from transformers import GPT2LMHeadModel

PROMPT = "The compiler reads the whole training step at once, and the first thing that it notices is"
TOKENS, STEPS, ROWS, LENGTH, RATE = 50, 10, 4, 64, 1e-4
TOLERANCE = 1e-3


def gpt2(command: str, arguments: list[object], lines: list[list[int]]) -> str:
    words = ["./gpt2", command, text.model_file("model.safetensors"), *map(str, arguments)]
    given = "".join(map(text.line_of, lines))
    return subprocess.run(words, input=given, stdout=subprocess.PIPE, text=True, check=True).stdout


def error(a: torch.Tensor, b: torch.Tensor) -> float:
    return (a - b).abs().max().item()


def report(what: str, value: float, limit: float) -> bool:
    print(f"{'ok  ' if value <= limit else 'FAIL'} {what}: {value:.2g}, of at most {limit:g}", flush=True)
    return value <= limit


def check_generation(model: GPT2LMHeadModel, directory: Path) -> list[bool]:
    prompt = text.encode(PROMPT)
    tokens = [int(word) for word in gpt2("generate", [TOKENS, directory / "logits.npy"], [prompt]).split()]
    options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=TOKENS, **options)
    ours, theirs = torch.from_numpy(numpy.load(directory / "logits.npy")), torch.cat(expected.logits)
    differing = sum(a != b for a, b in zip(tokens, expected.sequences[0, len(prompt) :].tolist(), strict=True))

    # Where GPT-2 copies from its prompt, f32 can't hold the logits to the tolerance, in transformers either. Mostly
    # they shift together, which changes no probability. So later steps are compared without the shift, and with f64.
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(expected.sequences[:, :-1]).logits[0, -TOKENS:]
    print(f"     logits of {TOKENS} steps: {error(ours, theirs):.2g} from transformers'")
    print(f"     from its logits in f64: ours {error(ours, exact):.2g}, its own {error(theirs, exact):.2g}")
    unshifted = error(ours.log_softmax(1), exact.log_softmax(1))
    return [
        report("error in the logits after the prompt", error(ours[0], theirs[0]), TOLERANCE),
        report(f"error in the log-probabilities of {TOKENS} steps, from f64", unshifted, TOLERANCE),
        report(f"greedy tokens that differ, in {TOKENS}", differing, 0),
    ]


def loss_of(model: GPT2LMHeadModel, batch: list[int]) -> torch.Tensor:
    rows = torch.tensor(batch).view(ROWS, -1)
    # In f32, PyTorch's sum over the vocabulary drops the smallest terms, which lowers the loss in the fourth decimal.
    return torch.nn.functional.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1).double(), rows[:, 1:].flatten())


def check_training(model: GPT2LMHeadModel, directory: Path) -> list[bool]:
    *batches, unseen = text.batches("README.md", STEPS + 1, ROWS, LENGTH)
    progress = gpt2("train", [directory / "model.safetensors", STEPS, ROWS, RATE], batches)
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    errors = []
    for batch, printed in zip(batches, re.findall(r"loss (\S+),", progress), strict=True):
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"     loss {printed}, and {loss.item():.5f} in transformers", flush=True)
        errors.append(abs(float(printed) - loss.item()))

    expected = loss_of(model, unseen).item()
    model.config.save_pretrained(directory)
    model = GPT2LMHeadModel.from_pretrained(directory).eval()
    return [
        report(f"error in the loss of {STEPS} steps", numpy.max(errors), TOLERANCE),
        report("error in the checkpoint's loss", abs(loss_of(model, unseen).item() - expected), TOLERANCE),
    ]


def main() -> None:
    model = GPT2LMHeadModel.from_pretrained(text.MODEL).eval()  # no dropout
    with tempfile.TemporaryDirectory() as directory:
        passed = check_generation(model, Path(directory)) + check_training(model, Path(directory))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
