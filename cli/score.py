"""`rwkv7 score`: how well a model predicts a text, read as one document in memory that does not grow with it."""

import math
import os
from argparse import Namespace
from collections.abc import Iterator
from typing import TextIO

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedTokenizerFast

from ..cache_rwkv7 import Rwkv7Cache
from ..linear_rwkv7 import linear
from ..modeling_rwkv7 import Rwkv7ForCausalLM
from .models import open_model
from .texts import open_text, print_table

BLOCK_CHARACTERS = 65536
LONGEST_TOKEN = 128  # bytes
PREFILL_TOKENS = 512
HEAD_ROWS = 96  # On a CPU, larger logits come fresh from the system each time, and fault page by page.
BINS_A_NAT, BINS = 1000, 100_000


class Losses:
    """A running total, and a histogram for the percentiles."""

    def __init__(self) -> None:
        self.total, self.tokens = 0.0, 0
        self.counts = torch.zeros(BINS, dtype=torch.int64)

    def add(self, losses: Tensor) -> None:
        if not losses.isfinite().all():
            raise ValueError("the model's output is not finite: check its weights, or try --dtype float32")
        self.total += losses.double().sum().item()
        self.tokens += len(losses)
        bins = (losses * BINS_A_NAT).round().long().clamp(max=BINS - 1)
        self.counts.index_add_(0, bins, torch.ones_like(bins))

    def percentile(self, percent: int) -> float:
        return int(torch.searchsorted(self.counts.cumsum(0), math.ceil(self.tokens * percent / 100))) / BINS_A_NAT


def read_blocks(file: TextIO, tokenizer: PreTrainedTokenizerFast) -> Iterator[tuple[list[int], int]]:
    """The ids that the whole text would have, a block at a time, with the number of bytes read for each."""
    ids: list[int] = []
    while block := file.read(BLOCK_CHARACTERS):
        ids = tokenizer.encode(tokenizer.decode(ids) + block, add_special_tokens=False, split_special_tokens=True)
        # What follows can change the last tokens, so they are encoded again, from the start of a character.
        cut = max(len(ids) - LONGEST_TOKEN, 0)
        while cut and tokenizer.decode(ids[cut : cut + 4]).startswith("\ufffd"):
            cut -= 1
        yield ids[:cut], len(block.encode())
        ids = ids[cut:]
    yield ids, 0


def piece_losses(model: Rwkv7ForCausalLM, piece: Tensor, cache: Rwkv7Cache) -> Tensor:
    """The loss of each token after the first."""
    hidden = model.rwkv7(piece[None, :-1], cache=cache).last_hidden_state
    rows = len(piece) if piece.is_cuda else HEAD_ROWS
    logits = (linear(model.head, part, model.config.backend)[0].float() for part in hidden.split(rows, dim=1))
    parts = zip(logits, piece[1:].split(rows), strict=True)
    return torch.cat([F.cross_entropy(*part, reduction="none") for part in parts]).cpu()


@torch.no_grad()
def run(args: Namespace) -> None:
    step = 1 if args.token_by_token else PREFILL_TOKENS
    cache, losses, size = Rwkv7Cache(), Losses(), 0
    with open_text(args.file) as file:
        model, tokenizer = open_model(args)
        previous = tokenizer.bos_token_id
        with tqdm(total=os.fstat(file.fileno()).st_size, unit="B", unit_scale=True, delay=1, leave=False) as progress:
            for ids, block_size in read_blocks(file, tokenizer):
                size += block_size
                for start in range(0, len(ids), step):
                    piece = torch.tensor([previous, *ids[start : start + step]], device=model.device)
                    losses.add(piece_losses(model, piece, cache))
                    previous = int(piece[-1])
                    progress.update(block_size * (start + len(piece) - 1) // len(ids) - block_size * start // len(ids))
    if not size:
        raise ValueError(f"{args.file} is empty")

    loss = losses.total / losses.tokens
    report = {
        "tokens": losses.tokens,
        "bytes": size,
        "loss": f"{loss:.4f}",
        "perplexity": f"{math.exp(loss):.3f}",
        "bits per byte": f"{losses.total / math.log(2) / size:.4f}",
        "loss p90": f"{losses.percentile(90):.3f}",
        "loss p99": f"{losses.percentile(99):.3f}",
    }
    print_table(report)
