"""The official initial values of the per-channel parameters, and of any matrix given its gain."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig


def orthogonal(shape: torch.Size, gain: float) -> Tensor:
    """FP32, since the QR decomposition has no 16-bit form. A gain of zero gives zeros."""
    return torch.nn.init.orthogonal_(torch.empty(shape), gain) if gain else torch.zeros(shape)


def mixer(config: PreTrainedConfig, exponent: float) -> Tensor:
    return 1 - (torch.arange(config.hidden_size) / config.hidden_size) ** exponent


def channel_mix_values(config: PreTrainedConfig, layer: int) -> dict[str, Tensor]:
    return {"x_k": mixer(config, (1 - layer / config.num_hidden_layers) ** 4)}


def time_mix_values(config: PreTrainedConfig, layer: int) -> dict[str, Tensor]:
    """Values by parameter name, for all but the low-rank outputs. Each broadcasts to its parameter."""
    depth = layer / max(config.num_hidden_layers - 1, 1)
    remaining = 1 - layer / config.num_hidden_layers
    ramp = torch.linspace(0, 1, config.hidden_size)
    line = ramp - 0.5
    across_head = torch.linspace(-1, 1, config.head_dim).repeat(config.num_heads)
    zigzag = across_head * across_head.abs()
    exponents = {"r": 0.2, "w": 0.9, "k": 0.7, "v": 0.7, "a": 0.9, "g": 0.2}
    return {
        **{f"x_{name}": mixer(config, exponent * remaining) for name, exponent in exponents.items()},
        **{name: torch.zeros(()) for name in ("w1", "a1", "v1", "g1", "time_state")},
        "w0": -5.5 + 6 * ramp ** (1 + depth**0.3) + 2.5 * zigzag,
        "a0": -0.19 + 0.3 * zigzag + 0.4 * line,
        "v0": 0.73 - 0.4 * line,
        "k_k": 0.71 - 0.1 * line,
        "k_a": torch.tensor(1.02),
        "r_k": torch.tensor(-0.04),
    }
