"""Triton itself, and what every launch is given."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

try:
    import triton
    import triton.language as tl
except ImportError as error:  # transformers would make a bare import a requirement of the whole model
    raise ImportError("the Triton kernels need the triton package") from error

__all__ = ["INTERPRETED", "OPTIONS", "helper", "launch", "tl", "triton"]

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
OPTIONS = {"enable_fp_fusion": True}  # Triton 3.10 would stop forming fused multiply-adds.
_HERE = nullcontext()


def helper(function: Callable) -> Any:
    """`triton.jit` for a function that the prompt's kernels and the step's share. Define it after all that it uses.

    Triton 3.6 gives a kernel another cache key if it is the first to hash a helper, and two threads race to be first.
    """
    jitted = triton.jit(function)
    hash(jitted)
    return jitted


def launch(kernel: Any, programs: int, like: Tensor, *args: Any, **options: Any) -> None:
    """Runs `kernel` on the device of `like`."""
    device = like.get_device()
    with torch.cuda.device(device) if device >= 0 and device != torch.cuda.current_device() else _HERE:
        kernel.run(*args, grid=(programs,), warmup=False, **options, **OPTIONS)
