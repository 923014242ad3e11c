"""The decode kernels for one token: matrix-vector products, with the norm and token shift folded into them.

Activations are FP32. The residual is FP64 and kept `on_grid`, so that atomic sums into it give the same bits every time.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .rwkv7_step_settings import Launch
from .rwkv7_triton_math import load, standardize, tl, triton
from .rwkv7_triton_step import (
    IDENTITY,
    Batch,
    activate,
    begin,
    cached,
    find_group,
    load_affine,
    norm_weights,
    on_grid,
    only_if,
    options,
    pick,
    prefetch,
    wait,
)


@triton.jit
def _copy_shifts_kernel(
    batch: tl.tuple, shifts: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    layer, half, channels = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    wait(PDL)
    slot = tl.load(batch.slots)
    shift = load(
        cached(batch.addresses, 3 * layer + 2 * half, slot, WIDTH) + channels, only_if(slot >= 0, channels < WIDTH)
    )
    tl.store(shifts + (2 * layer + half) * WIDTH + channels, shift, channels < WIDTH)


def copy_shifts(batch: Batch, layers: int, width: int, launch: Launch) -> Tensor:
    """The shift states `[layers, 2, width]`, for many programs to read while one overwrites the cache's."""
    shifts = batch.slots.new_empty(layers, 2, width, dtype=torch.float32)
    _copy_shifts_kernel[layers, 2](batch, shifts, width, triton.next_power_of_2(width), **options(launch))
    return shifts


@triton.jit(do_not_specialize=["index"])
def _gemv_kernel(
    source: tl.tensor,
    weights: tl.tuple,
    outs: tl.tuple,
    batch: tl.tuple,
    index: tl.tensor,
    shift: tl.tensor,
    norm: tl.tuple,
    mixers: tl.tuple,
    SIZES: tl.constexpr,
    ACTIVATIONS: tl.constexpr,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
    AHEAD: tl.constexpr,
    LINE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin(PDL)
    BLOCK: tl.constexpr = triton.next_power_of_2(WIDTH)
    group, block = find_group(tl.program_id(0), SIZES, ROWS * TILES)
    weight, out, size = pick(weights, group), pick(outs, group), pick(SIZES, group)
    first, channels = block * ROWS * TILES, tl.arange(0, BLOCK)
    rows, mask = first + tl.arange(0, ROWS), channels < WIDTH
    cells = weight + rows[:, None] * WIDTH + channels[None, :]
    tile = tl.load(cells, (rows < size)[:, None] & mask[None, :], 0.0, eviction_policy="evict_first")
    if AHEAD > ROWS:
        lines = tl.arange(0, max(AHEAD * BLOCK // LINE, 1)) * LINE
        ahead = (lines >= ROWS * WIDTH) & (lines < tl.minimum(size - first, AHEAD) * WIDTH)
        prefetch(weight + first * WIDTH + lines, ahead)

    if len(norm) > 0:
        scale, bias = load_affine(norm, channels, mask)
        before, mixer = load(shift + channels, mask), load(pick(mixers, group) + channels, mask)
        slot = tl.load(batch.slots)
        kept = cached(batch.addresses, index, slot, WIDTH) + channels
        wait(PDL)
        x = standardize(load(source + channels, mask), mask, WIDTH, EPS) * scale + bias
        tl.store(kept, x, only_if((slot >= 0) & (tl.program_id(0) == 0), mask))
        x += (before - x) * mixer
    else:
        wait(PDL)
        x = load(source + channels, mask)

    for step in tl.range(1, TILES + 1, num_stages=1):
        cells += ROWS * WIDTH
        wanted = only_if(step < TILES, rows + ROWS < size)
        following = tl.load(cells, wanted[:, None] & mask[None, :], 0.0, eviction_policy="evict_first")
        y = tl.sum(tile.to(tl.float32) * x[None, :], 1)
        if len(norm) > 0:
            tl.store(out + rows, activate(y, pick(ACTIVATIONS, group)), rows < size)
        else:
            tl.atomic_add(out + rows, on_grid(y), rows < size, sem="relaxed")
        tile, rows = following, rows + ROWS


def _gemv(source: Tensor, weights: Sequence[Tensor], outs: Sequence[Tensor], launch: Launch, **mixing: object) -> None:
    sizes = tuple(len(weight) for weight in weights)
    programs = sum(triton.cdiv(size, launch.outputs * launch.tiles) for size in sizes)
    _gemv_kernel[(programs,)](
        source,
        tuple(weights),
        tuple(outs),
        **mixing,
        SIZES=sizes,
        WIDTH=source.shape[1],
        ROWS=launch.outputs,
        TILES=launch.tiles,
        AHEAD=min(launch.ahead, launch.outputs * launch.tiles) if launch.overlap else 0,
        LINE=launch.line,
        **options(launch),
    )


def mix_and_project(
    batch: Batch,
    index: int,
    hidden: Tensor,
    norm: nn.LayerNorm,
    shift: Tensor,
    products: Sequence[tuple[Tensor, Tensor, int]],
    launch: Launch,
) -> list[Tensor]:
    """Norm and token shift, then for each `(mixer, weight [out, in], activation)` its blend's projection.

    The new shift state goes to the cache's tensor number `index`.
    """
    mixers, weights, activations = zip(*products, strict=True)
    outs = [shift.new_empty(1, len(weight)) for weight in weights]
    mixing = {"batch": batch, "index": index, "shift": shift, "norm": norm_weights(norm), "mixers": mixers}
    _gemv(hidden, weights, outs, launch, **mixing, ACTIVATIONS=activations, EPS=norm.eps)
    return outs


def add_projection(hidden: Tensor, x: Tensor, weight: Tensor, launch: Launch) -> None:
    """`hidden += weight @ x`."""
    no_mixing = {"batch": (), "index": 0, "shift": None, "norm": (), "mixers": ()}
    _gemv(x, [weight], [hidden], launch, **no_mixing, ACTIVATIONS=(IDENTITY.value,), EPS=0.0)


@triton.jit
def _sparse_kernel(
    hidden: tl.tensor,
    activations: tl.tensor,
    weight: tl.tensor,
    UNITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_UNITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin(PDL)
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    units = tl.program_id(1) * BLOCK_UNITS + tl.arange(0, BLOCK_UNITS)[:, None]
    wait(PDL)
    x = load(activations + units, units < UNITS)
    needed = (x != 0) & (channels < WIDTH)[None, :]
    tile = tl.load(weight + units * WIDTH + channels[None, :], needed, 0.0, eviction_policy="evict_first")
    tl.atomic_add(hidden + channels, on_grid(tl.sum(tile.to(tl.float32) * x, 0)), channels < WIDTH, sem="relaxed")


def add_sparse_projection(hidden: Tensor, x: Tensor, weight: Tensor, launch: Launch) -> None:
    """`hidden += weight @ x` for a column-major weight, reading only the columns where `x` is not zero."""
    width, units = weight.shape
    grid = triton.cdiv(width, launch.outputs), triton.cdiv(units, launch.inputs)
    _sparse_kernel[grid](hidden, x, weight, units, width, launch.inputs, launch.outputs, **options(launch))
