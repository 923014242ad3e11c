"""`rwkv7 chat`: a conversation whose whole history is the model's state, so every turn costs the same."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from transformers import PreTrainedTokenizerFast

from ..cache_rwkv7 import Rwkv7Cache
from ..modeling_rwkv7 import Rwkv7ForCausalLM
from .models import open_model, prepare_sampling
from .texts import Printer, open_text

NEXT_TURN = "\n\nUser:"


class Conversation:
    def __init__(
        self, model: Rwkv7ForCausalLM, tokenizer: PreTrainedTokenizerFast, system: str | None, thinking: bool | None
    ) -> None:
        self.model, self.tokenizer, self.thinking = model, tokenizer, thinking
        self.cache = Rwkv7Cache()
        opening = [{"role": "system", "content": system}] if system else []
        opening_text = tokenizer.apply_chat_template([*opening, {"role": "user", "content": ""}], tokenize=False)
        self.unread = self.encode(opening_text.rstrip())  # Between turns, what brings the cache up to "User:".

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def reply(self, message: str, **sampling: Any) -> None:
        """Prints the assistant's turn as it comes."""
        turn = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": message}], tokenize=False, add_generation_prompt=True, thinking=self.thinking
        ).partition("User:")[2]
        print(turn.rpartition("\n\n")[2], end="", flush=True)
        ids = torch.tensor([self.unread + self.encode(turn)], device=self.model.device)
        printer = Printer(self.tokenizer, stop=NEXT_TURN)
        output = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), cache=self.cache, streamer=printer, **sampling
        )

        last = int(output[0, -1])  # The one token that the cache has not read.
        if printer.stopped:
            self.unread = self.encode(":")
        else:
            self.unread = ([] if last == self.tokenizer.eos_token_id else [last]) + self.encode(NEXT_TURN)


def run(args: Namespace) -> None:
    model, tokenizer = open_model(args)
    if tokenizer.chat_template is None:
        raise ValueError(f"{args.model} has no chat template: use `rwkv7 generate`")
    conversation = Conversation(model, tokenizer, args.system, args.thinking)
    sampling = prepare_sampling(args)
    for message in typed_lines() if sys.stdin.isatty() else piped_lines():
        if message.strip():
            conversation.reply(message, **sampling)


def typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  Gives input() editing and history.
    print("Ctrl-D or Ctrl-C leaves.")
    with suppress(EOFError):
        while True:
            print()
            line = input("User: ")
            print()
            yield line
    print()


def piped_lines() -> Iterator[str]:
    with open_text("-") as file:
        yield from file
