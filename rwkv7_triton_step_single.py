"""The decode kernels for one token: matrix-vector products, with the norm and token shift folded into them.

Activations are FP32. Every sum has a fixed order, so the same call gives the same bits.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from .matrix_rwkv7 import Matrix
from .rwkv7_step_settings import Launch
from .rwkv7_triton_codes import PLAIN, bits, coding, decode_words, load_scale
from .rwkv7_triton_launch import tl, triton
from .rwkv7_triton_math import affine, load, load_affine, standardize
from .rwkv7_triton_matmul import LINEAR, Product
from .rwkv7_triton_step import SQUARED_RELU, Batch, activate, cached, find_group, only_if, options, pick, wait


@triton.jit
def _load_rows(weight: tl.tensor, rows: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Codes come four to a word, so that a tile of them takes no more registers than it has bytes."""
    PACKED: tl.constexpr = weight.dtype.element_ty == tl.int8
    LENGTH: tl.constexpr = WIDTH // 4 if PACKED else WIDTH
    start = weight.to(tl.pointer_type(tl.int32)) if PACKED else weight
    places = tl.arange(0, triton.next_power_of_2(LENGTH))[None, :]
    cells = start + rows[:, None] * LENGTH + places
    return tl.load(cells, wanted[:, None] & (places < LENGTH), 0, eviction_policy="evict_first")


@triton.jit
def _numbers(tile: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    return tile.to(tl.float32) if CODING == PLAIN else decode_words(tile, CODING)


@triton.jit
def _sum_active_rows(
    weight: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, CODING: tl.constexpr
) -> tl.tensor:
    """`x @ weight`, reading only the rows where `x` is not zero, ROWS of them at a time."""
    active = (x != 0).to(tl.int32)
    place, left = tl.cumsum(active, 0) * active - 1, tl.sum(active, 0)
    y = tl.zeros((triton.next_power_of_2(WIDTH),), tl.float32)
    taken = tl.zeros_like(left)
    while taken < left:
        chosen = place[None, :] == (taken + tl.arange(0, ROWS))[:, None]
        rows = tl.sum(tl.where(chosen, tl.arange(0, x.shape[0])[None, :], 0), 1)
        factors = tl.sum(tl.where(chosen, x[None, :], 0.0), 1)
        y += tl.sum(_numbers(_load_rows(weight, rows, factors != 0, WIDTH), CODING) * factors[:, None], 0)
        taken += ROWS
    return y


@triton.jit(do_not_specialize=["index"])
def _gemv_kernel(
    source: tl.tensor,
    weights: tl.tuple,
    row_scales: tl.tuple,
    outs: tl.tuple,
    batch: tl.tuple,
    index: tl.tensor,
    shift: tl.tensor,
    norm: tl.tuple,
    mixers: tl.tuple,
    value: tl.tensor,
    value_scale: tl.tensor,
    CODING: tl.constexpr,
    SIZES: tl.constexpr,
    ACTIVATIONS: tl.constexpr,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes TILES tiles of ROWS rows of one matrix, loading each while it multiplies the one before."""
    group, block = find_group(tl.program_id(0), SIZES, ROWS * TILES)
    weight, out, size = pick(weights, group), pick(outs, group), pick(SIZES, group)
    first, channels = block * ROWS * TILES, tl.arange(0, triton.next_power_of_2(WIDTH))
    rows, mask = first + tl.arange(0, ROWS), channels < WIDTH
    SPAN: tl.constexpr = triton.next_power_of_2(ROWS * TILES)
    outputs = first + tl.arange(0, SPAN)
    ours = outputs < tl.minimum(size, first + ROWS * TILES)
    tile = _load_rows(weight, rows, rows < size, WIDTH)
    if CODING != PLAIN:
        row_scale = load_scale(pick(row_scales, group) + outputs, ours, CODING)
    # Where a program's value rows are few, fetching them all now beats waiting later for the active ones.
    DENSE: tl.constexpr = TILES == 1 and WIDTH < 1024
    if value is not None and DENSE:
        values = _load_rows(value, outputs, ours, WIDTH)
    if len(norm) > 0:
        scale, bias = load_affine(norm, channels, mask)
        mixer = load(pick(mixers, group) + channels, mask)
        slot = tl.load(batch.slots)
        kept = cached(batch.addresses, index, slot, WIDTH) + channels
    wait(PDL)
    x = load(source + channels, mask)
    if len(norm) > 0:
        before = load(shift + channels, mask)
        x = standardize(x, mask, WIDTH, EPS) * scale + bias
        tl.store(kept, x, only_if((slot >= 0) & (tl.program_id(0) == 0), mask))
        x += (before - x) * mixer

    ys = tl.zeros((SPAN // ROWS, ROWS), tl.float32)
    for step in tl.range(TILES, num_stages=1):
        rows += ROWS
        following = _load_rows(weight, rows, only_if(step + 1 < TILES, rows < size), WIDTH)
        y = tl.sum(_numbers(tile, CODING) * x[None, :], 1)
        ys = tl.where(tl.arange(0, SPAN // ROWS)[:, None] == step, y[None, :], ys)
        tile = following
    y = tl.reshape(ys, SPAN)
    if CODING != PLAIN:
        y *= row_scale

    if len(norm) == 0:
        tl.store(out + outputs, load(out + outputs, ours) + y, ours)
    elif value is None:
        tl.store(out + outputs, activate(y, pick(ACTIVATIONS, group)), ours)
    else:
        activations = tl.where(ours, activate(y, SQUARED_RELU), 0.0)
        if DENSE:
            part = tl.sum(_numbers(values, CODING) * activations[:, None], 0)
        else:
            part = _sum_active_rows(value + first * WIDTH, activations, WIDTH, ROWS, CODING)
        if CODING != PLAIN:
            part *= load_scale(value_scale + channels, mask, CODING)
        tl.store(out + block * WIDTH + channels, part, mask)


class Mixing(NamedTuple):
    """The norm and token shift that a product's input goes through."""

    batch: Batch
    position: int  # of the new shift state among the cache's tensors
    norm: nn.LayerNorm
    shift: Tensor


def _gemv(
    source: Tensor,
    products: Sequence[Product],
    outs: Sequence[Tensor],
    launch: Launch,
    mixing: Mixing | None = None,
    value: Matrix | None = None,
) -> None:
    mixers, matrices, activations = zip(*products, strict=True)
    weights = tuple(map(bits, matrices))
    sizes = tuple(len(weight) for weight in weights)
    norm = affine(mixing.norm.weight, mixing.norm.bias) if mixing else ()
    _gemv_kernel[(sum(triton.cdiv(size, launch.outputs * launch.tiles) for size in sizes),)](
        source,
        weights,
        tuple(matrix.scale for matrix in matrices),
        tuple(outs),
        *((mixing.batch, mixing.position, mixing.shift) if mixing else ((), 0, None)),
        norm,
        mixers,
        *((bits(value), value.scale) if value else (None, None)),
        CODING=coding(matrices[0]),
        SIZES=sizes,
        ACTIVATIONS=activations,
        WIDTH=source.shape[1],
        EPS=mixing.norm.eps if mixing else 0.0,
        ROWS=launch.outputs,
        TILES=launch.tiles,
        **options(launch),
    )


def mix_and_project(hidden: Tensor, mixing: Mixing, products: Sequence[Product], launch: Launch) -> list[Tensor]:
    """For each `(mixer, weight, activation)`, its blend's projection. The weights must be `alike`."""
    outs = [hidden.new_empty(1, len(weight.values)) for _, weight, _ in products]
    _gemv(hidden, products, outs, launch, mixing)
    return outs


def add_projection(hidden: Tensor, x: Tensor, weight: Matrix, launch: Launch) -> None:
    """`hidden += weight @ x`."""
    _gemv(x, [(x, weight, LINEAR)], [hidden], launch)


def feed_forward_parts(
    hidden: Tensor, mixing: Mixing, mixer: Tensor, key: Matrix, value: Matrix, launch: Launch
) -> Tensor:
    """The FFN's update, as each program's share `[parts, width]`. `value` is column-major, of `key`'s dtype."""
    parts = hidden.new_empty(triton.cdiv(len(key.values), launch.outputs * launch.tiles), hidden.shape[1])
    _gemv(hidden, [(mixer, key, SQUARED_RELU.value)], [parts], launch, mixing, value)
    return parts


@triton.jit
def _add_parts_kernel(
    hidden: tl.tensor,
    parts: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rows, mask = tl.arange(0, triton.next_power_of_2(PARTS))[:, None], channels < WIDTH
    wait(PDL)
    x = load(hidden + channels, mask)
    tl.store(hidden + channels, x + tl.sum(load(parts + rows * WIDTH + channels, (rows < PARTS) & mask), 0), mask)


def add_parts(hidden: Tensor, parts: Tensor, launch: Launch) -> None:
    """`hidden += parts.sum(0)`."""
    grid = (triton.cdiv(parts.shape[1], launch.outputs),)
    _add_parts_kernel[grid](hidden, parts, *parts.shape, launch.outputs, **options(launch))
