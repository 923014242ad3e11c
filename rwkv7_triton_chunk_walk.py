"""The walk along each sequence: the WKV forward pass and, in reverse, the first half of its backward pass.

Every chunk has a program of its own. It does all that it can without the state, waits for the program before it to hand
the state over, passes it on, and only then computes its output. Programs start in order, so none waits for one that has
not started. The state's gradient obeys the same recurrence backwards, with a and b, r and k, v and dy exchanged.
docs/derivation.md has the algebra.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .rwkv7_triton_chunk import (
    CHUNK,
    Plan,
    causal,
    factor,
    load_token,
    locate,
    log_decay,
    narrow,
    saved_index,
    settings,
    state_at,
    store_token,
    tile,
    tokens_of,
)

try:
    import triton
    import triton.language as tl
except ImportError as error:  # transformers would make a bare import a requirement of the whole model
    raise ImportError("the Triton kernels need the triton package") from error


class Relay(NamedTuple):
    """How the state reaches a program and leaves it."""

    step: tl.tensor  # chunks that the walk takes before this one
    last: tl.tensor
    counter: tl.tensor  # chunks that have handed the state on
    carry: tl.tensor  # the state between two programs
    initial: tl.tensor
    has_initial: tl.tensor
    final: tl.tensor
    has_final: tl.tensor


@triton.jit(do_not_specialize=["sequences", "length", "edges", "has_initial", "has_final", "save"])
def _walk_kernel(
    r: tl.tensor,
    w_log: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    y: tl.tensor,
    u: tl.tensor,
    initial: tl.tensor,
    final: tl.tensor,
    carry: tl.tensor,
    saved: tl.tensor,
    table: tl.tensor,
    sequences: int,
    length: int,
    edges: int,
    has_initial: int,
    has_final: int,
    save: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    DOT: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    chunk = locate(table, sequences, length, HEADS, REVERSE)
    offsets, mask = tile(chunk.size, HEADS * SIZE, CHUNK, SIZE, BLOCK)
    r, k = tokens_of(r, chunk, HEADS, SIZE), tokens_of(k, chunk, HEADS, SIZE)
    a, b = tokens_of(a, chunk, HEADS, SIZE), tokens_of(b, chunk, HEADS, SIZE)
    v, w_log = tokens_of(v, chunk, HEADS, SIZE), tokens_of(w_log, chunk, HEADS, SIZE)
    y, u = tokens_of(y, chunk, HEADS, SIZE), tokens_of(u, chunk, HEADS, SIZE)
    if (chunk.sequence < 0) | (chunk.size == 0):
        tl.store(y + offsets, 0.0, mask)
        return

    slot = tl.minimum(chunk.sequence, chunk.start // CHUNK)  # both grow from one sequence of several chunks to the next
    relay = Relay(
        chunk.after if REVERSE else chunk.before,
        (chunk.before if REVERSE else chunk.after) == 0,
        table + tl.where(length > 0, 0, tl.num_programs(0) // HEADS * 4) + slot * HEADS + chunk.head,
        state_at(carry, slot, chunk, HEADS, BLOCK),
        state_at(initial, chunk.sequence, chunk, HEADS, SIZE),
        has_initial != 0,
        state_at(final, chunk.sequence, chunk, HEADS, SIZE),
        has_final != 0,
    )
    saved = state_at(saved, saved_index(chunk, edges, REVERSE), chunk, HEADS, SIZE)

    if DOT is not None:
        w = tl.load(w_log + offsets, mask, 0.0).T
        rt, kt = tl.load(r + offsets, mask, 0.0).T, tl.load(k + offsets, mask, 0.0).T
        at, bt = tl.load(a + offsets, mask, 0.0).T, tl.load(b + offsets, mask, 0.0).T
        V = tl.load(v + offsets, mask, 0.0).T.to(DOT)
        g, total, mild = log_decay(w, DOT)
        if mild:
            R, K, A, B = factor(rt, w, kt, at, bt, g, DOT)
            if REVERSE:
                R, K, A, B = K, R, B, A
            Y, U, S = _walk_chunk(R, K, V, A, B, tl.exp2(total), relay, SIZE, REVERSE)
            tl.store(y + offsets, Y.to(y.dtype.element_ty).T, mask)
            if save:
                tl.store(u + offsets, U.to(u.dtype.element_ty).T, mask)
                _save(saved, S, relay, SIZE)
            return

    state = _receive(relay, SIZE, BLOCK)
    if save:
        _save(saved, state, relay, SIZE)
    for index in range(chunk.size):
        t = chunk.size - 1 - index if REVERSE else index
        r_t, k_t = load_token(r, t, HEADS, SIZE, BLOCK)[None, :], load_token(k, t, HEADS, SIZE, BLOCK)[None, :]
        a_t, b_t = load_token(a, t, HEADS, SIZE, BLOCK)[None, :], load_token(b, t, HEADS, SIZE, BLOCK)[None, :]
        w_t = tl.exp(load_token(w_log, t, HEADS, SIZE, BLOCK))[None, :]
        v_t = load_token(v, t, HEADS, SIZE, BLOCK)[:, None]
        if REVERSE:
            state += v_t * r_t
            y_t, u_t = tl.sum(state * k_t, 1), tl.sum(state * b_t, 1)
            state = state * w_t + u_t[:, None] * a_t
        else:
            u_t = tl.sum(state * a_t, 1)
            state = state * w_t + u_t[:, None] * b_t + v_t * k_t
            y_t = tl.sum(state * r_t, 1)
        store_token(y, t, y_t, HEADS, SIZE)
        if save:
            store_token(u, t, u_t, HEADS, SIZE)
    _send(relay, state, SIZE)


@triton.jit
def _walk_chunk(
    R: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    A: tl.tensor,
    B: tl.tensor,
    decay: tl.tensor,
    relay: Relay,
    SIZE: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tuple:
    """Y, U and the state as it was received. Tokens are columns, and scores are [reader, writer]."""
    DOT: tl.constexpr = R.dtype
    T = narrow(_invert(causal(tl.dot(A.T, B), 1, REVERSE)), DOT)
    ak = narrow(causal(tl.dot(A.T, K), 0 if REVERSE else 1, REVERSE), DOT)
    X = tl.dot(V, ak.T)

    received = _receive(relay, SIZE, CHUNK)
    state = received * decay[None, :] if REVERSE else received
    S = narrow(state, DOT)
    U = narrow(tl.dot(narrow(tl.dot(S, A, X), DOT), T.T), DOT)
    state = tl.dot(U, B.T, tl.dot(V, K.T, state))
    _send(relay, state if REVERSE else state * decay[None, :], SIZE)

    rb = narrow(causal(tl.dot(R.T, B), 1 if REVERSE else 0, REVERSE), DOT)
    rk = narrow(causal(tl.dot(R.T, K), 0, REVERSE), DOT)
    return tl.dot(V, rk.T, tl.dot(U, rb.T, tl.dot(S, R))), U, narrow(received, DOT)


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
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    return _merge(tl.where(apart < 16, side_by_side, 0.0), scores, apart, 4, 6)


@triton.jit
def _merge(T: tl.tensor, scores: tl.tensor, apart: tl.tensor, FROM: tl.constexpr, TO: tl.constexpr) -> tl.tensor:
    """Grows the inverted diagonal blocks of `T` from `2^FROM` to `2^TO` tokens. `apart` is row xor column.

    Unlike a series in powers of the scores, this forms nothing larger than the inverse, so repeated tokens are safe.
    """
    scores = scores.to(tl.float16)
    for level in tl.static_range(FROM, TO):
        blocks = T.to(tl.float16)
        across = tl.where(apart >> level == 1, tl.dot(blocks, scores), 0.0)
        T = tl.dot(across.to(tl.float16), blocks, T)
    return T


@triton.jit
def _receive(relay: Relay, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    if relay.step > 0:
        while tl.atomic_add(relay.counter, 0, sem="acquire") < relay.step:
            pass
        state = tl.load(relay.carry + tl.arange(0, BLOCK * BLOCK), cache_modifier=".cg")
        if BLOCK == 64:
            state = state.reshape(8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5)
        state = state.reshape(BLOCK, BLOCK)
    else:
        offsets, mask = tile(tl.where(relay.has_initial, SIZE, 0), SIZE, BLOCK, SIZE, BLOCK)
        state = tl.load(relay.initial + offsets, mask, 0.0)
    return state


@triton.jit
def _send(relay: Relay, state: tl.tensor, SIZE: tl.constexpr) -> None:
    BLOCK: tl.constexpr = state.shape[0]
    if not relay.last:
        carried = state
        if BLOCK == 64:  # in the order in which threads hold a product's result, so that it needs no shuffling
            carried = state.reshape(4, 2, 8, 8, 4, 2).permute(3, 0, 2, 4, 1, 5)
        tl.store(relay.carry + tl.arange(0, BLOCK * BLOCK), carried.reshape(BLOCK * BLOCK))
        tl.debug_barrier()
        tl.atomic_xchg(relay.counter, relay.step + 1, sem="release")
    elif relay.has_final:
        offsets, mask = tile(SIZE, SIZE, BLOCK, SIZE, BLOCK)
        tl.store(relay.final + offsets, state, mask)


@triton.jit
def _save(saved: tl.tensor, state: tl.tensor, relay: Relay, SIZE: tl.constexpr) -> None:
    offsets, mask = tile(SIZE, SIZE, state.shape[0], SIZE, state.shape[0])
    if (relay.step > 0) | relay.has_initial:
        tl.store(saved + offsets, state, mask)


class Walk(NamedTuple):
    """What a walk gives; in reverse, the gradients of v, of the initial state, of `u` and of the saved states."""

    y: Tensor
    final: Tensor  # empty unless asked for
    u: Tensor  # each token's `S a`; empty unless saving
    saved: Tensor  # the state that came to each chunk; likewise


def allocate(v: Tensor, sequences: int, has_initial: bool, has_final: bool, save: bool) -> Walk:
    batch, length, heads, size = v.shape
    dtype = settings(v.dtype, size, v.device).saved
    boundaries = batch * length // CHUNK.value + (sequences if has_initial else 0)
    return Walk(
        v.new_empty(v.shape),
        v.new_empty((sequences if has_final else 0, heads, size, size), dtype=torch.float32),
        v.new_empty(v.shape if save else 0, dtype=dtype),
        v.new_empty((boundaries, heads, size, size) if save else 0, dtype=dtype),
    )


def walk(inputs: list[Tensor], state: Tensor | None, plan: Plan, has_final: bool, save: bool, reverse: bool) -> Walk:
    """Takes contiguous r, w_log, k, v, a and b; in reverse, v is dy and `state` is the final state's gradient."""
    v = inputs[3]
    _, _, heads, size = v.shape
    block, warps, forward, backward, _ = settings(v.dtype, size, v.device)
    out = allocate(v, plan.sequences, state is not None, has_final, save)
    if has_final and plan.length == 0:  # empty sequences have no program
        out.final.zero_() if state is None else out.final.copy_(state)
    carry = v.new_empty(plan.slots * heads * block * block, dtype=torch.float32)
    dot = backward if reverse else forward
    _walk_kernel[(plan.chunks * heads,)](
        *inputs, out.y, out.u, carry if state is None else state.contiguous(), out.final, carry, out.saved,
        plan.table, plan.sequences, plan.length, plan.edges, int(state is not None), int(has_final), int(save),
        heads, size, block, dot, reverse,
        num_warps=warps,
        maxnreg=168 if dot == tl.bfloat16 else None,  # three programs to a multiprocessor
    )  # fmt: skip
    return out
