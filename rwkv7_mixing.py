"""The stages between a block's matrix products, as the model calls them: each is one kernel, or its PyTorch twin.

`rwkv7_reference_mixing` says what they compute.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .inspection_rwkv7 import is_ours
from .rwkv7_kernels import use_triton
from .rwkv7_reference_mixing import matmul_dtype
from .rwkv7_reference_mixing import norm_shift_mix as reference_norm_shift_mix
from .rwkv7_reference_mixing import squared_relu as reference_squared_relu
from .rwkv7_reference_mixing import wkv_inputs as reference_wkv_inputs
from .rwkv7_reference_mixing import wkv_output as reference_wkv_output


def _fuses(backend: str, x: Tensor, norm: Any = None) -> bool:
    """A compiler gets the twins, to fuse them itself. So does a norm that has to be called: hooked or offloaded."""
    if torch.compiler.is_compiling() or not use_triton(backend, x.device) or torch.is_grad_enabled():
        return False
    return norm is None or (is_ours(norm) and not norm.weight.is_meta)


def _dense(*tensors: Tensor | None) -> list[Any]:
    return [x if x is None else x.contiguous() for x in tensors]


def norm_shift_mix(
    hidden: Tensor,
    update: Tensor | None,
    norm: Any,
    mixers: Sequence[Tensor],
    previous: Tensor | None,
    cu_seqlens: Tensor | None,
    backend: str,
) -> tuple[Tensor, list[Tensor], Tensor]:
    if not _fuses(backend, hidden, norm):
        return reference_norm_shift_mix(hidden, update, norm, mixers, previous, cu_seqlens)
    from .rwkv7_triton_mixing_shift import norm_shift_mix as fused

    hidden, update, weight, bias, previous = _dense(hidden, update, norm.weight, norm.bias, previous)
    hidden, last, *blends = fused(
        hidden, update, weight, bias, _dense(*mixers), previous, cu_seqlens, norm.eps, matmul_dtype(mixers[0])
    )
    return hidden, blends, last


def wkv_inputs(
    k: Tensor,
    v: Tensor,
    v_first: Tensor,
    gates: Sequence[Tensor],
    biases: Sequence[Tensor],
    k_k: Tensor,
    k_a: Tensor,
    head_dim: int,
    backend: str,
) -> tuple[Tensor, ...]:
    if not _fuses(backend, k):
        return reference_wkv_inputs(k, v, v_first, gates, biases, k_k, k_a, head_dim)
    from .rwkv7_triton_mixing_heads import wkv_inputs as fused

    return fused(_dense(k, v, v_first, *gates), _dense(*biases, k_k, k_a), head_dim)


def wkv_output(
    y: Tensor, r: Tensor, k: Tensor, v: Tensor, gate: Tensor, norm: Any, r_k: Tensor, backend: str
) -> Tensor:
    if not _fuses(backend, y, norm):
        return reference_wkv_output(y, r, k, v, gate, norm, r_k)
    from .rwkv7_triton_mixing_heads import wkv_output as fused

    return fused(_dense(y, r, k, v, gate), _dense(norm.weight, norm.bias, r_k), norm.eps)


def squared_relu(x: Tensor, backend: str) -> tuple[Tensor, Tensor | None]:
    if not _fuses(backend, x):
        return reference_squared_relu(x)
    from .rwkv7_triton_mixing_relu import squared_relu as fused

    return fused(x.contiguous())
