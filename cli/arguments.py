"""Every subcommand's arguments. Nothing heavy is imported here, so help and usage errors are instant."""

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, _ActionsContainer
from collections.abc import Callable
from pathlib import Path

BUNDLED_MODEL = str(Path(__file__).parent.parent)
DTYPES = ("bfloat16", "float16", "float32")
SOURCE = "a checkpoint file, a model folder, a Hub repository, or owner/repo/file on the Hub"


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="rwkv7", description="Run and convert RWKV-7 language models.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    generate = command("generate", "continue a prompt, or each line of a file")
    prompt = generate.add_mutually_exclusive_group()
    prompt.add_argument("prompt", nargs="?", default="-", help="the text to continue (default: standard input)")
    prompt.add_argument(
        "--prompts", metavar="FILE", help="one prompt a line, or - for standard input; prints JSON lines"
    )
    generate.add_argument(
        "--batch-size", type=number(int, 1), default=32, metavar="N", help="for --prompts (default: 32)"
    )
    add_model(generate)
    add_sampling(generate, max_new_tokens=256, top_p=0.7, penalty=0.0)

    chat = command("chat", "talk to a model in the terminal")
    chat.add_argument("--system", metavar="TEXT", help="a system message to open the conversation")
    chat.add_argument("--thinking", action="store_true", default=None, help="make the model think before each reply")
    add_model(chat)
    add_sampling(chat, max_new_tokens=1024, top_p=0.3, penalty=0.5)

    score = command("score", "measure loss, perplexity and bits per byte on a text")
    score.add_argument("file", metavar="FILE", help="UTF-8 text of any length, or - for standard input")
    score.add_argument("--token-by-token", action="store_true", help="use the decoding path instead of prefill")
    add_model(score)

    serve = command("serve", "serve a model named rwkv7 on an OpenAI-compatible endpoint")
    serve.add_argument("--host", default="127.0.0.1", help="default: %(default)s; there is no authentication")
    serve.add_argument("--port", type=number(int, 0, 65535), default=8000, help="default: %(default)s")
    add_model(serve)
    add_sampling(serve, max_new_tokens=None, top_p=0.3, penalty=0.5)

    convert = command("convert", "write a checkpoint as a self-contained model folder or a .pth file")
    convert.add_argument("source", metavar="SOURCE", help=SOURCE)
    convert.add_argument("destination", metavar="DEST", help="a new folder, or a file name that ends in .pth")
    convert.add_argument("--dtype", choices=DTYPES, help="cast the weights (default: keep every bit)")
    convert.add_argument("--overwrite", action="store_true", help="replace the file, or the model in the folder")
    add_source_options(convert)

    add_device(command("doctor", "show the versions, the device, and the paths that prefill and decoding take"))
    return parser


def add_model(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", default=BUNDLED_MODEL, metavar="SOURCE", help=f"{SOURCE} (default: the small demo)")
    group.add_argument("--dtype", choices=DTYPES, help="default: the best for the device and the checkpoint")
    group.add_argument(
        "--quantize", choices=("int8", "fp8", "nf4"), help="shrink the weights with torchao, or bitsandbytes for nf4"
    )
    add_device(group)
    add_source_options(group)


def add_device(parser: _ActionsContainer) -> None:
    parser.add_argument("--device", type=device, help="cpu, cuda, cuda:N or mps (default: a GPU if there is one)")


def add_source_options(parser: _ActionsContainer) -> None:
    parser.add_argument("--state", metavar="SOURCE", help="an RWKV-PEFT tuned state for the model to start from")
    parser.add_argument("--tokenizer", metavar="SOURCE", help="a tokenizer.json, or a folder or repository with one")
    parser.add_argument("--revision", help="a branch, tag or commit of the model's Hub repository")


def add_sampling(parser: ArgumentParser, max_new_tokens: int | None, top_p: float, penalty: float) -> None:
    group = parser.add_argument_group("sampling")
    for flag, kind, default, meaning in (
        ("--max-new-tokens", number(int, 1), max_new_tokens, "the most tokens to generate"),
        ("--temperature", number(float, 0), 1.0, "0 always takes the likeliest token"),
        ("--top-p", number(float, 0, 1), top_p, "sample from the likeliest tokens that add up to this"),
        ("--top-k", number(int, 0), 0, "sample from this many tokens; 0 is no limit"),
        ("--presence-penalty", number(float), penalty, "taken from the logit of each token already generated"),
        ("--frequency-penalty", number(float), penalty, "taken again for each time that it was"),
        ("--penalty-decay", number(float, 0, 1), 0.996, "multiplies those counts at each step"),
    ):
        if default is not None:
            group.add_argument(flag, type=kind, default=default, metavar="N", help=f"{meaning} (default: {default})")
    group.add_argument("--seed", type=number(int, 0, 2**63 - 1), metavar="N", help="makes the output repeatable")


def number(kind: type, low: float = -math.inf, high: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not (math.isfinite(value := kind(text)) and low <= value <= high):
            raise ArgumentTypeError(f"{text} is not between {low} and {high}")
        return value

    parse.__name__ = kind.__name__  # argparse names it in "invalid int value".
    return parse


def device(text: str) -> str:
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", text):
        raise ArgumentTypeError(f"{text} is not cpu, cuda, cuda:N or mps")
    return text
