"""A constant-size record of the ids that a cache has read, so that `generate()` can tell them from new ones.

A fingerprint is three integers a row: the count of real tokens, a hash of them all, and a hash of the first few.
Saved caches hold these numbers, so the hash is part of their format.
"""

import numpy as np
import torch
from torch import Tensor

OPENING = 8
UNKNOWN = -1  # The count of a row that has read embeddings, or was traced.


def blank(batch: int) -> Tensor:
    return torch.zeros(batch, 3, dtype=torch.int64, device="cpu")


def extend(fingerprint: Tensor, ids: Tensor | None, real: Tensor | None) -> Tensor:
    """The fingerprint after also reading the real ones of `ids`."""
    if ids is None:
        return torch.full_like(fingerprint, UNKNOWN)
    # NumPy, because this runs at every step, on arrays so small that only the cost of a call counts.
    before, tokens = fingerprint.numpy(), ids.numpy()
    counted = np.ones(tokens.shape, np.int64) if real is None else real.numpy().astype(np.int64)
    position = before[:, :1] + counted.cumsum(1)
    scrambled = ((position << 32) + tokens) * 0x2545F4914F6CDD1D
    terms = (scrambled ^ (scrambled >> 29)) * 0x5851F42D4C957F2D * counted
    sums = np.array([counted, terms, terms * (position <= OPENING)]).sum(2).T
    return torch.from_numpy(before + sums * (before[:, :1] != UNKNOWN))


def unread(fingerprint: Tensor, ids: Tensor, real: Tensor) -> Tensor:
    """Marks the tokens still to read: in a row that repeats the history, those after it; in any other row, all."""
    history = real & (real.cumsum(1) <= fingerprint[:, :1])
    count, whole, opening = (extend(blank(len(ids)), ids, history) == fingerprint).unbind(1)
    repeats = count & whole
    if (opening & ~repeats).any():
        raise ValueError(
            "The prompt starts like the text that the cache has read, then departs from it. generate() advances a "
            "cache, so pass cache.copy() to reuse one; and join the history's ids to the new ids rather than "
            "tokenizing the joined text. If all the ids are new, pass an attention_mask that covers the history too"
        )
    return real & ~(history & repeats[:, None])
