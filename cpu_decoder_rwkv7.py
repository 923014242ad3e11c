"""Runs the CPU's step, for as long as the model stays as it was when the step was built."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from .cache_rwkv7 import Rwkv7Cache
from .decoder_rwkv7 import is_fusable, release_decoder, restride
from .graphs_rwkv7 import GRAPH_LOCK, Shelf
from .inputs_rwkv7 import Tokens
from .inspection_rwkv7 import Snapshot, is_ours, is_plain_linear, matrices_of
from .linear_rwkv7 import is_cpu_inference
from .rwkv7_cpu_matmul import prefers_contiguous
from .rwkv7_cpu_step import CpuStep

CPU = torch.device("cpu")
MAX_STEPS = 8


@functools.cache
def cpu_piece(width: int) -> int:
    """How many tokens of a prompt to read at a time, so that the temporaries fit in memory that `malloc` keeps.

    glibc keeps twice the largest block that it has seen freed, up to 32 MiB, so it is shown one. Otherwise it hands
    each layer's temporaries back to the system, and a third of the time goes on page faults.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
    return max(2**18 // width, 512)


def cpu_decoder_for(model: Any, wanted: bool) -> "CpuDecoder | None":
    """The backbone's decoder, if one is `wanted` and would do what the modules do. A stale one goes in any case."""
    if torch.compiler.is_compiling() or not (wanted or type(model._fused) is CpuDecoder):
        return None
    allowed = is_cpu_inference(model.ln_out.weight, model.config.backend)
    if not allowed and type(model._fused) is not CpuDecoder:
        return None
    with GRAPH_LOCK:
        if not (allowed and type(model._fused) is CpuDecoder and model._fused.snapshot.holds(model)):
            release_decoder(model)
            if not (allowed and wanted):
                return None
            model._fused = CpuDecoder(model)
        return model._fused if wanted and model._fused.usable else None


def cpu_decoder_under(language_model: Any) -> "CpuDecoder | None":
    """The backbone's decoder, if that and the head are all that calling the language model would run."""
    model, head = language_model.base_model, language_model.head
    decoder = cpu_decoder_for(model, is_ours(language_model))
    if decoder is not None and is_plain_linear(head) and prefers_contiguous(head.weight.dtype):
        decoder.make_column_major(model, [head.weight])
    return decoder


class CpuDecoder:
    """One backbone's steps. It holds no reference to the backbone, so it is freed with it."""

    def __init__(self, model: Any) -> None:
        sparse = [block.ffn.value for block in model.blocks]
        dense = [p for block in model.blocks for p in (*block.att.projections, block.att.output, block.ffn.key)]
        table = model.emb.weight if is_fusable(model) else None
        self.usable = type(table) is nn.Parameter and table.is_cpu and bool(matrices_of(*sparse, *dense))
        self.column_major: list[Tensor] = []
        self.steps, self.snapshot = Shelf(MAX_STEPS, CPU), Snapshot(model)
        if self.usable:
            projections = sparse + dense if prefers_contiguous(model.ln_out.weight.dtype) else sparse
            self.make_column_major(model, [p.weight for p in projections if is_plain_linear(p)])

    def make_column_major(self, model: Any, weights: list[Tensor]) -> None:
        """Re-strides those that are free to move. The others are only slower to read."""
        with GRAPH_LOCK:
            if not (weights := list(filter(_can_move, weights))):
                return
            # These would keep each weight's old memory until the last had moved.
            self.steps, self.snapshot.memory = Shelf(MAX_STEPS, CPU), []
            self.column_major += weights
            for weight in weights:
                restride(weight, lambda w: w.t().contiguous().t())
            self.snapshot = Snapshot(model)

    def step(self, model: Any, tokens: Tokens, cache: Rwkv7Cache) -> Tensor:
        """Advances the cache over one column of ids, and returns the backbone's output for it."""
        assert tokens.ids is not None
        cache.make_writable(CPU)
        if tokens.real is None:
            self._run(model, tokens.ids[:, 0], cache)
        elif len(live := tokens.real[:, 0].nonzero()[:, 0]):
            rows = cache[live]
            self._run(model, tokens.ids[live, 0], rows)
            with torch.inference_mode():  # The cache may have been made in it.
                for whole, part in zip(cache.tensors(), rows.tensors(), strict=True):
                    whole.index_copy_(0, live, part)
        cache.advance(tokens)
        return cache.hidden[:, None].to(model.ln_out.weight.dtype, copy=True)

    def _run(self, model: Any, ids: Tensor, cache: Rwkv7Cache) -> None:
        key = len(ids), torch.get_num_threads(), torch.backends.mkldnn.enabled
        with self.steps.borrow(key, lambda: CpuStep(model, len(ids))) as step:
            step.run(ids, cache.states, cache.hidden)


def _can_move(weight: Tensor) -> bool:
    """Another process, or whoever owns a larger buffer that the weight is part of, would lose sight of it."""
    if not weight.is_cpu or not weight.is_contiguous() or weight.t().is_contiguous():
        return False
    return not weight.is_shared() and weight.untyped_storage().nbytes() == weight.nbytes
