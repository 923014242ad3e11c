"""The pip-installable peers, given our model's weights and the calls that the benchmarks make."""

import contextlib
import io
import os
import tempfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from rwkv7 import Rwkv7ForCausalLM
from rwkv7.checkpoints.layouts import original_name, translate

PRECISIONS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


class PypiRwkv:
    """BlinkDL's own package. It takes one row at a time."""

    def __init__(self, model: Rwkv7ForCausalLM, pth: Path) -> None:
        os.environ["RWKV_V7_ON"] = "1"
        from rwkv.model import RWKV

        torch.backends.cuda.matmul.allow_tf32 = False  # Importing it turns that on for the whole process.
        self.model = RWKV(str(pth.with_suffix("")), f"{model.device.type} {PRECISIONS[model.dtype]}")

    def __call__(self, ids: Tensor, **options: object) -> SimpleNamespace:
        return SimpleNamespace(logits=torch.stack([self.model.forward(row, None)[0] for row in ids.tolist()])[:, None])

    def generate(self, ids: Tensor, max_new_tokens: int) -> Tensor:
        rows = ids.tolist()
        for row in rows:
            unread, state = list(row), None
            for _ in range(max_new_tokens):
                logits, state = self.model.forward(unread, state)
                row += (unread := [int(logits.argmax())])
        return ids.new_tensor(rows)


def rwkv7_hf(model: Rwkv7ForCausalLM, pth: Path) -> torch.nn.Module:
    from rwkv7_hf.converter import main

    precision = PRECISIONS[model.dtype]
    main(["--input", str(pth), "--output", str(pth.parent / "hf"), "--precision", precision])
    peer = AutoModelForCausalLM.from_pretrained(pth.parent / "hf", trust_remote_code=True, dtype=model.dtype)
    peer.generation_config.eos_token_id = None
    return peer.to(model.device)


def original_weights(model: Rwkv7ForCausalLM) -> dict[str, Tensor]:
    return {original_name(key): x for key, x in model.state_dict().items()}


def fla(model: Rwkv7ForCausalLM) -> torch.nn.Module:
    """It shares the weights' memory wherever their layout is the same."""
    from fla.models.rwkv7 import RWKV7Config, RWKV7ForCausalLM

    sizes = {k: v for k, v in model.config.to_dict().items() if k.endswith(("_size", "_dim", "_layers"))}
    with torch.device("meta"):
        peer = RWKV7ForCausalLM(RWKV7Config(**sizes, eos_token_id=None))
    weights, theirs = original_weights(model), {}
    for name, tensor in peer.state_dict().items():
        ours = weights[next(translate(name, tensor))[0]]
        theirs[name] = (ours.T if "_lora." in name and ours.ndim == 2 else ours).reshape(tensor.shape).contiguous()
    peer.load_state_dict(theirs, assign=True)
    return peer.eval()


def installed_peers(model: Rwkv7ForCausalLM) -> Iterator[tuple[str, Callable]]:
    """fla comes last, because importing it takes over the Auto classes."""
    builders: dict[str, Callable] = {"rwkv": PypiRwkv} if hasattr(torch.jit, "script_method") else {}
    builders |= {"rwkv7_hf": rwkv7_hf} | ({"fla": lambda model, _: fla(model)} if model.device.type == "cuda" else {})
    for name in filter(find_spec, builders):
        with tempfile.TemporaryDirectory() as folder:
            pth = Path(folder) / "model.pth"
            torch.save({key: x.cpu() for key, x in original_weights(model).items()}, pth)
            with contextlib.redirect_stdout(io.StringIO()):
                peer = builders[name](model, pth)
            yield name, peer
