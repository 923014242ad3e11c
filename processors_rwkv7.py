"""RWKV's own generation settings, as a logits processor and a stopping criterion, and how a call's criteria divide."""

import sys
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessor, StoppingCriteria, StoppingCriteriaList
from transformers.generation import EosTokenCriteria, MaxLengthCriteria

PENALTY_DEFAULTS = {"presence_penalty": 0.0, "frequency_penalty": 0.0, "penalty_decay": 0.996}


class Rwkv7Penalties(LogitsProcessor):
    """Each token generated so far loses `presence + count * frequency`. Counts shrink by `decay` at every step.

    The counts come from the ids alone, so beams and rejected drafts need no bookkeeping.
    """

    def __init__(self, presence: float, frequency: float, decay: float, prompt_length: int) -> None:
        if not 0 <= decay <= 1:
            raise ValueError(f"penalty_decay must be between 0 and 1, not {decay}")
        self.presence, self.frequency, self.decay, self.prompt_length = presence, frequency, decay, prompt_length

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        generated = input_ids[:, self.prompt_length :]
        rows = torch.arange(len(generated), device=scores.device)[:, None]
        ages = torch.arange(generated.shape[1], device=scores.device, dtype=scores.dtype).flip(0)
        penalties = torch.zeros_like(scores).scatter_(1, generated, self.presence)
        return scores - penalties.index_put_((rows, generated), self.frequency * self.decay**ages, accumulate=True)


class TurnEnd(StoppingCriteria):
    """Stops each row that is a chat once the model begins the user's next turn.

    `generate()` has no tokenizer, so both settings are in ids. A chat is a prompt that holds the run `chat_marker`.
    Each of `turn_ends` is one way to spell the stop text: a list of the ids allowed at each position.
    """

    def __init__(self, prompt: Tensor, chat_marker: list[int], turn_ends: list[list[list[int]]]) -> None:
        self.prompt_length = prompt.shape[1]
        self.patterns = [[set(allowed) for allowed in pattern] for pattern in turn_ends]
        self.chats = torch.zeros(len(prompt), dtype=torch.bool, device="cpu")
        if self.prompt_length >= len(chat_marker):
            runs = prompt.cpu().unfold(1, len(chat_marker), 1)
            self.chats = (runs == torch.tensor(chat_marker, device="cpu")).all(2).any(1)

    def __call__(self, input_ids: Tensor, scores: object, **kwargs: object) -> Tensor:
        start = max(self.prompt_length, input_ids.shape[1] - max(map(len, self.patterns)))
        ended = torch.tensor([self.ends(tail) for tail in input_ids[:, start:].tolist()], device="cpu")
        # Beam search asks about several candidates for each row.
        return (ended & self.chats.repeat_interleave(len(ended) // len(self.chats))).to(input_ids.device)

    def ends(self, ids: list[int]) -> bool:
        return any(
            len(ids) >= len(pattern) and all(map(set.__contains__, reversed(pattern), reversed(ids)))
            for pattern in self.patterns
        )


class Stops(NamedTuple):
    """A call's stopping criteria, with the two that every call has reduced to numbers."""

    max_length: int
    eos: Tensor
    others: StoppingCriteriaList

    @classmethod
    def of(cls, criteria: list) -> "Stops":
        ends = [token for c in criteria if type(c) is EosTokenCriteria for token in c.eos_token_id.view(-1).tolist()]
        return cls(
            min((c.max_length for c in criteria if type(c) is MaxLengthCriteria), default=sys.maxsize),
            torch.tensor(ends, dtype=torch.long, device="cpu"),
            StoppingCriteriaList(c for c in criteria if type(c) not in (EosTokenCriteria, MaxLengthCriteria)),
        )
