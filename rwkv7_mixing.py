"""The stages between a block's matrix products, as the model calls them: each is one kernel, or its PyTorch twin.

`rwkv7_reference_mixing` says what they compute. With gradients, those around the operator are fused by `mix_heads`.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .inspection_rwkv7 import is_ours
from .rwkv7_kernels import MAX_HEAD_SIZE, use_triton
from .rwkv7_reference_mixing import matmul_dtype
from .rwkv7_reference_mixing import norm_shift_mix as reference_norm_shift_mix
from .rwkv7_reference_mixing import squared_relu as reference_squared_relu
from .rwkv7_reference_mixing import wkv_inputs as reference_wkv_inputs
from .rwkv7_reference_mixing import wkv_output as reference_wkv_output
from .rwkv7_remake import remaking


def fuses(backend: str, x: Tensor, norm: Any = None) -> bool:
    """A compiler gets the twins, to fuse them itself. So does a norm that has to be called: hooked or offloaded."""
    if torch.compiler.is_compiling() or not use_triton(backend, x.device):
        return False
    return norm is None or (is_ours(norm) and not norm.weight.is_meta)


def _dense(*args: Any) -> list:
    return [x.contiguous() if isinstance(x, Tensor) else x for x in args]


def _run(stage: Any, *args: Any) -> Any:
    """Without gradients, a stage goes straight to its launcher: autograd would cost as much host time again."""
    function = stage.apply if torch.is_grad_enabled() else stage.plain
    return function(*_dense(*args))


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


def trains_fused(att: Any, x: Tensor) -> bool:
    """Whether `mix_heads` can stand in for a time mix's gates, its two stages and the operator."""
    fits = att.config.head_dim <= MAX_HEAD_SIZE
    return torch.is_grad_enabled() and fits and fuses(att.config.backend, x, att.ln_x)


def mix_heads(
    att: Any,
    projections: Sequence[Tensor],
    blends: Sequence[Tensor],
    state: Tensor | None,
    keep_state: bool,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """The gated output and the final state, with gradients, from `r, k, v, v_first` and the four gates' inputs."""
    from .rwkv7_triton_mixing_training import MixHeads

    norm = att.ln_x
    vectors = att.w0, att.a0, att.v0, att.k_k, att.k_a, norm.weight, norm.bias, att.r_k
    tensors = *_dense(*projections), *blends, *att.reductions, *att.expansions, *_dense(*vectors), state, cu_seqlens
    return MixHeads.apply(att.config.head_dim, norm.eps, keep_state, *tensors)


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
    if torch.is_grad_enabled() or not fuses(backend, k):
        return reference_wkv_inputs(k, v, v_first, gates, biases, k_k, k_a, head_dim)
    from .rwkv7_triton_mixing_heads import operator_inputs

    return operator_inputs(head_dim, _dense(k, v, v_first, *gates), _dense(*biases, k_k, k_a))


def wkv_output(
    y: Tensor, r: Tensor, k: Tensor, v: Tensor, gate: Tensor, norm: Any, r_k: Tensor, backend: str
) -> Tensor:
    if torch.is_grad_enabled() or not fuses(backend, y, norm):
        return reference_wkv_output(y, r, k, v, gate, norm, r_k)
    from .rwkv7_triton_mixing_heads import gated_output

    return gated_output(norm.eps, _dense(y, r, k, v, gate), _dense(norm.weight, norm.bias, r_k))


def squared_relu(x: Tensor, backend: str) -> tuple[Tensor, Tensor | None]:
    if not fuses(backend, x):
        return reference_squared_relu(x)
    from .rwkv7_triton_mixing_relu import SquaredRelu

    return _run(SquaredRelu, x)
