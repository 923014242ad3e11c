"""The WKV operator token by token, in FP32 and without tensor cores.

The state's rows do not depend on each other, so a walk gives each warp a few of them for a whole sequence. Once the
walks have found `u` and its gradient, its columns do not either, so the other gradients come from its transpose.

A tile here is `[group, lane, row, column]`. Each thread holds a few rows of eight columns, and a group's lanes hold
those rows whole. That balances the loads, which feed every row, against the exchanges that sum a row.
"""

from typing import NamedTuple

from .rwkv7_triton_chunk import CHUNK, chunk_at, extent, saved_index, state_at
from .rwkv7_triton_chunk_tiles import LOG2_E, prefetch_tokens
from .rwkv7_triton_launch import tl, triton

MILD = tl.constexpr(-1.0)  # Below this w_log, its gradient would be lost among the terms of a running sum.
AT_ONCE = tl.constexpr(4)  # tokens that a walk loads together, so that it waits for memory once
REPLAY = tl.constexpr(8)  # tokens between the states from which the others are then replayed


class Share(NamedTuple):
    """A program's part of a head. Each is listed with the threads in turn, so a load brings a thread its own values."""

    rows: tl.tensor
    columns: tl.tensor
    writes: tl.tensor  # whether a thread stores its rows' sums
    cell_rows: tl.tensor
    cell_columns: tl.tensor
    zeros: tl.tensor  # a tile


@triton.jit
def _share(
    first: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr, THREADS: tl.constexpr, ROWS: tl.constexpr
) -> Share:
    LANES: tl.constexpr = BLOCK // 8
    thread, piece, cell = (
        tl.arange(0, THREADS)[:, None],
        tl.arange(0, 2 * THREADS)[:, None],
        tl.arange(0, 8 * ROWS * THREADS),
    )
    rows = first + thread // LANES * ROWS + tl.arange(0, ROWS)[None, :]
    return Share(
        rows,
        piece // THREADS * (BLOCK // 2) + piece % LANES * 4 + tl.arange(0, 4)[None, :],
        (thread % LANES == 0) & (rows < SIZE),
        first + cell % THREADS // LANES * ROWS + cell // (8 * THREADS),
        cell // (4 * THREADS) % 2 * (BLOCK // 2) + cell % LANES * 4 + cell // THREADS % 4,
        tl.zeros((THREADS // LANES, LANES, ROWS, 8), tl.float32),
    )


@triton.jit
def _by_column(x: tl.tensor, share: Share, SIZE: tl.constexpr) -> tl.tensor:
    """A token's vector, laid along the rows."""
    GROUPS: tl.constexpr = share.zeros.shape[0]
    LANES: tl.constexpr = share.zeros.shape[1]
    x = tl.load(x + share.columns, share.columns < SIZE, 0.0).to(tl.float32)
    return x.reshape(2, GROUPS, LANES, 4).permute(1, 2, 0, 3).reshape(GROUPS, LANES, 1, 8)


@triton.jit
def _by_row(x: tl.tensor, share: Share, SIZE: tl.constexpr) -> tl.tensor:
    """A token's vector, one value to a row."""
    x = tl.load(x + share.rows, share.rows < SIZE, 0.0).to(tl.float32)
    return x.reshape(share.zeros.shape[0], share.zeros.shape[1], share.zeros.shape[2], 1)


@triton.jit
def _store(x: tl.tensor, sums: tl.tensor, share: Share) -> None:
    tl.store(x + share.rows, sums.reshape(share.rows.shape), share.writes)


@triton.jit
def _cells(share: Share, present: tl.tensor, SIZE: tl.constexpr, TRANSPOSED: tl.constexpr) -> tl.tuple:
    rows, columns = (share.cell_columns, share.cell_rows) if TRANSPOSED else (share.cell_rows, share.cell_columns)
    return rows * SIZE + columns, (rows < tl.where(present, SIZE, 0)) & (columns < SIZE)


@triton.jit
def _load_state(
    x: tl.tensor, present: tl.tensor, share: Share, SIZE: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    offsets, mask = _cells(share, present, SIZE, TRANSPOSED)
    x = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    THREADS: tl.constexpr = share.rows.shape[0]
    return x.reshape(x.shape[0] // THREADS, THREADS).T.reshape(x.shape).reshape(share.zeros.shape)


@triton.jit
def _store_state(x: tl.tensor, state: tl.tensor, present: tl.tensor, share: Share, SIZE: tl.constexpr) -> None:
    offsets, mask = _cells(share, present, SIZE, False)
    tl.store(x + offsets, state.permute(2, 3, 0, 1).reshape(offsets.shape), mask)


@triton.jit
def _sum(x: tl.tensor) -> tl.tensor:
    """Of each row: of a tile, or of a plain matrix."""
    x = tl.sum(x, -1, keep_dims=True)
    if len(x.shape) == 4:
        x = tl.sum(x, 1, keep_dims=True).broadcast_to(x.shape)
    return x


@triton.jit
def advance(state: tl.tensor, token: tl.tuple, REVERSE: tl.constexpr) -> tl.tuple:
    """The next state, y and u, from r, w_log, k, v, a and b. In reverse they are gradients, and v is dy."""
    r, w_log, k, v, a, b = token
    w = tl.exp2(w_log * LOG2_E)
    if REVERSE:
        state = tl.fma(v, r, state)
        y, u = _sum(state * k), _sum(state * b)
        state = tl.fma(u, a, state * w)
    else:
        u = _sum(state * a)
        state = tl.fma(u, b, tl.fma(v, k, state * w))
        y = _sum(state * r)
    return state, y, u


@triton.jit
def _walk(
    state: tl.tensor,
    inputs: tl.tuple,
    outputs: tl.tuple,
    place: tl.tensor,
    save: tl.tensor,
    share: Share,
    COUNT: tl.constexpr,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """The state after `COUNT` tokens from `place` on. A negative stride goes in reverse."""
    inputs, outputs, tokens = [x + place for x in inputs], [x + place for x in outputs], ()
    for i in tl.static_range(COUNT):
        r, w_log, k, a, b = [_by_column(x + i * STRIDE, share, SIZE) for x in inputs[:3] + inputs[4:]]
        tokens += ((r, w_log, k, _by_row(inputs[3] + i * STRIDE, share, SIZE), a, b),)  # type: ignore[assignment]
    for i in tl.static_range(COUNT):
        state, y, u = advance(state, tokens[i], STRIDE < 0)
        _store(outputs[0] + i * STRIDE, y, share)
        tl.store(
            outputs[1] + i * STRIDE + share.rows, u.reshape(share.rows.shape), share.writes & (share.rows < save * SIZE)
        )
    return state


@triton.jit(
    do_not_specialize=["sequences", "length", "tokens", "has_initial", "has_final", "save"],
    do_not_specialize_on_alignment=["cu_seqlens"],
)
def token_walk_kernel(
    inputs: tl.tuple,
    outputs: tl.tuple,
    initial: tl.tensor,
    final: tl.tensor,
    saved: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: int,
    length: int,
    tokens: int,
    has_initial: int,
    has_final: int,
    save: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """A sequence is one program for each part of each head. Its chunks are brought into the cache one ahead."""
    TAKEN: tl.constexpr = THREADS * ROWS * 8 // BLOCK
    PARTS: tl.constexpr = (SIZE + TAKEN - 1) // TAKEN
    STEP: tl.constexpr = -1 if REVERSE else 1
    STRIDE: tl.constexpr = STEP * HEADS * SIZE
    share = _share(tl.program_id(0) % PARTS * TAKEN, SIZE, BLOCK, THREADS, ROWS)
    head, sequence = tl.program_id(0) // PARTS % HEADS, tl.program_id(0) // (PARTS * HEADS)
    if length > 0:
        start, stop = sequence * length, (sequence + 1) * length
    else:
        sequence -= 1
        start, stop = extent(cu_seqlens, sequence, sequences, tokens)
    if (sequence < 0) | (sequence == sequences):
        for t in range(start, stop):
            tl.store(outputs[0] + (tl.cast(t, tl.int64) * HEADS + head) * SIZE + share.rows, 0.0, share.writes)
        return

    whole = chunk_at(head, sequence, start, stop, 0, HEADS, SIZE)
    state = _load_state(state_at(initial, sequence, whole, HEADS, SIZE), has_initial > 0, share, SIZE, False)
    chunks = tl.cdiv(tl.maximum(stop - start, 0), CHUNK)
    for index in range(chunks):
        rank = chunks - 1 - index if REVERSE else index
        chunk = chunk_at(head, sequence, start, stop, rank, HEADS, SIZE)
        if index + 1 < chunks:
            ahead = chunk_at(head, sequence, start, stop, rank + STEP, HEADS, SIZE)
            prefetch_tokens([x + ahead.origin for x in inputs], ahead.size, HEADS, SIZE)
        if save:
            kept = state_at(saved, saved_index(chunk, tokens // CHUNK, REVERSE), chunk, HEADS, SIZE)
            _store_state(kept, state, index + has_initial > 0, share, SIZE)
        first = chunk.origin - (chunk.size - 1) * STRIDE if REVERSE else chunk.origin
        grouped = chunk.size // AT_ONCE * AT_ONCE
        for t in range(0, grouped, AT_ONCE):
            state = _walk(state, inputs, outputs, first + t * STRIDE, save, share, AT_ONCE, STRIDE, SIZE)
        for t in range(grouped, chunk.size):
            state = _walk(state, inputs, outputs, first + t * STRIDE, save, share, 1, STRIDE, SIZE)
    _store_state(state_at(final, sequence, whole, HEADS, SIZE), state, has_final > 0, share, SIZE)


@triton.jit
def differentiate_tokens(
    inputs: tl.tuple,
    gradients: tl.tuple,
    states: tl.tuple,
    present: tl.tuple,
    size: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A chunk's gradients, by four warps. `states` are that at its start, and the gradient of that at its end.

    The gradient of `w_log` is a running sum, whose terms wait in its place between the two sweeps. Where that would
    lose digits, a third sweep replaces it.
    """
    dr, dw, dk, da, db = gradients
    for first in range(0, SIZE, 4096 // BLOCK):
        share = _share(first, SIZE, BLOCK, 128, 4)
        dstate = _load_state(states[1], present[1], share, SIZE, True)
        for index in range(size):
            t = (size - 1 - index) * (HEADS * SIZE)
            r_t, k_t, a_t, b_t, w_t = [_by_row(x + t, share, SIZE) for x in inputs[:5]]
            v_t, u_t, dy_t, du_t = [_by_column(x + t, share, SIZE) for x in inputs[5:]]
            dstate = tl.fma(r_t, dy_t, dstate)
            dk_t, db_t = _sum(dstate * v_t), _sum(dstate * u_t)
            dstate = tl.fma(a_t, du_t, dstate * tl.exp2(w_t * LOG2_E))
            _store(dk + t, dk_t, share)
            _store(db + t, db_t, share)
            _store(dw + t, dk_t * k_t + db_t * b_t, share)

        tl.debug_barrier()
        state = _load_state(states[0], present[0], share, SIZE, True)
        running = _sum(state * dstate)
        strongest = tl.zeros_like(running)
        for index in range(size):
            t = index * (HEADS * SIZE)
            r_t, k_t, a_t, b_t, w_t = [_by_row(x + t, share, SIZE) for x in inputs[:5]]
            v_t, u_t, dy_t, du_t = [_by_column(x + t, share, SIZE) for x in inputs[5:]]
            written = _by_row(dw + t, share, SIZE)
            da_t = _sum(state * du_t)
            state = tl.fma(b_t, u_t, tl.fma(k_t, v_t, state * tl.exp2(w_t * LOG2_E)))
            dr_t = _sum(state * dy_t)
            running -= da_t * a_t
            _store(da + t, da_t, share)
            _store(dr + t, dr_t, share)
            _store(dw + t, running, share)
            running += written - dr_t * r_t
            strongest = tl.minimum(strongest, w_t)

        if (tl.min(strongest) < MILD) | (dw.dtype.element_ty != tl.float32):
            _differentiate_decay(inputs, dw, states, present, size, share, HEADS, SIZE)


@triton.jit
def _differentiate_decay(
    inputs: tl.tuple,
    dw: tl.tensor,
    states: tl.tuple,
    present: tl.tuple,
    size: tl.tensor,
    share: Share,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """With no cancellation, as each state times its gradient. The recurrence cannot be undone, so it is replayed."""
    r, _k, a, _b, w_log, _v, _u, dy, du = inputs
    dstate = _load_state(states[1], present[1], share, SIZE, True)
    for index in range(tl.cdiv(size, REPLAY)):
        start = ((size - 1) // REPLAY - index) * REPLAY
        stop = tl.minimum(start + REPLAY, size)
        base = _replay(_load_state(states[0], present[0], share, SIZE, True), inputs, 0, start, share, HEADS, SIZE)
        for back in range(stop - start):
            before = _replay(base, inputs, start, stop - 1 - back, share, HEADS, SIZE)
            t = (stop - 1 - back) * (HEADS * SIZE)
            dstate = tl.fma(_by_row(r + t, share, SIZE), _by_column(dy + t, share, SIZE), dstate)
            dstate *= tl.exp2(_by_row(w_log + t, share, SIZE) * LOG2_E)
            _store(dw + t, _sum(dstate * before), share)
            dstate = tl.fma(_by_row(a + t, share, SIZE), _by_column(du + t, share, SIZE), dstate)


@triton.jit
def _replay(
    state: tl.tensor,
    inputs: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    share: Share,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    for token in range(start, stop):
        k, _a, b, w_log = [_by_row(x + token * (HEADS * SIZE), share, SIZE) for x in inputs[1:5]]
        v, u = [_by_column(x + token * (HEADS * SIZE), share, SIZE) for x in inputs[5:7]]
        state = tl.fma(b, u, tl.fma(k, v, state * tl.exp2(w_log * LOG2_E)))
    return state
