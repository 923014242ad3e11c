"""Text in from files and standard input, and results out as they come."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TextIO

from tokenizers.decoders import DecodeStream
from torch import Tensor
from transformers import PreTrainedTokenizerFast
from transformers.generation import BaseStreamer


@contextmanager
def open_text(name: str) -> Iterator[TextIO]:
    """A UTF-8 file, or standard input for "-". A byte-order mark is dropped and every line ends in LF."""
    try:
        with open(sys.stdin.fileno() if name == "-" else name, encoding="utf-8-sig", closefd=name != "-") as file:
            yield file
    except UnicodeDecodeError as error:
        raise ValueError(f"{'standard input' if name == '-' else name} is not UTF-8: save it as UTF-8") from error


def print_table(rows: Mapping[str, object]) -> None:
    for name, value in rows.items():
        print(f"{name:<15}{value}")


class Printer(BaseStreamer):
    """Prints one row's new text a character at a time, up to `stop`, which is held back while it may be coming."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, stop: str = "") -> None:
        self.tokenizer, self.stop = tokenizer.backend_tokenizer, stop
        self.stream = DecodeStream(skip_special_tokens=True)
        self.held = ""
        self.in_prompt, self.stopped = True, False

    def put(self, value: Tensor) -> None:
        if self.in_prompt:
            self.in_prompt = False
            return
        text = self.held + (self.stream.step(self.tokenizer, value.flatten().tolist()) or "")
        if self.stop and self.stop in text:
            text, self.stopped = text[: text.index(self.stop)], True
        starts = (self.stop[:length] for length in reversed(range(len(self.stop))))
        self.held = next(filter(text.endswith, starts), "")
        print(text.removesuffix(self.held), end="", flush=True)

    def end(self) -> None:
        print(self.held, flush=True)
