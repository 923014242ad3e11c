"""The stages between a block's matrix products, in PyTorch: their specification, and the CPU and MPS path.

Each stage computes in FP32 and hands the next matrix product its own dtype. The residual stream stays FP32.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_DECAY_RATE = math.exp(-0.5)
SHORTEST_KEY = 1e-12
FP16_SAFE_ROOT = 32.0  # Squares stay 64 times under fp16's maximum, which leaves room for the sum that follows.


def matmul_dtype(parameter: Tensor) -> torch.dtype:
    """The dtype that a model with this parameter multiplies matrices in."""
    device = parameter.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else parameter.dtype


def shift(x: Tensor, previous: Tensor | None, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns each token's predecessor and each sequence's last token. `previous` precedes each sequence's first."""
    if previous is None:
        previous = x.new_zeros(len(x) if cu_seqlens is None else len(cu_seqlens) - 1, x.shape[-1])
    if cu_seqlens is None:
        return torch.cat([previous[:, None], x[:, :-1]], dim=1), x[:, -1].clone()

    starts, ends = cu_seqlens[:-1], cu_seqlens[1:]
    empty = starts == ends
    before = F.pad(x[0], (0, 0, 1, 0))
    spare = len(before) - 1  # Empty sequences write to a row that is then dropped.
    before = before.index_put((starts.masked_fill(empty, spare),), previous)
    return before[None, :spare], torch.where(empty[:, None], previous, x[0, ends - 1])


def norm_shift_mix(
    hidden: Tensor,
    update: Tensor | None,
    norm: nn.Module,
    mixers: Sequence[Tensor],
    previous: Tensor | None,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, list[Tensor], Tensor]:
    """Adds `update` to the residual, normalises it, and blends each token with its predecessor once per mixer.

    Returns the residual, the blends, and the shift state: each sequence's last normalised token.
    """
    if update is not None:
        hidden = hidden + update
    x = norm(hidden)
    before, last = shift(x, previous, cu_seqlens)
    step, dtype = before - x, matmul_dtype(mixers[0])
    return hidden, [torch.addcmul(x, step, mixer).to(dtype) for mixer in mixers], last


def wkv_inputs(
    k: Tensor,
    v: Tensor,
    v_first: Tensor,
    gates: Sequence[Tensor],
    biases: Sequence[Tensor],
    k_k: Tensor,
    k_a: Tensor,
    head_dim: int,
) -> tuple[Tensor, ...]:
    """Turns projections `[B, T, C]` into the operator's `w_log, k, v, a, b`, each `[B, T, H, N]`.

    `gates` and `biases` are those of the decay, the learning rate and the value mix. `w_log` stays FP32.
    """

    def heads(x: Tensor) -> Tensor:
        return x.float().unflatten(-1, (-1, head_dim))

    gates = [heads(gate.float() + bias).sigmoid() for gate, bias in zip(gates, biases, strict=True)]
    w_log, *others = head_inputs(heads(k), heads(v), heads(v_first), gates, heads(k_k), heads(k_a))
    return w_log, *(x.to(k.dtype) for x in others)


def head_inputs(
    k: Tensor, v: Tensor, v_first: Tensor, gates: Sequence[Tensor], k_k: Tensor, k_a: Tensor
) -> tuple[Tensor, ...]:
    """The arithmetic of `wkv_inputs`: all in FP32, a head along the last axis, and `gates` after their sigmoids."""
    decay, rate, blend = gates
    key = k * k_k
    unit_key = key / torch.linalg.vector_norm(key, 2, -1, True).clamp_min(SHORTEST_KEY)
    return decay * -MAX_DECAY_RATE, k.lerp(k * rate, k_a), v.lerp(v_first, blend), unit_key.neg(), unit_key * rate


def wkv_output(y: Tensor, r: Tensor, k: Tensor, v: Tensor, gate: Tensor, norm: nn.Module, r_k: Tensor) -> Tensor:
    """Normalises each head of `y`, adds the token's own bonus and applies the gate: `[B, T, H, N]` to `[B, T, C]`."""
    normed = norm(y.reshape(-1, gate.shape[-1])).view(y.shape)
    return head_output(normed, r.float(), k, v, gate.reshape(y.shape), r_k).flatten(2).to(gate.dtype)


def head_output(normed: Tensor, r: Tensor, k: Tensor, v: Tensor, gate: Tensor, r_k: Tensor) -> Tensor:
    """The arithmetic of `wkv_output` after its norm, with a head along the last axis."""
    return normed.addcmul((r * k * r_k).sum(-1, True), v) * gate


def squared_relu(x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns `relu(x)^2 / scale` and `scale`: None, or in fp16 a factor per token that keeps the result finite."""
    if x.dtype != torch.float16:
        return torch.relu(x).square(), None
    root = (x.detach().amax(-1, keepdim=True).float() / FP16_SAFE_ROOT).clamp(min=1)
    return (torch.relu(x) / root).square().half(), root.square()
