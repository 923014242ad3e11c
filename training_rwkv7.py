"""What RWKV's own training recipes need beyond the standard tools: their optimizer groups, and state tuning."""

from typing import Any

import torch
from torch import nn


def optimizer_groups(model: nn.Module, learning_rate: float, weight_decay: float) -> list[dict[str, Any]]:
    """The official parameter groups, for `torch.optim.AdamW(groups, betas=(0.9, 0.99), eps=1e-18)`.

    Weight decay goes on the embedding, the head and the six large projections (or their adapters) alone. The decay's
    bias `w0` learns twice as fast. Frozen parameters are left out.
    """
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            rate = 2 * learning_rate if name.endswith(".w0") else learning_rate
            decay = weight_decay if name.endswith(".weight") and parameter.ndim == 2 else 0.0
            groups.setdefault((rate, decay), []).append(parameter)
    return [{"params": groups[rate, decay], "lr": rate, "weight_decay": decay} for rate, decay in sorted(groups)]


def tune_state(model: Any) -> None:
    """Freezes the model but for the WKV state that each layer starts from. A model that has none gets one of zeros.

    The state becomes FP32, as every state is, so that small updates are not rounded away in a 16-bit model.
    """
    config = model.config
    config.tuned_state = True
    model.requires_grad_(False)
    for module in model.modules():
        if type(module).__name__ == "Rwkv7TimeMix":  # Each model folder has its own copy of the class.
            state = module.time_state
            if state is None:
                state = torch.zeros(config.num_heads, config.head_dim, config.head_dim, device=module.r_k.device)
            module.time_state = nn.Parameter(state.detach().float())
