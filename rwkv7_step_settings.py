"""How each launch of the decode step is tiled, as a function of the model's shape, the batch and the card.

The rules come from `benchmarks/sweep.py` on an H100. Other cards get them scaled by processors and shared memory.
"""

from itertools import count
from typing import Any, NamedTuple

import torch


class Launch(NamedTuple):
    warps: int
    outputs: int = 0  # output channels in a tile
    inputs: int = 0  # input channels in a tile, for several tokens
    tokens: int = 0  # tokens in a tile
    tiles: int = 1  # tiles that a program takes in turn, for one token
    parts: int = 1  # programs that share the sum over the inputs
    stages: int = 1  # tiles in flight
    overlap: bool = False  # whether it starts before its predecessor ends


class Plan(NamedTuple):
    """A matrix product whose launch is None goes to its module, and so to cuBLAS."""

    mix: Launch  # also the launches before the first block and after the last
    wkv: Launch
    rkv: Launch | None = None  # also covers the low-rank inputs
    low_rank_in: Launch | None = None
    low_rank_out: Launch | None = None
    output: Launch | None = None
    key: Launch | None = None
    value: Launch | None = None


class Card(NamedTuple):
    capability: int
    processors: int
    shared_memory: int  # bytes

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type == "cpu":  # Triton's interpreter
            return cls(80, 8, 160 << 10)
        card = torch.cuda.get_device_properties(device)
        return cls(10 * card.major + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin)

    @property
    def overlaps(self) -> bool:
        """Whether a kernel can start before its predecessor ends."""
        return self.capability >= 90

    def multiplies(self, dtype: torch.dtype) -> bool:
        """Whether `tl.dot` gets tensor cores at full precision."""
        return self.capability >= 80 and dtype != torch.float32


def prompt_low_rank(dtype: torch.dtype, device: torch.device) -> tuple[Launch, Launch] | None:
    """The two low-rank products of a prompt. One tiling serves every length, so that a new length compiles nothing."""
    if not Card.of(device).multiplies(dtype):
        return None
    return Launch(4, 128, 64, 64, stages=4), Launch(8, 128, 32, 128, stages=3)


def plan(config: Any, tokens: int, single: bool, dtype: torch.dtype, device: torch.device) -> Plan:
    card, width = Card.of(device), config.hidden_size
    mix = Launch(_power_of_two(width / 128, 4, 16))
    if single:
        launches = _one_token(config, mix, card)
    elif not card.multiplies(dtype):
        launches = Plan(mix, Launch(2))
    else:
        launches = _several_tokens(config, tokens, mix, card)
    return Plan(*(launch and launch._replace(overlap=card.overlaps) for launch in launches))  # type: ignore[arg-type]


def _power_of_two(at_least: float, low: int, high: int) -> int:
    while low < min(at_least, high):
        low *= 2
    return low


def _one_token(config: Any, mix: Launch, card: Card) -> Plan:
    """Each product is one wave of programs: two a processor, or one where a tile fills its registers."""
    width = config.hidden_size
    ranks = [getattr(config, f"{name}_low_rank_dim") for name in ("decay", "a", "v", "gate")]
    warps, programs = _power_of_two(width / 256, 4, 16), card.processors * (2 if width <= 2048 else 1)

    def gemv(*sizes: int) -> Launch:
        tiles = next(n for n in count(1) if sum(-(-size // (8 * n)) for size in sizes) <= max(programs, len(sizes)))
        return Launch(warps, 8, tiles=tiles)

    def at_once(launch: Launch) -> Launch:
        """A narrow model's rows all fit in registers before the input arrives."""
        return launch._replace(outputs=16, tiles=1) if launch.tiles == 2 and width <= 1024 else launch

    rkv, key = at_once(gemv(width, width, width, *ranks)), gemv(config.intermediate_size)
    output = Launch(min(warps, 8), 8 if 1024 < width <= 2048 else 4)
    wkv = Launch(min(warps, 8))
    return Plan(mix, wkv, rkv, output=output, key=at_once(key) if width < 1024 else key, value=Launch(wkv.warps, 16))


def _several_tokens(config: Any, tokens: int, mix: Launch, card: Card) -> Plan:
    width, units = config.hidden_size, config.intermediate_size

    def matmul(outputs: float, split: int = 0) -> Launch:
        """About one program a processor, as deeply pipelined as fits. `split` is a sum's length, if it may be cut."""
        block_m, block_n = _power_of_two(tokens, 16, 128), 64

        def programs() -> float:
            return outputs / block_n * -(-tokens // block_m)

        if programs() > card.processors and block_m == 128:
            block_n = 128
        parts = max(int(min(card.processors / programs(), split / 384, 4)), 1)
        while programs() * parts <= card.processors / 2 and block_m > 16:
            block_m //= 2
        memory = card.shared_memory * (0.85 if programs() * parts <= card.processors else 0.47)
        inputs = 128 if memory >= 4 * 256 * (block_m + block_n) else 64
        stages = min(max(int(memory // (2 * inputs * (block_m + block_n))), 2), 6)
        return Launch(8 if block_n == 128 else 4, block_n, inputs, block_m, parts=parts, stages=stages)

    if tokens <= 64:
        low_rank_out = Launch(4, 64, 64, 16 if tokens * width <= 2**16 else 32, stages=3)
    else:
        low_rank_out = Launch(8, 128, 32, 128, stages=3) if tokens * width > 2**18 else Launch(4, 64, 64, 64, stages=3)
    launches = Plan(mix, Launch(2), low_rank_in=matmul(width / 4), low_rank_out=low_rank_out)
    if tokens > 128 and tokens * width > 2**19:  # Bound by arithmetic, at which cuBLAS is better.
        return launches
    return launches._replace(
        rkv=matmul(3.25 * width), output=matmul(width, width), key=matmul(units), value=matmul(width, units)
    )
