"""A short prompt takes longer to launch than to compute, so its pass through the blocks is captured too."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .cache_rwkv7 import LayerState
from .graphs_rwkv7 import GRAPH_LOCK, Shelf, capture

MAX_GRAPHS = 24
MAX_TOKENS = 8192
MAX_STATE = 2**24  # elements. A graph keeps its own copy of the state going in and of the one coming out.

Result = tuple[Tensor, list[LayerState]]
Blocks = Callable[[Tensor, Tensor | None, list[LayerState]], Result]


def capacity(tokens: int) -> int:
    """The length of the graph that serves `tokens`: a multiple of 32, and past 128 at most a quarter more."""
    step = max(1 << (tokens - 1).bit_length() >> 3, 32)
    return -(-tokens // step) * step


def _flat(states: list[LayerState]) -> list[Tensor]:
    return [tensor for state in states for tensor in state]


class PromptGraphs:
    """A model's graphs for prompts. They share their working memory."""

    def __init__(self, config: Any, device: torch.device) -> None:
        self.shelf, self.first = Shelf(MAX_GRAPHS, device), None
        self.max_rows = MAX_STATE // (config.num_hidden_layers * config.hidden_size * config.head_dim)
        # Beyond this much arithmetic in a layer, the card sets the pace and not the host.
        work = 0 if device.type != "cuda" else 2**34 if torch.cuda.get_device_capability(device) >= (9, 0) else 2**32
        self.max_tokens = min(work // config.hidden_size**2, MAX_TOKENS)

    def run(self, blocks: Blocks, inputs: Tensor, cu_seqlens: Tensor | None, states: list[LayerState]) -> Result:
        """`blocks(inputs, cu_seqlens, states)`, from a graph where that is faster."""
        rows = len(inputs) if cu_seqlens is None else len(cu_seqlens) - 1
        tokens = capacity(inputs.shape[0] * inputs.shape[1])
        if rows > max(self.max_rows, 1) or tokens > self.max_tokens or torch.is_autocast_enabled("cuda"):
            return blocks(inputs, cu_seqlens, states)

        def build() -> PromptGraph:
            graph = PromptGraph(blocks, inputs, rows, tokens, states, self.first)
            self.first = self.first or graph.replay  # type: ignore[assignment]
            return graph

        with GRAPH_LOCK, self.shelf.borrow((rows, tokens, bool(states)), build) as graph:
            return graph(inputs, cu_seqlens, states)


class PromptGraph:
    """The blocks over one packed row, for a fixed number of sequences whose lengths may change between replays."""

    def __init__(
        self, blocks: Blocks, like: Tensor, rows: int, tokens: int, states: list[LayerState], sharing: Any
    ) -> None:
        self.inputs = like.new_zeros(1, tokens, like.shape[2], dtype=torch.float32)
        self.cu_seqlens = like.new_zeros(rows + 1, dtype=torch.int32)
        self.row_numbers = torch.arange(rows + 1, dtype=torch.int32, device=like.device)
        self.states = [LayerState(*(torch.zeros_like(x, device=like.device) for x in state)) for state in states]
        results: list = []

        def run() -> None:
            results[:] = blocks(self.inputs, self.cu_seqlens, self.states)

        self.replay = capture(run, like.device, sharing)
        self.hidden, self.new_states = results

    def __call__(self, inputs: Tensor, cu_seqlens: Tensor | None, states: list[LayerState]) -> Result:
        tokens = inputs.shape[0] * inputs.shape[1]
        self.inputs[0, :tokens] = inputs.flatten(0, 1)
        if cu_seqlens is None:
            torch.mul(self.row_numbers, inputs.shape[1], out=self.cu_seqlens)
        else:
            self.cu_seqlens.copy_(cu_seqlens)
        if states:
            torch._foreach_copy_(_flat(self.states), _flat(states))
        self.replay()
        copies = iter(torch._foreach_mul(_flat(self.new_states), 1.0))
        return self.hidden[0, :tokens].view(inputs.shape).clone(), list(map(LayerState, copies, copies, copies))
