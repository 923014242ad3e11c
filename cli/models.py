"""From the shared arguments to a device, a dtype, a loaded model and its generation settings."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar, enable_progress_bar

from ..checkpoints.reading import Checkpoint
from ..modeling_rwkv7 import Rwkv7ForCausalLM
from .quantization import quantization_options

SLOW_TO_LOAD = 10**9  # bytes
SMALL = 10**8  # bytes. Below this, a CPU gains little from 16-bit weights.


def choose_device(name: str | None) -> torch.device:
    counts = {"cuda": torch.cuda.device_count() * torch.cuda.is_available(), "mps": torch.mps.device_count(), "cpu": 1}
    device = torch.device(name or next(kind for kind, count in counts.items() if count))
    if (device.index or 0) >= counts[device.type]:
        raise ValueError(f"there is no {device} device here: `rwkv7 doctor` shows what there is")
    return device


def choose_dtype(name: str | None, device: torch.device, weights: Iterable[Tensor] = ()) -> torch.dtype:
    if name is not None:
        return getattr(torch, name)
    if device.type == "cpu":
        # A CPU decodes as fast as it reads the weights, so those stored in 16 bits stay so.
        sizes = Counter[torch.dtype]()
        for weight in weights:
            sizes[weight.dtype] += weight.nbytes
        halves = [dtype for dtype in (torch.bfloat16, torch.float16) if sizes[dtype] > max(SMALL, sizes[torch.float32])]
        return halves[0] if halves else torch.float32
    # Before sm80 bfloat16 is emulated, although torch reports it as supported.
    return (
        torch.bfloat16 if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    )


def open_checkpoint(args: Namespace) -> Checkpoint:
    checkpoint = Checkpoint.read(args.model, args.state, revision=args.revision)
    checkpoint.attach_tokenizer(args.tokenizer)
    if checkpoint.tokenizer is None:
        raise ValueError("name the model's tokenizer with --tokenizer")
    return checkpoint


def open_model(args: Namespace) -> tuple[Rwkv7ForCausalLM, PreTrainedTokenizerFast]:
    device = choose_device(args.device)
    checkpoint = open_checkpoint(args)
    is_slow = sum(tensor.nbytes for tensor in checkpoint.tensors.values()) > SLOW_TO_LOAD
    (enable_progress_bar if is_slow else disable_progress_bar)()
    dtype = choose_dtype(args.dtype, device, checkpoint.tensors.values())
    options = quantization_options(args.quantize, checkpoint, dtype)
    return checkpoint.model(dtype=dtype, device_map=device, **options), checkpoint.tokenizer


def prepare_sampling(args: Namespace) -> dict[str, Any]:
    """Seeds the generator, and returns the arguments for `generate()`."""
    if args.seed is None:
        torch.seed()
    else:
        torch.manual_seed(args.seed)
    names = ["max_new_tokens", "presence_penalty", "frequency_penalty", "penalty_decay"]
    if args.temperature > 0:
        names += ["temperature", "top_p", "top_k"]
    return {"do_sample": args.temperature > 0} | {name: getattr(args, name) for name in names if name in args}
