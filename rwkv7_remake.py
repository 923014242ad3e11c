"""Saves memory in training: results that are cheap to compute are made again in the backward pass instead of kept.

Autograd keeps a result for whichever operation reads it, and that may be an adapter or a hook. So the readers stay as
they are, and `remaking` swaps what they save for a note of the function that made it.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import saved_tensors_hooks


def offer(ctx: Any, count: int, remake: Callable[[tuple], Sequence[Tensor]]) -> None:
    """An autograd function's promise that `remake(saved tensors)` gives its first `count` results, bit for bit."""
    ctx.remakeable, ctx.remake = count, remake


def remaking() -> saved_tensors_hooks | None:
    """The context in which offers are taken up, or None if the caller's own hooks decide what is saved."""
    hooks: Any = torch._C._autograd
    if not hooks._saved_tensors_hooks_is_enabled() or hooks._top_saved_tensors_default_hooks(True):
        return None
    return saved_tensors_hooks(_pack, lambda unpack: unpack())


class _Results:
    """One function's results: made when the first reader asks, and freed with the last reader."""

    def __init__(self, ctx: Any) -> None:
        self.ctx = ctx

    @cached_property
    def tensors(self) -> Sequence[Tensor]:
        with torch.no_grad():
            return self.ctx.remake(self.ctx.saved_tensors)


_results: "weakref.WeakValueDictionary[FunctionCtx, _Results]" = weakref.WeakValueDictionary()


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    whole = tensor if tensor._base is None else tensor._base
    ctx: Any = whole.grad_fn
    index, version = whole.output_nr, tensor._version
    if index < getattr(ctx, "remakeable", 0) and version == 0:
        results = _results.setdefault(ctx, _Results(ctx))
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: results.tensors[index].as_strided(*view)

    kept = tensor if ctx is None else tensor.detach()  # A result that held its own node would never be freed.

    def unpack() -> Tensor:
        if kept._version != version:  # Autograd leaves this check to the hooks.
            raise RuntimeError(f"A tensor {list(kept.shape)} needed for gradients was modified by an inplace operation")
        return kept

    return unpack
