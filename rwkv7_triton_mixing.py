"""What the mixing kernels share. They are all bound by memory, and all take contiguous tensors.

A backward kernel gives each program a row of its own for the weights' gradients, which are then added in a fixed order.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .rwkv7_triton_launch import tl, triton


def blocks(count: int, size: int) -> int:
    return -(-count // size)


@functools.cache
def row_tile(width: int, per_thread: int = 16, elements: int = 2048) -> tuple[int, int, int]:
    """The rows, columns and warps of a tile that holds whole rows: about so many elements, unless a row is longer."""
    columns = 1 << (width - 1).bit_length()
    rows = max(elements // columns, 1)
    return rows, columns, min(rows * columns // (32 * per_thread), 8)


@triton.jit
def add_all(totals: tl.tuple, shares: tl.tuple) -> tuple:
    results = ()
    for i in tl.static_range(len(totals)):
        results += (totals[i] + shares[i],)  # type: ignore[assignment]
    return results


@triton.jit
def store_sums(
    sums: tl.tensor, program: tl.tensor, channel: tl.tensor, tiles: tl.tuple, inside: tl.tensor, WIDTH: tl.constexpr
) -> None:
    for i in tl.static_range(len(tiles)):
        start = (program.to(tl.int64) * len(tiles) + i) * WIDTH
        tl.store(sums + start + channel, tl.sum(tiles[i], 0, keep_dims=True), inside)


def weight_gradients(sums: Tensor, weights: Sequence[Tensor], trained: bool) -> Sequence[Tensor | None]:
    """Adds up the programs' sums, `[program, weight, channel]`, unless all the weights are frozen."""
    if not trained:
        return [None] * len(weights)
    dtype = functools.reduce(torch.promote_types, {weight.dtype for weight in weights})
    pairs = zip(sums.sum(0).to(dtype).view(-1, 1, 1, sums.shape[2]).unbind(), weights, strict=True)
    return [grad if weight.ndim == 3 else grad.view_as(weight) for grad, weight in pairs]
