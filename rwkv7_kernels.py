"""The public WKV operator, and the project's one decision between Triton and PyTorch."""

import functools
import importlib.util
import logging
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .rwkv7_reference import wkv as reference_wkv

logger = logging.getLogger(__name__)

BACKENDS = ("auto", "triton", "torch")
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MAX_HEAD_SIZE = 256  # of the Triton kernels, which hold a head's state in registers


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


def _namespace() -> str:
    """A name for this copy's operators. The package and each model folder can all be loaded in one process."""
    name = re.sub(r"\W", "_", __package__ or __name__)
    while hasattr(getattr(torch.ops, name), "wkv"):
        name += "_"
    return name


NAMESPACE = _namespace()


def _launch(
    inputs: list[Tensor], state: Tensor | None, cu_seqlens: Tensor | None, return_state: bool, save: bool
) -> list[Any]:
    from .rwkv7_triton_chunk_walk import walk

    return walk(inputs, state, cu_seqlens, return_state, save)


def _without_none(outputs: list[Any]) -> list[Tensor]:
    """An operator must return tensors, so an output that was not asked for is an empty one."""
    return [outputs[0].new_empty(0) if x is None else x for x in outputs]


@torch.library.custom_op(f"{NAMESPACE}::wkv", mutates_args=())
def wkv(
    inputs: list[Tensor], state: Tensor | None, cu_seqlens: Tensor | None, return_state: bool, save: bool
) -> list[Tensor]:
    """From r, w_log, k, v, a and b: y, the final state if `return_state`, and two tensors for backward if `save`."""
    return _without_none(_launch(inputs, state, cu_seqlens, return_state, save))


@wkv.register_fake
def _wkv_shapes(
    inputs: list[Tensor], state: Tensor | None, cu_seqlens: Tensor | None, return_state: bool, save: bool
) -> list[Tensor]:
    from .rwkv7_triton_chunk_walk import allocate

    v = inputs[3]
    return _without_none(allocate(v, _count_sequences(v, cu_seqlens), state is not None, return_state, save))


@torch.library.custom_op(f"{NAMESPACE}::wkv_backward", mutates_args=())
def wkv_backward(
    inputs: list[Tensor],
    u: Tensor,
    states: Tensor,
    dy: Tensor,
    dfinal: Tensor | None,
    cu_seqlens: Tensor | None,
    has_initial: bool,
) -> list[Tensor]:
    """The gradients of the six inputs, and of the initial state if `has_initial`."""
    from .rwkv7_triton_chunk_backward import backward

    return _without_none(backward(inputs, u, states, dy, dfinal, cu_seqlens, has_initial))


@wkv_backward.register_fake
def _wkv_backward_shapes(
    inputs: list[Tensor],
    u: Tensor,
    states: Tensor,
    dy: Tensor,
    dfinal: Tensor | None,
    cu_seqlens: Tensor | None,
    has_initial: bool,
) -> list[Tensor]:
    shape = _count_sequences(dy, cu_seqlens), *states.shape[1:]
    dstate = dy.new_empty(shape, dtype=torch.float32) if has_initial else None
    return _without_none([*(x.new_empty(x.shape) for x in inputs), dstate])


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    tensors, state, cu_seqlens, ctx.return_state, ctx.saved = inputs
    ctx.save_for_backward(*tensors, state, cu_seqlens, *output[2:])
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, output_gradients: Sequence[Any], backward: Callable = wkv_backward) -> tuple[Any, ...]:
    *inputs, state, cu_seqlens, u, states = ctx.saved_tensors
    if not ctx.saved:  # a program that was exported for inference
        u, states = wkv(inputs, state, cu_seqlens, False, True)[2:]
    dy, dfinal, _, _ = output_gradients
    dy = torch.zeros_like(inputs[3]) if dy is None else dy
    dfinal = dfinal if ctx.return_state else None
    *gradients, dstate = backward(inputs, u, states, dy, dfinal, cu_seqlens, state is not None)
    return gradients, None if state is None else dstate, None, None, None


wkv.register_autograd(_differentiate, setup_context=_save_for_backward)


class _EagerWkv(torch.autograd.Function):
    """`wkv` with gradients, for calls that nothing traces. The dispatcher costs more host time than the launches."""

    @staticmethod
    def forward(
        ctx: Any, cu_seqlens: Tensor | None, return_state: bool, state: Tensor | None, *inputs: Tensor
    ) -> tuple:
        arguments = list(inputs), state, cu_seqlens, return_state, True
        outputs = _launch(*arguments)
        _save_for_backward(ctx, arguments, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple:
        from .rwkv7_triton_chunk_backward import backward

        # The operator can be traced by compiled autograd, and refuses a second derivative.
        direct = not torch.is_grad_enabled() and not any(_is_traced(x) for x in output_gradients if x is not None)
        gradients, dstate, *_ = _differentiate(ctx, output_gradients, backward if direct else wkv_backward)
        return None, None, dstate, *gradients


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
    if backend == "triton" and r.shape[3] > MAX_HEAD_SIZE:
        raise RuntimeError(f'backend="triton" cannot run: the head size is above {MAX_HEAD_SIZE}')
    if use_triton(backend, r.device) and r.shape[3] <= MAX_HEAD_SIZE and r.numel() > 0:
        inputs = [r, w_log, k, v, a, b]
        save = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (*inputs, state))
        if _is_traced(r):
            y, state, _, _ = wkv(inputs, state, cu_seqlens, return_state, save)
        elif save:
            y, state, _, _ = _EagerWkv.apply(cu_seqlens, return_state, state, *inputs)
        else:
            y, state, _, _ = _launch(inputs, state, cu_seqlens, return_state, save)
    else:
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

    batch, _, heads, size = shape
    if cu_seqlens is not None:
        if batch != 1:
            raise ValueError(f"cu_seqlens needs the sequences packed in one row, not {batch}")
        if cu_seqlens.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"cu_seqlens must be int32 or int64, not {cu_seqlens.dtype}")
        if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 2:
            raise ValueError(f"cu_seqlens must be a vector of two offsets or more, not {list(cu_seqlens.shape)}")
        if cu_seqlens.device != device:
            raise ValueError(f"cu_seqlens must be on r's device {device}, not {cu_seqlens.device}")
    if state is not None:
        sequences = _count_sequences(r, cu_seqlens)
        if state.shape != (sequences, heads, size, size):
            raise ValueError(f"state must be {[sequences, heads, size, size]}, not {list(state.shape)}")
        if state.dtype != torch.float32:
            raise TypeError(f"state must be float32, not {state.dtype}")
        if state.device != device:
            raise ValueError(f"state must be on r's device {device}, not {state.device}")


def _is_traced(x: Tensor) -> bool:
    """Whether something records the operations on `x`."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or type(x) is not Tensor
        or torch.overrides.has_torch_function_unary(x)
    )


def _count_sequences(r: Tensor, cu_seqlens: Tensor | None) -> int:
    return r.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
