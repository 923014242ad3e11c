"""How each launch of the decode step is tiled, as a function of the model's shape, the batch and the card.

The rules come from `benchmarks/sweep.py` on an H100. Other cards get them scaled by processors and shared memory.
"""

import functools
import math
from itertools import count
from typing import Any, NamedTuple

import torch

SHORT_PROMPT = 128  # tokens
SPARSE_TOKENS = 16  # One tile. With more, hardly any of the FFN's units is zero for them all.
SPARSE_WIDTH = 2048  # A narrower FFN is bound by latency, and skipping units would only add to that.
CODED_TOKENS = 1024  # Up to here, a product reads 8-bit weights directly.


class Launch(NamedTuple):
    warps: int
    outputs: int = 0  # output channels in a tile
    inputs: int = 0  # input channels in a tile, for several tokens
    tokens: int = 0  # tokens in a tile: a power of two, or for a matrix product the sum of two
    tiles: int = 1  # tiles that a program takes in turn, for one token
    parts: int = 1  # programs that share the sum over the inputs
    stages: int = 1  # tiles in flight
    sparse: bool = False  # whether it skips the inputs that are zero for every token
    overlap: bool = False  # whether it starts before its predecessor ends


class Plan(NamedTuple):
    """A matrix product whose launch is None goes to its module, and so to cuBLAS."""

    mix: Launch  # also the launches before the first block and after the last
    wkv: Launch
    rkv: Launch | None = None  # also covers the low-rank inputs, unless it is quantised
    low_rank_in: Launch | None = None
    low_rank_out: Launch | None = None
    output: Launch | None = None
    key: Launch | None = None
    value: Launch | None = None


TimeMix = tuple[Launch | None, Launch, Launch]  # a plan's `rkv`, `low_rank_in` and `low_rank_out`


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

    @property
    def has_bf16(self) -> bool:
        return self.capability >= 80

    def multiplies(self, dtype: torch.dtype) -> bool:
        """Whether `tl.dot` gets tensor cores at full precision."""
        return self.capability >= 80 and dtype != torch.float32


def plan(config: Any, tokens: int, single: bool, coded: bool, dtype: torch.dtype, device: torch.device) -> Plan:
    """For the decode step. `coded` says that the large weights have 8 bits."""
    card, width = Card.of(device), config.hidden_size
    mix = Launch(_power_of_two(width / 128, 4, 16))
    if single:
        launches = _one_token(config, coded, mix, card)
    elif not card.multiplies(dtype):
        launches = Plan(mix, Launch(2))
    else:
        launches = _several_tokens(config, tokens, coded, mix, card)
    return Plan(*_overlapped(launches, card))


def prompt_time_mix(width: int, tokens: int, coded: bool, dtype: torch.dtype, device: torch.device) -> TimeMix | None:
    """With plain weights, one tiling serves short prompts and one the rest, so a new length compiles nothing."""
    card = Card.of(device)
    if not card.multiplies(dtype):
        return None
    if tokens > SHORT_PROMPT:
        rkv = _matmul(tokens, coded, card, 3 * width) if coded and tokens <= CODED_TOKENS else None
        return rkv, Launch(4, 128, 64, 64, stages=4), Launch(8, 128, 32, 128, stages=3)
    return _overlapped(_time_mix(width, SHORT_PROMPT, coded, card), card)


def quantized_product(tokens: int, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Launch | None:
    """One product that reads 8-bit weights, or None where widening them for cuBLAS is quicker."""
    card = Card.of(device)
    if not card.multiplies(dtype) or tokens > CODED_TOKENS:
        return None
    return _matmul(16 if tokens <= 16 else max(tokens, SHORT_PROMPT), True, card, *shape)


def _overlapped(launches: tuple, card: Card) -> tuple:
    return tuple(launch and launch._replace(overlap=card.overlaps) for launch in launches)


def _power_of_two(at_least: float, low: int, high: int) -> int:
    while low < min(at_least, high):
        low *= 2
    return low


def _one_token(config: Any, coded: bool, mix: Launch, card: Card) -> Plan:
    """Each product is one wave of programs: two a processor, or one where a tile fills its registers."""
    width = config.hidden_size
    ranks = [getattr(config, f"{name}_low_rank_dim") for name in ("decay", "a", "v", "gate")]
    warps, programs = _power_of_two(width / 256, 4, 16), card.processors * (2 if width <= 2048 else 1)
    wkv = Launch(min(warps, 8))
    if coded:  # A thread takes twice as many weights from a row, and two rows side by side would be slow to sum.
        warps, programs = warps // 2, programs * 2

    def gemv(*sizes: int) -> Launch:
        tiles = next(n for n in count(1) if sum(-(-size // (8 * n)) for size in sizes) <= max(programs, len(sizes)))
        return Launch(warps, 8, tiles=tiles)

    def at_once(launch: Launch) -> Launch:
        """A narrow model's rows all fit in registers before the input arrives."""
        return launch._replace(outputs=16, tiles=1) if launch.tiles == 2 and width <= 1024 else launch

    rkv, key = at_once(gemv(width, width, width, *([] if coded else ranks))), gemv(config.intermediate_size)
    output = Launch(min(warps, 8), 8 if 1024 < width <= 2048 else 4, tiles=2 if coded and width > 2048 else 1)
    key = at_once(key) if width < 1024 else key
    return Plan(mix, wkv, rkv, gemv(*ranks), None, output, key, Launch(wkv.warps, 16))


def _matmul(tokens: int, coded: bool, card: Card, outputs: float, split: int = 0) -> Launch:
    """About one program a processor, as deeply pipelined as fits. `split` is a sum's length, if it may be cut."""
    if coded and (launch := _large_coded_matmul(tokens, card, outputs, split)):
        return launch
    block_m, block_n = _power_of_two(tokens, 16, 128), 64

    def programs() -> float:
        return outputs / block_n * -(-tokens // block_m)

    if programs() > card.processors and block_m == 128:
        block_n = 128
    crowd = 4 if coded and tokens <= 64 else 1  # While one program decodes its weights, others can load theirs.
    parts = max(int(min(crowd * card.processors / programs(), split / 384, 8 if crowd > 1 else 4)), 1)
    while programs() * parts <= card.processors / 2 and block_m > 16:
        block_m //= 2
    memory = card.shared_memory * (0.85 if programs() * parts <= card.processors else 0.47)
    inputs = 128 if memory >= 4 * 256 * (block_m + block_n) else 64
    stages = min(max(int(memory // (2 * inputs * (block_m + block_n))), 2), 6)
    return Launch(8 if block_n == 128 else 4, block_n, inputs, block_m, parts=parts, stages=stages)


def _large_coded_matmul(tokens: int, card: Card, outputs: float, split: int) -> Launch | None:
    """Decoding a tile of weights holds up the tensor cores, so each should serve as many tokens as fit."""
    if outputs < 4096 or card.shared_memory < 160 << 10:
        return None

    def programs(block_m: int) -> float:
        return outputs / 128 * -(-tokens // block_m)

    def parts(block_m: int) -> int:
        crowd = 2 if tokens <= 64 else 1
        return max(int(min(crowd * card.processors / programs(block_m), split / 1024)), 1)

    def duration(block_m: int) -> float:
        """Decoding takes about as long as 32 more tokens would."""
        return math.ceil(programs(block_m) / card.processors) * (block_m + 32) / parts(block_m)

    if tokens > 128:
        block_m = min((256, 192, 320) if card.capability == 90 else (256, 192), key=duration)  # Others would spill.
        return Launch(8, 128, 64, block_m, parts=parts(block_m), stages=4)
    block_m = _power_of_two(tokens, 16, 128)
    if outputs / 64 > card.processors:  # Two programs share a processor, and one multiplies while the other decodes.
        return Launch(4, 64, 128, block_m, stages=3 if block_m == 128 else 4)
    return Launch(8, 128, 128, block_m, parts=parts(block_m), stages=3) if split >= 4096 else None


def _time_mix(width: int, tokens: int, coded: bool, card: Card) -> TimeMix:
    if tokens <= 64:
        low_rank_out = Launch(4, 64, 64, 16 if tokens * width <= 2**16 else 32, stages=3)
    else:
        low_rank_out = Launch(8, 128, 32, 128, stages=3) if tokens * width > 2**18 else Launch(4, 64, 64, 64, stages=3)
    return _matmul(tokens, coded, card, 3.25 * width), _matmul(tokens, False, card, width / 4), low_rank_out


def _several_tokens(config: Any, tokens: int, coded: bool, mix: Launch, card: Card) -> Plan:
    width, units = config.hidden_size, config.intermediate_size
    matmul = functools.partial(_matmul, tokens, coded, card)
    launches = Plan(mix, Launch(2), *_time_mix(width, tokens, coded, card))
    # Products that are bound by arithmetic are better left to cuBLAS.
    if tokens > (CODED_TOKENS if coded else 128) and tokens * width > 2**19:
        return launches._replace(rkv=None)
    value = matmul(width, units)._replace(sparse=tokens <= SPARSE_TOKENS and width >= SPARSE_WIDTH)
    return launches._replace(output=matmul(width, width), key=matmul(units), value=value)
