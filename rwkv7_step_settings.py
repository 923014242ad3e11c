"""How each launch of the decode step is tiled, as a function of the model's shape, the batch and the card."""

from typing import NamedTuple

import torch


class Launch(NamedTuple):
    warps: int = 4
    outputs: int = 0  # output channels in a tile
    inputs: int = 0  # input channels in a tile, where it does not span them all
    tokens: int = 0  # tokens in a tile
    tiles: int = 1  # one token: tiles that a program takes in turn. More: parts that the sum is split into
    stages: int = 1
    ahead: int = 0  # weight rows (one token) or input channels (more) to prefetch while the previous kernel runs
    overlap: int = 0  # the next kernel starts when this one 0: ends, 1: has waited for its own predecessor, 2: starts


class Plan(NamedTuple):
    """A matrix product whose launch is None goes to its module, and so to cuBLAS."""

    edge: Launch  # the launches before the first block and after the last
    mix: Launch
    rkv: Launch | None
    low_rank_in: Launch | None  # used where `rkv` is not, since otherwise that launch covers it
    low_rank_out: Launch | None
    wkv: Launch
    output: Launch | None
    key: Launch | None
    value: Launch | None


def plan(width: int, tokens: int, single: bool, dtype: torch.dtype, device: torch.device) -> Plan:
    capability = torch.cuda.get_device_capability(device) if device.type != "cpu" else (8, 0)
    overlap = int(capability >= (9, 0))
    vector = Launch(min(max(triton_block(width) // 128, 4), 16), overlap=overlap)
    if single:
        gemv = Launch(
            4 if width <= 1024 else 8,
            8 if width <= 2048 else 4,
            tiles=min(max(triton_block(width) // 512, 1), 4) * (1 if width <= 2048 else 4),
            overlap=overlap,
        )
        output = Launch(4 if width <= 2048 else 8, 4, overlap=overlap)
        return Plan(
            vector,
            vector,
            gemv,
            None,
            None,
            Launch(8 if width <= 2048 else 16, overlap=overlap),
            output,
            gemv,
            Launch(4, 16, overlap=overlap),
        )
    wkv = Launch(2, overlap=overlap)
    if capability < (8, 0) or dtype == torch.float32:
        return Plan(vector, vector, None, None, None, wkv, None, None, None)
    block = min(max(triton_block(tokens), 16), 64)
    wide = Launch(4, 32 if width <= 1024 else 64, 128, block, stages=4, ahead=512, overlap=overlap)
    deep = wide._replace(outputs=64, tiles=4)
    up = Launch(4, 64, 64, block, stages=3, ahead=256, overlap=overlap)
    if tokens > 128 and width > 1024:
        return Plan(vector, vector, None, wide._replace(tokens=32), up, wkv, None, None, None)
    return Plan(vector, vector, wide, wide, up, wkv, deep, wide, deep)


def triton_block(size: int) -> int:
    return 1 << (size - 1).bit_length()
