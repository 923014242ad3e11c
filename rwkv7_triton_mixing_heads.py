"""The two stages around the WKV operator. A program takes one head of a few tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .rwkv7_triton_math import load, standardize, tl, triton
from .rwkv7_triton_math import wkv_inputs as head_inputs
from .rwkv7_triton_math import wkv_output as head_output
from .rwkv7_triton_mixing import blocks, row_tile


@triton.jit
def head_channels(WIDTH: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """This program's channels, which of them exist, and its number among the programs of the same head."""
    heads: tl.constexpr = WIDTH // SIZE
    column = tl.arange(0, BLOCK)[None, :]
    return tl.program_id(0) % heads * SIZE + column, column < SIZE, tl.program_id(0) // heads


@triton.jit
def head_tile(
    tile: tl.tensor, tokens: tl.tensor, channel: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr
) -> tuple:
    token = tile * ROWS + tl.arange(0, ROWS)[:, None]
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
    channel, inside, tile = head_channels(WIDTH, SIZE, BLOCK)
    places, mask = head_tile(tile, tokens, channel, inside, WIDTH, ROWS)
    k, v, v_first, decay, rate, blend = load_all(inputs, places, mask)
    w0, a0, v0, k_k, k_a = load_all(weights, channel, inside)
    store_all(outputs, places, head_inputs(k, v, v_first, decay + w0, rate + a0, blend + v0, k_k, k_a), mask)


@triton.jit(do_not_specialize=["tokens"])
def wkv_output_kernel(
    inputs: tl.tuple,
    weights: tl.tuple,
    output: tl.tensor,
    tokens: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    channel, inside, tile = head_channels(WIDTH, SIZE, BLOCK)
    places, mask = head_tile(tile, tokens, channel, inside, WIDTH, ROWS)
    y, r, k, v, gate = load_all(inputs, places, mask)
    weight, bias, r_k = load_all(weights, channel, inside)
    normed = standardize(y, inside, SIZE, EPS) * weight + bias
    tl.store(output + places, head_output(normed, r, k, v, gate, r_k), mask)


def wkv_inputs(inputs: Sequence[Tensor], weights: Sequence[Tensor], size: int) -> tuple[Tensor, ...]:
    """`inputs` are `k, v, v_first` and the three gates; `weights` are the gates' biases, `k_k` and `k_a`."""
    k = inputs[0]
    batch, length, width = k.shape
    w_log = k.new_empty(batch, length, width // size, size, dtype=torch.float32)
    outputs = w_log, *(torch.empty_like(w_log, dtype=k.dtype) for _ in range(4))
    rows, block, warps = row_tile(size, 8)
    with torch.cuda.device_of(k):
        wkv_inputs_kernel[blocks(batch * length, rows) * (width // size),](
            tuple(inputs), tuple(weights), outputs, batch * length, width, size, rows, block, num_warps=warps
        )
    return outputs


def wkv_output(inputs: Sequence[Tensor], weights: Sequence[Tensor], eps: float) -> Tensor:
    """`inputs` are `y, r, k, v` and the gate; `weights` are the group norm's two and `r_k`."""
    batch, length, heads, size = inputs[0].shape
    output = torch.empty_like(inputs[-1])
    rows, block, warps = row_tile(size, 8)
    with torch.cuda.device_of(output):
        wkv_output_kernel[blocks(batch * length, rows) * heads,](
            tuple(inputs), tuple(weights), output, batch * length, eps, heads * size, size, rows, block, num_warps=warps
        )
    return output
