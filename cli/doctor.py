"""`rwkv7 doctor`: what is installed, which device the commands use, and how the model runs on it."""

import platform
from argparse import Namespace
from importlib.metadata import PackageNotFoundError, version

import torch

from ..rwkv7_kernels import why_no_triton
from .models import choose_device, choose_dtype
from .texts import print_table

PACKAGES = "rwkv7", "torch", "transformers", "triton", "torchao", "bitsandbytes"
USABLE = "because Triton runs on this GPU"


def run(args: Namespace) -> None:
    device = choose_device(args.device)
    reason = why_no_triton(device)
    report = {
        "python": platform.python_version(),
        **{name: installed(name) for name in PACKAGES},
        "device": describe(device),
        "dtype": "the checkpoint's" if device.type == "cpu" else str(choose_dtype(None, device)).removeprefix("torch."),
        "prefill": f"PyTorch, because {reason}" if reason else f"Triton kernels, {USABLE}",
        "decoding": f"PyTorch, because {reason}" if reason else f"Triton kernels under CUDA graphs, {USABLE}",
    }
    print_table(report)


def installed(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def describe(device: torch.device) -> str:
    if device.type != "cuda":
        return f"{device} ({platform.machine()}, {torch.get_num_threads()} threads)"
    card = torch.cuda.get_device_properties(device)
    return f"{device} ({card.name}, sm{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB)"
