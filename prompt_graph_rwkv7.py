"""A short prompt takes longer to launch than to compute, so its pass through the blocks is captured too."""

from collections.abc import Callable

import torch
from torch import Tensor

from .cache_rwkv7 import LayerState
from .graphs_rwkv7 import capture

MAX_ROWS = 8
MAX_ELEMENTS = 2**21  # tokens x width. Beyond this the card, not the host, sets the pace.

Blocks = Callable[[Tensor, Tensor | None, list[LayerState]], tuple[Tensor, list[LayerState]]]


def capacity(tokens: int) -> int:
    """The length of the graph that serves `tokens`: 32, 64, 96, 128, 192, 256, 384 and so on."""
    step = max(1 << (tokens - 1).bit_length() >> 2, 32)
    return -(-tokens // step) * step


def _flat(states: list[LayerState]) -> list[Tensor]:
    return [tensor for state in states for tensor in state]


class PromptGraph:
    """The blocks over one packed row, for a fixed number of sequences whose lengths may change between replays."""

    def __init__(self, blocks: Blocks, like: Tensor, rows: int, tokens: int, states: list[LayerState]) -> None:
        self.inputs = like.new_zeros(1, tokens, like.shape[2], dtype=torch.float32)
        self.cu_seqlens = like.new_zeros(rows + 1, dtype=torch.int32)
        self.row_numbers = torch.arange(rows + 1, dtype=torch.int32, device=like.device)
        self.states = [LayerState(*map(torch.zeros_like, state)) for state in states]
        results: list = []

        def run() -> None:
            results[:] = blocks(self.inputs, self.cu_seqlens, self.states)

        self.replay = capture(run, like.device)
        self.hidden, self.new_states = results

    def __call__(
        self, inputs: Tensor, cu_seqlens: Tensor | None, states: list[LayerState]
    ) -> tuple[Tensor, list[LayerState]]:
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
