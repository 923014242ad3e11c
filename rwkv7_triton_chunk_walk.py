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
    INTERPRETED,
    Plan,
    boundary,
    locate,
    saved_index,
    schedule,
    settings,
    state_at,
    tl,
    triton,
)
from .rwkv7_triton_chunk_tiles import (
    LOG2_E,
    MAX_DECAY,
    causal,
    factor,
    from_pieces,
    load_shuffled,
    load_token,
    narrow,
    pieces,
    shuffle,
    split,
    store_shuffled,
    store_token,
    tile,
    to_pieces,
    triangle,
)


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
    carry: tl.tensor,
    saved: tl.tensor,
    table: tl.tensor,
    sequences: int,
    length: int,
    boundaries: int,
    has_initial: int,
    has_final: int,
    save: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    DOT: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    chunk = locate(table, sequences, length, HEADS, SIZE, REVERSE)
    r, w_log, k, v, a, b = [x + chunk.origin for x in inputs]
    y, u = [x + chunk.origin for x in outputs]
    offsets, mask = tile(chunk.size, HEADS * SIZE, SIZE, CHUNK, BLOCK)
    if (chunk.sequence < 0) | (chunk.size == 0):
        tl.store(y + offsets, 0.0, mask)
        return

    # Of two sequences that need a carry, the later has both the higher number and the higher first boundary.
    carry = state_at(carry, tl.minimum(chunk.sequence, chunk.start // CHUNK), chunk, HEADS, BLOCK)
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

    if DOT is not None:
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
    _walk_tokens((r, w_log, k, v, a, b), y, u, saved, source, target, chunk.size, save, HEADS, SIZE, BLOCK, REVERSE)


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

    received = shuffle(_receive(source, SIZE, CHUNK))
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
    BLOCK: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """The recurrence itself, in FP32 and without tensor cores. Each token is loaded a step ahead."""
    if not INTERPRETED:
        line = tl.arange(0, 2 * CHUNK)
        offsets = tl.minimum(line // 2, size - 1) * (HEADS * SIZE) + line % 2 * (SIZE // 2)
        for i in tl.static_range(6):
            tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [inputs[i] + offsets], tl.int32, False, 1)
    upcoming = [load_token(x, size - 1 if REVERSE else 0, HEADS, SIZE, BLOCK) for x in inputs]
    if source.relayed:  # the wait is long here, and each acquiring read would flush the cache under the other programs
        while tl.atomic_add(source.flag, 0, sem="relaxed") == 0:
            pass
    state = _receive(source, SIZE, BLOCK)
    if save:
        square, inside = tile(tl.where(source.present, SIZE, 0), SIZE, SIZE, BLOCK, BLOCK)
        tl.store(saved + square, state, inside)

    for index in range(size):
        t = size - 1 - index if REVERSE else index
        r, w_log, k, v, a, b = [z.to(tl.float32) for z in upcoming]
        following = tl.maximum(t - 1, 0) if REVERSE else tl.minimum(t + 1, size - 1)
        upcoming = [load_token(p, following, HEADS, SIZE, BLOCK) for p in inputs]
        if REVERSE:
            state += v[:, None] * r[None, :]
            y_t, u_t = tl.sum(state * k[None, :], 1), tl.sum(state * b[None, :], 1)
            state = state * tl.exp(w_log)[None, :] + u_t[:, None] * a[None, :]
        else:
            u_t = tl.sum(state * a[None, :], 1)
            state = state * tl.exp(w_log)[None, :] + v[:, None] * k[None, :] + u_t[:, None] * b[None, :]
            y_t = tl.sum(state * r[None, :], 1)
        store_token(y, t, y_t, HEADS, SIZE)
        if save:
            store_token(u, t, u_t, HEADS, SIZE)
    _send(target, state, SIZE)


@triton.jit
def _receive(port: Port, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    offsets, mask = _state_tile(port, SIZE, BLOCK)
    if port.relayed:
        while tl.atomic_add(port.flag, 0, sem="acquire") == 0:
            pass
    state = tl.load(port.state + offsets, mask, 0.0, cache_modifier=".cg")
    return from_pieces(state) if BLOCK == 64 else state


@triton.jit
def _send(port: Port, state: tl.tensor, SIZE: tl.constexpr) -> None:
    offsets, mask = _state_tile(port, SIZE, state.shape[0])
    tl.store(port.state + offsets, to_pieces(state, 4) if state.shape[0] == 64 else state, mask)
    if port.relayed:
        tl.debug_barrier()
        tl.atomic_xchg(port.flag, 1, sem="release")


@triton.jit
def _state_tile(port: Port, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """Offsets and mask of a state. Between programs its pieces lie one after another, which is quicker to move."""
    rows = tl.where(port.present, SIZE, 0)
    if BLOCK == 64:
        offsets, mask = pieces(rows, SIZE, SIZE, 4)
        offsets = tl.where(port.relayed, tile(0, 4, 4, 1024, 4)[0], offsets)
    else:
        offsets, mask = tile(rows, SIZE, SIZE, BLOCK, BLOCK)
    return offsets, mask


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
    inputs: list[Tensor], state: Tensor | None, plan: Plan, has_final: bool, save: bool, reverse: bool
) -> list[Tensor | None]:
    """Fills what `allocate` lists, from contiguous r, w_log, k, v, a and b.

    In reverse, v is dy and `state` is the final state's gradient, and each output is a gradient too: y is dv.
    """
    v = inputs[3]
    _, _, heads, size = v.shape
    build = settings(v.dtype, size, v.device)
    dot = build.backward if reverse else build.forward
    outputs = y, final, u, saved = allocate(v, plan.sequences, state is not None, has_final, save)
    if final is not None and plan.length == 0:  # an empty sequence has no program
        final.zero_() if state is None else final.copy_(state)
    carry = v.new_empty(min(plan.sequences, plan.boundaries) * heads * build.block**2, dtype=torch.float32)
    if not save:
        u = saved = _nothing(build.saved, v.device)
    _walk_kernel[(plan.chunks * heads,)](
        tuple(inputs), (y, u), carry if state is None else state.contiguous(), carry if final is None else final,
        carry, saved, plan.table, plan.sequences, plan.length, plan.boundaries,
        int(state is not None), int(has_final), int(save),
        heads, size, build.block, dot, reverse,
        num_warps=build.warps,
        maxnreg=build.registers if dot == tl.bfloat16 else None,
    )  # fmt: skip
    return outputs


def forward(
    inputs: list[Tensor], state: Tensor | None, cu_seqlens: Tensor | None, has_final: bool, save: bool
) -> list[Tensor | None]:
    with torch.cuda.device(inputs[0].get_device()):
        return walk([x.contiguous() for x in inputs], state, schedule(inputs[0], cu_seqlens), has_final, save, False)
