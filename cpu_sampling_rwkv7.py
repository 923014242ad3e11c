"""Top-p on a CPU, where sorting the whole vocabulary takes as long as a small model's step."""

from typing import Any

import torch
from torch import Tensor
from transformers import TopPLogitsWarper


def process(processor: Any, ids: Tensor, scores: Tensor) -> Tensor:
    """`processor(ids, scores)`."""
    if not (scores.is_cpu and type(processor) is TopPLogitsWarper and processor.min_tokens_to_keep == 1):
        return processor(ids, scores)
    # Tokens below an even share of what is to be dropped cannot add up to it, so they go unsorted.
    probabilities, dropped = scores.softmax(1), 1 - processor.top_p
    unlikely = (probabilities < dropped / (2 * scores.shape[1])).all(0)
    candidates = (~unlikely).nonzero()[:, 0]
    rising, order = scores[:, candidates].sort(stable=True)
    tokens = candidates[order]
    drop = probabilities.gather(1, tokens).cumsum(1) + (probabilities * unlikely).sum(1, keepdim=True) <= dropped
    drop[:, -1] = False
    filtered = torch.full_like(scores, processor.filter_value)
    return filtered.scatter_(1, tokens, rising.masked_fill(drop, processor.filter_value))
