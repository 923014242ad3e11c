"""How the WKV kernels divide their work: a program for each chunk of each head, in an order that the state can follow.

Tokens are counted through the whole batch, so rows of equal length are just one way to pack sequences.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .rwkv7_triton_launch import INTERPRETED, launch, tl, triton

CHUNK = tl.constexpr(64)


class Chunk(NamedTuple):
    """A program's work, inside a kernel."""

    head: tl.tensor
    sequence: tl.tensor  # -1 for tokens outside every sequence
    start: tl.tensor  # the sequence's first token
    token: tl.tensor  # the chunk's first token
    origin: tl.tensor  # where that token's head lies in an input
    size: tl.tensor  # tokens; none for a row of the table that is left over
    before: tl.tensor  # chunks before it in the sequence
    after: tl.tensor  # and after it


@triton.constexpr_function
def _group(heads: int) -> int:
    """How many sequences advance together: enough that no program waits, few enough that their states stay in cache."""
    return min(triton.next_power_of_2(triton.cdiv(256, heads)), 64)


@triton.jit
def extent(cu_seqlens: tl.tensor, sequence: tl.tensor, sequences: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """A sequence's start and stop. Numbers -1 and `sequences` are the tokens before the first and after the last."""
    start = tl.load(cu_seqlens + sequence, (sequence >= 0) & (sequence <= sequences), 0)
    stop = tl.load(cu_seqlens + sequence + 1, (sequence >= -1) & (sequence < sequences), 0)
    stop = tl.where(sequence == sequences, tokens, tl.minimum(stop, tokens))
    return tl.maximum(start, 0).to(tl.int32), stop.to(tl.int32)


@triton.jit(do_not_specialize=["sequences", "tokens"], do_not_specialize_on_alignment=["cu_seqlens"])
def _plan_kernel(cu_seqlens: tl.tensor, table: tl.tensor, sequences: int, tokens: int, HEADS: tl.constexpr) -> None:
    """Lists, group by group, each sequence's first chunk, then each one's second, and so on: a program for each rank.

    It clears the rest of the table too, which would otherwise be a launch of its own.
    """
    GROUP: tl.constexpr = _group(HEADS)
    rank = tl.program_id(0)
    listed, rows = 0, tl.num_programs(0) + sequences + 1
    for base in range(-GROUP, sequences + 1, 256):
        sequence = base + tl.arange(0, 256 // GROUP)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        start, stop = extent(cu_seqlens, sequence, sequences, tokens)
        chunks = tl.cdiv(tl.maximum(stop - start, 0), CHUNK)

        totals = tl.sum(chunks, 1)
        first = listed + tl.cumsum(totals, 0) - totals + tl.sum(tl.minimum(chunks, rank), 1)
        row = first[:, None] + tl.cumsum((chunks > rank).to(tl.int32), 1) - 1
        wanted = (chunks > rank) & (row < rows)  # falling offsets could list more
        tl.store(table + 4 * row, tl.where(sequence < sequences, sequence, -1), wanted)
        tl.store(table + 4 * row + 1, start, wanted)
        tl.store(table + 4 * row + 2, stop, wanted)
        tl.store(table + 4 * row + 3, rank, wanted)
        listed += tl.sum(totals)

    end = 4 * rows + tokens // CHUNK * HEADS
    for base in range(4 * tl.minimum(listed, rows) + 256 * rank, end, 256 * tl.num_programs(0)):
        place = base + tl.arange(0, 256)
        tl.store(table + place, 0, place < end)


@triton.jit
def locate(
    table: tl.tensor,
    sequences: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    REVERSE: tl.constexpr,
) -> Chunk:
    """This program's chunk, from the fields of a `Plan`."""
    GROUP: tl.constexpr = _group(HEADS)
    program = tl.num_programs(0) - 1 - tl.program_id(0) if REVERSE else tl.program_id(0)
    row, head = program // HEADS, program % HEADS
    if length > 0:
        ranks = tl.cdiv(length, CHUNK)
        leader = row // (GROUP * ranks) * GROUP
        place, members = row - leader * ranks, tl.minimum(sequences - leader, GROUP)
        sequence, rank = leader + place % members, place // members
        start, stop = sequence * length, (sequence + 1) * length
    else:
        entry = table + 4 * row
        sequence, start, stop, rank = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    return chunk_at(head, sequence, start, stop, rank, HEADS, SIZE)


@triton.jit
def chunk_at(
    head: tl.tensor,
    sequence: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    rank: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> Chunk:
    token = start + rank * CHUNK
    origin = (token.to(tl.int64) * HEADS + head) * SIZE
    return Chunk(
        head, sequence, start, token, origin, tl.minimum(stop - token, CHUNK), rank, (stop - token - 1) // CHUNK
    )


@triton.jit
def boundary(chunk: Chunk, END: tl.constexpr) -> tl.tensor:
    """Numbers the boundary at a chunk's start or end. Inside a sequence it follows a full chunk, so it is unique."""
    return chunk.token // CHUNK - (0 if END else 1)


@triton.jit
def saved_index(chunk: Chunk, boundaries: tl.tensor, REVERSE: tl.constexpr) -> tl.tensor:
    """Where a walk saves the state that it brings to a chunk: by boundary, and then the initial states by sequence."""
    return tl.where(
        (chunk.after if REVERSE else chunk.before) > 0, boundary(chunk, REVERSE), boundaries + chunk.sequence
    )


@triton.jit
def state_at(states: tl.tensor, index: tl.tensor, chunk: Chunk, HEADS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    return states + (index.to(tl.int64) * HEADS + chunk.head) * (SIZE * SIZE)


class Plan(NamedTuple):
    """The chunks of a batch. It serves one walk."""

    table: Tensor  # if sequences are packed, each chunk's sequence, start, stop and rank; then a flag for each boundary
    chunks: int  # at least as many as there are
    sequences: int
    length: int  # of every sequence, or 0 if they are packed
    boundaries: int  # at least as many as lie inside sequences


def schedule(r: Tensor, cu_seqlens: Tensor | None) -> Plan:
    batch, length, heads, _ = r.shape
    ranks, boundaries = -(-length // CHUNK.value), batch * length // CHUNK.value
    if cu_seqlens is None:
        return Plan(r.new_zeros(boundaries * heads, dtype=torch.int32), batch * ranks, batch, length, boundaries)
    sequences = cu_seqlens.shape[0] - 1
    chunks = ranks + sequences + 1
    table = r.new_empty(4 * chunks + boundaries * heads, dtype=torch.int32)
    launch(_plan_kernel, ranks, r, cu_seqlens.contiguous(), table, sequences, length, heads)
    return Plan(table, chunks, sequences, 0, boundaries)


class Settings(NamedTuple):
    """How the kernels are built for one kind of input on one card."""

    block: int  # the head size, rounded up
    forward: tl.dtype | None  # the operands of products (float32 means TF32), or None to go token by token
    backward: tl.dtype | None
    saved: torch.dtype  # of what the backward pass is given
    registers: int | None = None  # a cap on those of a walk with bf16 products
    warps: int = 0  # that keep the card busy token by token: two for each scheduler
    reload: bool = False  # whether products take their operands from registers alone, so that few can be kept


@functools.cache
def settings(dtype: torch.dtype, size: int, device: torch.device) -> Settings:
    capability = (9, 0) if INTERPRETED else torch.cuda.get_device_capability(device)
    if dtype == torch.float32 or size > 64 or capability < (8, 0):
        warps = 0 if INTERPRETED else 8 * torch.cuda.get_device_properties(device).multi_processor_count
        return Settings(max(64, triton.next_power_of_2(size)), None, None, torch.float32, warps=warps)
    if INTERPRETED:  # which has no bfloat16 arithmetic
        return Settings(64, tl.float32, tl.float32, torch.float32)
    # A chunk's factors overflow fp16. TF32 has its precision and enough range, but only Hopper has room for the tiles.
    forward = tl.float32 if dtype == torch.float16 and capability == (9, 0) else tl.bfloat16
    # 168 puts three programs on a multiprocessor. Later Tritons hold more operands in registers, and would spill.
    registers = 168 if capability == (9, 0) and triton.__version__.startswith("3.6.") else None
    return Settings(64, forward, tl.bfloat16, torch.bfloat16, registers, reload=capability[0] not in (9, 10))


def warp_share(cells: int, build: Settings) -> tuple[int, int]:
    """For a walk token by token over states of so many cells in all: a thread's rows, and a program's threads.

    Four rows take the fewest instructions. Two make twice the warps, which is quicker until they crowd the card.
    """
    if INTERPRETED:  # whose time goes by the number of programs
        return 4, 128
    return 2 if cells <= 2 * 8 * 32 * build.warps else 4, 32
