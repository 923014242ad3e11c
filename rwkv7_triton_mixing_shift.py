"""The residual sum, layer norm, token shift and blends, in one pass over whole rows.

A batch is one run of tokens cut into sequences: at `offsets` if it is packed, and otherwise every `length` tokens.
Which of the two, and whether there is a state to start from, are run-time values, so one kernel serves all cases.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .rwkv7_triton_math import load, standardize, tl, triton
from .rwkv7_triton_mixing import blocks, row_tile

RUN_TIME = ("offsets", "tokens", "sequences", "length", "resumes")


@triton.jit
def bounds(offsets: tl.tensor, sequence: tl.tensor, sequences: tl.tensor, length: tl.tensor) -> tuple:
    """Where each sequence starts and ends. One that does not exist is empty."""
    packed = sequence < tl.where(length > 0, 0, sequences)
    start = tl.load(offsets + sequence, packed, 0) + tl.minimum(sequence, sequences) * length
    return start, tl.load(offsets + sequence + 1, packed, 0) + tl.minimum(sequence + 1, sequences) * length


@triton.jit
def sequence_of(token: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The last sequence to start at or before each token, or the first if none does."""
    sequence = token // tl.maximum(length, 1) * (length > 0).to(tl.int32)
    candidates = tl.where(length > 0, 0, sequences)
    while candidates > 1:
        half = candidates // 2
        sequence += tl.where(tl.load(offsets + sequence + half) <= token, half, 0)
        candidates -= half
    return sequence


@triton.jit
def residual(hidden: tl.tensor, update: tl.tensor, places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x = load(hidden + places, mask)
    if update is not None:
        x += load(update + places, mask)
    return x


@triton.jit
def affine(x: tl.tensor, weight: tl.tensor, bias: tl.tensor, channel: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x *= load(weight + channel, mask)
    if bias is not None:
        x += load(bias + channel, mask)
    return x


@triton.jit(do_not_specialize=RUN_TIME)
def norm_shift_mix_kernel(
    hidden: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mixers: tl.tuple,
    previous: tl.tensor,
    summed: tl.tensor,
    blends: tl.tuple,
    last: tl.tensor,
    offsets: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    resumes: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """After the tokens comes a row for each sequence. It stands just past that sequence's end and stores `last`."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    inside, real = channel < WIDTH, row < tokens
    places = row.to(tl.int64) * WIDTH + channel
    x = residual(hidden, update, places, real & inside)

    sequence = tl.where(real, sequence_of(row, offsets, sequences, length), row - tokens)
    start, end = bounds(offsets, sequence, sequences, length)
    token = tl.where(real, row, end)
    opens = (token == start) & ((start < end) | ~real)
    follows = ~opens & (token > 0) & (token <= tokens)
    state = sequence.to(tl.int64) * WIDTH + channel
    before = residual(hidden, update, (token - 1).to(tl.int64) * WIDTH + channel, follows & inside)
    resumed = load(previous + state, opens & (sequence < sequences * resumes) & inside)

    if update is not None:
        tl.store(summed + places, x, real & inside)
    x = affine(standardize(x, inside, WIDTH, EPS), weight, bias, channel, inside)
    before = tl.where(follows, affine(standardize(before, inside, WIDTH, EPS), weight, bias, channel, inside), resumed)
    tl.store(last + state, before, ~real & (sequence < sequences) & inside)
    for i in tl.static_range(len(mixers)):
        tl.store(blends[i] + places, x + (before - x) * load(mixers[i] + channel, inside), real & inside)


def _layout(hidden: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, int, int, int]:
    """The kernels' `offsets, tokens, sequences, length`. Unused offsets are any memory of the right type."""
    batch, length, _ = hidden.shape
    if cu_seqlens is None:
        return hidden.view(torch.int32), batch * length, batch, length
    return cu_seqlens.int().contiguous(), length, cu_seqlens.shape[0] - 1, 0


def norm_shift_mix(
    hidden: Tensor,
    update: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    mixers: Sequence[Tensor],
    previous: Tensor | None,
    cu_seqlens: Tensor | None,
    eps: float,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    """Returns the residual, the shift state and the blends."""
    offsets, tokens, sequences, length = _layout(hidden, cu_seqlens)
    width = hidden.shape[-1]
    summed = hidden if update is None else torch.empty_like(hidden)
    blends = tuple(torch.empty_like(hidden, dtype=dtype) for _ in mixers)
    last = hidden.new_empty(sequences, width)
    rows, block, warps = row_tile(width)
    with torch.cuda.device_of(hidden):
        norm_shift_mix_kernel[blocks(tokens + sequences, rows),](
            *(hidden, update, weight, bias, tuple(mixers), last if previous is None else previous),
            *(summed, blends, last),
            *(offsets, tokens, sequences, length, int(previous is not None)),
            *(eps, width, rows, block),
            num_warps=warps,
        )
    return summed, last, *blends
