"""The stages between a block's matrix products, as the model calls them."""

from collections.abc import Sequence

from torch import Tensor, nn

from .rwkv7_reference_mixing import norm_shift_mix as reference_norm_shift_mix
from .rwkv7_reference_mixing import squared_relu as reference_squared_relu
from .rwkv7_reference_mixing import wkv_inputs as reference_wkv_inputs
from .rwkv7_reference_mixing import wkv_output as reference_wkv_output


def norm_shift_mix(
    hidden: Tensor,
    update: Tensor | None,
    norm: nn.Module,
    mixers: Sequence[Tensor],
    previous: Tensor | None,
    cu_seqlens: Tensor | None,
    backend: str,
) -> tuple[Tensor, list[Tensor], Tensor]:
    return reference_norm_shift_mix(hidden, update, norm, mixers, previous, cu_seqlens)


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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    return reference_wkv_inputs(k, v, v_first, gates, biases, k_k, k_a, head_dim)


def wkv_output(
    y: Tensor, r: Tensor, k: Tensor, v: Tensor, gate: Tensor, norm: nn.Module, r_k: Tensor, backend: str
) -> Tensor:
    return reference_wkv_output(y, r, k, v, gate, norm, r_k)


def squared_relu(x: Tensor, backend: str) -> tuple[Tensor, Tensor | None]:
    return reference_squared_relu(x)
