"""The language-modelling loss. It reads the logits where they lie, and allocates nothing as large but their gradient.

transformers' own loss holds three FP32 tensors of that size: 6 GiB for 8,192 tokens.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .rwkv7_kernels import use_triton

PIECE_ELEMENTS = 1 << 22  # How many logits the PyTorch path takes to FP32 at a time.


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor | None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    backend: str = "auto",
    **kwargs: Any,
) -> Tensor:
    """Cross-entropy against each next label, with the arguments and the result of transformers' `ForCausalLMLoss`."""
    if shift_labels is None:
        assert labels is not None
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    if shift_labels.numel() != logits.shape[:-1].numel():
        raise ValueError(f"labels {list(shift_labels.shape)} do not match logits {list(logits.shape)}")
    logits, targets = logits.flatten(0, -2), shift_labels.flatten().to(logits.device, torch.long)
    counted = targets != ignore_index

    if torch.compiler.is_compiling():
        losses = F.cross_entropy(logits.float(), targets, ignore_index=ignore_index, reduction="none")
    else:
        functions = _kernels() if use_triton(backend, logits.device) else (log_sum_exp, logits_gradient)
        losses = CrossEntropy.apply(logits.contiguous(), targets * counted, *functions).where(counted, 0)
    count = counted.sum() if num_items_in_batch is None else num_items_in_batch
    return losses.sum() / (count.to(losses.device) if isinstance(count, Tensor) else count)


def _kernels() -> tuple:
    from .rwkv7_triton_loss import log_sum_exp, logits_gradient

    return log_sum_exp, logits_gradient


def _pieces(logits: Tensor) -> list[slice]:
    rows = max(PIECE_ELEMENTS // logits.shape[1], 1)
    return [slice(start, start + rows) for start in range(0, len(logits), rows)]


def log_sum_exp(logits: Tensor) -> Tensor:
    return torch.cat([logits[rows].float().logsumexp(1) for rows in _pieces(logits)])


def logits_gradient(logits: Tensor, targets: Tensor, totals: Tensor, grad: Tensor) -> Tensor:
    """`grad` is that of each token's loss. Only the kernel reads `totals`, so this can be differentiated again."""
    result = torch.empty_like(logits)
    for rows in _pieces(logits):
        weight = grad[rows, None]
        result[rows] = (logits[rows].float().softmax(1) * weight).scatter_add_(1, targets[rows, None], -weight)
    return result


class CrossEntropy(torch.autograd.Function):
    """Each token's loss, from either backend's pair of functions."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, log_sum_exp: Any, gradient: Any) -> Tensor:
        totals = log_sum_exp(logits)
        ctx.save_for_backward(logits, targets, totals)
        ctx.gradient = gradient
        return totals - logits.gather(1, targets[:, None])[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        gradient = logits_gradient if torch.is_grad_enabled() else ctx.gradient  # with create_graph=True
        logits, targets, totals = ctx.saved_tensors
        return gradient(logits, targets, totals, grad.contiguous()), None, None, None
