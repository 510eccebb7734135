"""The command line of the scripts that compare PyTorch's own samples of its operators and modules."""

from __future__ import annotations

import argparse
import random
import warnings
from collections.abc import Callable, Iterable

import conform
import torch

CaseGenerator = Callable[[argparse.Namespace], Iterable[tuple[str, conform.Case]]]


def create_parser(description: str | None, sample_count: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", default="", help="only the operators or modules whose name contains this text")
    parser.add_argument("--samples", type=int, default=sample_count, help="at most this many for each of them")
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples")
    parser.add_argument("--device", choices=conform.DEVICES, default="cpu")
    return parser


def choose_indices(available_count: int, options: argparse.Namespace) -> list[int]:
    return sorted(random.Random(options.seed).sample(range(available_count), min(options.samples, available_count)))


def run_cases(parser: argparse.ArgumentParser, generate_cases: CaseGenerator) -> int:
    """Parses the command line, runs the cases, and returns the exit status."""
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    return conform.run(list(generate_cases(options)), options.device)
