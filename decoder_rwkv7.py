"""Runs the fused step under CUDA graphs, for as long as the model stays as it was when they were captured."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .cache_rwkv7 import Rwkv7Cache
from .graphs_rwkv7 import GRAPH_LOCK, Shelf, capture
from .inputs_rwkv7 import Tokens, is_tracing
from .inspection_rwkv7 import Snapshot, embedding_table, is_capturable, is_ours, matrix_of
from .matrix_rwkv7 import quantized
from .prompt_graph_rwkv7 import PromptGraphs
from .rwkv7_kernels import use_triton

if TYPE_CHECKING:
    from .rwkv7_step import Step

MAX_STEP_TOKENS = 16  # Longer calls go through the chunked kernels.
MAX_STEP_ROWS = 1024  # ...and so do multi-token calls with more tokens than this in all.
MAX_GRAPHS = 16
PROJECTIONS = ("receptance", "key", "value", "output")


def decoder_for(model: Any, wanted: bool = True) -> "Decoder | None":
    """The backbone's decoder, or None where only calling its modules gives the right answer."""
    if is_tracing():
        return None
    if torch.is_grad_enabled():
        release_decoder(model)
        return None
    device = model.ln_out.weight.device
    if not wanted or device.type == "meta" or not use_triton(model.config.backend, device):
        return None
    with GRAPH_LOCK:
        if type(model._fused) is not Decoder or not model._fused.snapshot.holds(model):
            release_decoder(model)
            model._fused = Decoder(model)
        decoder = model._fused
    return decoder if decoder.usable else None


def decoder_under(language_model: Any) -> "Decoder | None":
    """The backbone's decoder, if that and the head are all that calling the language model would run."""
    plain = is_ours(language_model) and is_capturable(language_model.head)
    return decoder_for(language_model.base_model) if plain else None


def release_decoder(model: Any) -> None:
    """Frees the backbone's graphs, and gives its weights their usual strides back."""
    if model._fused is None:
        return
    with GRAPH_LOCK:
        # The decoder goes first, since it would keep each weight's old memory until the last had moved.
        weights, model._fused = getattr(model._fused, "column_major", []), None
        for weight in weights:
            restride(weight, torch.Tensor.contiguous)


def restride(weight: Tensor, layout: Callable[[Tensor], Tensor]) -> None:
    """Changes how a weight lies in memory. Its shape and values stay, and no second copy is kept."""
    with torch.inference_mode(weight.is_inference()):
        old = weight.data
        weight.data = layout(old)
    if old.is_cuda and weight.data_ptr() != old.data_ptr():
        old.record_stream(torch.cuda.current_stream(old.device))


def bucket(rows: int) -> int:
    """The batch size of the graph that serves `rows`."""
    return 1 << (rows - 1).bit_length() if rows <= 64 else -(-rows // 64) * 64


class Decoder:
    """One backbone's graphs. It holds no reference to the backbone, so it is freed with it."""

    def __init__(self, model: Any) -> None:
        self.device = model.ln_out.weight.device
        self.steps = Shelf(MAX_GRAPHS, self.device)
        self.prompts = PromptGraphs(model.config, self.device, coded=any(map(quantized, model.parameters())))
        self.column_major = make_column_major(model) if is_fusable(model) else []
        self.usable, self.compiled = bool(self.column_major), False
        if self.usable:
            self.table = embedding_table(model.emb).detach()
            if self.table.device != self.device:
                self.table = self.table.pin_memory()  # The kernel reads its rows straight from host memory.
        self.snapshot = Snapshot(model)

    def new_step(self, model: Any, rows: int, width: int) -> "Step":
        from .rwkv7_step import Step

        return Step(model, self.table, rows, width)

    def embed(self, ids: Tensor) -> Tensor:
        """Calling an offloaded embedding would copy the whole table to the card."""
        return nn.functional.embedding(ids.to(self.table.device), self.table).to(self.device)

    def addresses(self, cache: Rwkv7Cache) -> list[int]:
        """Where the kernels find the cache, which they update in place."""
        cache.make_writable(self.device)
        return list(map(Tensor.data_ptr, cache.tensors()))

    def can_step(self, tokens: Tokens, cache: Rwkv7Cache) -> bool:
        short = tokens.real is None and tokens.width <= MAX_STEP_TOKENS and tokens.batch * tokens.width <= MAX_STEP_ROWS
        return tokens.ids is not None and bool(cache) and (tokens.width == 1 or short)

    def step(self, model: Any, tokens: Tokens, cache: Rwkv7Cache) -> Tensor:
        """Advances the cache over a few tokens, and returns the backbone's output for them."""
        assert tokens.ids is not None
        rows, width = bucket(tokens.batch), bucket(tokens.width)

        def build() -> tuple["Step", Callable[[], object]]:
            step = self.new_step(model, rows, width)
            return step, capture(step.run, self.device)

        with self.steps.borrow((rows, width), build) as (step, replay):
            step.load(self.addresses(cache), tokens.ids, None if tokens.real is None else tokens.real[:, 0])
            replay()
            cache.advance(tokens)
            if tokens.real is not None:
                return cache.hidden[:, None].to(step.output.dtype, copy=True)
            return step.output[: tokens.batch, : tokens.width].clone()


def is_fusable(model: Any) -> bool:
    """Whether every module is ours and on one device, apart from projections that can be called inside a graph."""
    like = model.ln_out.weight
    modules = [model]
    for module in modules:
        if not is_ours(module):
            return False
        own = () if module is model.emb else module.named_parameters(recurse=False)
        weights = [weight for name, weight in own if name != "time_state"]  # The step starts from a cache instead.
        if any(type(w) is not nn.Parameter or (w.device, w.dtype) != (like.device, like.dtype) for w in weights):
            return False
        for name, child in module.named_children():
            if name not in PROJECTIONS:
                modules.append(child)
            elif not is_capturable(child):
                return False
            elif matrix := matrix_of(child):
                if (child.weight.dtype, matrix.values.device) != (like.dtype, like.device):
                    return False
                weights.append(matrix.values)
        if not all(w.is_contiguous() for w in weights):
            return False
    return True


def make_column_major(model: Any) -> list[Tensor]:
    """Re-strides the weights that the kernels read by columns, and returns them.

    If any is part of a larger buffer, as a sharded optimizer's are, it cannot move, and none does.
    """
    weights = []
    for block in model.blocks:
        weights += block.att.reductions
        if matrix := matrix_of(block.ffn.value):
            weights.append(matrix.values)
    if any(w.is_cuda and w.untyped_storage().nbytes() > w.nbytes for w in weights):
        return []
    for weight in weights:
        restride(weight, lambda w: w.t().contiguous().t())
    return weights
