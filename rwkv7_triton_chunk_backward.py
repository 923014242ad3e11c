"""The WKV backward pass: a walk in reverse, then one kernel in which no chunk depends on another.

The two walks leave the state at each chunk's start and its gradient at the chunk's end, which is all that the gradients
of r, w_log, k, a and b need from outside the chunk. docs/derivation.md has the algebra.
"""

from torch import Tensor

from .rwkv7_triton_chunk import (
    CHUNK,
    LOG2_E,
    Plan,
    causal,
    factor,
    load_token,
    locate,
    log_decay,
    narrow,
    running_sum,
    saved_index,
    settings,
    state_at,
    store_token,
    tile,
    tokens_of,
)
from .rwkv7_triton_chunk_walk import walk

try:
    import triton
    import triton.language as tl
except ImportError as error:  # transformers would make a bare import a requirement of the whole model
    raise ImportError("the Triton kernels need the triton package") from error

STRIDE = tl.constexpr(8)  # tokens between the states from which the token-by-token path replays


@triton.jit(do_not_specialize=["sequences", "length", "edges", "has_initial", "has_final"])
def _gradient_kernel(
    r: tl.tensor,
    w_log: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    u: tl.tensor,
    dy: tl.tensor,
    du: tl.tensor,
    states: tl.tensor,
    dstates: tl.tensor,
    dr: tl.tensor,
    dw: tl.tensor,
    dk: tl.tensor,
    da: tl.tensor,
    db: tl.tensor,
    table: tl.tensor,
    sequences: int,
    length: int,
    edges: int,
    has_initial: int,
    has_final: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    DOT: tl.constexpr,
) -> None:
    chunk = locate(table, sequences, length, HEADS, False)
    r, w_log, k, v, a, b, u, dy, du, dr, dw, dk, da, db = [
        tokens_of(x, chunk, HEADS, SIZE) for x in (r, w_log, k, v, a, b, u, dy, du, dr, dw, dk, da, db)
    ]
    offsets, mask = tile(chunk.size, HEADS * SIZE, CHUNK, SIZE, BLOCK)
    if (chunk.sequence < 0) | (chunk.size == 0):
        for i in tl.static_range(5):
            tl.store((dr, dw, dk, da, db)[i] + offsets, 0.0, mask)
        return

    square, inside = tile(SIZE, SIZE, BLOCK, SIZE, BLOCK)
    states = state_at(states, saved_index(chunk, edges, False), chunk, HEADS, SIZE) + square
    dstates = state_at(dstates, saved_index(chunk, edges, True), chunk, HEADS, SIZE) + square
    has_state = inside & (square * 0 + chunk.before + has_initial > 0)
    has_dstate = inside & (square * 0 + chunk.after + has_final > 0)

    if DOT is not None:
        w, rt, kt, at, bt = [tl.load(x + offsets, mask, 0.0).T for x in (w_log, r, k, a, b)]
        U, V, dY, dU = [tl.load(x + offsets, mask, 0.0).T.to(DOT) for x in (u, v, dy, du)]
        S, dS = tl.load(states, has_state, 0.0).T, tl.load(dstates, has_dstate, 0.0).T
        g, total, mild = log_decay(w, DOT)
        if mild:
            R, K, A, B = factor(rt, w, kt, at, bt, g, DOT)
            dS = narrow(dS.to(tl.float32) * tl.exp2(total)[:, None], DOT)
            first = tl.sum(dS.to(tl.float32) * S.to(tl.float32), 1)
            rb, rk = narrow(causal(tl.dot(dY.T, U), 0, False), DOT), narrow(causal(tl.dot(dY.T, V), 0, False), DOT)
            ab, ak = narrow(causal(tl.dot(dU.T, U), 1, False), DOT), narrow(causal(tl.dot(dU.T, V), 1, False), DOT)

            dB = tl.dot(A, ab, tl.dot(R, rb, tl.dot(dS, U)))
            tl.store(db + offsets, (dB * tl.exp2(-g)).to(db.dtype.element_ty).T, mask)
            dg = -dB * B.to(tl.float32)
            dK = tl.dot(A, ak, tl.dot(R, rk, tl.dot(dS, V)))
            tl.store(dk + offsets, (dK * tl.exp2(-g)).to(dk.dtype.element_ty).T, mask)
            dg -= dK * K.to(tl.float32)
            dR = tl.dot(S, dY)
            first += tl.sum(dR * R.to(tl.float32), 1)
            dR = tl.dot(K, rk.T, tl.dot(B, rb.T, dR))
            tl.store(dr + offsets, (dR * tl.exp2(g)).to(dr.dtype.element_ty).T, mask)
            dg += dR * R.to(tl.float32)
            dA = tl.dot(S, dU)
            first += tl.sum(dA * A.to(tl.float32), 1)
            dA = tl.dot(K, ak.T, tl.dot(B, ab.T, dA))
            tl.store(da + offsets, (dA * tl.exp2(g - w.to(tl.float32) * LOG2_E)).to(da.dtype.element_ty).T, mask)
            dW = running_sum(-dg - dA * A.to(tl.float32), first[:, None] + dg, DOT)
            tl.store(dw + offsets, dW.to(dw.dtype.element_ty).T, mask)
            return

    # The recurrence cannot be undone, so each state is replayed from one at most STRIDE tokens back.
    dstate = tl.load(dstates, has_dstate, 0.0).to(tl.float32)
    for index in range(tl.cdiv(chunk.size, STRIDE)):
        start = ((chunk.size - 1) // STRIDE - index) * STRIDE
        stop = tl.minimum(start + STRIDE, chunk.size)
        base = _replay(tl.load(states, has_state, 0.0).to(tl.float32), (w_log, k, v, b, u), 0, start, HEADS, SIZE)
        for back in range(stop - start):
            t = stop - 1 - back
            before = _replay(base, (w_log, k, v, b, u), start, t, HEADS, SIZE)
            after = _replay(before, (w_log, k, v, b, u), t, t + 1, HEADS, SIZE)
            u_t, v_t, dy_t, du_t = [load_token(z, t, HEADS, SIZE, BLOCK)[:, None] for z in (u, v, dy, du)]
            w_t = tl.exp(load_token(w_log, t, HEADS, SIZE, BLOCK))
            dstate += dy_t * load_token(r, t, HEADS, SIZE, BLOCK)[None, :]
            store_token(dr, t, tl.sum(after * dy_t, 0), HEADS, SIZE)
            store_token(dw, t, tl.sum(dstate * before, 0) * w_t, HEADS, SIZE)
            store_token(dk, t, tl.sum(dstate * v_t, 0), HEADS, SIZE)
            store_token(da, t, tl.sum(before * du_t, 0), HEADS, SIZE)
            store_token(db, t, tl.sum(dstate * u_t, 0), HEADS, SIZE)
            dstate = dstate * w_t[None, :] + du_t * load_token(a, t, HEADS, SIZE, BLOCK)[None, :]


@triton.jit
def _replay(
    state: tl.tensor, inputs: tl.tuple, start: tl.tensor, stop: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    for t in range(start, stop):
        w_log, k, v, b, u = [load_token(x, t, HEADS, SIZE, state.shape[0]) for x in inputs]
        state = state * tl.exp(w_log)[None, :] + u[:, None] * b[None, :] + v[:, None] * k[None, :]
    return state


def backward(
    inputs: list[Tensor], u: Tensor, states: Tensor, dy: Tensor, dfinal: Tensor | None, plan: Plan, has_initial: bool
) -> list[Tensor]:
    """The gradients of r, w_log, k, v, a, b and the initial state, from contiguous inputs and what their walk saved."""
    r, w_log, k, _, a, b = inputs
    _, _, heads, size = r.shape
    block, warps, _, dot, _ = settings(r.dtype, size, r.device)
    dv, dinitial, du, dstates = walk([r, w_log, k, dy, a, b], dfinal, plan, has_initial, save=True, reverse=True)
    dr, dw, dk, da, db = (x.new_empty(x.shape) for x in (r, w_log, k, a, b))
    _gradient_kernel[(plan.chunks * heads,)](
        *inputs, u, dy, du, states, dstates, dr, dw, dk, da, db,
        plan.table, plan.sequences, plan.length, plan.edges, int(has_initial), int(dfinal is not None),
        heads, size, block, dot,
        num_warps=warps,
    )  # fmt: skip
    return [dr, dw, dk, dv, da, db, dinitial]
