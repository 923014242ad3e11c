"""The model's large matrix products. Each is its module's own call, unless a quicker way gives the same answer."""

import torch
from torch import Tensor, nn

from .inspection_rwkv7 import is_plain_linear


def _is_inference(x: Tensor) -> bool:
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.is_autocast_enabled(x.device.type))


def linear(module: nn.Module, x: Tensor) -> Tensor:
    """`module(x)`."""
    return module(x)


def add_linear(residual: Tensor, module: nn.Module, x: Tensor) -> Tensor:
    """`residual + module(x)`. It may overwrite `residual`, which is FP32."""
    if not (x.is_cuda and x.dtype == torch.bfloat16 and _is_inference(x) and is_plain_linear(module)):
        return residual + linear(module, x)
    rows = residual.view(-1, residual.shape[-1])
    torch.addmm(rows, x.flatten(0, -2), module.weight.t(), out_dtype=rows.dtype, out=rows)
    return residual
