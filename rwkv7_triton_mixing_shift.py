"""The residual sum, layer norm, token shift and blends, in one pass over whole rows.

A batch is one run of tokens cut into sequences: at `offsets` if it is packed, and otherwise every `length` tokens.
Which of the two, and whether there is a state to start from, are run-time values, so one kernel serves all cases.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .rwkv7_remake import offer
from .rwkv7_triton_launch import INTERPRETED, launch, tl, triton
from .rwkv7_triton_math import (
    affine,
    centre,
    load,
    load_affine,
    load_residual,
    prefetch,
    standardize,
    standardize_backward,
)
from .rwkv7_triton_mixing import add_all, blocks, row_tile, store_sums, weight_gradients

SPAN = 32  # The rows that a backward program sums the weights' gradients over.
RUN_TIME = ("offsets", "tokens", "sequences", "length", "resumes")


@triton.jit
def channels(BLOCK: tl.constexpr) -> tl.tensor:
    """In runs of four, so that FP32 and 16-bit rows spread over the threads alike and never change hands."""
    return tl.max_contiguous(tl.arange(0, BLOCK), 4)[None, :]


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


@triton.jit(do_not_specialize=RUN_TIME)
def norm_shift_mix_kernel(
    hidden: tl.tensor,
    update: tl.tensor,
    norm: tl.tuple,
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
    channel = channels(BLOCK)
    inside, real = channel < WIDTH, row < tokens
    places = row.to(tl.int64) * WIDTH + channel
    x = load_residual(hidden, update, places, real & inside)

    sequence = tl.where(real, sequence_of(row, offsets, sequences, length), row - tokens)
    start, end = bounds(offsets, sequence, sequences, length)
    token = tl.where(real, row, end)
    opens = (token == start) & ((start < end) | ~real)
    follows = ~opens & (token > 0) & (token <= tokens)
    state = sequence.to(tl.int64) * WIDTH + channel
    before = load_residual(hidden, update, (token - 1).to(tl.int64) * WIDTH + channel, follows & inside)
    resumed = load(previous + state, opens & (sequence < sequences * resumes) & inside)

    if update is not None:
        tl.store(summed + places, x, real & inside)
    x, before = standardize(x, inside, WIDTH, EPS), standardize(before, inside, WIDTH, EPS)
    weight, bias = load_affine(norm, channel, inside)
    x, before = x * weight + bias, tl.where(follows, before * weight + bias, resumed)
    tl.store(last + state, before, ~real & (sequence < sequences) & inside)
    for i in tl.static_range(len(mixers)):
        tl.store(blends[i] + places, x + (before - x) * load(mixers[i] + channel, inside), real & inside)


@triton.jit
def prefetch_rows(
    tensors: tl.tuple, first: tl.tensor, stop: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Starts moving a tile of each tensor into L2."""
    place = tl.arange(0, ROWS * BLOCK // 8) * 8  # No dtype has fewer elements in one of the cache's sectors.
    wanted = place < tl.minimum(stop - first, ROWS) * WIDTH
    for i in tl.static_range(len(tensors)):
        prefetch(tensors[i] + first.to(tl.int64) * WIDTH + place, wanted)


@triton.jit
def add_now(total: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """`total + x * y`. The compiler would put it off to the end of the loop, and spill to keep every `x` until then."""
    if not INTERPRETED:
        total = tl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [x, y, total], tl.float32, False, 1)
    else:
        total += x * y
    return total


@triton.jit(do_not_specialize=(*RUN_TIME, "continues"))
def norm_shift_mix_backward_kernel(
    summed: tl.tensor,
    norm: tl.tuple,
    mixers: tl.tuple,
    previous: tl.tensor,
    d_blends: tl.tuple,
    d_summed: tl.tensor,
    d_last: tl.tensor,
    d_hidden: tl.tensor,
    d_update: tl.tensor,
    d_previous: tl.tensor,
    sums: tl.tensor,
    offsets: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    resumes: tl.tensor,
    continues: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """A row collects from its own blends and its successor's. After the tokens come the rows of `previous`."""
    channel = channels(BLOCK)
    inside = channel < WIDTH
    _, covered = bounds(offsets, sequences - 1, sequences, length)
    d_weights = (tl.zeros((ROWS, BLOCK), tl.float32),) * (len(mixers) + 2)

    first = tl.program_id(0) * SPAN
    stop = tl.minimum(first + SPAN, tokens + sequences)
    while first < stop:
        row = first + tl.arange(0, ROWS)[:, None]
        real = row < tokens
        places, mask = row.to(tl.int64) * WIDTH + channel, real & inside
        x, d_residual = load(summed + places, mask), load(d_summed + places, mask)
        if not INTERPRETED:  # The sums fill the registers, so too few programs run at once to hide memory's latency.
            prefetch_rows((summed, d_summed), first + ROWS, tl.minimum(stop, tokens), WIDTH, ROWS, BLOCK)
            prefetch_rows(d_blends, first + ROWS + 1, tl.minimum(stop + 1, tokens), WIDTH, ROWS, BLOCK)

        sequence = tl.where(real, sequence_of(row, offsets, sequences, length), row - tokens)
        start, end = bounds(offsets, sequence, sequences, length)
        successor = tl.where(real, row + 1, start)
        cut_off = ((successor == start) | (successor == end)) & (successor < covered)
        feeds = tl.where(real, ~cut_off, start < end) & (successor < tokens)
        closes = (successor == end) & tl.where(real, start < end, sequence < sequences)
        state = sequence.to(tl.int64) * WIDTH + channel
        d_x = load(d_last + state, closes & (sequence < sequences * continues) & inside)
        resumed = load(previous + state, ~real & (sequence < sequences * resumes) & inside)

        centred, scale = centre(x, inside, WIDTH, EPS)
        standard = centred * scale
        weight, bias = load_affine(norm, channel, inside)
        x = tl.where(real, standard * weight + bias, resumed)
        shares = ()
        for i in tl.static_range(len(mixers)):
            own = load(d_blends[i] + places, mask)
            step = load(d_blends[i] + successor.to(tl.int64) * WIDTH + channel, feeds & inside) - own
            d_x = add_now(d_x + own, step, load(mixers[i] + channel, inside))
            shares += (add_now(d_weights[i], step, x),)  # type: ignore[assignment]
        tl.store(d_previous + state, d_x, ~real & (sequence < sequences) & inside)

        d_x = tl.where(real, d_x, 0.0)
        d_weights = shares + add_all(d_weights[len(mixers) :], (d_x * standard, d_x))
        d_residual += standardize_backward(d_x * load(norm[0] + channel, inside), standard, scale, WIDTH)
        tl.store(d_hidden + places, d_residual, mask)
        if d_update is not None:
            tl.store(d_update + places, d_residual, mask)
        first += ROWS
    store_sums(sums, tl.program_id(0), channel, d_weights, inside, WIDTH)


def _layout(hidden: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, int, int, int]:
    """The kernels' `offsets, tokens, sequences, length`. Unused offsets are any memory of the right type."""
    batch, length, _ = hidden.shape
    if cu_seqlens is None:
        return hidden.view(torch.int32), batch * length, batch, length
    return cu_seqlens.int(), length, cu_seqlens.shape[0] - 1, 0


def forward(
    eps: float,
    dtype: torch.dtype,
    update: Tensor | None,
    hidden: Tensor,
    cu_seqlens: Tensor | None,
    previous: Tensor | None,
    bias: Tensor | None,
    weight: Tensor,
    *mixers: Tensor,
) -> tuple[Tensor, ...]:
    """Returns the blends, the residual and the shift state."""
    offsets, tokens, sequences, length = _layout(hidden, cu_seqlens)
    width = hidden.shape[-1]
    summed = hidden if update is None else torch.empty_like(hidden)
    blends = tuple(torch.empty_like(hidden, dtype=dtype) for _ in mixers)
    last = hidden.new_empty(sequences, width)
    rows, block, warps = row_tile(width)
    launch(
        *(norm_shift_mix_kernel, blocks(tokens + sequences, rows), hidden),
        *(hidden, update, affine(weight, bias), mixers, last if previous is None else previous),
        *(summed, blends, last),
        *(offsets, tokens, sequences, length, int(previous is not None)),
        *(eps, width, rows, block),
        num_warps=warps,
    )
    return *blends, summed, last


def backward(
    grads: tuple[Any, ...],
    eps: float,
    dtypes: tuple[torch.dtype, torch.dtype | None],
    trained: bool,
    summed: Tensor,
    cu_seqlens: Tensor | None,
    previous: Tensor | None,
    bias: Tensor | None,
    weight: Tensor,
    *mixers: Tensor,
) -> tuple[Tensor | None, ...]:
    """A gradient for each of `forward`'s tensors. `dtypes` are those of the blends and of the update."""
    offsets, tokens, sequences, length = _layout(summed, cu_seqlens)
    width = summed.shape[-1]
    d_blends = tuple(_or_zeros(grad, summed, dtypes[0]) for grad in grads[:-2])
    d_summed, d_last = _or_zeros(grads[-2], summed, summed.dtype), grads[-1]
    d_hidden, d_previous = torch.empty_like(summed), summed.new_empty(sequences, width)
    d_update = None if dtypes[1] is None else torch.empty_like(summed, dtype=dtypes[1])
    rows, block, warps = row_tile(width, 8, 1024)
    span = max(SPAN, rows)
    sums = summed.new_empty(blocks(tokens + sequences, span), len(mixers) + 2, width)
    launch(
        *(norm_shift_mix_backward_kernel, sums.shape[0], summed),
        *(summed, affine(weight, bias), mixers, d_previous if previous is None else previous),
        *(d_blends, d_summed, d_previous if d_last is None else d_last.contiguous()),
        *(d_hidden, d_update, d_previous, sums),
        *(offsets, tokens, sequences, length, int(previous is not None), int(d_last is not None)),
        *(eps, width, rows, block, span),
        num_warps=warps,
    )
    *d_mixers, d_weight, d_bias = weight_gradients(sums, [*mixers, weight, weight], trained)
    optional = None if previous is None else d_previous, None if bias is None else d_bias
    return d_update, d_hidden, None, *optional, d_weight, *d_mixers


def _or_zeros(grad: Tensor | None, like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(like, dtype=dtype) if grad is None else grad.contiguous()


class NormShiftMix(torch.autograd.Function):
    plain = staticmethod(forward)

    @staticmethod
    def forward(ctx: Any, eps: float, dtype: torch.dtype, update: Tensor | None, hidden: Tensor, *rest: Any) -> tuple:
        *blends, summed, last = forward(eps, dtype, update, hidden, *rest)
        ctx.save_for_backward(summed, *rest)
        ctx.set_materialize_grads(False)  # The shift state rarely has one.
        ctx.settings = eps, (dtype, None if update is None else update.dtype), any(ctx.needs_input_grad[6:])
        offer(ctx, len(blends), lambda saved: forward(eps, dtype, None, *saved))
        return *blends, summed, last

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple:
        return None, None, *backward(grads, *ctx.settings, *ctx.saved_tensors)
