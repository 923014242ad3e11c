"""`rwkv7 generate`: one prompt, streamed, or a file of prompts, in batches."""

import json
import sys
from argparse import Namespace
from typing import Any

from tqdm import tqdm
from transformers import BatchEncoding, PreTrainedTokenizerFast

from .models import open_model, prepare_sampling
from .texts import Printer, open_text


def run(args: Namespace) -> None:
    if args.prompts is None:
        stream(read_prompt(args.prompt), args)
    else:
        run_batches(read_prompts(args.prompts), args)


def read_prompt(prompt: str) -> str:
    if prompt != "-":
        return prompt
    if sys.stdin.isatty():
        print("Type a prompt, then Ctrl-D.", file=sys.stderr)
    with open_text("-") as file:
        return file.read().removesuffix("\n")


def read_prompts(name: str) -> list[str]:
    with open_text(name) as file:
        prompts = [line.removesuffix("\n") for line in file if line.strip()]
    if not prompts:
        raise ValueError(f"{name} holds no prompts")
    return prompts


def encode(tokenizer: PreTrainedTokenizerFast, prompts: list[str]) -> BatchEncoding:
    """Each prompt starts a document, as in training."""
    texts = [tokenizer.bos_token + prompt.removeprefix(tokenizer.bos_token) for prompt in prompts]
    options: dict[str, Any] = {"add_special_tokens": False, "return_token_type_ids": False, "verbose": False}
    return tokenizer(texts, padding=True, return_tensors="pt", **options)


def stream(prompt: str, args: Namespace) -> None:
    model, tokenizer = open_model(args)
    print(prompt, end="", flush=True)
    model.generate(
        **encode(tokenizer, [prompt]).to(model.device), streamer=Printer(tokenizer), **prepare_sampling(args)
    )


def run_batches(prompts: list[str], args: Namespace) -> None:
    model, tokenizer = open_model(args)
    sampling = prepare_sampling(args)
    with tqdm(total=len(prompts), unit="prompt", delay=1, leave=False) as progress:
        for start in range(0, len(prompts), args.batch_size):
            batch = prompts[start : start + args.batch_size]
            inputs = encode(tokenizer, batch).to(model.device)
            new_ids = model.generate(**inputs, **sampling)[:, inputs.input_ids.shape[1] :]
            progress.clear()
            for prompt, text in zip(batch, tokenizer.batch_decode(new_ids, skip_special_tokens=True), strict=True):
                print(json.dumps({"prompt": prompt, "completion": text}, ensure_ascii=False), flush=True)
            progress.update(len(batch))
