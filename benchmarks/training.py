"""Times `model(ids, labels=ids).loss.backward()` in bf16, with no optimizer, at the released models' shapes.

    python benchmarks/training.py 1.5B:2x4096 7.2B:2x4096:checkpointing 0.1B:16x512:graph

The loss and the gradients are checked against the PyTorch path. If fla is installed, its model is timed too, on the
same weights; its first step takes minutes.
"""

import argparse
import copy
import functools
import importlib.util
from collections.abc import Callable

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
from peers import fla
from torch import Tensor
from transformers import PreTrainedModel

from rwkv7 import Rwkv7ForCausalLM

CASES = ["0.1B:16x512", "0.1B:16x512:graph", "1.5B:2x4096", "7.2B:2x4096:checkpointing"]
CHECKED_TOKENS = 512  # The PyTorch path takes far more time and memory.
TOLERANCE = 0.15  # Relative to a gradient. Rounding to bf16 alone gives several percent.


def step(model: PreTrainedModel, ids: Tensor) -> Tensor:
    model.zero_grad()
    loss = model(ids, labels=ids).loss
    loss.backward()
    return loss.detach()


def gradient_error(size: str, ids: Tensor) -> float:
    """The worst gradient of two layers of this size, against FP32 PyTorch.

    Through many random layers, rounding to bf16 is amplified until no two runs agree, whatever their kernels.
    """
    model = synthetic_model(size, num_hidden_layers=2).train()
    exact = copy.deepcopy(model).float()
    exact.config.backend = "torch"
    for each in (model, exact):
        step(each, ids[:2, :CHECKED_TOKENS])
    pairs = zip(model.parameters(), exact.parameters(), strict=True)
    errors = [relative_error(actual.grad, expected.grad) for actual, expected in pairs if expected.grad.any()]
    assert all(error < TOLERANCE for error in errors), f"a gradient is off by {max(errors):.3f}"
    return max(errors)


@torch.no_grad()
def check_loss(model: Rwkv7ForCausalLM, ids: Tensor) -> None:
    ids = ids[:1, :CHECKED_TOKENS]
    actual = model(ids, labels=ids).loss
    model.config.backend = "torch"
    assert relative_error(actual, model(ids, labels=ids).loss) < 0.01


def captured(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """`run` as a CUDA graph."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        result = run()
    return lambda: graph.replay() or result


def time_steps(model: PreTrainedModel, ids: Tensor, options: list[str], repeats: int) -> tuple[Tensor, list[object]]:
    """The loss; then milliseconds a step, tokens a second, peak GiB, and the share of the limit.

    The limit is three times the forward pass's products.
    """
    model.train()
    if "checkpointing" in options:
        model.gradient_checkpointing_enable()
    matrices = sum(p.numel() for p in model.parameters() if p.ndim == 2) - model.get_input_embeddings().weight.numel()
    limit = 6 * matrices * ids.numel() / limits().flops
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    run = functools.partial(step, model, ids)
    run = captured(run) if "graph" in options else run
    spread = measure(run, repeats)
    peak = torch.cuda.max_memory_allocated() / 2**30 if DEVICE == "cuda" else "-"
    loss = run().clone()
    model.zero_grad()
    assert loss.isfinite()
    return loss, [*(1e3 * t for t in spread), ids.numel() / spread.p50, peak, f"{limit / spread.p50:.0%}"]


def run(case: str, repeats: int, with_fla: bool) -> None:
    size, shape, *options = case.split(":")
    model = synthetic_model(size)
    ids = torch.randint(model.config.vocab_size, tuple(map(int, shape.split("x"))), device=DEVICE)
    loss, figures = time_steps(model, ids, options, repeats)
    check_loss(model, ids)
    print_row(case, *figures, gradient_error(size, ids))
    if with_fla and "graph" not in options:
        model = fla(model)
        torch.compiler.reset()  # It compiles a function, which would otherwise become generic at the second shape.
        peer_loss, figures = time_steps(model, ids, options, repeats)
        print_row(f"{case}, fla", *figures, "-")
        assert relative_error(peer_loss, loss) < 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=CASES if DEVICE == "cuda" else ["tiny:2x64"])
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--no-fla", action="store_true")
    args = parser.parse_args()

    with_fla = DEVICE == "cuda" and not args.no_fla and importlib.util.find_spec("fla") is not None
    print(f"{hardware()}: {limits().flops / 1e12:.3g} TFLOP/s")
    print_header("Case", "p10 ms", "p50 ms", "p90 ms", "Tokens/s", "Peak GiB", "Of the limit", "Gradient error")
    for case in args.cases:
        run(case, args.repeats, with_fla)


if __name__ == "__main__":
    main()
