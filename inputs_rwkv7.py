"""What a forward pass reads: checked ids or embeddings, which of them are padding, and where documents start.

Padding and packed documents reach the layers in one form: the real tokens in a single row, cut by `cu_seqlens`.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

EMPTY_PROMPT = "The prompt is empty: pass at least one token, such as id 0, which starts a document"


def is_tracing() -> bool:
    """Whether this call is being compiled, exported or captured, so that no value may be read on the host."""
    return torch.compiler.is_compiling() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


@dataclass(frozen=True)
class Tokens:
    """A batch of rows. All but `values` live on the host, except while tracing."""

    values: Tensor  # ids [B, T] or embeddings [B, T, C]
    ids: Tensor | None = None  # None for embeddings, and while tracing
    real: Tensor | None = None  # False on padding; None if there is none
    starts: Tensor | None = None  # True where a document starts; None if each row is one document

    @property
    def batch(self) -> int:
        return self.values.shape[0]

    @property
    def width(self) -> int:
        return self.values.shape[1]

    def columns(self, start: int, stop: int) -> "Tokens":
        if start == 0 and stop == self.width:
            return self
        ids, real, starts = (x if x is None else x[:, start:stop] for x in (self.ids, self.real, self.starts))
        return Tokens(self.values[:, start:stop], ids, None if real is None or real.all() else real, starts)


def read_tokens(
    input_ids: Tensor | None,
    inputs_embeds: Tensor | None,
    attention_mask: Tensor | None,
    vocab_size: int,
    **boundaries: Any,
) -> Tokens:
    """Checks a forward pass's arguments. `boundaries` are those of `document_starts`."""
    values = inputs_embeds if input_ids is None else input_ids
    if values is None or (input_ids is not None and inputs_embeds is not None):
        raise ValueError("Pass exactly one of input_ids and inputs_embeds")
    if values.ndim != (3 if input_ids is None else 2):
        raise ValueError(f"Expected ids [batch, tokens] or embeddings [batch, tokens, width], not {list(values.shape)}")
    batch, width = values.shape[:2]
    if batch == 0 or width == 0:
        raise ValueError(EMPTY_PROMPT)
    if input_ids is not None and input_ids.is_floating_point():
        raise ValueError(f"input_ids must be integers, not {input_ids.dtype}")

    real = None
    if attention_mask is not None:
        if attention_mask.ndim != 2 or attention_mask.shape[0] != batch or attention_mask.shape[1] < width:
            raise ValueError(f"attention_mask {list(attention_mask.shape)} does not cover {batch} x {width} tokens")
        real = attention_mask[:, -width:] != 0
    starts = document_starts(batch, width, **boundaries)
    if is_tracing():
        return Tokens(values, None, real, starts)

    if real is not None:
        real = real.cpu()
        real = None if real.all() else real
    if starts is not None:
        starts = starts.cpu()
        inside_a_row = starts[:, 1:] if real is None else starts & real & (real.cumsum(1) > 1)
        starts = starts if inside_a_row.any() else None
    ids = None
    if input_ids is not None:
        # On a GPU, a bad id would trip an assertion that ends the process's use of the card.
        ids = input_ids.to("cpu", copy=True)
        low, high = map(int, (ids if real is None else ids * real).aminmax())
        if low < 0 or high >= vocab_size:
            raise ValueError(f"Token id {low if low < 0 else high} is outside the vocabulary, 0 to {vocab_size - 1}")
    return Tokens(values, ids, real, starts)


def document_starts(
    batch: int,
    width: int,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    seq_idx: Tensor | None = None,
) -> Tensor | None:
    """Where packed documents begin, from whichever description the collator gave."""
    if cu_seq_lens_q is not None:
        offsets = cu_seq_lens_q.long().view(-1, cu_seq_lens_q.shape[-1])
        starts = torch.zeros(len(offsets), batch * width // len(offsets) + 1, dtype=torch.bool, device=offsets.device)
        return starts.scatter(1, offsets, True)[:, :-1].reshape(batch, width)
    if seq_idx is not None:
        return F.pad(seq_idx.diff() != 0, (1, 0)).expand(batch, width)
    if position_ids is not None:
        return (position_ids[..., -width:] == 0).expand(batch, width)
    return None


class Packing:
    """Moves the real tokens of a batch into one row and back. A plain batch stays as it is."""

    def __init__(self, tokens: Tokens, device: torch.device) -> None:
        self.cu_seqlens: Tensor | None = None
        real, starts = tokens.real, tokens.starts
        if real is None:
            if starts is None:
                return
            real = torch.ones_like(starts)

        rank = real.cumsum(1)
        source = real.flatten().cumsum(0).view_as(real) - 1
        # While tracing, no shape may depend on the data. So padding sorts to the end, past the last sequence, and so
        # do the offsets of tokens that start nothing, as empty sequences. Otherwise both are cut off.
        if starts is None:
            cu_seqlens = F.pad(source[:, -1] + 1, (1, 0))
        else:
            starts, total = real & (starts | (rank == 1)), source[-1, -1:] + 1
            offsets = source.where(starts, total).flatten().sort().values if is_tracing() else source[starts]
            cu_seqlens = torch.cat([offsets, total])
        order = torch.argsort(real.flatten().byte(), descending=True, stable=True)
        if not is_tracing():
            order = order[: max(int(cu_seqlens[-1]), 1)]

        self.cu_seqlens = cu_seqlens.to(device, torch.int32)
        self.order, self.source = order.to(device), source.to(device)
        self.padding, self.begun = ~real.to(device), (rank > 0).to(device)

    def pack(self, values: Tensor) -> Tensor:
        if self.cu_seqlens is None:
            return values
        padding = self.padding if values.ndim == 2 else self.padding[..., None]
        return values.to(padding.device).masked_fill(padding, 0).flatten(0, 1)[None, self.order]

    def unpack(self, hidden: Tensor, before: Tensor | None = None, last: int = 0) -> Tensor:
        """Restores the rows, or their `last` columns.

        A pad repeats the latest real token of its row, or else `before` (zeros by default). So the last column is
        always the one to continue from, however the batch is padded.
        """
        if self.cu_seqlens is None:
            return hidden[:, -last:] if last else hidden
        rows = hidden[0, self.source[:, -last:].to(hidden.device)]
        return rows.where(self.begun[:, -last:, None].to(hidden.device), 0 if before is None else before[:, None])
