"""Tensors of every layout, under the names and in the orientation of the original `.pth` files."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from .errors import CheckpointError

PREFIXES = re.compile(r"^((module|_forward_module|_orig_mod|model|rwkv7)\.)+")
FLA_PARTS = {
    "embeddings": "emb",
    "layers": "blocks",
    "pre_norm": "ln0",
    "attn_norm": "ln1",
    "ffn_norm": "ln2",
    "attn": "att",
    "r_proj": "receptance",
    "k_proj": "key",
    "v_proj": "value",
    "o_proj": "output",
    "g_norm": "ln_x",
    "norm": "ln_out",
    "lm_head": "head",
}
RWKV_RS_PARTS = {
    "embed_tokens": "emb",
    "embedding_norm": "blocks.0.ln0",
    "input_layernorm": "ln1",
    "post_attention_layernorm": "ln2",
    "linear_attn": "att",
    "mlp": "ffn",
}
PARTS = FLA_PARTS | RWKV_RS_PARTS
FLA_LOW_RANK = {"_lora.lora.2.bias": "0", "_lora.lora.0.weight": "1", "_lora.lora.2.weight": "2"}

# The variants hold every tensor of RWKV-7 and more. 7b also holds those of 7a, so it comes first.
OTHER_MODELS = {
    r"\.qkv\.": "RWKV-7b",
    r"\.ffn\.s_emb": "RWKV-7a",
    r"\.time_maa_": "RWKV-6",
    r"\.time_faaaa": "RWKV-5",
    r"\.time_(mix|first|decay)": "RWKV-4 or RWKV-5",
}


def to_original_layout(source: str | Path, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A name that no layout knows is passed on, for the check against the model to refuse."""
    for pattern, model in OTHER_MODELS.items():
        if name := next(filter(re.compile(pattern).search, tensors), None):
            raise CheckpointError(source, f"is {model}, a different architecture from RWKV-7 (it holds {name})")
    renamed = {}
    for foreign_name, foreign_tensor in tensors.items():
        for name, tensor in translate(foreign_name, foreign_tensor):
            if name in renamed:
                raise CheckpointError(source, f"holds {name} twice, the second time as {foreign_name}")
            renamed[name] = tensor
    return renamed


def translate(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    name = ".".join(PARTS.get(part, part) for part in PREFIXES.sub("", name).split("."))
    if suffix := next(filter(name.endswith, FLA_LOW_RANK), None):
        yield name.removesuffix(suffix) + FLA_LOW_RANK[suffix], tensor.T.contiguous() if tensor.ndim == 2 else tensor
    elif name.endswith(".att.x_x") and tensor.shape[:1] == (6,):
        yield from ((name[:-1] + letter, row) for letter, row in zip("rwkvag", tensor, strict=True))
    else:
        yield name, tensor


def official_name(name: str) -> str:
    """The name in our model and in the official repositories."""
    return name if name == "head.weight" else f"rwkv7.{name}"


def original_name(name: str) -> str:
    return name.removeprefix("rwkv7.")


def unfuse_embedding(fused: Tensor, eps: float) -> dict[str, Tensor]:
    """An embedding and a first layer norm that together give `fused`, a table with that norm folded in.

    A norm of constant weight g maps `x * sqrt(eps / (g^2 - var(x)))` to `x` less its mean, for any row `x` that varies
    less than g. The lost mean does not matter, because only layer norms read the residual stream.
    """
    pieces = fused.split(4096)
    gain = (2 * torch.stack([piece.float().std(-1).max() for piece in pieces]).max()).log2().ceil().exp2()
    table = torch.empty_like(fused)
    for piece, rows in zip(pieces, table.split(4096), strict=True):
        variance, mean = torch.var_mean(piece.float(), -1, correction=0, keepdim=True)
        rows.copy_((piece - mean) * (eps / (gain**2 - variance)).sqrt())
    zeros = fused.new_zeros(fused.shape[-1])
    return {"emb.weight": table, "blocks.0.ln0.weight": zeros + gain, "blocks.0.ln0.bias": zeros}
