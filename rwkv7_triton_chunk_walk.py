"""The walk along each sequence: the WKV forward pass and, in reverse, the first half of its backward pass.

Every chunk has a program of its own. It does all that it can without the state, waits for the program before it to hand
the state over, passes it on, and only then computes its output. Programs start in order, so none waits for one that has
not started. The state's gradient obeys the same recurrence backwards, with a and b, r and k, v and dy exchanged.
docs/derivation.md has the algebra.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .rwkv7_triton_chunk import (
    CHUNK,
    Plan,
    boundary,
    locate,
    saved_index,
    schedule,
    settings,
    state_at,
    warp_share,
)
from .rwkv7_triton_chunk_tiles import (
    LOG2_E,
    MAX_DECAY,
    causal,
    factor,
    from_pieces,
    load_shuffled,
    narrow,
    pieces,
    prefetch_tokens,
    shuffle,
    split,
    store_shuffled,
    tile,
    to_pieces,
    triangle,
)
from .rwkv7_triton_chunk_tokens import advance, token_walk_kernel
from .rwkv7_triton_launch import INTERPRETED, launch, tl, triton


class Port(NamedTuple):
    """Where the state enters a program, or leaves it."""

    state: tl.tensor
    present: tl.tensor  # false for an initial state that was not given, or a final one that is not wanted
    relayed: tl.tensor  # whether another program is on the other side
    flag: tl.tensor  # raised once a relayed state is written


@triton.jit(do_not_specialize=["sequences", "length", "boundaries", "has_initial", "has_final", "save"])
def _walk_kernel(
    inputs: tl.tuple,
    outputs: tl.tuple,
    initial: tl.tensor,
    final: tl.tensor,
    saved: tl.tensor,
    carry: tl.tensor,
    table: tl.tensor,
    sequences: int,
    length: int,
    boundaries: int,
    has_initial: int,
    has_final: int,
    save: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DOT: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    chunk = locate(table, sequences, length, HEADS, SIZE, REVERSE)
    r, w_log, k, v, a, b = [x + chunk.origin for x in inputs]
    y, u = [x + chunk.origin for x in outputs]
    offsets, mask = tile(chunk.size, HEADS * SIZE, SIZE, CHUNK, 64)
    if (chunk.sequence < 0) | (chunk.size == 0):
        tl.store(y + offsets, 0.0, mask)
        return

    # Of two sequences that need a carry, the later has both the higher number and the higher first boundary.
    carry = state_at(carry, tl.minimum(chunk.sequence, chunk.start // CHUNK), chunk, HEADS, 64)
    initial, final = (
        state_at(initial, chunk.sequence, chunk, HEADS, SIZE),
        state_at(final, chunk.sequence, chunk, HEADS, SIZE),
    )
    saved = state_at(saved, saved_index(chunk, boundaries, REVERSE), chunk, HEADS, SIZE)
    flags = table + tl.where(length > 0, 0, tl.num_programs(0) // HEADS * 4) + chunk.head
    behind, ahead = (chunk.after, chunk.before) if REVERSE else (chunk.before, chunk.after)
    source = Port(
        tl.where(behind > 0, carry, initial),
        behind + has_initial > 0,
        behind > 0,
        flags + boundary(chunk, REVERSE) * HEADS,
    )
    target = Port(
        tl.where(ahead > 0, carry, final),
        ahead + has_final > 0,
        ahead > 0,
        flags + boundary(chunk, not REVERSE) * HEADS,
    )

    w, r_, k_, a_, b_ = [load_shuffled(x, chunk.size, HEADS * SIZE, SIZE) for x in (w_log, r, k, a, b)]
    V = tl.load(v + offsets, mask, 0.0).to(DOT)
    if w.dtype != tl.bfloat16 or INTERPRETED:  # so that one product sums it; the floor is too strong to factor
        w = tl.maximum(w.to(tl.float32), -MAX_DECAY, propagate_nan=tl.PropagateNan.ALL).to(tl.float16)
    g = tl.dot(triangle(w.dtype, False), w) * LOG2_E
    if tl.min(g) >= -MAX_DECAY:
        R, K, A, B = factor(r_, w, k_, a_, b_, g, DOT)
        if REVERSE:
            R, K, A, B = K, R, B, A
        Y, U, S = _walk_chunk(R, w, K, V, A, B, source, target, SIZE, REVERSE)
        tl.store(y + offsets, Y.to(y.dtype.element_ty), mask)
        if save:
            tl.store(u + offsets, U, mask)
            store_shuffled(saved, S, tl.where(source.present, SIZE, 0), SIZE, SIZE)
        return
    _walk_tokens((r, w_log, k, v, a, b), y, u, saved, source, target, chunk.size, save, HEADS, SIZE, REVERSE)


@triton.jit
def _walk_chunk(
    R: tl.tensor,
    w_log: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    A: tl.tensor,
    B: tl.tensor,
    source: Port,
    target: Port,
    SIZE: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tuple:
    """Y, U and the state as it was received.

    Products with the state are taken transposed, which keeps it and U in registers while the next program waits.
    """
    DOT: tl.constexpr = R.dtype
    if tl.float32 == DOT:  # frees the shared memory that lets a second program in; bf16 is shorter of registers
        decay = _whole_decay(w_log)
    T, rest = split(_invert(causal(tl.dot(A, B.T), 1, REVERSE, None)), DOT)
    ak = causal(tl.dot(A, K.T), 0 if REVERSE else 1, REVERSE, DOT)
    uv = narrow(tl.dot(rest, ak, tl.dot(T, ak)), DOT)  # on repeated tokens these sums nearly cancel
    U = tl.dot(V.T, uv.T)
    W = narrow(tl.dot(T, A), DOT)
    if tl.float32 != DOT:
        decay = _whole_decay(w_log)
    rb = causal(tl.dot(R, B.T), 1 if REVERSE else 0, REVERSE, DOT)
    rk = causal(tl.dot(R, K.T), 0, REVERSE, DOT)

    received = shuffle(_receive(source, SIZE))
    state = received * decay if REVERSE else received
    S = narrow(state, DOT)
    U = narrow(tl.dot(S, W.T, U), DOT)
    state = tl.dot(U, B, tl.dot(V.T, K, state))
    _send(target, shuffle(state if REVERSE else state * decay), SIZE)

    Y = tl.dot(V.T, rk.T, tl.dot(U, rb.T, tl.dot(S, R.T)))
    return Y.T, U.T, narrow(received, DOT)


@triton.jit
def _whole_decay(w_log: tl.tensor) -> tl.tensor:
    """The chunk's decay in every row. A thread holds two rows, and computes one."""
    total = tl.dot(tl.full((CHUNK, CHUNK), 1.0, w_log.dtype), w_log).reshape(4, 2, 8, 64)
    return tl.exp2(tl.min(total, 1, keep_dims=True) * LOG2_E).broadcast_to(total.shape).reshape(64, 64)


@triton.jit
def _invert(scores: tl.tensor) -> tl.tensor:
    """`(I - scores)^-1` for strictly triangular scores: each warp inverts a diagonal block, then they merge."""
    quarter, inner = tl.arange(0, 4), tl.arange(0, 16)
    blocks = tl.sum(tl.where(quarter[:, None, None, None] == quarter[:, None], scores.reshape(4, 16, 4, 16), 0.0), 2)
    apart = inner[None, :, None] ^ inner[None, None, :]
    pairs = tl.where(apart == 0, 1.0, tl.where(apart == 1, blocks, 0.0))
    blocks = _merge(pairs, blocks, apart, 1, 4).reshape(CHUNK, 16)

    blocks = tl.join(blocks, blocks)
    side_by_side = tl.join(blocks, blocks).permute(0, 3, 2, 1).reshape(CHUNK, CHUNK)
    apart = (tl.arange(0, CHUNK)[:, None] // 16) ^ (tl.arange(0, CHUNK)[None, :] // 16)
    return _merge(tl.where(apart == 0, side_by_side, 0.0), scores, apart, 0, 2)


@triton.jit
def _merge(T: tl.tensor, scores: tl.tensor, apart: tl.tensor, FROM: tl.constexpr, TO: tl.constexpr) -> tl.tensor:
    """Grows the inverted diagonal blocks of `T` from `2^FROM` to `2^TO` units. `apart` is row xor column, in units.

    Unlike a series in powers of the scores, this forms nothing larger than the inverse, so repeated tokens are safe.
    """
    scores = scores.to(tl.float16)
    for level in tl.static_range(FROM, TO):
        blocks = T.to(tl.float16)
        across = tl.where(apart >> level == 1, tl.dot(blocks, scores), 0.0)
        T = tl.dot(across.to(tl.float16), blocks, T)
    return T


@triton.jit
def _walk_tokens(
    inputs: tl.tuple,
    y: tl.tensor,
    u: tl.tensor,
    saved: tl.tensor,
    source: Port,
    target: Port,
    size: tl.tensor,
    save: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """A chunk whose decay is too strong to factor, from the recurrence itself. Each token is loaded a step ahead."""
    prefetch_tokens(inputs, size, HEADS, SIZE)
    channel = tl.arange(0, 64)
    inside = channel < SIZE
    upcoming = [tl.load(x + (size - 1 if REVERSE else 0) * (HEADS * SIZE) + channel, inside, 0.0) for x in inputs]
    if source.relayed:  # the wait is long here, and each acquiring read would flush the cache under the other programs
        while tl.atomic_add(source.flag, 0, sem="relaxed") == 0:
            pass
    state = _receive(source, SIZE)
    if save:
        square, present = tile(tl.where(source.present, SIZE, 0), SIZE, SIZE, 64, 64)
        tl.store(saved + square, state, present)

    for index in range(size):
        t = size - 1 - index if REVERSE else index
        r, w_log, k, v, a, b = [z.to(tl.float32) for z in upcoming]
        following = tl.maximum(t - 1, 0) if REVERSE else tl.minimum(t + 1, size - 1)
        upcoming = [tl.load(p + following * (HEADS * SIZE) + channel, inside, 0.0) for p in inputs]
        token = r[None, :], w_log[None, :], k[None, :], v[:, None], a[None, :], b[None, :]
        state, y_t, u_t = advance(state, token, REVERSE)
        tl.store(y + t * (HEADS * SIZE) + channel, y_t.reshape(64), inside)
        if save:
            tl.store(u + t * (HEADS * SIZE) + channel, u_t.reshape(64), inside)
    _send(target, state, SIZE)


@triton.jit
def _receive(port: Port, SIZE: tl.constexpr) -> tl.tensor:
    offsets, mask = _state_tile(port, SIZE)
    if port.relayed:
        while tl.atomic_add(port.flag, 0, sem="acquire") == 0:
            pass
    return from_pieces(tl.load(port.state + offsets, mask, 0.0, cache_modifier=".cg"))


@triton.jit
def _send(port: Port, state: tl.tensor, SIZE: tl.constexpr) -> None:
    offsets, mask = _state_tile(port, SIZE)
    tl.store(port.state + offsets, to_pieces(state, 4), mask)
    if port.relayed:
        tl.debug_barrier()
        tl.atomic_xchg(port.flag, 1, sem="release")


@triton.jit
def _state_tile(port: Port, SIZE: tl.constexpr) -> tl.tuple:
    """Offsets and mask of a state. Between programs its pieces lie one after another, which is quicker to move."""
    offsets, mask = pieces(tl.where(port.present, SIZE, 0), SIZE, SIZE, 4)
    return tl.where(port.relayed, tile(0, 4, 4, 1024, 4)[0], offsets), mask


@functools.cache
def _nothing(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Stands for a tensor that the kernel will not touch. Making one each time would be felt in a small call."""
    return torch.empty(0, dtype=dtype, device=device)


def allocate(v: Tensor, sequences: int, has_initial: bool, has_final: bool, save: bool) -> list[Tensor | None]:
    """A walk's outputs: y, the final state, each token's `u = S a`, and the state that came to each chunk."""
    batch, length, heads, size = v.shape
    dtype = settings(v.dtype, int(size), v.device).saved
    states = batch * length // CHUNK.value + (sequences if has_initial else 0)
    return [
        torch.empty_like(v, memory_format=torch.contiguous_format),
        v.new_empty((sequences, heads, size, size), dtype=torch.float32) if has_final else None,
        v.new_empty(v.shape, dtype=dtype) if save else None,
        v.new_empty((states, heads, size, size), dtype=dtype) if save else None,
    ]


def walk(
    inputs: list[Tensor],
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    has_final: bool,
    save: bool,
    reverse: bool = False,
    plan: Plan | None = None,
) -> list[Tensor | None]:
    """Fills what `allocate` lists, from r, w_log, k, v, a and b. It makes a `plan` if it needs one and is given none.

    In reverse, v is dy and `state` is the final state's gradient, and each output is a gradient too: y is dv.
    """
    v = inputs[3]
    batch, length, heads, size = v.shape
    build = settings(v.dtype, size, v.device)
    dot = build.backward if reverse else build.forward
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    outputs = y, final, u, saved = allocate(v, sequences, state is not None, has_final, save)
    if not save:
        u = saved = _nothing(build.saved, v.device)
    no_state = _nothing(torch.float32, v.device)
    ends = no_state if state is None else state.contiguous(), no_state if final is None else final
    tensors = tuple(x.contiguous() for x in inputs), (y, u), *ends, saved
    switches = int(state is not None), int(has_final), int(save)

    if dot is None:
        rows, threads = warp_share(sequences * heads * size * build.block, build)
        parts = -(-size * build.block // (8 * rows * threads))
        offsets = _nothing(torch.int32, v.device) if cu_seqlens is None else cu_seqlens.contiguous()
        launch(
            token_walk_kernel, (batch if cu_seqlens is None else sequences + 2) * heads * parts, v,
            *tensors, offsets, sequences, length if cu_seqlens is None else 0, batch * length, *switches,
            heads, size, build.block, rows, threads, reverse,
            num_warps=threads // 32,
            maxnreg=255,  # or the assembler saves registers by putting each load just before its use
        )  # fmt: skip
        return outputs

    plan = plan or schedule(v, cu_seqlens)
    if final is not None and cu_seqlens is not None:  # an empty sequence has no program
        final.zero_() if state is None else final.copy_(state)
    carry = v.new_empty(min(sequences, plan.boundaries) * heads * 64**2, dtype=torch.float32)
    launch(
        _walk_kernel, plan.chunks * heads, v,
        *tensors, carry, plan.table, sequences, plan.length, plan.boundaries, *switches,
        heads, size, dot, reverse,
        maxnreg=build.registers if dot == tl.bfloat16 else None,
    )  # fmt: skip
    return outputs
