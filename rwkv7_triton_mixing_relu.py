"""The channel mix's squared ReLU. A program takes whole rows, since in fp16 each token has a scale of its own."""

import torch
from torch import Tensor

from .rwkv7_reference_mixing import FP16_SAFE_ROOT
from .rwkv7_triton_math import load, tl, triton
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


def squared_relu(x: Tensor) -> tuple[Tensor, Tensor | None]:
    width = x.shape[-1]
    tokens = x.numel() // width
    output = torch.empty_like(x)
    scale = x.new_empty(*x.shape[:-1], 1, dtype=torch.float32) if x.dtype == torch.float16 else None
    rows, block, warps = row_tile(width)
    with torch.cuda.device_of(x):
        squared_relu_kernel[blocks(tokens, rows),](x, output, scale, tokens, width, rows, block, num_warps=warps)
    return output, scale
