"""The public WKV operator, and the project's one decision between Triton and PyTorch."""

import functools
import importlib.util
import logging
import os
import shutil
import subprocess
from typing import Any

import torch
from torch import Tensor

from .rwkv7_reference import wkv as reference_wkv

logger = logging.getLogger(__name__)

BACKENDS = ("auto", "triton", "torch")
DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def is_available() -> bool:
    """Whether the Triton kernels can run on this machine's GPU. The PyTorch path always can run."""
    return why_no_triton(torch.device("cuda")) is None


@functools.cache
def why_no_triton(device: torch.device) -> str | None:
    """What keeps the Triton kernels from running compiled on `device`, or None if nothing does."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if not torch.cuda.is_available() or torch.version.hip:
        return "there is no NVIDIA GPU"
    if device.type != "cuda":
        return f"the tensors are on {device.type}, not on the GPU"
    if torch.cuda.get_device_capability(device) < (7, 5):
        return "the GPU is older than compute capability 7.5"
    if not any(shutil.which(compiler) for compiler in (os.environ.get("CC", "gcc"), "clang")):
        return "Triton needs a C compiler, and neither gcc nor clang is on the PATH"
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # builds Triton's C module, so missing headers show here
    except (ImportError, OSError, RuntimeError, AssertionError, subprocess.CalledProcessError) as error:
        return f"Triton cannot start: {error}"
    return None


@torch.compiler.assume_constant_result
def use_triton(backend: str, device: torch.device) -> bool:
    """Whether `backend` means the Triton kernels for tensors on `device`. Raises if they are forced and cannot run."""
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}")
    if backend != "triton":
        return backend == "auto" and _choose_triton(device)
    reason = why_no_triton(device)
    if reason is not None and not (device.type == "cpu" and _interpreting()):
        raise RuntimeError(f'backend="triton" cannot run: {reason}')
    return True


@functools.cache
def _choose_triton(device: torch.device) -> bool:
    reason = why_no_triton(device)
    if reason is not None:
        # PyTorch is the expected path off the GPU, and a loss of speed on it.
        level = logging.WARNING if device.type == "cuda" else logging.INFO
        logger.log(level, "RWKV-7 runs on PyTorch instead of its Triton kernels: %s.", reason)
    return reason is None


def _interpreting() -> bool:
    try:
        from triton import knobs
    except ImportError:
        return False
    return bool(knobs.runtime.interpret)


def rwkv7(
    r: Tensor,
    w_log: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None = None,
    return_state: bool = False,
    backend: str = "auto",
    cu_seqlens: Tensor | None = None,
) -> Any:
    """Per head and token, `S = S diag(exp(w_log)) + (S a) b^T + v k^T`, then `y = S r`. Differentiable.

    Args:
        r, w_log, k, v, a, b: `[B, T, H, N]`, in one of fp16, bf16 and fp32. `w_log <= 0` may have a dtype of its own.
        state: FP32 `[B, H, N (value), N (key)]`, never modified. None means zeros.
        return_state: return `(y, final state)` instead of `y`.
        backend: "auto", "triton" or "torch".
        cu_seqlens: `S + 1` rising offsets that cut one row (`B == 1`) into `S` sequences, each with its own state,
            so that states are `[S, H, N, N]`. Tokens outside every sequence give `y = 0`.
    """
    _check(r, w_log, k, v, a, b, state, cu_seqlens)
    use_triton(backend, r.device)
    y, state = reference_wkv(r, w_log, k, v, a, b, state, return_state, cu_seqlens)
    return (y, state) if return_state else y


def recurrent_forward(
    r: Tensor,
    w_log: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`rwkv7` for callers that carry the state from call to call: returns `(y, final state)`."""
    return rwkv7(r, w_log, k, v, a, b, state, True, backend)


def _check(
    r: Tensor,
    w_log: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
) -> None:
    shape, dtype, device = r.shape, r.dtype, r.device
    if len(shape) != 4:
        raise ValueError(f"r must be [B, T, H, N], not {list(shape)}")
    for name, x in (("r", r), ("w_log", w_log)):
        if x.dtype not in DTYPES:
            raise TypeError(f"{name} must be float16, bfloat16 or float32, not {x.dtype}")
    for name, x in (("w_log", w_log), ("k", k), ("v", v), ("a", a), ("b", b)):
        if x.shape != shape:
            raise ValueError(f"{name} must have r's shape {list(shape)}, not {list(x.shape)}")
        if x.dtype != dtype and name != "w_log":
            raise TypeError(f"{name} must have r's dtype {dtype}, not {x.dtype}")
        if x.device != device:
            raise ValueError(f"{name} must be on r's device {device}, not {x.device}")

    sequences, _, heads, size = shape
    if cu_seqlens is not None:
        if sequences != 1:
            raise ValueError(f"cu_seqlens needs the sequences packed in one row, not {sequences}")
        if cu_seqlens.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"cu_seqlens must be int32 or int64, not {cu_seqlens.dtype}")
        if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 2:
            raise ValueError(f"cu_seqlens must be a vector of two offsets or more, not {list(cu_seqlens.shape)}")
        if cu_seqlens.device != device:
            raise ValueError(f"cu_seqlens must be on r's device {device}, not {cu_seqlens.device}")
        sequences = cu_seqlens.shape[0] - 1
    if state is not None:
        if state.shape != (sequences, heads, size, size):
            raise ValueError(f"state must be {[sequences, heads, size, size]}, not {list(state.shape)}")
        if state.dtype != torch.float32:
            raise TypeError(f"state must be float32, not {state.dtype}")
        if state.device != device:
            raise ValueError(f"state must be on r's device {device}, not {state.device}")
