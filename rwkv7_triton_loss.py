"""The loss's two passes over the logits. `loss_rwkv7` has their PyTorch twins."""

import torch
from torch import Tensor

from .rwkv7_triton_launch import launch, tl, triton
from .rwkv7_triton_math import total
from .rwkv7_triton_mixing import blocks, row_tile

LONGEST_PIECE = 4096  # of a row


@triton.jit(do_not_specialize=["tokens"])
def log_sum_exp_kernel(
    logits: tl.tensor,
    totals: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    row = logits + tl.minimum(token, tokens - 1).to(tl.int64) * VOCAB
    peak, mass = tl.full((ROWS, 1), -1e38, tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        x = tl.load(row + column, column < VOCAB, -float("inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(x, 1, keep_dims=True))
        peak, mass = higher, mass * tl.exp(peak - higher) + tl.exp(x - higher)
    tl.store(totals + token, peak + tl.log(total(mass)), token < tokens)


@triton.jit(do_not_specialize=["tokens"])
def logits_gradient_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    totals: tl.tensor,
    d_losses: tl.tensor,
    d_logits: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pieces: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    token = tl.program_id(0) // pieces * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % pieces * BLOCK + tl.arange(0, BLOCK)[None, :]
    places, real = token.to(tl.int64) * VOCAB + column, token < tokens
    x = tl.load(logits + places, real & (column < VOCAB), -float("inf")).to(tl.float32)
    grad = tl.exp(x - tl.load(totals + token, real, 0.0)) - (column == tl.load(targets + token, real)).to(tl.float32)
    tl.store(d_logits + places, grad * tl.load(d_losses + token, real, 0.0), real & (column < VOCAB))


def log_sum_exp(logits: Tensor) -> Tensor:
    tokens, vocab = logits.shape
    totals = logits.new_empty(tokens, dtype=torch.float32)
    rows, block, warps = row_tile(min(vocab, LONGEST_PIECE), 32)
    launch(
        log_sum_exp_kernel, blocks(tokens, rows), logits, logits, totals, tokens, vocab, rows, block, num_warps=warps
    )
    return totals


def logits_gradient(logits: Tensor, targets: Tensor, totals: Tensor, grad: Tensor) -> Tensor:
    tokens, vocab = logits.shape
    result = torch.empty_like(logits)
    rows, block, warps = row_tile(min(vocab, LONGEST_PIECE))
    programs, tensors = blocks(tokens, rows) * blocks(vocab, block), (logits, targets, totals, grad, result)
    launch(logits_gradient_kernel, programs, logits, *tensors, tokens, vocab, rows, block, num_warps=warps)
    return result
