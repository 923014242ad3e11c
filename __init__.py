"""RWKV-7 for Hugging Face transformers. Names load on first use, so that importing the package costs nothing."""

import importlib
from typing import Any

_HOMES = {
    "CheckpointError": "checkpoints",
    "Rwkv7Cache": "cache_rwkv7",
    "Rwkv7Config": "configuration_rwkv7",
    "Rwkv7ForCausalLM": "modeling_rwkv7",
    "Rwkv7ForSequenceClassification": "modeling_rwkv7",
    "Rwkv7Model": "modeling_rwkv7",
    "optimizer_groups": "training_rwkv7",
    "tune_state": "training_rwkv7",
    "convert": "checkpoints",
    "load": "checkpoints",
    "save_state": "checkpoints",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
