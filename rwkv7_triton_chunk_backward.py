"""The WKV backward pass: a walk in reverse, then one kernel in which no chunk depends on another.

The two walks leave the state at each chunk's start and its gradient at the chunk's end, which is all that the gradients
of r, w_log, k, a and b need from outside the chunk. docs/derivation.md has the algebra.
"""

import torch
from torch import Tensor

from .rwkv7_triton_chunk import CHUNK, locate, saved_index, schedule, settings, state_at
from .rwkv7_triton_chunk_tiles import (
    LOG2_E,
    MAX_DECAY,
    causal,
    factor,
    load_state,
    narrow,
    prefetch_tokens,
    split,
    tile,
    triangle,
    widen,
)
from .rwkv7_triton_chunk_tokens import differentiate_tokens
from .rwkv7_triton_chunk_walk import walk
from .rwkv7_triton_launch import INTERPRETED, launch, tl, triton


@triton.jit(do_not_specialize=["sequences", "length", "boundaries", "has_initial", "has_final"])
def _gradient_kernel(
    inputs: tl.tuple,
    gradients: tl.tuple,
    states: tl.tensor,
    dstates: tl.tensor,
    table: tl.tensor,
    sequences: int,
    length: int,
    boundaries: int,
    has_initial: int,
    has_final: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    DOT: tl.constexpr,
    RELOAD: tl.constexpr,
) -> None:
    chunk = locate(table, sequences, length, HEADS, SIZE, False)
    inputs, gradients = [x + chunk.origin for x in inputs], [x + chunk.origin for x in gradients]
    offsets, mask = tile(chunk.size, HEADS * SIZE, SIZE, CHUNK, BLOCK)
    if (chunk.sequence < 0) | (chunk.size == 0):
        for i in tl.static_range(5):
            tl.store(gradients[i] + offsets, 0.0, mask)
        return

    states = state_at(states, saved_index(chunk, boundaries, False), chunk, HEADS, SIZE)
    dstates = state_at(dstates, saved_index(chunk, boundaries, True), chunk, HEADS, SIZE)
    has_state, has_dstate = chunk.before + has_initial > 0, chunk.after + has_final > 0

    if DOT is not None:
        # Every tile is transposed, so that sums over tokens and over values stay within a warp.
        r, k, a, b = [tl.load(x + offsets, mask, 0.0) for x in inputs[:4]]
        dS = load_state(dstates, has_dstate, SIZE, BLOCK)
        values = [tl.load(x + offsets, mask, 0.0).T.to(DOT) for x in inputs[5:]]
        S = load_state(states, has_state, SIZE, BLOCK).T
        w = tl.load(inputs[4] + offsets, mask, 0.0).T
        r, k, a, b, dS = [_pinned(x).T for x in (r, k, a, b, dS)]
        if w.dtype == tl.bfloat16 and not INTERPRETED:
            g = tl.dot(w, triangle(DOT, True)) * LOG2_E
        else:  # the floor is too strong to factor
            w, rest = split(tl.maximum(w.to(tl.float32), -MAX_DECAY, propagate_nan=tl.PropagateNan.ALL), DOT)
            g = _running_sum(w, rest, None, False) * LOG2_E
        total = tl.min(g, 1)
        if tl.min(total) >= -MAX_DECAY:
            G = narrow(dS.to(tl.float32) * tl.exp2(total)[:, None], DOT)
            # Widened here, not by `widen`, for Triton to transpose them while they are 16 bits wide.
            r_, w_, k_, a_, b_ = [z.to(tl.float32) for z in (r, w, k, a, b)]
            _differentiate_chunk(
                factor(r_, w_, k_, a_, b_, g, DOT), w, g, values, inputs[5:], S, G, gradients, offsets, mask, RELOAD
            )
            return
    prefetch_tokens(inputs, chunk.size, HEADS, SIZE)
    differentiate_tokens(inputs, gradients, (states, dstates), (has_state, has_dstate), chunk.size, HEADS, SIZE, BLOCK)


@triton.jit
def _pinned(x: tl.tensor) -> tl.tensor:
    """A 16-bit tile, unchanged. Without this Triton transposes tiles as it loads them, waiting for each in turn."""
    if not INTERPRETED:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 2)
    return x


@triton.jit
def _differentiate_chunk(
    factored: tl.tuple,
    w_log: tl.tensor,
    g: tl.tensor,
    values: tl.tuple,
    sources: tl.tuple,
    S: tl.tensor,
    G: tl.tensor,
    gradients: tl.tuple,
    offsets: tl.tensor,
    mask: tl.tensor,
    RELOAD: tl.constexpr,
) -> None:
    """The gradients of R, K, A and B, scaled back, and that of `w_log` as `first` plus a running sum of `rise`.

    The terms of that sum mostly cancel, and do so exactly because they use the operands as they were rounded.
    """
    R, K, A, B = factored
    V, U, dY, dU = values
    v, u, dy, du = sources
    dr, dw, dk, da, db = gradients
    DOT: tl.constexpr = R.dtype
    inverse = tl.exp2(g * -1.0)
    dS = narrow(tl.dot(A, dU.T, tl.dot(R, dY.T, widen(G))), DOT)
    first = tl.sum(tl.where(tl.arange(0, 64)[:, None] == tl.arange(0, 64)[None, :], tl.dot(dS, S.T), 0.0), 1)
    U = _again(U, u + offsets, mask, RELOAD)
    rb, ab = causal(tl.dot(dY.T, U), 0, False, DOT), causal(tl.dot(dU.T, U), 1, False, DOT)
    V = _again(V, v + offsets, mask, RELOAD)
    rk, ak = causal(tl.dot(dY.T, V), 0, False, DOT), causal(tl.dot(dU.T, V), 1, False, DOT)

    dB = tl.dot(A, ab, tl.dot(R, rb, tl.dot(G, _again(U, u + offsets, mask, RELOAD))))
    rise = dB * widen(B)
    _store(db, dB * inverse, offsets, mask)
    dK = tl.dot(A, ak, tl.dot(R, rk, tl.dot(G, _again(V, v + offsets, mask, RELOAD))))
    rise = tl.fma(dK, widen(K), rise)
    _store(dk, dK * inverse, offsets, mask)

    root = tl.rsqrt(inverse)
    decay = root * root  # exp2(g), which there are not the registers to keep
    dR = tl.dot(S, _again(dY, dy + offsets, mask, RELOAD))
    dR = tl.dot(B, rb.T, dR)
    dR = tl.dot(K, rk.T, dR)
    rise = tl.fma(dR * -1.0, widen(R), rise)
    _store(dr, dR * decay, offsets, mask)
    dA = tl.dot(S, _again(dU, du + offsets, mask, RELOAD))
    dA = tl.dot(B, ab.T, dA)
    dA = tl.dot(K, ak.T, dA)
    _store(da, dA * decay * tl.exp2(widen(w_log) * -LOG2_E), offsets, mask)

    rounded, rest = split(tl.fma(dA * -1.0, widen(A), rise), DOT)
    _store(dw, _running_sum(rounded, rest, first[:, None] - rise, RELOAD), offsets, mask)


@triton.jit
def _again(x: tl.tensor, pointers: tl.tensor, mask: tl.tensor, RELOAD: tl.constexpr) -> tl.tensor:
    """A right operand's later use. Where each warp holds all of it, in 64 registers, reading it again costs less."""
    return _pinned(tl.load(pointers, mask, 0.0)).T.to(x.dtype) if RELOAD else x


@triton.jit
def _running_sum(rounded: tl.tensor, rest: tl.tensor, start: tl.tensor, AFRESH: tl.constexpr) -> tl.tensor:
    ones = triangle(rounded.dtype, True)
    if AFRESH:
        ones = _pinned(ones)
    return tl.dot(rest, ones, tl.dot(rounded, ones, start))


@triton.jit
def _store(x: tl.tensor, transposed: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> None:
    tl.store(x + offsets, transposed.to(x.dtype.element_ty).T, mask)


def backward(
    inputs: list[Tensor],
    u: Tensor,
    states: Tensor,
    dy: Tensor,
    dfinal: Tensor | None,
    cu_seqlens: Tensor | None,
    has_initial: bool,
) -> list[Tensor | None]:
    """The gradients of r, w_log, k, v, a, b and the initial state, from the inputs and what their walk saved."""
    r, w_log, k, v, a, b, dy = (x.contiguous() for x in (*inputs, dy))
    _, _, heads, size = r.shape
    build = settings(r.dtype, size, r.device)
    dr, dk, da, db = map(torch.empty_like, (r, k, a, b))
    dw = torch.empty_like(w_log, dtype=torch.float32 if build.backward is None else None)
    plan = schedule(r, cu_seqlens)
    dv, dinitial, du, dstates = walk([r, w_log, k, dy, a, b], dfinal, cu_seqlens, has_initial, True, True, plan)
    launch(
        _gradient_kernel, plan.chunks * heads, r,
        (r, k, a, b, w_log, v, u, dy, du), (dr, dw, dk, da, db), states, dstates,
        plan.table, plan.sequences, plan.length, plan.boundaries, int(has_initial), int(dfinal is not None),
        heads, size, build.block, build.backward, build.reload,
        maxnreg=168 if build.backward is None else 255,  # three programs on a multiprocessor, or two
    )  # fmt: skip
    return [dr, dw.to(w_log.dtype), dk, dv, da, db, dinitial]
