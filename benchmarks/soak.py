"""Makes 10,000 mixed `generate()` calls in one process, and fails unless memory stays flat and outputs stay right.

    python benchmarks/soak.py

A round interleaves 120 different calls, of more shapes than a model keeps graphs for. The first output of each is
checked against the PyTorch path in FP32, and every later one must repeat it bit for bit. Rounds are alike, so memory
must end each one where it ended the second.
"""

import argparse
import gc
import random
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from common import DEVICE, hardware, print_header, print_row
from torch import Tensor
from transformers import PreTrainedTokenizerFast
from transformers.generation import BaseStreamer
from transformers.utils import logging

import rwkv7
from rwkv7 import Rwkv7Cache, Rwkv7ForCausalLM

HOME = Path(rwkv7.__file__).parent
STORY = (
    "Once upon a time there was a poor miller, who had three sons and a cat. One day the eldest went into the forest, "
    'and there he met an old woman.\n"Where are you going?" said she. "To the king," he answered, and walked on. '
)
STOP_STRINGS = [",", " the"]
KINDS = {  # how many of a round's calls, and their settings
    "greedy": (30, {}),
    "sampling": (22, {"do_sample": True, "temperature": 0.8, "top_k": 5, "top_p": 0.9}),
    "penalties": (16, {"presence_penalty": 1.5, "frequency_penalty": 1.0, "penalty_decay": 0.9}),
    "cache": (16, {}),
    "streamer": (12, {}),
    "end ids": (10, {"eos_token_id": [0, 45, 47, 22590]}),  # also "," "." and " the"
    "stop strings": (6, {"stop_strings": STOP_STRINGS}),
    "beams": (4, {"num_beams": 3}),
    "prompt lookup": (4, {"prompt_lookup_num_tokens": 3}),
}
GROUP = 12  # calls that take turns, before the next group does
TOLERANCE = 0.3  # nats; bfloat16 rounds a logit between 16 and 32 to a multiple of 0.125
SLACK_MB = {"Host MB": 32, "Allocated MB": 1, "Reserved MB": 32}


class Collector(BaseStreamer):
    def __init__(self) -> None:
        self.pieces: list[Tensor] = []

    def put(self, value: Tensor) -> None:
        self.pieces.append(value.view(len(value), -1))

    def end(self) -> None:
        self.streamed = torch.cat(self.pieces, dim=1)


@dataclass
class Call:
    kind: str
    ids: Tensor
    mask: Tensor
    new: int
    seed: int
    cache: Rwkv7Cache | None = None
    first_output: Tensor | None = None

    def __str__(self) -> str:
        return f"{self.kind}, {len(self.ids)} x {self.ids.shape[1]} and {self.new} new"

    def run(self, model: Rwkv7ForCausalLM, tokenizer: PreTrainedTokenizerFast) -> Tensor:
        options: dict[str, Any] = dict(KINDS[self.kind][1])
        match self.kind:
            case "sampling":
                torch.manual_seed(self.seed)
            case "cache":
                if self.cache is None:
                    half = slice((self.ids.shape[1] + 1) // 2)
                    self.cache = Rwkv7Cache()
                    model(self.ids[:, half], self.mask[:, half], cache=self.cache, logits_to_keep=1)
                options["cache"] = self.cache.copy()
            case "streamer":
                options["streamer"] = Collector()
            case "stop strings":
                options["tokenizer"] = tokenizer
        output = model.generate(self.ids, attention_mask=self.mask, max_new_tokens=self.new, **options).cpu()
        assert self.kind != "streamer" or torch.equal(options["streamer"].streamed, output), "it streamed other ids"
        return output

    def check(self, output: Tensor, reference: Rwkv7ForCausalLM, tokenizer: PreTrainedTokenizerFast) -> None:
        """Each token must be one that the settings could choose, and each row must end just where they say."""
        settings, width = KINDS[self.kind][1], self.ids.shape[1]
        assert torch.equal(output[:, :width], self.ids.cpu()), "the prompt changed"
        new = output[:, width:]
        mask = torch.cat([self.mask, self.mask.new_ones(new.shape)], dim=1)
        logits = reference(output[:, :-1].to(DEVICE), mask[:, :-1], logits_to_keep=new.shape[1]).logits
        if self.kind == "penalties":
            counts = torch.zeros_like(logits[:, 0])
            for scores, tokens in zip(logits.unbind(1), new.to(DEVICE).split(1, dim=1), strict=True):
                scores -= (counts > 0) * settings["presence_penalty"] + counts * settings["frequency_penalty"]
                counts.mul_(settings["penalty_decay"]).scatter_add_(1, tokens, torch.ones_like(tokens).float())
        choices = settings.get("top_k") or (2 * settings["num_beams"] if self.kind == "beams" else 1)
        regret = logits.topk(choices).values[..., -1] - logits.gather(2, new.to(DEVICE)[..., None])[..., 0]

        def has_ended(tokens: list[int]) -> bool:
            stopped = any(string in tokenizer.decode(tokens) for string in settings.get("stop_strings", ()))
            return stopped or tokens[-1] in settings.get("eos_token_id", [0])

        lengths = [next((n for n in range(1, len(row) + 1) if has_ended(row[:n])), self.new) for row in new.tolist()]
        assert new.shape[1] == max(lengths), f"it made {new.shape[1]} tokens, not {max(lengths)}"
        live = torch.arange(new.shape[1]) < torch.tensor(lengths)[:, None]
        assert not new[~live].any(), "a row ran on after its end"
        assert (worst := regret.cpu()[live].max()) < TOLERANCE, f"a token is {worst:.2f} nats below the choices"


def draw_call(kind: str, story: Tensor, draw: random.Random) -> Call:
    rows = {"prompt lookup": [1], "beams": [1, 2], "end ids": [3, 37]}.get(kind, [1, 1, 1, 2, 3, 7, 13])
    batch = draw.choice(rows)
    width = draw.choice([1, 5, 11, 23] + [70, 150, 700] * (batch <= 3)) + 60 * (kind == "prompt lookup")
    ids = story[(torch.arange(width) + torch.tensor(draw.choices(range(len(story)), k=batch))[:, None]) % len(story)]
    mask = torch.ones_like(ids)
    for row in mask[1:]:
        pads = draw.randrange(width // 2 + 1)
        start = draw.choice([0, width - pads, (width - pads) // 2])
        row[start : start + pads] = 0
    new = draw.choice([1, 2, 3, 4, 5, 7, 9, 20] if kind != "beams" else [3, 6])
    return Call(kind, (ids * mask).to(DEVICE), mask.to(DEVICE), new, draw.randrange(2**32))


def draw_round(story: Tensor, length: int) -> list[Call]:
    draw = random.Random(0)
    calls = [draw_call(kind, story, draw) for kind, (count, _) in KINDS.items() for _ in range(count)]
    draw.shuffle(calls)
    groups = [calls[start : start + GROUP] for start in range(0, len(calls), GROUP)]
    turns = -(-length // len(calls))
    return [call for group in groups for call in draw.sample(group * turns, GROUP * turns)][:length]


def memory() -> dict[str, float]:
    gc.collect()
    sizes = psutil.Process().memory_info().rss, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    return {name: size / 1e6 for name, size in zip(SLACK_MB, sizes, strict=True)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=10, choices=range(3, 101), metavar="N")
    parser.add_argument("--dtype", default="bfloat16" if DEVICE == "cuda" else "float32")
    parser.add_argument("--backend", default="auto")
    args = parser.parse_args()

    logging.set_verbosity_error()  # It warns of padding on the right, which this model allows.
    logging.disable_progress_bar()
    model, tokenizer = rwkv7.load(HOME, dtype=args.dtype, device_map=DEVICE, backend=args.backend)
    reference, _ = rwkv7.load(HOME, dtype="float32", device_map=DEVICE, backend="torch")
    calls = draw_round(torch.tensor(tokenizer.encode(STORY)), args.calls // args.rounds)
    gc.freeze()  # Otherwise each collection walks through everything that was imported.
    faults: Counter[str] = Counter()
    sizes = []
    print(f"{hardware()}, {args.dtype}. A round: {dict(Counter(call.kind for call in calls))}")
    print_header("Calls", "Seconds", "Wrong", *SLACK_MB)
    for done in range(1, args.rounds + 1):
        start = time.perf_counter()
        for call in calls:
            try:
                output = call.run(model, tokenizer)
                if call.first_output is None:
                    call.first_output = output
                    call.check(output, reference, tokenizer)
                assert torch.equal(output, call.first_output), "it differs from its first output"
            except Exception as error:
                if not faults:
                    traceback.print_exc()
                faults[f"{call}: {error!r}"] += 1
        sizes.append(memory())
        print_row(done * len(calls), time.perf_counter() - start, faults.total(), *map(round, sizes[-1].values()))

    for name, slack in SLACK_MB.items():
        if (growth := max(size[name] for size in sizes[2:]) - sizes[1][name]) > slack:
            faults[f"{name} grew by {growth:.1f}"] += 1
    if faults:
        raise SystemExit("\n".join(f"{count} x {fault}" for fault, count in faults.most_common(20)))
    print("Memory stayed flat, and every output was right.")


if __name__ == "__main__":
    main()
