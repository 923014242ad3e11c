"""The decode kernel between a time mix's projections. A program reads and writes one head's state, once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .rwkv7_step_settings import Launch
from .rwkv7_triton_launch import tl, triton
from .rwkv7_triton_math import affine, load, load_affine, standardize, wkv_inputs, wkv_output
from .rwkv7_triton_step import Batch, cached, options, wait

STRIPE = tl.constexpr(32)  # ranks that the threads of a program hold side by side


@triton.jit
def _load_expansion(
    matrix: tl.tensor, channels: tl.tensor, mask: tl.tensor, RANK: tl.constexpr, WIDTH: tl.constexpr
) -> tuple:
    """A head's columns of a low-rank output matrix, as a tuple of stripes."""
    stripes = ()
    for first in tl.static_range(0, RANK, STRIPE):
        ranks = first + tl.arange(0, STRIPE)[:, None]
        # Four channels a thread, not eight, halves the partial sums that threads must exchange.
        cells = tl.max_contiguous(matrix + ranks * WIDTH + channels, [1, 4])
        stripes += (tl.load(cells, (ranks < RANK) & mask, 0.0),)  # type: ignore[assignment]
    return stripes


@triton.jit
def _expand(x: tl.tensor, stripes: tl.tuple, RANK: tl.constexpr) -> tl.tensor:
    """`x @ matrix`, but for the sum across a stripe."""
    y = tl.zeros(stripes[0].shape, tl.float32)
    for i in tl.static_range(len(stripes)):
        ranks = i * STRIPE + tl.arange(0, STRIPE)[:, None]
        y += load(x + ranks, ranks < RANK) * stripes[i].to(tl.float32)
    return y


@triton.jit
def _recur(
    state: tl.tensor, r: tl.tensor, w: tl.tensor, k: tl.tensor, v: tl.tensor, a: tl.tensor, b: tl.tensor
) -> tuple:
    state = state * w[None, :] + tl.sum(state * a[None, :], 1)[:, None] * b[None, :] + v[:, None] * k[None, :]
    return state, tl.sum(state * r[None, :], 1)


@triton.jit
def _load_token(vectors: tl.tensor, BLOCK: tl.constexpr) -> list:
    return [tl.load(vectors + i * BLOCK + tl.arange(0, BLOCK)) for i in (0, 1, 2, 3, 4, 5)]


@triton.jit
def _recur_in_turn(state: tl.tensor, inputs: tl.tuple, tokens: tl.tensor, scratch: tl.tensor) -> tuple:
    """Several tokens. Their rows pass through `scratch`, from which every thread can pick the token at hand."""
    COLUMNS: tl.constexpr = inputs[0].shape[0]
    BLOCK: tl.constexpr = inputs[0].shape[1]
    scratch += tl.program_id(0).to(tl.int64) * COLUMNS * 7 * BLOCK
    tile = scratch + tl.arange(0, COLUMNS)[:, None] * 7 * BLOCK + tl.arange(0, BLOCK)[None, :]
    for i in tl.static_range(6):
        tl.store(tile + i * BLOCK, inputs[i])
    tl.debug_barrier()
    column, vectors = tl.zeros_like(tokens), _load_token(scratch, BLOCK)
    while column < tokens:
        following = _load_token(scratch + tl.minimum(column + 1, COLUMNS - 1) * 7 * BLOCK, BLOCK)
        state, y = _recur(state, *vectors)
        tl.store(scratch + (column * 7 + 6) * BLOCK + tl.arange(0, BLOCK), y)
        column, vectors = column + 1, following
    tl.debug_barrier()
    return state, tl.load(tile + 6 * BLOCK, tl.arange(0, COLUMNS)[:, None] < tokens, 0.0)


@triton.jit(do_not_specialize=["index"])
def _wkv_kernel(
    batch: tl.tuple,
    index: tl.tensor,
    projections: tl.tuple,
    gates: tl.tuple,
    expansions: tl.tuple,
    vectors: tl.tuple,
    norm: tl.tuple,
    scratch: tl.tensor,
    out: tl.tensor,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = triton.next_power_of_2(SIZE)
    row, head = tl.program_id(0) // (WIDTH // SIZE), tl.program_id(0) % (WIDTH // SIZE)
    slot = tl.load(batch.slots + row)
    if slot < 0:
        wait(PDL)
        return

    lanes = tl.arange(0, BLOCK)
    mask, channels = lanes < SIZE, head * SIZE + lanes
    cells = cached(batch.addresses, index, slot, WIDTH * SIZE) + channels[:, None] * SIZE + lanes[None, :]
    state = load(cells, mask[:, None] & mask[None, :])
    w0, a0, v0, k_k, k_a, r_k = [load(vector + channels, mask) for vector in vectors]
    weight, bias = load_affine(norm, channels, mask)
    if len(RANKS) > 0:
        w2 = _load_expansion(expansions[0], channels, mask, RANKS[0], WIDTH)
        a2 = _load_expansion(expansions[1], channels, mask, RANKS[1], WIDTH)
        v2 = _load_expansion(expansions[2], channels, mask, RANKS[2], WIDTH)
        g2 = _load_expansion(expansions[3], channels, mask, RANKS[3], WIDTH)
    wait(PDL)

    tile = row * COLUMNS * WIDTH + channels
    if COLUMNS > 1:
        tile += tl.arange(0, COLUMNS)[:, None] * WIDTH
    r, k, v, v_first = [load(x + tile, mask) for x in projections]
    if len(RANKS) > 0:
        # Joined, the four sums share one pass through shared memory.
        first = tl.join(_expand(gates[0], w2, RANKS[0]), _expand(gates[1], a2, RANKS[1]))
        second = tl.join(_expand(gates[2], v2, RANKS[2]), _expand(gates[3], g2, RANKS[3]))
        sums = tl.reshape(tl.sum(tl.join(first, second), 0), 4 * BLOCK)
        decay, blend, rate, gate = [tl.gather(sums, 4 * lanes + i, 0) for i in (0, 1, 2, 3)]
    else:
        decay, rate, blend, gate = [load(x + tile, mask) for x in gates]
    w_log, k, v, a, b = wkv_inputs(k, v, v_first, decay + w0, rate + a0, blend + v0, k_k, k_a)

    if COLUMNS == 1:
        state, y = _recur(state, r, tl.exp(w_log), k, v, a, b)
    else:
        tokens = tl.load(batch.tokens).to(tl.int32)
        state, y = _recur_in_turn(state, (r, tl.exp(w_log), k, v, a, b), tokens, scratch)
    tl.store(cells, state, mask[:, None] & mask[None, :])
    tl.store(out + tile, wkv_output(standardize(y, mask, SIZE, EPS) * weight + bias, r, k, v, gate, r_k), mask)


def wkv_step(
    batch: Batch, att: Any, projections: Sequence[Tensor], gates: Sequence[Tensor], expand: bool, launch: Launch
) -> Tensor:
    """Gates, state update, group norm, bonus and output gate.

    `projections` are r, k, v and the first layer's v. With `expand`, for one token, `gates` are still of low rank.
    """
    out, (heads, size) = torch.empty_like(projections[0]), att.r_k.shape
    columns = len(out) // len(batch.slots)
    scratch = (
        out.new_empty(len(out), heads, 7, triton.next_power_of_2(size), dtype=torch.float32) if columns > 1 else None
    )
    _wkv_kernel[(len(batch.slots) * heads,)](
        batch,
        3 * att.layer + 1,
        tuple(projections),
        tuple(gates),
        att.expansions,
        (att.w0, att.a0, att.v0, att.k_k, att.k_a, att.r_k),
        affine(att.ln_x.weight, att.ln_x.bias),
        scratch,
        out,
        RANKS=tuple(gate.shape[1] for gate in gates) if expand else (),
        WIDTH=heads * size,
        SIZE=size,
        COLUMNS=columns,
        EPS=att.ln_x.eps,
        **options(launch),
    )
    return out
