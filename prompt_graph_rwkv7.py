"""A short prompt takes longer to launch than to compute, so its pass through the blocks is captured too."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .cache_rwkv7 import LayerState
from .graphs_rwkv7 import GRAPH_LOCK, Shelf, capture, take_turn

MAX_GRAPHS = 64
MAX_TOKENS = 8192
MAX_ROWS = 64
STATE_SHARE = 1 / 64  # of the card's memory, at most, for the largest buffer of states

Result = tuple[Tensor, list[LayerState]]
Blocks = Callable[[Tensor, Tensor | None, list[LayerState]], Result]


def capacity(tokens: int) -> int:
    """The length of the graph that serves `tokens`: a multiple of 32, and past 128 at most a quarter more."""
    step = max(1 << (tokens - 1).bit_length() >> 3, 32)
    return -(-tokens // step) * step


def _flat(states: list[LayerState]) -> list[Tensor]:
    return [tensor for state in states for tensor in state]


def _grouped(tensors: Sequence[Tensor]) -> list[LayerState]:
    return list(map(LayerState, tensors[::3], tensors[1::3], tensors[2::3]))


class Buffers:
    """What the graphs for `rows` sequences read and overwrite."""

    def __init__(self, config: Any, hidden: Tensor, rows: int) -> None:
        self.hidden, self.row_numbers = hidden, torch.arange(rows + 1, dtype=torch.int32, device=hidden.device)
        self.cu_seqlens = torch.zeros_like(self.row_numbers)
        shift, wkv = (config.hidden_size,), (config.num_heads, config.head_dim, config.head_dim)
        self.states = [hidden.new_zeros(rows, *shape) for shape in (shift, wkv, shift) * config.num_hidden_layers]

    def first_rows(self, rows: int) -> list[Tensor]:
        return self.states if rows == len(self.states[0]) else [x[:rows] for x in self.states]


class PromptGraphs:
    """A model's graphs for prompts. Each takes one packed row, whose sequences' lengths may change between replays.

    They share their working memory, and the buffers that they read their inputs from and leave their results in.
    """

    def __init__(self, config: Any, device: torch.device, coded: bool) -> None:
        self.config, self.device, self.shelf = config, device, Shelf(MAX_GRAPHS, device)
        self.max_tokens = self.max_rows = 0
        if device.type == "cuda":
            card, width = torch.cuda.get_device_properties(device), config.hidden_size
            # Beyond this much arithmetic in a layer, the card sets the pace and not the host.
            work = {7: 2**32, 8: 2**33}.get(card.major, 3 * 2**33)
            work *= 2 if coded else 1  # Products with 8-bit weights take longer to launch.
            self.max_tokens = min(work // width**2, MAX_TOKENS)
            state_bytes = 4 * config.num_hidden_layers * width * config.head_dim
            self.max_rows = min(max(int(STATE_SHARE * card.total_memory) // state_bytes, 1), MAX_ROWS)
        self.first: Callable[[], object] | None = None
        self.hidden: Tensor | None = None
        self.buffers: dict[int, Buffers] = {}

    def run(self, blocks: Blocks, inputs: Tensor, cu_seqlens: Tensor | None, states: list[LayerState]) -> Result:
        """`blocks(inputs, cu_seqlens, states)`, from a graph where that is faster."""
        rows, tokens = len(inputs) if cu_seqlens is None else len(cu_seqlens) - 1, inputs.shape[0] * inputs.shape[1]
        key = 1 << (rows - 1).bit_length(), capacity(tokens), bool(states)
        if key[0] > self.max_rows or key[1] > self.max_tokens or torch.is_autocast_enabled("cuda"):
            return blocks(inputs, cu_seqlens, states)

        with GRAPH_LOCK, self.shelf.borrow(key, lambda: self._capture(blocks, *key)) as (buffers, replay):
            take_turn(torch.cuda.current_stream(self.device))
            hidden = buffers.hidden[:tokens].view(inputs.shape).copy_(inputs)
            numbers = buffers.row_numbers.clamp(max=rows)  # The graph's other rows are empty sequences.
            if cu_seqlens is None:
                torch.mul(numbers, inputs.shape[1], out=buffers.cu_seqlens)
            else:
                torch.index_select(cu_seqlens, 0, numbers, out=buffers.cu_seqlens)
            if states:
                torch._foreach_copy_(buffers.first_rows(rows), _flat(states))
            replay()
            return hidden.clone(), _grouped(torch._foreach_mul(buffers.first_rows(rows), 1.0))

    def _capture(self, blocks: Blocks, rows: int, tokens: int, resumes: bool) -> tuple[Buffers, Callable[[], object]]:
        if self.hidden is None:
            self.hidden = torch.zeros(self.max_tokens, self.config.hidden_size, dtype=torch.float32, device=self.device)
        if rows not in self.buffers:
            self.buffers[rows] = Buffers(self.config, self.hidden, rows)
        buffers = self.buffers[rows]
        hidden = buffers.hidden[None, :tokens]

        def run() -> None:
            output, states = blocks(hidden, buffers.cu_seqlens, _grouped(buffers.states) if resumes else [])
            torch._foreach_copy_([hidden, *buffers.states], [output, *_flat(states)])

        take_turn(torch.cuda.current_stream(self.device))
        buffers.cu_seqlens.zero_()  # Those of the last call may reach past this graph's tokens.
        replay = capture(run, self.device, self.first)
        self.first = self.first or replay
        return buffers, replay
