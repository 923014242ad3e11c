"""The channel mix's squared ReLU. A program takes whole rows, since in fp16 each token has a scale of its own."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .rwkv7_reference_mixing import FP16_SAFE_ROOT
from .rwkv7_triton_launch import launch, tl, triton
from .rwkv7_triton_math import load
from .rwkv7_triton_mixing import blocks, row_tile

SAFE_ROOT = tl.constexpr(FP16_SAFE_ROOT)


@triton.jit
def whole_rows(tokens: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    return token, token.to(tl.int64) * WIDTH + channel, (token < tokens) & (channel < WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def squared_relu_kernel(
    inputs: tl.tensor,
    outputs: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, places, mask = whole_rows(tokens, WIDTH, ROWS, BLOCK)
    x = load(inputs + places, mask)
    if scales is not None:
        root = tl.maximum(tl.max(x, 1, keep_dims=True) / SAFE_ROOT, 1.0)
        tl.store(scales + token, root * root, token < tokens)
        x *= 1 / root
    tl.store(outputs + places, tl.where(x < 0, 0.0, x * x), mask)


@triton.jit(do_not_specialize=["tokens"])
def squared_relu_backward_kernel(
    outputs: tl.tensor,
    scales: tl.tensor,
    d_outputs: tl.tensor,
    d_inputs: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Works from the result, which the next projection keeps anyway, so the input need not be kept too."""
    token, places, mask = whole_rows(tokens, WIDTH, ROWS, BLOCK)
    grad = 2 * tl.sqrt(load(outputs + places, mask)) * load(d_outputs + places, mask)
    if scales is not None:
        grad *= tl.rsqrt(tl.load(scales + token, token < tokens, 1.0))
    tl.store(d_inputs + places, grad, mask)


def _launch(kernel: Any, x: Tensor, *args: Tensor | None) -> None:
    width = x.shape[-1]
    tokens = x.numel() // width
    rows, block, warps = row_tile(width)
    launch(kernel, blocks(tokens, rows), x, x, *args, tokens, width, rows, block, num_warps=warps)


class SquaredRelu(torch.autograd.Function):
    @staticmethod
    def plain(x: Tensor) -> tuple[Tensor, Tensor | None]:
        output = torch.empty_like(x)
        scale = x.new_empty(*x.shape[:-1], 1, dtype=torch.float32) if x.dtype == torch.float16 else None
        _launch(squared_relu_kernel, x, output, scale)
        return output, scale

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
        output, scale = SquaredRelu.plain(x)
        ctx.save_for_backward(output, scale)
        if scale is not None:
            ctx.mark_non_differentiable(scale)
        return output, scale

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor | None) -> Tensor:
        output, scale = ctx.saved_tensors
        d_x = torch.empty_like(output)
        _launch(squared_relu_backward_kernel, output, scale, grad.contiguous(), d_x)
        return d_x
