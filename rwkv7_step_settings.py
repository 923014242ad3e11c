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
    line: int = 64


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
    vector = Launch(4 if width <= 1024 else 8, overlap=overlap)
    if single:
        gemv = vector._replace(outputs=4, tiles=2, ahead=8)
        sparse = Launch(4, 128, 128, overlap=overlap)
        return Plan(vector, vector, gemv, None, None, Launch(8, overlap=overlap), gemv, gemv, sparse)
    wkv = Launch(4, overlap=overlap)
    if capability < (8, 0) or dtype == torch.float32:
        return Plan(vector, vector, None, None, None, wkv, None, None, None)
    block = min(max(1 << (tokens - 1).bit_length(), 16), 64)
    wide = Launch(4, 32 if width <= 2048 else 64, 128, block, stages=4, ahead=512, overlap=overlap)
    deep = wide._replace(outputs=64, tiles=4)
    up = Launch(4, 64, 64, block, stages=3, ahead=256, overlap=overlap)
    if tokens > 128:
        return Plan(vector, vector, None, wide, up, wkv, None, None, None)
    return Plan(vector, vector, wide, wide, up, wkv, deep, wide, deep)
