"""What the decode kernels share, and the one that starts every step: the embedding.

The kernels run under CUDA graphs, yet update any cache in place, since they find it through a `Batch` on the device.
On SM90 and later each starts before its predecessor ends, and fetches weights until `wait` lets it read activations.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .rwkv7_step_settings import Launch
from .rwkv7_triton_launch import OPTIONS, helper, tl, triton
from .rwkv7_triton_math import affine, load, load_affine, standardize

IDENTITY, TANH, SIGMOID, SQUARED_RELU = (tl.constexpr(code) for code in range(4))


class Batch(NamedTuple):
    addresses: Tensor  # of each of `Rwkv7Cache.tensors()`
    slots: Tensor  # the cache's row for each of the graph's, negative where there is none
    tokens: Tensor  # how many of each row's columns are real


def options(launch: Launch) -> dict:
    return {"num_warps": launch.warps, "PDL": launch.overlap, "launch_pdl": launch.overlap} | OPTIONS


@helper
def wait(PDL: tl.constexpr) -> None:
    """Waits for the kernel before, and lets the next one start.

    Every program must wait, even one with no work, or the next kernel could overtake the one before.
    """
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@helper
def cached(addresses: tl.tensor, index: tl.tensor, slot: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Where a row of one of the cache's tensors starts."""
    return tl.multiple_of(tl.load(addresses + index).to(tl.pointer_type(tl.float32)), 16) + slot * SIZE


@helper
def only_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`mask & condition`, in a form that Triton's interpreter types correctly for a scalar condition."""
    return tl.where(condition, mask.to(tl.int32), 0) != 0


@helper
def pick(choices: tl.tuple, index: tl.tensor) -> tl.tensor:
    choice = choices[0]
    for i in tl.static_range(1, len(choices)):
        choice = tl.where(index == i, choices[i], choice)
    return choice


@helper
def find_group(block: tl.tensor, sizes: tl.tuple, BLOCK: tl.constexpr) -> tuple:
    """Programs take each matrix of a group in turn, BLOCK outputs at a time. Returns this one's matrix and block."""
    group = tl.zeros_like(block)
    for i in tl.static_range(len(sizes) - 1):
        blocks = (sizes[i] + BLOCK - 1) // BLOCK
        later = (group == i) & (block >= blocks)
        block -= tl.where(later, blocks, 0)
        group += later.to(tl.int32)
    return group, block


@helper
def activate(x: tl.tensor, code: tl.tensor) -> tl.tensor:
    if code == TANH:
        x = 2 * tl.sigmoid(2 * x) - 1
    if code == SIGMOID:
        x = tl.sigmoid(x)
    if code == SQUARED_RELU:
        x = tl.where(x < 0, 0.0, x * x)
    return x


@triton.jit
def _embed_kernel(
    batch: tl.tuple,
    ids: tl.tensor,
    table: tl.tensor,
    norm: tl.tuple,
    out: tl.tensor,
    SHIFTS: tl.constexpr,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, channels = tl.program_id(0), tl.arange(0, triton.next_power_of_2(WIDTH))
    mask = channels < WIDTH
    wait(PDL)
    if row < SHIFTS:
        slot = tl.load(batch.slots)
        shift = cached(batch.addresses, row // 2 * 3 + row % 2 * 2, slot, WIDTH)
        x = load(shift + channels, only_if(slot >= 0, mask))
    else:
        weight, bias = load_affine(norm, channels, mask)
        x = load(table + tl.load(ids + row - SHIFTS) * WIDTH + channels, mask)
        x = standardize(x, mask, WIDTH, EPS) * weight + bias
    tl.store(out + row * WIDTH + channels, x, mask)


def embed(
    batch: Batch, ids: Tensor, table: Tensor, norm: nn.LayerNorm, launch: Launch, shifts: int = 0
) -> list[Tensor]:
    """Copies of the first row's first so many `shifts` states, and the residual stream `[tokens, width]`.

    The copies are for many programs to read while one overwrites the cache's.
    """
    width = table.shape[1]
    out = ids.new_empty(shifts + ids.numel(), width, dtype=torch.float32)
    weights = affine(norm.weight, norm.bias)
    _embed_kernel[(len(out),)](batch, ids, table, weights, out, shifts, width, norm.eps, **options(launch))
    return [out[:shifts], out[shifts:]]
