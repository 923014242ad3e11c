"""Times `model(ids, labels=ids).loss.backward()` in bf16, with no optimizer, at the released models' shapes.

    python benchmarks/training.py 1.5B:2x4096 7.2B:2x4096:checkpointing

The loss and the gradients are checked against the PyTorch path. If fla is installed, its model of the same shape is
timed too; its first step takes minutes.
"""

import argparse
import importlib.util

import torch
from common import (
    DEVICE,
    hardware,
    limits,
    measure,
    print_header,
    print_row,
    relative_error,
    synthetic_model,
)
from torch import Tensor
from transformers import PreTrainedModel

from rwkv7 import Rwkv7Config, Rwkv7ForCausalLM

CASES = ["0.1B:16x512", "1.5B:2x4096", "7.2B:2x4096:checkpointing"]
CHECKED_TOKENS = 256  # The PyTorch path would not fit many more.
TOLERANCE = 0.15  # Relative to a gradient. Two right bf16 runs of a deep random model differ by several percent.


def step(model: PreTrainedModel, ids: Tensor) -> Tensor:
    model.zero_grad()
    loss = model(ids, labels=ids).loss
    loss.backward()
    return loss.detach()


def check(model: Rwkv7ForCausalLM, ids: Tensor) -> float:
    """The error of the worst gradient in the first block, which has come through every other."""
    results = []
    for backend in ("torch", "auto"):
        model.config.backend = backend
        loss = step(model, ids[:1, :CHECKED_TOKENS])
        results.append([loss, *(p.grad for p in model.rwkv7.blocks[0].parameters() if p.grad.any())])
    errors = [relative_error(actual, expected) for expected, actual in zip(*results, strict=True)]
    assert errors[0] < 0.01, f"the loss is off by {errors[0]:.3f}"
    assert all(error < TOLERANCE for error in errors), f"a gradient is off by {max(errors):.3f}"
    return max(errors)


def fla_model(config: Rwkv7Config) -> PreTrainedModel:
    from fla.models.rwkv7 import RWKV7Config, RWKV7ForCausalLM

    names = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"]
    names += [f"{name}_low_rank_dim" for name in ("decay", "a", "v", "gate")]
    with torch.device(DEVICE):
        return RWKV7ForCausalLM(RWKV7Config(**{name: getattr(config, name) for name in names})).bfloat16()


def time_steps(model: PreTrainedModel, ids: Tensor, checkpointing: bool, repeats: int) -> list[object]:
    """Milliseconds a step, tokens a second, peak GiB, and the share of the limit: three times the forward products."""
    model.train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    matrices = sum(p.numel() for p in model.parameters() if p.ndim == 2) - model.get_input_embeddings().weight.numel()
    limit = 6 * matrices * ids.numel() / limits().flops
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    spread = measure(lambda: step(model, ids), repeats)
    peak = torch.cuda.max_memory_allocated() / 2**30 if DEVICE == "cuda" else "-"
    assert step(model, ids).isfinite()
    return [*(1e3 * t for t in spread), ids.numel() / spread.p50, peak, f"{limit / spread.p50:.0%}"]


def run(case: str, repeats: int, with_fla: bool) -> None:
    size, shape, *checkpointing = case.split(":")
    model = synthetic_model(size)
    config = model.config
    ids = torch.randint(config.vocab_size, tuple(map(int, shape.split("x"))), device=DEVICE)
    figures = time_steps(model, ids, bool(checkpointing), repeats)
    print_row(case, *figures, check(model, ids))
    del model
    if with_fla:
        print_row(f"{case}, fla", *time_steps(fla_model(config), ids, bool(checkpointing), repeats), "-")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES if DEVICE == "cuda" else ["tiny:2x64"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-fla", action="store_true")
    args = parser.parse_args()

    with_fla = DEVICE == "cuda" and not args.no_fla and importlib.util.find_spec("fla") is not None
    print(f"{hardware()}: {limits().flops / 1e12:.3g} TFLOP/s")
    print_header("Case", "p10 ms", "p50 ms", "p90 ms", "Tokens/s", "Peak GiB", "Of the limit", "Gradient error")
    for case in args.cases:
        run(case, args.repeats, with_fla)


if __name__ == "__main__":
    main()
