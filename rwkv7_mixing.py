"""The stages between a block's matrix products, as the model calls them: each is one kernel, or its PyTorch twin.

`rwkv7_reference_mixing` says what they compute.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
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
from .rwkv7_remake import Product, remaking


def fuses(backend: str, x: Tensor, norm: Any = None) -> bool:
    """A compiler gets the twins, to fuse them itself. So does a norm that has to be called: hooked or offloaded."""
    if torch.compiler.is_compiling() or not use_triton(backend, x.device):
        return False
    return norm is None or (is_ours(norm) and not norm.weight.is_meta)


def _run(stage: Any, *args: Any) -> Any:
    """Without gradients, a stage goes straight to its launcher: autograd would cost as much host time again."""
    function = stage.apply if torch.is_grad_enabled() else stage.plain
    return function(*[x.contiguous() if isinstance(x, Tensor) else x for x in args])


def saving_memory(backend: str, x: Tensor) -> AbstractContextManager:
    """Within this, only the projections, the operator and the squared ReLU keep results for the backward pass."""
    return (torch.is_grad_enabled() and fuses(backend, x) and remaking()) or nullcontext()


def norm_shift_mix(
    hidden: Tensor,
    update: Tensor | None,
    norm: Any,
    mixers: Sequence[Tensor],
    previous: Tensor | None,
    cu_seqlens: Tensor | None,
    backend: str,
) -> tuple[Tensor, list[Tensor], Tensor]:
    if not fuses(backend, hidden, norm):
        return reference_norm_shift_mix(hidden, update, norm, mixers, previous, cu_seqlens)
    from .rwkv7_triton_mixing_shift import NormShiftMix

    tensors = update, hidden, cu_seqlens, previous, norm.bias, norm.weight, *mixers
    *blends, hidden, last = _run(NormShiftMix, norm.eps, matmul_dtype(mixers[0]), *tensors)
    return hidden, blends, last


def expand(x: Tensor, weight: Tensor, backend: str) -> Tensor:
    """`x @ weight`, the second half of a low-rank gate."""
    return Product.apply(x, weight.to(x.dtype)) if torch.is_grad_enabled() and fuses(backend, x) else x @ weight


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
    if not fuses(backend, k):
        return reference_wkv_inputs(k, v, v_first, gates, biases, k_k, k_a, head_dim)
    from .rwkv7_triton_mixing_heads import WkvInputs

    return _run(WkvInputs, head_dim, k, v, v_first, *gates, *biases, k_k, k_a)


def wkv_output(
    y: Tensor, r: Tensor, k: Tensor, v: Tensor, gate: Tensor, norm: Any, r_k: Tensor, backend: str
) -> Tensor:
    if not fuses(backend, y, norm):
        return reference_wkv_output(y, r, k, v, gate, norm, r_k)
    from .rwkv7_triton_mixing_heads import WkvOutput

    return _run(WkvOutput, norm.eps, y, r, k, v, gate, norm.weight, norm.bias, r_k)


def squared_relu(x: Tensor, backend: str) -> tuple[Tensor, Tensor | None]:
    if not fuses(backend, x):
        return reference_squared_relu(x)
    from .rwkv7_triton_mixing_relu import SquaredRelu

    return _run(SquaredRelu, x)
