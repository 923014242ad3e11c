"""Chooses each row's next token on the device. The settings are data, so changing them captures and compiles nothing.

A token's key is its score plus Gumbel noise, so the best key in any set of tokens is a sample from that set. Top-p and
min-p need no sort: if the best key's token is ruled out, so is every token that scores no higher, and the best key
among the rest is tried.
"""

import math

import torch
from torch import Tensor

from .rwkv7_step_settings import Card, Launch
from .rwkv7_triton_launch import tl, triton
from .rwkv7_triton_step import options, wait
from .sampling_rwkv7 import IDLE, MAX_EOS, NEVER_SEEN, RING, Sampling

BLOCK = 1024  # tokens that one program scores
LANES, DEPTH = 2048, 8  # the tile in which one program reads a whole row

# Places in the two vectors of settings.
TEMPERATURE, TOP_P, LOG_MIN_P, REPETITION, PRESENCE, FREQUENCY, DECAY = (tl.constexpr(i) for i in range(7))
SEED, TOP_K, MIN_NEW_TOKENS, COUNTS, TOKENS, BATCH, EOS = (tl.constexpr(i) for i in range(7))
INF = tl.constexpr(math.inf)
_IDLE, _MAX_EOS, _NEVER_SEEN, _RING = (tl.constexpr(x) for x in (IDLE, MAX_EOS, NEVER_SEEN, RING))


@triton.jit
def _is_eos(tokens: tl.tensor, integers: tl.tensor) -> tl.tensor:
    ends = tl.load(integers + EOS + tl.arange(0, _MAX_EOS)).to(tl.int32)
    return tl.max((tl.expand_dims(tokens, -1) == ends).to(tl.int32), -1) > 0


@triton.jit
def _penalize(
    score: tl.tensor, counts: tl.tensor, mask: tl.tensor, is_latest: tl.tensor, reals: tl.tensor
) -> tl.tensor:
    """Counts the latest token, then applies the three penalties."""
    count = tl.load(counts, mask, _NEVER_SEEN)
    count = tl.where(count > 0, count * tl.load(reals + DECAY), count)
    count = tl.where(is_latest, tl.maximum(count, 0.0) + 1, count)
    tl.store(counts, count, mask & (count >= 0))
    repetition = tl.load(reals + REPETITION)
    score = tl.where(count == _NEVER_SEEN, score, tl.where(score < 0, score * repetition, tl.div_rn(score, repetition)))
    return tl.where(count >= 0, score - (tl.load(reals + PRESENCE) + count * tl.load(reals + FREQUENCY)), score)


@triton.jit
def _gumbel(seed: tl.tensor, tokens: tl.tensor, slot: tl.tensor, step: tl.tensor) -> tl.tensor:
    zeros = tl.zeros_like(tokens)
    bits, _, _, _ = tl.philox(seed, tokens, zeros + slot.to(tl.int32), zeros + step.to(tl.int32), zeros)
    # The winning noise comes from near 0, where a float is finest and where 1 - u would lose it.
    u = (bits.to(tl.float32) + 0.5) * 2.0**-32
    return -tl.log(tl.where(u < 1e-3, u + 0.5 * u * u, -tl.log(tl.maximum(1 - u, 1e-10))))


@triton.jit
def _score_kernel(
    logits: tl.tensor,
    rows: tl.tuple,
    settings: tl.tuple,
    found: tl.tuple,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait(PDL)
    ids, slots, steps = rows
    reals, integers = settings
    scores, keys, peaks, best_keys, best_tokens = found
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot, step = tl.load(slots + row), tl.load(steps + row)
    if slot < 0:
        return
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    mask, summary = tokens < VOCAB, row * tl.num_programs(1) + block
    score = tl.load(logits + row * VOCAB + tokens, mask, -INF).to(tl.float32)
    if tl.load(integers + COUNTS) != 0:
        counts = tl.load(integers + COUNTS).to(tl.pointer_type(tl.float32)) + slot * VOCAB + tokens
        score = _penalize(score, counts, mask, (tokens == tl.load(ids + row)) & (step > 0), reals)
    if step < tl.load(integers + MIN_NEW_TOKENS):
        score = tl.where(_is_eos(tokens, integers), -INF, score)

    key, seed = score, tl.load(integers + SEED)
    if seed >= 0:
        score = tl.div_rn(score, tl.load(reals + TEMPERATURE))
        key = score + _gumbel(seed, tokens, slot, step)
        tl.store(scores + row * VOCAB + tokens, score, mask)
        tl.store(keys + row * VOCAB + tokens, key, mask)
        tl.store(peaks + summary, tl.max(score, 0))
    best_key, best = tl.max(key, 0, return_indices=True)
    tl.store(best_keys + summary, best_key)
    tl.store(best_tokens + summary, tl.minimum(block * BLOCK + best, VOCAB - 1))


@triton.jit
def _tile(start: tl.tensor, LANES: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    return start + tl.arange(0, DEPTH)[:, None] * LANES + tl.arange(0, LANES)[None, :]


@triton.jit
def _kth_score(
    scores: tl.tensor, k: tl.tensor, peak: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """Bisection, with both bounds moving on to the nearest real score."""
    low, high = tl.full((), -INF, tl.float32), peak
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where(middle < high, middle, low)
        counts = tl.zeros((LANES,), tl.int32)
        next_up, next_down = tl.full((LANES,), INF, tl.float32), tl.full((LANES,), -INF, tl.float32)
        for start in range(0, VOCAB, LANES * DEPTH):
            tokens = _tile(start, LANES, DEPTH)
            score = tl.load(scores + tokens, tokens < VOCAB, -INF)
            counts += tl.sum((score > middle).to(tl.int32), 0)
            next_up = tl.minimum(next_up, tl.min(tl.where(score > middle, score, INF), 0))
            next_down = tl.maximum(next_down, tl.max(tl.where(score <= middle, score, -INF), 0))
        count = tl.sum(counts, 0)
        if count >= k:
            low = tl.min(next_up, 0)
            high = tl.where(count == k, low, high)
        else:
            high = tl.max(next_down, 0)
    return low


@triton.jit
def _survey(
    scores: tl.tensor,
    keys: tl.tensor,
    peak: tl.tensor,
    floor: tl.tensor,
    bar: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple:
    """Of the tokens that score at least `floor` and more than `bar`: their mass, and the one with the best key."""
    mass = tl.zeros((LANES,), tl.float32)
    best_keys, best_tokens = tl.full((LANES,), -INF, tl.float32), tl.zeros((LANES,), tl.int32)
    for start in range(0, VOCAB, LANES * DEPTH):
        tokens = _tile(start, LANES, DEPTH)
        score = tl.load(scores + tokens, tokens < VOCAB, -INF)
        key = tl.load(keys + tokens, tokens < VOCAB, -INF)
        inside = (score >= floor) & (score > bar)
        mass += tl.sum(tl.where(inside, tl.exp(score - peak), 0.0), 0)
        best_key, depth = tl.max(tl.where(inside, key, -INF), 0, return_indices=True)
        best_tokens = tl.where(best_key > best_keys, start + depth * LANES + tl.arange(0, LANES), best_tokens)
        best_keys = tl.maximum(best_keys, best_key)
    return tl.sum(mass, 0), tl.min(tl.where(best_keys == tl.max(best_keys, 0), best_tokens, VOCAB - 1), 0)


@triton.jit
def _choose_kernel(
    rows: tl.tuple,
    settings: tl.tuple,
    found: tl.tuple,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait(PDL)
    ids, slots, steps = rows
    reals, integers = settings
    scores, keys, peaks, best_keys, best_tokens = found
    row = tl.program_id(0).to(tl.int64)
    slot, step = tl.load(slots + row), tl.load(steps + row)
    if slot < 0:
        return
    blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))
    summaries, mask = row * BLOCKS + blocks, blocks < BLOCKS
    best = tl.load(best_keys + summaries, mask, -INF)
    token = tl.min(tl.where(best == tl.max(best, 0), tl.load(best_tokens + summaries, mask, VOCAB - 1), VOCAB - 1), 0)

    top_k, top_p, log_min_p = tl.load(integers + TOP_K), tl.load(reals + TOP_P), tl.load(reals + LOG_MIN_P)
    if (tl.load(integers + SEED) >= 0) & ((top_k > 0) | (top_p < 1) | (log_min_p > -INF)):
        scores, keys = scores + row * VOCAB, keys + row * VOCAB
        peak, floor = tl.max(tl.load(peaks + summaries, mask, -INF), 0), tl.full((), -INF, tl.float32)
        if top_k > 0:
            floor = _kth_score(scores, top_k, peak, VOCAB, LANES, DEPTH)
        whole, token = _survey(scores, keys, peak, floor, -INF, VOCAB, LANES, DEPTH)
        searching = (top_p < 1) | (log_min_p > -INF)
        while searching:
            score = tl.load(scores + token)
            ahead, rival = _survey(scores, keys, peak, floor, score, VOCAB, LANES, DEPTH)
            searching = (ahead > 0) & ((ahead >= top_p * whole) | (score < peak + log_min_p))
            token = tl.where(searching, rival, token)

    ended = _is_eos(token, integers)
    tl.debug_barrier()  # Every thread has read the row before it changes.
    ring = tl.load(integers + TOKENS).to(tl.pointer_type(tl.int64))
    tl.store(ring + step % _RING * tl.load(integers + BATCH) + slot, token)
    tl.store(ids + row, token)
    tl.store(steps + row, step + 1)
    tl.store(slots + row, tl.where(ended, _IDLE, slot))


class Sampler:
    """Writes each row's token to `ids` and to the host, and makes the row idle if the token ends it."""

    def __init__(self, ids: Tensor, slots: Tensor, vocab_size: int) -> None:
        rows, blocks = len(slots), triton.cdiv(vocab_size, BLOCK)
        self.launch = Launch(4, overlap=Card.of(slots.device).overlaps)
        self.steps = torch.zeros_like(slots)
        self.rows = ids, slots, self.steps
        self.settings = slots.new_zeros(DECAY.value + 1, dtype=torch.float32), slots.new_zeros(EOS.value + MAX_EOS)
        self.found = (
            *(slots.new_empty(rows, size, dtype=torch.float32) for size in (vocab_size, vocab_size, blocks, blocks)),
            slots.new_empty(rows, blocks, dtype=torch.int32),
        )

    def load(self, sampling: Sampling) -> None:
        s = sampling
        log_min_p = math.log(s.min_p) if s.min_p else -math.inf
        reals = [s.temperature, s.top_p, log_min_p, s.repetition, s.presence, s.frequency, s.decay]
        seed, counts = -1 if s.seed is None else s.seed, 0 if s.counts is None else s.counts.data_ptr()
        eos = s.eos.tolist() + [IDLE] * (MAX_EOS - len(s.eos))
        integers = [seed, s.top_k, s.min_new_tokens, counts, s.ring.data_ptr(), s.ring.shape[1], *eos]
        for buffer, values in zip(self.settings, (reals, integers), strict=True):
            buffer.copy_(torch.tensor(values, dtype=buffer.dtype, device="cpu"), non_blocking=True)
        self.steps.zero_()

    def choose(self, logits: Tensor) -> None:
        (rows, vocab_size), blocks = logits.shape, self.found[-1].shape[1]
        lanes = min(LANES, triton.next_power_of_2(vocab_size))
        _score_kernel[rows, blocks](
            logits, self.rows, self.settings, self.found, vocab_size, BLOCK, **options(self.launch)
        )
        _choose_kernel[(rows,)](
            self.rows,
            self.settings,
            self.found,
            vocab_size,
            blocks,
            lanes,
            DEPTH,
            **options(self.launch._replace(warps=16)),
        )
