"""What the mixing kernels share. They are all bound by memory, and all take contiguous tensors.

A backward kernel gives each program a row of its own for the weights' gradients, which are then added in a fixed order.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

TILE = 2048  # Elements of each tensor that a program holds at a time, unless one row is longer.


def blocks(count: int, size: int) -> int:
    return -(-count // size)


@functools.cache
def row_tile(width: int, per_thread: int) -> tuple[int, int, int]:
    """The rows, columns and warps of a tile that holds whole rows."""
    columns = 1 << (width - 1).bit_length()
    rows = max(TILE // columns, 1)
    return rows, columns, min(rows * columns // (32 * per_thread), 16)


def dense(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(x.contiguous() for x in tensors)


def weight_gradients(sums: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """Adds up the programs' sums, `[program, weight, channel]`."""
    dtype = functools.reduce(torch.promote_types, {weight.dtype for weight in weights})
    return [grad.view(weight.shape) for grad, weight in zip(sums.sum(0).to(dtype), weights, strict=True)]
