"""Compares each format with the transformers library in f32: logits, greedy tokens and perplexity.

usage: check.py TDSLC WEIGHTS
"""

import copy
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy
import text
import torch
import torch.nn.functional as F
from transformers import LlamaForCausalLM

TDSLC, WEIGHTS = sys.argv[1:]
PROMPT_LENGTH, GENERATED_COUNT = 64, 30
WINDOW_COUNT, WINDOW_LENGTH = 8, 512  # of the text whose perplexity is measured. Each window starts with no context
LOGIT_TOLERANCE, PERPLEXITY_TOLERANCE = 1e-3, 0.01


def read_tokens(path: str) -> list[int]:
    paragraphs = Path(path).read_text(encoding="utf-8").split("\n\n")
    return text.load_tokenizer().encode("".join(" ".join(paragraph.split()) + "\n\n" for paragraph in paragraphs)).ids


def run_host(weight_format: str, arguments: list[object], tokens: list[int], thread_count: int | None = None) -> str:
    command = [f"./llama-{weight_format}", *map(str, arguments)]
    environment = os.environ | ({"TDSL_NUM_THREADS": str(thread_count)} if thread_count else {})
    line = " ".join(map(str, tokens))
    return subprocess.run(command, input=line, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def compute_logits(
    weight_format: str, tokens: list[int], prompt_length: int, thread_count: int | None = None
) -> torch.Tensor:
    """The logits after the prompt, which is processed at once, and after each further token."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "logits.npy")
        run_host(weight_format, ["score", prompt_length, path], tokens, thread_count)
        return torch.from_numpy(numpy.load(path))


def compute_expected_logits(model: LlamaForCausalLM, tokens: list[int]) -> torch.Tensor:
    return model(torch.tensor([tokens])).logits[0, PROMPT_LENGTH - 1 :]


def compute_losses(windows: torch.Tensor, predict: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """The negative log-likelihood of each token after the first of its window. `predict` maps tokens to logits."""
    return torch.stack([F.cross_entropy(predict(window[:-1]), window[1:], reduction="none") for window in windows])


def compute_expected_losses(model: LlamaForCausalLM, windows: torch.Tensor) -> torch.Tensor:
    return compute_losses(windows, lambda tokens: model(tokens[None]).logits[0])


def compute_decoding_losses(weight_format: str, windows: torch.Tensor) -> torch.Tensor:
    return compute_losses(windows, lambda tokens: compute_logits(weight_format, tokens.tolist(), 1))


def compute_prompt_losses(weight_format: str, windows: torch.Tensor) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "windows.npy"), Path(directory, "losses.npy")
        numpy.save(input_path, windows.numpy())
        command = [
            TDSLC,
            "run",
            "score.tdsl",
            "--entry",
            "compute_losses",
            "--bind",
            WEIGHTS,
            "--quantize",
            weight_format,
        ]
        subprocess.run([*command, f"windows={input_path}", "-o", str(output_path)], check=True)
        return torch.from_numpy(numpy.load(output_path))


def quantize_weights(model: LlamaForCausalLM, weight_format: str) -> LlamaForCausalLM:
    """Returns a copy of `model` whose matrices the gguf package has rounded. Its arithmetic is still f32."""
    model, block_type = copy.deepcopy(model), gguf.GGMLQuantizationType[weight_format.upper()]
    for weight in model.parameters():
        if weight.ndim == 2:
            blocks = gguf.quantize(weight.numpy(force=True), block_type)
            weight.copy_(torch.from_numpy(gguf.dequantize(blocks, block_type)))
    return model


def compute_perplexity(losses: torch.Tensor) -> float:
    return losses.double().mean().exp().item()


def compare_perplexities(losses: torch.Tensor, expected: torch.Tensor) -> tuple[float, str]:
    """Returns the relative change in perplexity, and a description with its standard error."""
    perplexity, expected_perplexity = compute_perplexity(losses), compute_perplexity(expected)
    change = perplexity / expected_perplexity - 1
    standard_error = (1 + change) * (losses - expected).std().item() / math.sqrt(losses.numel())
    return change, f"perplexity {perplexity:.3f} is {expected_perplexity:.3f} {change:+.2%} ± {standard_error:.2%}"


def report_error(description: str, error: float, tolerance: float) -> bool:
    print(
        f"{'ok  ' if error <= tolerance else 'FAIL'} {description}: {error:.2g}, of at most {tolerance:g}", flush=True
    )
    return error <= tolerance


def check_bf16(model: LlamaForCausalLM, tokens: list[int]) -> list[bool]:
    logit_error = (
        (compute_logits("bf16", tokens, PROMPT_LENGTH) - compute_expected_logits(model, tokens)).abs().max().item()
    )
    prompt = tokens[:PROMPT_LENGTH]
    generated = [int(word) for word in run_host("bf16", ["generate", GENERATED_COUNT, 0], prompt).split()]
    greedy = compute_expected_logits(model, prompt + generated[:-1]).argmax(1)
    return [
        report_error("bf16: error in the logits", logit_error, LOGIT_TOLERANCE),
        report_error("bf16: greedy tokens that differ", (greedy != torch.tensor(generated)).sum().item(), 0),
    ]


def check_thread_independence(weight_format: str, tokens: list[int]) -> bool:
    parallel, serial = (compute_logits(weight_format, tokens, PROMPT_LENGTH, count) for count in (None, 1))
    return report_error(f"{weight_format}: logits that differ on one thread", (parallel != serial).sum().item(), 0)


def check_perplexities(weight_format: str, expected: torch.Tensor, windows: torch.Tensor) -> list[bool]:
    """A prompt and a decoding step round their activations differently, so each path scores the whole text."""
    passed = []
    for path, compute in (("prompt", compute_prompt_losses), ("decoding", compute_decoding_losses)):
        change, description = compare_perplexities(compute(weight_format, windows), expected)
        passed.append(report_error(f"{weight_format} {path}: {description}", abs(change), PERPLEXITY_TOLERANCE))
    return passed


@torch.no_grad()
def main() -> None:
    model = LlamaForCausalLM.from_pretrained(text.MODEL, dtype=torch.float32).eval()
    passage = read_tokens("passage.txt")
    tokens = (passage + read_tokens("alice.txt"))[: WINDOW_COUNT * WINDOW_LENGTH]
    windows = torch.tensor(tokens).view(WINDOW_COUNT, WINDOW_LENGTH)
    passed = check_bf16(model, passage)
    unquantized = compute_expected_losses(model, windows)
    for weight_format in ("q8_0", "q4_0"):
        quantized = compute_expected_losses(quantize_weights(model, weight_format), windows)
        _, description = compare_perplexities(quantized, unquantized)
        print(f"     {weight_format} weights alone, in transformers: {description}", flush=True)
        passed += check_perplexities(weight_format, unquantized if weight_format == "q8_0" else quantized, windows)
        passed.append(check_thread_independence(weight_format, passage[: PROMPT_LENGTH + 8]))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
