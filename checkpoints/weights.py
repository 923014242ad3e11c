"""The model that a set of tensors describes, and the check that they fill it exactly."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..configuration_rwkv7 import Rwkv7Config
from ..modeling_rwkv7 import Rwkv7ForCausalLM
from .errors import CheckpointError
from .layouts import original_name, unfuse_embedding

UNUSED = ("blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
QUANTIZERS = ("bitsandbytes", "torchao")


def is_state(name: str) -> bool:
    return name.endswith(".att.time_state")


def fit_model(
    source: str | Path, tensors: dict[str, Tensor], stated: dict[str, Any]
) -> tuple[Rwkv7Config, dict[str, Tensor]]:
    """The config and the tensors in the model's shapes. `stated` is the checkpoint's own config, if it has one."""
    if tensors and all(map(is_state, tensors)):
        raise CheckpointError(source, "is a tuned state, not a model: pass it as the `state` of the model it is for")
    config, tensors = infer_config(source, tensors, stated), dict(tensors)
    if stated.get("embedding_layer_norm_fused"):
        tensors |= unfuse_embedding(tensors["emb.weight"], config.norm_eps)
    shapes = model_shapes(config)
    if config.tie_word_embeddings:
        del shapes["head.weight"]
        tensors.pop("head.weight", None)
    zeros = {name: torch.zeros(shapes[name], dtype=config.dtype) for name in UNUSED}
    return config, fit(source, zeros | tensors, shapes)


def quantized_config(stated: dict[str, Any]) -> Rwkv7Config | None:
    """The config of a folder that a quantised model of ours saved, less any setting that could name code to run."""
    method = (stated.get("quantization_config") or {}).get("quant_method")
    if method not in QUANTIZERS or stated.get("architectures") != [Rwkv7ForCausalLM.__name__]:
        return None
    names = stated.keys() & {*Rwkv7Config.__annotations__, "architectures", "dtype", "quantization_config"}
    return Rwkv7Config(**{name: stated[name] for name in names})


def fit_state(source: str | Path, tensors: dict[str, Tensor], config: Rwkv7Config) -> dict[str, Tensor]:
    """The tuned state among `tensors`, which may also hold the model that it was merged into."""
    shape = torch.Size((config.num_heads, config.head_dim, config.head_dim))
    shapes = {f"blocks.{layer}.att.time_state": shape for layer in range(config.num_hidden_layers)}
    return fit(source, {name: tensor for name, tensor in tensors.items() if is_state(name)}, shapes)


def model_shapes(config: Rwkv7Config) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {original_name(name): tensor.shape for name, tensor in Rwkv7ForCausalLM(config).state_dict().items()}


def fit(source: str | Path, tensors: dict[str, Tensor], shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
    """`tensors` in the order and shapes of `shapes`. Only axes of length 1 may differ."""
    for fault, names in (("lacks", shapes.keys() - tensors), ("holds the unknown tensor", tensors.keys() - shapes)):
        if names:
            raise CheckpointError(source, f"{fault} {min(names)}" + f" and {len(names) - 1} more" * (len(names) > 1))
    for name, shape in shapes.items():
        tensor = tensors[name]
        if list(tensor.squeeze().shape) != [size for size in shape if size != 1]:
            raise CheckpointError(source, f"{name} has shape {tuple(tensor.shape)}, not {tuple(shape)}")
        if tensor.dtype not in DTYPES:
            raise CheckpointError(
                source, f"{name} is {tensor.dtype}: other projects' quantised weights are not supported"
            )
    return {name: tensors[name].reshape(shape).contiguous() for name, shape in shapes.items()}


def infer_config(source: str | Path, tensors: dict[str, Tensor], stated: dict[str, Any]) -> Rwkv7Config:
    """Sizes come from shapes, since published configs misstate them. `stated` gives only what shapes cannot."""

    def shape(name: str) -> torch.Size:
        if name not in tensors:
            raise CheckpointError(source, f"lacks {name}" if "blocks.0.ln1.weight" in tensors else "is not RWKV-7")
        if tensors[name].ndim != 2 or tensors[name].numel() == 0:
            raise CheckpointError(source, f"{name} has shape {tuple(tensors[name].shape)}, which is no matrix")
        return tensors[name].shape

    vocab_size, width = shape("emb.weight")
    if stated.get("attn"):
        raise CheckpointError(source, "is a hybrid with attention layers, a different architecture from RWKV-7")
    if stated.get("hidden_act", "sqrelu") != "sqrelu":
        raise CheckpointError(source, f"uses {stated['hidden_act']} where RWKV-7 has a squared ReLU")
    bonus = tensors.get("blocks.0.att.r_k")
    head_dim = min(width, 64) if bonus is not None and bonus.ndim == 1 else shape("blocks.0.att.r_k")[1]
    if width % head_dim:
        raise CheckpointError(source, f"blocks.0.att.r_k has heads of {head_dim}, which do not fill a width of {width}")
    layers = {match[1] for name in tensors if (match := re.match(r"blocks\.(\d+)\.", name))}
    with_v = "blocks.1.att.v1" if len(layers) > 1 else "blocks.0.att.v1"
    embedding, head = tensors["emb.weight"], tensors.get("head.weight")
    elements: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        elements[tensor.dtype] += tensor.numel()

    return Rwkv7Config(
        vocab_size=vocab_size,
        hidden_size=width,
        intermediate_size=shape("blocks.0.ffn.key.weight")[0],
        num_hidden_layers=stated.get("num_hidden_layers") or len(layers),
        head_dim=head_dim,
        decay_low_rank_dim=shape("blocks.0.att.w1")[1],
        a_low_rank_dim=shape("blocks.0.att.a1")[1],
        v_low_rank_dim=shape(with_v)[1] if with_v in tensors else Rwkv7Config.v_low_rank_dim,
        gate_low_rank_dim=shape("blocks.0.att.g1")[1],
        norm_eps=stated.get("norm_eps", stated.get("layer_norm_epsilon", Rwkv7Config.norm_eps)),
        norm_bias=stated.get("norm_bias", True),
        tuned_state=bool(stated.get("tuned_state")) or any(map(is_state, tensors)),
        tie_word_embeddings=bool(stated.get("tie_word_embeddings")) and (head is None or head.equal(embedding)),
        dtype=elements.most_common(1)[0][0],
        architectures=[Rwkv7ForCausalLM.__name__],
    )
