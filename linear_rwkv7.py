"""The model's large matrix products. Each is its module's own call, unless a quicker way gives the same answer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .inspection_rwkv7 import is_plain_linear
from .matrix_rwkv7 import Matrix, alike
from .quantization_rwkv7 import holds_codes, quantized_linear
from .rwkv7_cpu_matmul import over_rows, product
from .rwkv7_kernels import use_triton
from .rwkv7_reference import is_eager_on_cpu
from .rwkv7_step_settings import Card, prompt_time_mix

FP16_ROWS = 32  # From here on, a product that is emulated costs more than converting its weight.


def _is_inference(x: Tensor) -> bool:
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.is_autocast_enabled(x.device.type))


def is_cpu_inference(x: Tensor, backend: str) -> bool:
    """Whether the CPU's own routines may stand in for the modules. `backend="torch"` keeps to the modules."""
    return backend == "auto" and is_eager_on_cpu(x) and _is_inference(x)


def _bf16_card(module: nn.Module, x: Tensor, backend: str) -> Card | None:
    """The card, if this is a plain bf16 product on one that runs the kernels."""
    plain = x.is_cuda and x.dtype == torch.bfloat16 and _is_inference(x) and is_plain_linear(module)
    return Card.of(x.device) if plain and use_triton(backend, x.device) else None


def linear(module: Any, x: Tensor, backend: str) -> Tensor:
    """`module(x)`."""
    if holds_codes(module):
        return quantized_linear(module, x, backend)
    if (card := _bf16_card(module, x, backend)) and not card.has_bf16 and x.numel() >= FP16_ROWS * x.shape[-1]:
        return _in_fp16(x, module.weight)
    if is_cpu_inference(x, backend) and is_plain_linear(module) and module.weight.dtype == x.dtype:
        return _on_cpu(x, module.weight.t())
    return module(x)


def low_rank(x: Tensor, weight: Tensor, backend: str) -> Tensor:
    """`x @ weight`: the first half of a low-rank gate, or the second."""
    if is_cpu_inference(x, backend) and is_eager_on_cpu(weight) and weight.dtype == x.dtype:
        return _on_cpu(x, weight)
    return x @ weight


def _on_cpu(x: Tensor, matrix: Tensor) -> Tensor:
    return over_rows(x, lambda rows: product(matrix.detach(), rows))


def _in_fp16(x: Tensor, weight: Tensor) -> Tensor:
    """A bf16 product on fp16 tensor cores. A power of two brings each row into range, and keeps its digits."""
    rows = x.flatten(0, -2)
    largest = torch.linalg.vector_norm(rows, torch.inf, -1, keepdim=True)
    scale = (largest.float().clamp(min=2**-64).log2().ceil() - 12).exp2()
    rows = torch.div(rows, scale, out=torch.empty_like(rows, dtype=torch.float16))
    y = torch.mm(rows, weight.half().t(), out_dtype=torch.float32)
    return torch.mul(y, scale, out=torch.empty_like(y, dtype=x.dtype)).view(*x.shape[:-1], -1)


def add_linear(residual: Tensor, module: Any, x: Tensor, backend: str) -> Tensor:
    """`residual + module(x)`. It may overwrite `residual`, which is FP32."""
    if not ((card := _bf16_card(module, x, backend)) and card.has_bf16):
        return residual + linear(module, x, backend)
    rows = residual.view(-1, residual.shape[-1])
    torch.addmm(rows, x.flatten(0, -2), module.weight.t(), out_dtype=rows.dtype, out=rows)
    return residual


def fused_projections(att: Any, blends: Sequence[Tensor]) -> list[Tensor] | None:
    """`att.project(blends)` in fewer launches; or None where it is left to cuBLAS, as it is with gradients."""
    x = blends[0]
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not use_triton(att.config.backend, x.device):
        return None
    if x.dtype != att.w1.dtype or x.numel() >= 2**31:
        return None
    if not (alike(map(Matrix, att.reductions)) and alike(map(Matrix, att.expansions))):
        return None
    if not (launches := prompt_time_mix(x.shape[-1], x.shape[:-1].numel(), holds_codes(att.key), x.dtype, x.device)):
        return None
    from .rwkv7_products import time_mix_projections

    with torch.cuda.device_of(x):
        return time_mix_projections(att, blends, *launches)
