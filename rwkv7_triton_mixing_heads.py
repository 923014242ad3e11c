"""The two stages around the WKV operator. A program takes one head of a few tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .rwkv7_triton_launch import launch, tl, triton
from .rwkv7_triton_math import (
    DECAY_RATE,
    KEY_FLOOR,
    centre,
    load,
    standardize,
    standardize_backward,
    total,
    wkv_inputs,
    wkv_output,
)
from .rwkv7_triton_mixing import add_all, blocks, row_tile, store_sums, weight_gradients

SPAN = 64  # The tokens that a backward program sums the weights' gradients over.


@triton.jit
def own_head(WIDTH: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """This program's number among those of its head, the head's channels, and which of them exist."""
    column = tl.arange(0, BLOCK)[None, :]
    return tl.program_id(0) // (WIDTH // SIZE), tl.program_id(0) % (WIDTH // SIZE) * SIZE + column, column < SIZE


@triton.jit
def tile(
    first: tl.tensor, tokens: tl.tensor, channel: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr
) -> tuple:
    token = first + tl.arange(0, ROWS)[:, None]
    return token.to(tl.int64) * WIDTH + channel, (token < tokens) & inside


@triton.jit
def load_all(tensors: tl.tuple, places: tl.tensor, mask: tl.tensor) -> tuple:
    values = ()
    for i in tl.static_range(len(tensors)):
        values += (load(tensors[i] + places, mask),)  # type: ignore[assignment]
    return values


@triton.jit
def store_all(tensors: tl.tuple, places: tl.tensor, values: tl.tuple, mask: tl.tensor) -> None:
    for i in tl.static_range(len(tensors)):
        tl.store(tensors[i] + places, values[i], mask)


@triton.jit(do_not_specialize=["tokens"])
def wkv_inputs_kernel(
    inputs: tl.tuple,
    weights: tl.tuple,
    outputs: tl.tuple,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program, channel, inside = own_head(WIDTH, SIZE, BLOCK)
    places, mask = tile(program * ROWS, tokens, channel, inside, WIDTH, ROWS)
    k, v, v_first, decay, rate, blend = load_all(inputs, places, mask)
    w0, a0, v0, k_k, k_a = load_all(weights, channel, inside)
    store_all(outputs, places, wkv_inputs(k, v, v_first, decay + w0, rate + a0, blend + v0, k_k, k_a), mask)


@triton.jit(do_not_specialize=["tokens"])
def wkv_output_kernel(
    inputs: tl.tuple,
    weights: tl.tuple,
    output: tl.tensor,
    EPS: tl.constexpr,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program, channel, inside = own_head(WIDTH, SIZE, BLOCK)
    places, mask = tile(program * ROWS, tokens, channel, inside, WIDTH, ROWS)
    y, r, k, v, gate = load_all(inputs, places, mask)
    weight, bias, r_k = load_all(weights, channel, inside)
    normed = standardize(y, inside, SIZE, EPS) * weight + bias
    tl.store(output + places, wkv_output(normed, r, k, v, gate, r_k), mask)


@triton.jit
def wkv_inputs_gradients(inputs: tl.tuple, weights: tl.tuple, grads: tl.tuple) -> tuple:
    """The gradients of the inputs, and each token's share in those of the weights."""
    k, v, v_first, decay, rate, blend = inputs
    w0, a0, v0, k_k, k_a = weights
    d_w_log, d_k, d_v, d_a, d_b, d_bonus_k, d_bonus_v = grads  # The operator reads k and v, and so does the bonus.
    d_k, d_v = d_k + d_bonus_k, d_v + d_bonus_v
    decay, rate, blend = tl.sigmoid(decay + w0), tl.sigmoid(rate + a0), tl.sigmoid(blend + v0)
    key = k * k_k
    scale = 1 / tl.maximum(tl.sqrt(total(key * key)), KEY_FLOOR)
    unit_key, d_unit_key = key * scale, d_b * rate - d_a

    d_key = (d_unit_key - unit_key * total(d_unit_key * unit_key)) * scale
    d_decay = -DECAY_RATE * d_w_log * decay * (1 - decay)
    d_rate = (d_b * unit_key + d_k * k * k_a) * rate * (1 - rate)
    d_blend = d_v * (v_first - v) * blend * (1 - blend)
    return (
        (d_k * (1 + (rate - 1) * k_a) + d_key * k_k, d_v * (1 - blend), d_v * blend, d_decay, d_rate, d_blend),
        (d_decay, d_rate, d_blend, d_key * k, d_k * k * (rate - 1)),
    )


@triton.jit
def wkv_output_gradients(
    inputs: tl.tuple, weights: tl.tuple, grad: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr, EPS: tl.constexpr
) -> tuple:
    y, r, k, v, gate = inputs
    weight, bias, r_k = weights
    centred, scale = centre(y, inside, SIZE, EPS)
    standard = centred * scale

    d_gate = wkv_output(standard * weight + bias, r, k, v, grad, r_k)  # The output is linear in its gate.
    grad *= gate
    d_y = standardize_backward(grad * weight, standard, scale, SIZE)
    d_bonus = total(grad * v)
    return (
        (d_y, d_bonus * k * r_k, d_bonus * r * r_k, grad * total(r * k * r_k), d_gate),
        (grad * standard, grad, d_bonus * r * k),
    )


@triton.jit(do_not_specialize=["tokens"])
def heads_backward_kernel(
    inputs: tl.tuple,
    weights: tl.tuple,
    d_outputs: tl.tuple,
    d_inputs: tl.tuple,
    sums: tl.tensor,
    EPS: tl.constexpr,
    SPAN: tl.constexpr,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Serves both stages. Only the second has a norm, and so an `EPS`."""
    program, channel, inside = own_head(WIDTH, SIZE, BLOCK)
    own_weights = load_all(weights, channel, inside)
    d_weights = (tl.zeros((ROWS, BLOCK), tl.float32),) * len(weights)
    first = program * SPAN
    while first < tl.minimum((program + 1) * SPAN, tokens):
        places, mask = tile(first, tokens, channel, inside, WIDTH, ROWS)
        values, grads = load_all(inputs, places, mask), load_all(d_outputs, places, mask)
        if EPS is None:
            results, shares = wkv_inputs_gradients(values, own_weights, grads)
        else:
            results, shares = wkv_output_gradients(values, own_weights, grads[0], inside, SIZE, EPS)
        store_all(d_inputs, places, results, mask)
        d_weights = add_all(d_weights, shares)
        first += ROWS
    store_sums(sums, program, channel, d_weights, inside, WIDTH)


def _launch(kernel: Any, like: Tensor, size: int, *args: Any) -> None:
    """Runs a forward kernel over the heads of `like`, `[B, T, C]`."""
    batch, length, width = like.shape
    rows, block, warps = row_tile(size, 8)
    programs = blocks(batch * length, rows) * (width // size)
    launch(kernel, programs, like, *args, batch * length, width, size, rows, block, num_warps=warps)


def operator_inputs(size: int, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """`w_log, k, v, a, b`, from `k, v, v_first` and three gates, with the gates' biases, `k_k` and `k_a`."""
    k = inputs[0]
    batch, length, width = k.shape
    w_log = k.new_empty(batch, length, width // size, size, dtype=torch.float32)
    outputs = w_log, *(torch.empty_like(w_log, dtype=k.dtype) for _ in range(4))
    _launch(wkv_inputs_kernel, k, size, tuple(inputs), tuple(weights), outputs)
    return outputs


def gated_output(eps: float, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """From `y, r, k, v` and the gate, with the group norm's weight and bias, and `r_k`."""
    batch, length, heads, size = inputs[0].shape
    output = inputs[4].new_empty(batch, length, heads * size)
    _launch(wkv_output_kernel, output, size, tuple(inputs), tuple(weights), output, eps)
    return output


def stage_gradients(
    inputs: tuple, weights: Sequence[Tensor], trained: bool, grads: tuple, size: int, eps: float | None = None
) -> tuple[tuple[Tensor, ...], Sequence[Tensor | None]]:
    """Those of either stage's inputs and, if they are `trained`, of its weights. Only the second stage has an `eps`."""
    like = inputs[-1]
    width = like.shape[-1]
    tokens = like.numel() // width
    rows, block, warps = row_tile(size, 4, 256)
    span = max(SPAN, rows)
    d_inputs = tuple(map(torch.empty_like, inputs))
    sums = like.new_empty(blocks(tokens, span), len(weights), width, dtype=torch.float32)
    launch(
        *(heads_backward_kernel, sums.shape[0] * (width // size), like),
        *(inputs, tuple(weights), grads, d_inputs, sums),
        *(eps, span, tokens, width, size, rows, block),
        num_warps=warps,
    )
    return d_inputs, weight_gradients(sums, weights, trained)
