"""A block's arithmetic as Triton functions, for the prompt kernels and the decode kernels alike.

The arithmetic takes and returns FP32 and works along the last axis. `rwkv7_reference_mixing` specifies it.
"""

from torch import Tensor

from .rwkv7_reference_mixing import MAX_DECAY_RATE, SHORTEST_KEY
from .rwkv7_triton_launch import helper, tl

DECAY_RATE, KEY_FLOOR = tl.constexpr(MAX_DECAY_RATE), tl.constexpr(SHORTEST_KEY)


@helper
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


def affine(weight: Tensor, bias: Tensor | None) -> tuple:
    """A norm's parameters as a kernel's argument, for `load_affine`."""
    return (weight,) if bias is None else (weight, bias)


@helper
def load_affine(norm: tl.tuple, channels: tl.tensor, mask: tl.tensor) -> tuple:
    weight = load(norm[0] + channels, mask)
    bias = tl.zeros_like(weight)
    if len(norm) == 2:
        bias = load(norm[1] + channels, mask)
    return weight, bias


@helper
def load_residual(
    hidden: tl.tensor,
    updates: tl.tensor,
    cells: tl.tensor,
    mask: tl.tensor,
    stride: tl.tensor = 0,
    PARTS: tl.constexpr = 1,
) -> tl.tensor:
    """`hidden` plus `updates`, if there are any. Their PARTS lie `stride` apart."""
    x = load(hidden + cells, mask)
    if updates is not None:
        for part in tl.static_range(PARTS):
            x += load(updates + part * stride + cells, mask)
    return x


@helper
def prefetch(pointers: tl.tensor, mask: tl.tensor) -> None:
    """Starts moving these addresses' cache lines into L2."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
        "=r,l,r",
        [pointers, mask.to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@helper
def total(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, -1, keep_dims=True)


@helper
def centre(x: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr, EPS: tl.constexpr) -> tuple:
    """`x` less its mean, and one over its deviation."""
    centred = tl.where(mask, x - total(x) / SIZE, 0.0)
    return centred, tl.rsqrt(total(centred * centred) / SIZE + EPS)


@helper
def standardize(x: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    """A norm without its weight and bias. `x` is zero outside `mask`, and so is the result."""
    centred, scale = centre(x, mask, SIZE, EPS)
    return centred * scale


@helper
def standardize_backward(grad: tl.tensor, standard: tl.tensor, scale: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """`standard` is the forward result, and `scale` is that of `centre`."""
    return (grad - total(grad) / SIZE - standard * (total(grad * standard) / SIZE)) * scale


@helper
def wkv_inputs(
    k: tl.tensor,
    v: tl.tensor,
    v_first: tl.tensor,
    decay: tl.tensor,
    rate: tl.tensor,
    blend: tl.tensor,
    k_k: tl.tensor,
    k_a: tl.tensor,
) -> tuple:
    """`w_log, k, v, a, b` of a head, from its three gates with their biases added."""
    rate = tl.sigmoid(rate)
    key = k * k_k
    unit_key = key / tl.maximum(tl.sqrt(total(key * key)), KEY_FLOOR)
    w_log = -DECAY_RATE * tl.sigmoid(decay)
    return w_log, k * (1 + (rate - 1) * k_a), v + (v_first - v) * tl.sigmoid(blend), -unit_key, unit_key * rate


@helper
def wkv_output(
    normed: tl.tensor, r: tl.tensor, k: tl.tensor, v: tl.tensor, gate: tl.tensor, r_k: tl.tensor
) -> tl.tensor:
    """A head's output, from its group-normed `y`."""
    return (normed + total(r * k * r_k) * v) * gate
