"""Converts between text and token numbers. MODEL in the environment is a name on Hugging Face, or a directory."""

import argparse
import os
import random
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = os.environ.get("MODEL", "openai-community/gpt2")


def model_file(name: str) -> str:
    if not Path(MODEL).is_dir():
        return hf_hub_download(MODEL, name)
    if not Path(MODEL, name).is_file():
        sys.exit(f"{MODEL} has no {name}")
    return str(Path(MODEL, name))


@cache
def tokenizer() -> Tokenizer:
    return Tokenizer.from_file(model_file("tokenizer.json"))


def encode(text: str) -> list[int]:
    return tokenizer().encode(text).ids


def line_of(tokens: list[int]) -> str:
    return " ".join(map(str, tokens)) + "\n"


def batches(path: str, steps: int, rows: int, length: int) -> Iterator[list[int]]:
    """Windows at random places in a text. Each has one token more than `length`, the target of its last."""
    tokens, places = encode(Path(path).read_text(encoding="utf-8")), random.Random(0)
    if len(tokens) <= length:
        sys.exit(f"{path} has {len(tokens)} tokens, too few for rows of {length}")
    for _ in range(steps):
        starts = [places.randrange(len(tokens) - length) for _ in range(rows)]
        yield [token for start in starts for token in tokens[start : start + length + 1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("weights", help="print the path of the weights, after any download")
    commands.add_parser("encode", help="print a prompt's tokens").add_argument("prompt")
    commands.add_parser("decode", help="print a prompt and the tokens on standard input").add_argument("prompt")
    of_batches = commands.add_parser("batches", help="print a batch for each step")
    of_batches.add_argument("path")
    for name in ("steps", "rows", "length"):
        of_batches.add_argument(name, type=int)

    given = parser.parse_args()
    if given.command == "weights":
        print(model_file("model.safetensors"))
    elif given.command == "encode":
        sys.stdout.write(line_of(encode(given.prompt)))
    elif given.command == "decode":
        for line in sys.stdin:
            print(given.prompt + tokenizer().decode([int(word) for word in line.split()]))
    else:
        sys.stdout.writelines(map(line_of, batches(given.path, given.steps, given.rows, given.length)))


if __name__ == "__main__":
    main()
