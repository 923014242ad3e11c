"""What the benchmarks share: models with the released shapes, the hardware's measured limits, timing and tables."""

import functools
import platform
import time
from collections.abc import Callable, Iterable
from statistics import NormalDist
from typing import NamedTuple

import torch

from rwkv7 import Rwkv7Config, Rwkv7ForCausalLM
from rwkv7.cli.quantization import torchao_settings

SHAPES = {  # layers, width, and the low ranks of the decay, the learning rate, the value mix and the gate
    "tiny": (3, 128, 32, 32, 32, 64),
    "0.1B": (12, 768, 64, 64, 32, 128),
    "0.4B": (24, 1024, 64, 64, 32, 128),
    "1.5B": (24, 2048, 96, 96, 64, 256),
    "2.9B": (32, 2560, 96, 96, 64, 320),
    "7.2B": (32, 4096, 128, 128, 96, 480),
    "13.3B": (61, 4096, 192, 192, 128, 384),
}
FFN_ZEROS = 0.9  # Trained checkpoints are reported at 86-90%. Plain random weights would give 50%.
RANGES = {"w0": (-7, 2), "a0": (-1, 1), "v0": (-1, 1), "k_k": (0.5, 1), "k_a": (0.8, 1.1)}
FORMATS = ("int8", "fp8")
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"


def empty_model(size: str, dtype: torch.dtype, **settings: object) -> Rwkv7ForCausalLM:
    """A released model's shapes, without storage."""
    layers, width, *ranks = SHAPES[size]
    names = (f"{name}_low_rank_dim" for name in ("decay", "a", "v", "gate"))
    shape = {"num_hidden_layers": layers, "hidden_size": width, **dict(zip(names, ranks, strict=True))}
    with torch.device("meta"):
        return Rwkv7ForCausalLM(Rwkv7Config(**shape | settings)).to(dtype)


@torch.no_grad()
def synthetic_model(
    size: str, dtype: torch.dtype = torch.bfloat16, device: str = DEVICE, **settings: object
) -> Rwkv7ForCausalLM:
    """Random weights with a released model's shapes, decays over their whole range, and a trained FFN's sparsity."""
    model = empty_model(size, dtype, **settings)
    model.to_empty(device=device).generation_config.eos_token_id = None
    seeded = {"generator": torch.Generator(device).manual_seed(0)}
    for name, parameter in model.named_parameters():
        x = torch.empty_like(parameter, dtype=torch.float32)
        match name.split(".")[-2:]:
            case ["emb", _] | [_, "r_k"]:
                x.normal_(0, 0.1, **seeded)
            case [norm, "weight"] if norm.startswith("ln"):
                x.normal_(1, 0.05, **seeded)
            case [norm, "bias"]:
                x.normal_(0.5 if norm == "ln2" else 0, 0.02, **seeded)
            case [linear, "weight"]:
                x.normal_(0, {"output": 0.3, "head": 2}.get(linear, 1) / x.shape[1] ** 0.5, **seeded)
            case _ if x.ndim == 2:
                x.normal_(0, len(x) ** -0.5, **seeded)
            case [owner, vector]:
                x.uniform_(*RANGES.get(vector, (0, 0.2 if owner == "ffn" else 1)), **seeded)
        if name.endswith("ffn.key.weight"):
            # The FFN's input has mean 0.5 and deviation near 0.93, so a row's sum sets how often its unit fires.
            x -= x.mean(1, keepdim=True) + 0.93 * NormalDist().inv_cdf(FFN_ZEROS) / (0.5 * x.shape[1])
        parameter.copy_(x)
    return model.eval()


def quantize(backbone: torch.nn.Module, kind: str | None) -> None:
    if kind is not None:
        from torchao.quantization import quantize_

        quantize_(backbone, torchao_settings(kind))


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def seconds(function: Callable[[], object]) -> float:
    """The wall-clock time of one call."""
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


class Spread(NamedTuple):
    p10: float
    p50: float
    p90: float

    @classmethod
    def of(cls, samples: Iterable[float]) -> "Spread":
        return cls(*torch.tensor(list(samples)).quantile(torch.tensor([0.1, 0.5, 0.9])).tolist())


def measure(function: Callable[[], object], repeats: int, warmups: int = 2) -> Spread:
    """Wall-clock seconds a call."""
    for _ in range(warmups):
        function()
    return Spread.of(seconds(function) for _ in range(repeats))


class Limits(NamedTuple):
    bytes_per_second: float
    flops: float


@functools.cache
def limits(dtype: torch.dtype = torch.bfloat16) -> Limits:
    """What this device achieves in a large copy and in a large matrix product."""
    side, elements = (8192, 2**29) if DEVICE == "cuda" else (1024, 2**26)
    source, target = torch.randn(2, elements, device=DEVICE)
    matrix = torch.randn(side, side, device=DEVICE).to(dtype)
    copy = measure(lambda: [target.copy_(source) for _ in range(4)], 3).p50 / 4
    product = measure(lambda: [matrix @ matrix for _ in range(8)], 3).p50 / 8
    return Limits(2 * source.nbytes / copy, 2 * side**3 / product)


def hardware() -> str:
    return (
        torch.cuda.get_device_name() if DEVICE == "cuda" else f"{platform.machine()}, {torch.get_num_threads()} threads"
    )


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*("---" for _ in names))


def print_row(*cells: object) -> None:
    """A Markdown row. Floats get three significant figures."""
    shown = (format(cell, ",.0f" if cell >= 1000 else ".3g") if isinstance(cell, float) else cell for cell in cells)
    print("|", " | ".join(map(str, shown)), "|", flush=True)
