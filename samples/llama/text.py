"""Converts between text and token numbers. MODEL in the environment is a name on Hugging Face, or a directory."""

import argparse
import os
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
END_OF_TURN = "<|im_end|>"
CHAT_TEMPLATE = "<|im_start|>user\n{}" + END_OF_TURN + "\n<|im_start|>assistant\n"


def get_model_file(name: str) -> str:
    if not Path(MODEL).is_dir():
        return hf_hub_download(MODEL, name)
    if not Path(MODEL, name).is_file():
        sys.exit(f"{MODEL} has no {name}")
    return str(Path(MODEL, name).resolve())


def load_tokenizer() -> Tokenizer:
    return Tokenizer.from_file(get_model_file("tokenizer.json"))


def print_decoded_tokens() -> None:
    tokenizer, stream = load_tokenizer(), DecodeStream(skip_special_tokens=True)
    for line in sys.stdin:
        print(stream.step(tokenizer, int(line)) or "", end="", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("weights", help="print the path of the weights, after any download")
    commands.add_parser("end-token", help="print the token that ends an answer")
    commands.add_parser("encode", help="print the tokens of a chat message").add_argument("prompt")
    commands.add_parser("decode", help="print the text of the tokens on standard input, which are one per line")

    arguments = parser.parse_args()
    if arguments.command == "weights":
        print(get_model_file("model.safetensors"))
    elif arguments.command == "end-token":
        print(load_tokenizer().token_to_id(END_OF_TURN))
    elif arguments.command == "encode":
        print(*load_tokenizer().encode(CHAT_TEMPLATE.format(arguments.prompt)).ids)
    else:
        print_decoded_tokens()


if __name__ == "__main__":
    main()
