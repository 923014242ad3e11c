"""The decode kernel for the residual, norm and token shift of several tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .rwkv7_step_settings import Launch
from .rwkv7_triton_launch import tl, triton
from .rwkv7_triton_math import affine, load, load_affine, load_residual, standardize
from .rwkv7_triton_step import Batch, cached, only_if, options, wait


@triton.jit(do_not_specialize=["index"])
def _mix_kernel(
    batch: tl.tuple,
    index: tl.tensor,
    hidden: tl.tensor,
    updates: tl.tensor,
    norm: tl.tuple,
    mixers: tl.tuple,
    summed: tl.tensor,
    out: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, channels = tl.program_id(0), tl.arange(0, triton.next_power_of_2(WIDTH))
    row, column = token // COLUMNS, token % COLUMNS
    mask, cells, stride = channels < WIDTH, token * WIDTH + channels, tl.num_programs(0) * WIDTH
    weight, bias = load_affine(norm, channels, mask)
    blends = [load(mixer + channels, mask) for mixer in mixers]
    slot = tl.load(batch.slots + row)
    # A row's first program alone touches its shift state.
    kept, keeps = cached(batch.addresses, index, slot, WIDTH) + channels, only_if((slot >= 0) & (column == 0), mask)
    before = load(kept, keeps)
    wait(PDL)

    x = load_residual(hidden, updates, cells, mask, stride, PARTS)
    tl.store(summed + cells, x, mask)
    x = standardize(x, mask, WIDTH, EPS) * weight + bias
    last = x
    if COLUMNS > 1:
        # The token before this one; or, for the first token, the last.
        other = row * COLUMNS + tl.where(column == 0, tl.load(batch.tokens).to(tl.int32), column) - 1
        last = load_residual(hidden, updates, other * WIDTH + channels, mask, stride, PARTS)
        last = standardize(last, mask, WIDTH, EPS) * weight + bias
        before = tl.where(column == 0, before, last)
    tl.store(kept, last, keeps)
    for i in tl.static_range(len(mixers)):  # An idle row gets zeros, so that it fires none of the FFN's units.
        tl.store(out + i * stride + cells, tl.where(slot >= 0, x + (before - x) * blends[i], 0.0), mask)
    if len(mixers) == 0:
        tl.store(out + cells, x, mask)


def norm_shift_mix(
    batch: Batch,
    index: int,
    hidden: Tensor,
    updates: Tensor | None,
    norm: nn.LayerNorm,
    mixers: Sequence[Tensor],
    launch: Launch,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Adds `updates [parts, tokens, width]` to the residual. Returns it, and a blend for each mixer or else its norm.

    The last token's norm goes to the cache's tensor number `index`.
    """
    summed, width = torch.empty_like(hidden, dtype=torch.float32), hidden.shape[1]
    out = norm.weight.new_empty(len(mixers), *hidden.shape) if out is None else out
    _mix_kernel[(len(hidden),)](
        batch,
        index,
        hidden,
        updates,
        affine(norm.weight, norm.bias),
        tuple(mixers),
        summed,
        out,
        PARTS=0 if updates is None else len(updates),
        WIDTH=width,
        COLUMNS=len(hidden) // len(batch.slots),
        EPS=norm.eps,
        **options(launch),
    )
    return summed, out
