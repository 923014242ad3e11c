"""What the decode kernels share, and the two that every batch size uses: the embedding and the state update.

The kernels run under CUDA graphs, yet update any cache in place, because they find it through a `Batch` in device memory.
On SM90 and later each starts before its predecessor ends, and fetches weights until `wait` lets it read activations.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .rwkv7_step_settings import Launch
from .rwkv7_triton_math import load, standardize, tl, triton, wkv_inputs, wkv_output

IDENTITY, TANH, SIGMOID, SQUARED_RELU = (tl.constexpr(code) for code in range(4))
# Adding this in FP64 and taking it off again rounds to a multiple of 2^-30. Such numbers add up exactly, in any order.
GRID = tl.constexpr(1.5 * 2**22)


class Batch(NamedTuple):
    addresses: Tensor  # of each of `Rwkv7Cache.tensors()`
    slots: Tensor  # the cache's row for each of the graph's, negative where there is none
    tokens: Tensor  # how many of each row's columns are real


def norm_weights(norm: nn.Module) -> tuple:
    return (norm.weight,) if norm.bias is None else (norm.weight, norm.bias)


def options(launch: Launch) -> dict:
    return {"num_warps": launch.warps, "PDL": launch.overlap, "launch_pdl": launch.overlap > 0}


@triton.jit
def begin(PDL: tl.constexpr) -> None:
    """With PDL at 2, the next kernel may start at once, rather than when this one's wait is over."""
    if PDL == 2:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait(PDL: tl.constexpr) -> None:
    """Waits for all earlier kernels. Every program must, even one with no work, or its successors would not."""
    if PDL:
        tl.extra.cuda.gdc_wait()
    if PDL == 1:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor, mask: tl.tensor) -> None:
    """Starts moving these addresses' cache lines into L2."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
        "=r,l,r",
        [pointers, mask.to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def cached(addresses: tl.tensor, index: tl.tensor, slot: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Where a row of one of the cache's tensors starts."""
    return tl.multiple_of(tl.load(addresses + index).to(tl.pointer_type(tl.float32)), 16) + slot * SIZE


@triton.jit
def only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`mask & condition`, in a form that Triton's interpreter types correctly for a scalar condition."""
    return tl.where(condition, mask.to(tl.int32), 0) != 0


@triton.jit
def pick(choices: tuple, index: tl.tensor) -> tl.tensor:
    choice = choices[0]
    for i in tl.static_range(1, len(choices)):
        choice = tl.where(index == i, choices[i], choice)
    return choice


@triton.jit
def find_group(sizes: tuple, BLOCK: tl.constexpr) -> tuple:
    """Programs take each matrix of a group in turn, BLOCK outputs at a time. Returns this one's matrix and block."""
    block = tl.program_id(0)
    group = tl.zeros_like(block)
    for i in tl.static_range(len(sizes) - 1):
        blocks = (sizes[i] + BLOCK - 1) // BLOCK
        later = (group == i) & (block >= blocks)
        block -= tl.where(later, blocks, 0)
        group += later.to(tl.int32)
    return group, block


@triton.jit
def activate(x: tl.tensor, code: tl.tensor) -> tl.tensor:
    if code == TANH:
        x = 2 * tl.sigmoid(2 * x) - 1
    if code == SIGMOID:
        x = tl.sigmoid(x)
    if code == SQUARED_RELU:
        x = tl.where(x < 0, 0.0, x * x)
    return x


@triton.jit
def load_affine(norm: tuple, channels: tl.tensor, mask: tl.tensor) -> tuple:
    weight = load(norm[0] + channels, mask)
    bias = tl.zeros_like(weight)
    if len(norm) == 2:
        bias = load(norm[1] + channels, mask)
    return weight, bias


@triton.jit
def on_grid(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.float64) + GRID) - GRID


@triton.jit
def _embed_kernel(
    ids: tl.tensor,
    table: tl.tensor,
    norm: tuple,
    hidden: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, channels = tl.program_id(0), tl.arange(0, BLOCK)
    mask = channels < WIDTH
    weight, bias = load_affine(norm, channels, mask)
    wait(PDL)
    x = load(table + tl.load(ids + row) * WIDTH + channels, mask)
    x = standardize(x, mask, WIDTH, EPS) * weight + bias
    if hidden.dtype.element_ty == tl.float64:
        x = on_grid(x)
    tl.store(hidden + row * WIDTH + channels, x, mask)


def embed(ids: Tensor, table: Tensor, norm: nn.LayerNorm, dtype: torch.dtype, launch: Launch) -> Tensor:
    """The residual stream `[tokens, width]` at the first block."""
    width = table.shape[1]
    hidden = ids.new_empty(ids.numel(), width, dtype=dtype)
    _embed_kernel[(len(hidden),)](
        ids, table, norm_weights(norm), hidden, width, triton.next_power_of_2(width), norm.eps, **options(launch)
    )
    return hidden


@triton.jit
def _load_expansion(
    matrix: tl.tensor, channels: tl.tensor, mask: tl.tensor, RANK: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    ranks = tl.arange(0, triton.next_power_of_2(RANK))[:, None]
    return tl.load(matrix + ranks * WIDTH + channels[None, :], (ranks < RANK) & mask[None, :], 0.0)


@triton.jit
def _expand(x: tl.tensor, expansion: tl.tensor, RANK: tl.constexpr) -> tl.tensor:
    ranks = tl.arange(0, expansion.shape[0])
    return tl.sum(load(x + ranks, ranks < RANK)[:, None] * expansion.to(tl.float32), 0)


@triton.jit(do_not_specialize=["index"])
def _wkv_kernel(
    batch: tuple,
    index: tl.tensor,
    projections: tuple,
    gates: tuple,
    expansions: tuple,
    vectors: tuple,
    norm: tuple,
    out: tl.tensor,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin(PDL)
    row, head = tl.program_id(0) // (WIDTH // SIZE), tl.program_id(0) % (WIDTH // SIZE)
    lanes = tl.arange(0, BLOCK)
    mask, channels = lanes < SIZE, head * SIZE + lanes
    slot = tl.load(batch.slots + row)
    if slot < 0:
        wait(PDL)
        return

    cells = cached(batch.addresses, index, slot, WIDTH * SIZE) + channels[:, None] * SIZE + lanes[None, :]
    state = load(cells, mask[:, None] & mask[None, :])
    w0, a0, v0, k_k, k_a, r_k = [load(vector + channels, mask) for vector in vectors]
    weight, bias = load_affine(norm, channels, mask)
    if len(RANKS) > 0:
        w2 = _load_expansion(expansions[0], channels, mask, RANKS[0], WIDTH)
        a2 = _load_expansion(expansions[1], channels, mask, RANKS[1], WIDTH)
        v2 = _load_expansion(expansions[2], channels, mask, RANKS[2], WIDTH)
        g2 = _load_expansion(expansions[3], channels, mask, RANKS[3], WIDTH)
    tokens = 1 if COLUMNS == 1 else tl.load(batch.tokens)
    wait(PDL)

    for column in tl.static_range(COLUMNS):
        token = row * COLUMNS + column
        r, k, v, v_first = [load(x + token * WIDTH + channels, mask) for x in projections]
        if len(RANKS) > 0:
            decay = _expand(gates[0] + token * RANKS[0], w2, RANKS[0])
            rate = _expand(gates[1] + token * RANKS[1], a2, RANKS[1])
            blend = _expand(gates[2] + token * RANKS[2], v2, RANKS[2])
            gate = _expand(gates[3] + token * RANKS[3], g2, RANKS[3])
        else:
            decay, rate, blend, gate = [load(x + token * WIDTH + channels, mask) for x in gates]
        w_log, k, v, a, b = wkv_inputs(k, v, v_first, decay + w0, rate + a0, blend + v0, k_k, k_a)

        recalled = tl.sum(state * a[None, :], 1)
        updated = state * tl.exp(w_log)[None, :] + recalled[:, None] * b[None, :] + v[:, None] * k[None, :]
        state = tl.where(column < tokens, updated, state)
        normed = standardize(tl.sum(state * r[None, :], 1), mask, SIZE, EPS) * weight + bias
        tl.store(out + token * WIDTH + channels, wkv_output(normed, r, k, v, gate, r_k), mask)
    tl.store(cells, state, mask[:, None] & mask[None, :])


def wkv_step(
    batch: Batch, att: nn.Module, projections: Sequence[Tensor], gates: Sequence[Tensor], expand: bool, launch: Launch
) -> Tensor:
    """All of a time mix between its projections: gates, state update, group norm, bonus and output gate.

    `projections` are r, k, v and the first layer's v. With `expand`, `gates` are still at their low rank.
    """
    out, (heads, size) = torch.empty_like(projections[0]), att.r_k.shape
    _wkv_kernel[(len(batch.slots) * heads,)](
        batch,
        3 * att.layer + 1,
        tuple(projections),
        tuple(gates),
        (att.w2, att.a2, att.v2, att.g2),
        (att.w0, att.a0, att.v0, att.k_k, att.k_a, att.r_k),
        norm_weights(att.ln_x),
        out,
        RANKS=tuple(gate.shape[1] for gate in gates) if expand else (),
        WIDTH=heads * size,
        SIZE=size,
        BLOCK=triton.next_power_of_2(size),
        COLUMNS=len(out) // len(batch.slots),
        EPS=att.ln_x.eps,
        **options(launch),
    )
    return out
