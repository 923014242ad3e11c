"""What the WKV kernels share: how sequences are cut into chunks, and how a chunk's decay is split into factors.

A program works on one chunk of one head. Tokens are counted through the whole batch, so rows of equal length are just
one way to pack sequences.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

try:
    import triton
    import triton.language as tl
except ImportError as error:  # transformers would make a bare import a requirement of the whole model
    raise ImportError("the Triton kernels need the triton package") from error

CHUNK = tl.constexpr(64)
LOG2_E = tl.constexpr(1.4426950408889634)
# The most that a chunk may decay, in powers of two, for its factors and their products to stay well inside FP32's
# range. The model's own bound gives 56. Stronger chunks are taken token by token.
MAX_DECAY = tl.constexpr(64.0)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Chunk(NamedTuple):
    """A program's work, inside a kernel."""

    head: tl.tensor
    sequence: tl.tensor  # -1 for tokens outside every sequence
    start: tl.tensor  # the sequence's first token
    token: tl.tensor  # the chunk's first token
    size: tl.tensor  # its tokens; none in a row of the table that is left over
    before: tl.tensor  # chunks before it in the sequence
    after: tl.tensor  # and after it


@triton.jit(do_not_specialize=["sequences", "tokens"], do_not_specialize_on_alignment=["cu_seqlens"])
def _plan_kernel(cu_seqlens: tl.tensor, table: tl.tensor, sequences: int, tokens: int, BLOCK: tl.constexpr) -> None:
    """Lists every sequence's first chunk, then every second chunk, and so on: a program for each rank."""
    rank = tl.program_id(0)
    row = 0
    for base in range(-1, sequences + 1, BLOCK):
        row += tl.sum(tl.minimum(_read_sequences(cu_seqlens, base + tl.arange(0, BLOCK), sequences, tokens)[2], rank))
    for base in range(-1, sequences + 1, BLOCK):
        sequence = base + tl.arange(0, BLOCK)
        start, stop, chunks = _read_sequences(cu_seqlens, sequence, sequences, tokens)
        listed = chunks > rank
        entry = table + 4 * (row + tl.cumsum(listed.to(tl.int32)) - 1)
        tl.store(entry, tl.where(sequence < sequences, sequence, -1), listed)
        tl.store(entry + 1, start, listed)
        tl.store(entry + 2, stop, listed)
        tl.store(entry + 3, rank, listed)
        row += tl.sum(listed.to(tl.int32))


@triton.jit
def _read_sequences(cu_seqlens: tl.tensor, sequence: tl.tensor, sequences: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """Sequences -1 and `sequences` are the tokens before the first offset and after the last."""
    start = tl.load(cu_seqlens + sequence, (sequence >= 0) & (sequence <= sequences), 0)
    stop = tl.load(cu_seqlens + sequence + 1, sequence < sequences, tokens)
    start, stop = tl.maximum(start, 0).to(tl.int32), tl.minimum(stop, tokens).to(tl.int32)
    return start, stop, tl.where((sequence <= sequences) & (start < stop), tl.cdiv(stop - start, CHUNK), 0)


@triton.jit
def locate(
    table: tl.tensor, sequences: tl.tensor, length: tl.tensor, HEADS: tl.constexpr, REVERSE: tl.constexpr
) -> Chunk:
    """This program's chunk, from the fields of a `Plan`."""
    program = tl.num_programs(0) - 1 - tl.program_id(0) if REVERSE else tl.program_id(0)
    row = program // HEADS
    if length > 0:
        sequence, rank = row % sequences, row // sequences
        start, stop = sequence * length, (sequence + 1) * length
    else:
        entry = table + 4 * row
        sequence, start, stop, rank = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    token = start + rank * CHUNK
    return Chunk(
        program % HEADS, sequence, start, token, tl.minimum(stop - token, CHUNK), rank, (stop - token - 1) // CHUNK
    )


@triton.jit
def tokens_of(x: tl.tensor, chunk: Chunk, HEADS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    return x + (chunk.token.to(tl.int64) * HEADS + chunk.head) * SIZE


@triton.jit
def state_at(states: tl.tensor, index: tl.tensor, chunk: Chunk, HEADS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    return states + (index.to(tl.int64) * HEADS + chunk.head) * (SIZE * SIZE)


@triton.jit
def saved_index(chunk: Chunk, edges: tl.tensor, REVERSE: tl.constexpr) -> tl.tensor:
    """Where a walk saves the state that it brings to a chunk.

    A boundary inside a sequence ends a full chunk, so its position numbers it. Initial states follow, from `edges` on.
    """
    if REVERSE:
        return tl.where(chunk.after > 0, chunk.token // CHUNK, edges + chunk.sequence)
    return tl.where(chunk.before > 0, chunk.token // CHUNK - 1, edges + chunk.sequence)


@triton.jit
def tile(
    rows: tl.tensor, STRIDE: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """Offsets and mask of `rows` rows of `SIZE` channels."""
    row, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    return row * STRIDE + channel, (row < rows) & (channel < SIZE)


@triton.jit
def load_token(x: tl.tensor, t: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, BLOCK)
    return tl.load(x + t * (HEADS * SIZE) + channel, channel < SIZE, 0.0).to(tl.float32)


@triton.jit
def store_token(x: tl.tensor, t: tl.tensor, value: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr) -> None:
    channel = tl.arange(0, value.shape[0])
    tl.store(x + t * (HEADS * SIZE) + channel, value, channel < SIZE)


@triton.jit
def narrow(x: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """`x` rounded for the tensor cores, which would truncate FP32 to TF32 by themselves."""
    if x.dtype == tl.float32 and tl.float32 == DOT:
        return ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return x.to(DOT)


@triton.jit
def causal(scores: tl.tensor, LAG: tl.constexpr, REVERSE: tl.constexpr) -> tl.tensor:
    """Keeps the scores whose row comes at least `LAG` tokens after their column (before it, in `REVERSE`)."""
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    return tl.where(column - LAG >= row if REVERSE else column + LAG <= row, scores, 0.0)


@triton.jit
def running_sum(x: tl.tensor, total: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """`total` plus the sum of `x`, [channel, token], over each token and those before it.

    A product with a triangle of ones; what rounding takes off `x` goes into a second one.
    """
    ones = causal(tl.full((CHUNK, CHUNK), 1.0, tl.float32), 0, True).to(DOT)
    rounded = narrow(x, DOT)
    total = tl.dot(rounded, ones, total)
    if x.dtype == tl.float32 or (x.dtype == tl.float16 and tl.bfloat16 == DOT):
        total = tl.dot((x.to(tl.float32) - rounded.to(tl.float32)).to(DOT), ones, total)
    return total


@triton.jit
def log_decay(w_log: tl.tensor, DOT: tl.constexpr) -> tl.tuple:
    """`g`, the base-2 logarithm of the decay up to each token; its last column; whether it is mild enough to factor."""
    g = running_sum(w_log, tl.zeros(w_log.shape, tl.float32), DOT) * LOG2_E
    total = tl.sum(tl.where(tl.arange(0, CHUNK)[None, :] == CHUNK - 1, g, 0.0), 1)
    return g, total, tl.min((total >= -MAX_DECAY).to(tl.int32)) != 0  # an infinite w_log makes NaN, which is not mild


@triton.jit
def factor(
    r: tl.tensor, w_log: tl.tensor, k: tl.tensor, a: tl.tensor, b: tl.tensor, g: tl.tensor, DOT: tl.constexpr
) -> tl.tuple:
    """R, K, A and B: scaled so that the product of a reader (R, A) and a writer (K, B) holds the decay between them."""
    R = narrow(r.to(tl.float32) * tl.exp2(g), DOT)
    A = narrow(a.to(tl.float32) * tl.exp2(g - w_log.to(tl.float32) * LOG2_E), DOT)
    K = narrow(k.to(tl.float32) * tl.exp2(-g), DOT)
    B = narrow(b.to(tl.float32) * tl.exp2(-g), DOT)
    return R, K, A, B


class Plan(NamedTuple):
    """The chunks of a batch, in an order where each comes after the one before it in its sequence."""

    table: Tensor  # four numbers a chunk if sequences are packed, then a zeroed counter for each state in flight
    chunks: int  # at least as many as there are
    sequences: int
    length: int  # of every sequence, or 0 if they are packed
    slots: int  # states in flight, per head
    edges: int  # room for the states between chunks


def plan(r: Tensor, cu_seqlens: Tensor | None) -> Plan:
    batch, length, heads, _ = r.shape
    ranks, edges = -(-length // CHUNK.value), batch * length // CHUNK.value
    if cu_seqlens is None:
        return Plan(r.new_zeros(batch * heads, dtype=torch.int32), batch * ranks, batch, length, batch, edges)
    sequences = cu_seqlens.shape[0] - 1
    chunks, slots = min(ranks + sequences + 1, length), min(sequences, ranks)
    table = r.new_zeros(4 * chunks + slots * heads, dtype=torch.int32)
    _plan_kernel[(ranks,)](cu_seqlens.contiguous(), table, sequences, length, 256)
    return Plan(table, chunks, sequences, 0, slots, edges)


class Settings(NamedTuple):
    """How the kernels are built for one kind of input on one card."""

    block: int  # the head size, rounded up
    warps: int
    forward: tl.dtype | None  # the operands of products (float32 means TF32), or None to go token by token
    backward: tl.dtype | None
    saved: torch.dtype  # of what the backward pass is given


@functools.cache
def settings(dtype: torch.dtype, size: int, device: torch.device) -> Settings:
    if dtype == torch.float32 or size > 64 or not (INTERPRETED or torch.cuda.get_device_capability(device) >= (8, 0)):
        block = max(16, triton.next_power_of_2(size))
        return Settings(block, min(max(block * block // 1024, 1), 16), None, None, torch.float32)
    if INTERPRETED:  # which has no bfloat16 arithmetic
        return Settings(64, 4, tl.float32, tl.float32, torch.float32)
    # The factors overflow fp16. TF32 has its precision and enough range.
    return Settings(64, 4, tl.float32 if dtype == torch.float16 else tl.bfloat16, tl.bfloat16, torch.bfloat16)
