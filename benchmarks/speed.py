"""Times decoding and prefill through the public interfaces, at the released models' shapes.

    python benchmarks/speed.py --sizes 1.5B --decode 1 32 --prefill 1x2048

Decoding is (generate() of 257 new tokens - generate() of 1) / 256. Prefill is one forward pass that keeps the cache and
the last logits. Every result is checked against the PyTorch path. Installed peers run on the same weights, in the
first dtype.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from common import (
    DEVICE,
    FFN_ZEROS,
    SHAPES,
    Spread,
    hardware,
    limits,
    measure,
    print_header,
    print_row,
    relative_error,
    seconds,
    synthetic_model,
)
from peers import installed_peers
from torch import Tensor

from rwkv7 import Rwkv7ForCausalLM

PROMPT = 16
TOLERANCE = 0.1  # Relative to the logits. Two right 16-bit runs of a deep random model differ by a few percent.


@contextmanager
def pytorch_path(model: Rwkv7ForCausalLM) -> Iterator[None]:
    model.config.backend = "torch"
    yield
    model.config.backend = "auto"


def check_greedy(model: Rwkv7ForCausalLM, sequences: Tensor, prompt: int = PROMPT) -> None:
    """Each token of the last row must be the PyTorch path's favourite, up to rounding."""
    with pytorch_path(model):
        logits = model(sequences[-1:, :-1]).logits[0, prompt - 1 :].float()
    regret = logits.amax(1) - logits.gather(1, sequences[-1, prompt:, None])[:, 0]
    assert regret.max() < 4 * TOLERANCE * logits.std(), f"a token is {regret.max():.3f} below the best"


def step_time(generate: Callable[[int], object], steps: int, repeats: int) -> Spread:
    """Seconds a step, given a function that generates so many tokens."""
    generate(2)
    first = measure(lambda: generate(1), 3, warmups=0).p50
    return Spread.of((seconds(lambda: generate(steps + 1)) - first) / steps for _ in range(repeats))


def matrices(model: Rwkv7ForCausalLM) -> int:
    """How many of the blocks' weights are in matrices."""
    return sum(p.numel() for p in model.rwkv7.blocks.parameters() if p.ndim == 2)


def decode_limit(model: Rwkv7ForCausalLM, batch: int) -> float:
    """Seconds to read the weights and to read and write the state. One row needs only the FFN's active units."""
    config = model.config
    weights = matrices(model) + model.head.weight.numel()
    if batch == 1:
        weights -= FFN_ZEROS * config.num_hidden_layers * config.hidden_size * config.intermediate_size
    state = batch * config.num_hidden_layers * config.hidden_size * config.head_dim
    return (weights * model.dtype.itemsize + 2 * 4 * state) / limits(model.dtype).bytes_per_second


def prefill_limit(model: Rwkv7ForCausalLM, tokens: int) -> float:
    """Seconds to multiply by the weights or to read them, whichever is longer."""
    limit = limits(model.dtype)
    return matrices(model) * max(2 * tokens / limit.flops, model.dtype.itemsize / limit.bytes_per_second)


def report(name: str, shape: str, tokens: int, spread: Spread, limit: Callable[[], float]) -> None:
    """A CPU gets no limit, because the product that would measure it is slower than the model's."""
    on_gpu = (torch.cuda.max_memory_allocated() / 2**30, f"{limit() / spread.p50:.0%}") if DEVICE == "cuda" else "--"
    print_row(name, shape, *(1e3 * t for t in spread), tokens / spread.p50, *on_gpu)


def fresh_peak(model: Rwkv7ForCausalLM) -> None:
    model.train().eval()  # Frees the graphs of earlier rows.
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()


def time_decode(name: str, runner: object, model: Rwkv7ForCausalLM, batch: int, steps: int, repeats: int) -> None:
    ids, outputs = torch.randint(1, 65000, (batch, PROMPT), device=DEVICE), []
    fresh_peak(model)
    spread = step_time(lambda n: outputs.append(runner.generate(ids, max_new_tokens=n)), steps, repeats)
    report(name, f"{batch} x 1", batch, spread, lambda: decode_limit(model, batch))
    assert outputs[-1].shape == (batch, PROMPT + steps + 1)
    check_greedy(model, outputs[-1])


def time_prefill(name: str, runner: object, model: Rwkv7ForCausalLM, batch: int, length: int, repeats: int) -> None:
    ids = torch.randint(1, 65000, (batch, length), device=DEVICE)
    fresh_peak(model)
    spread = measure(lambda: runner(ids, use_cache=True, logits_to_keep=1), 3 * repeats, warmups=3)
    report(name, f"{batch} x {length}", batch * length, spread, lambda: prefill_limit(model, batch * length))
    logits = runner(ids, use_cache=True, logits_to_keep=1).logits[-1, -1]
    with pytorch_path(model):
        assert relative_error(logits, model(ids[-1:], logits_to_keep=1).logits[0, 0]) < TOLERANCE


def time_dtype(precision: str, with_peers: bool, args: argparse.Namespace) -> None:
    dtype = getattr(torch, precision)
    print(f"{hardware()}, {precision}")
    if DEVICE == "cuda":
        limit = limits(dtype)
        print(f"{limit.bytes_per_second / 1e9:,.0f} GB/s, {limit.flops / 1e12:.3g} TFLOP/s")
    print_header("Model", "Batch x tokens", "p10 ms", "p50 ms", "p90 ms", "Tokens/s", "Peak GiB", "Of the limit")
    for size in args.sizes:
        model = synthetic_model(size, dtype)
        peers = installed_peers(model) if with_peers else ()
        for name, runner in chain([(size, model)], ((f"{size}, {name}", peer) for name, peer in peers)):
            for batch in args.decode:
                time_decode(name, runner, model, batch, args.steps, args.repeats)
            for shape in args.prefill:
                time_prefill(name, runner, model, *map(int, shape.split("x")), args.repeats)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    gpu = DEVICE == "cuda"
    parser.add_argument("--sizes", nargs="+", choices=SHAPES, default=["0.1B", "1.5B", "7.2B"] if gpu else ["0.1B"])
    parser.add_argument("--decode", nargs="*", type=int, default=[1, 8, 32, 128, 512] if gpu else [1], metavar="BATCH")
    prefill = ["1x128", "1x2048", "8x1024"] if gpu else ["1x512"]
    parser.add_argument("--prefill", nargs="*", default=prefill, metavar="BATCHxTOKENS")
    dtypes = ["bfloat16"] if gpu else ["float32", "bfloat16"]
    parser.add_argument("--dtype", nargs="+", choices=["bfloat16", "float16", "float32"], default=dtypes)
    parser.add_argument("--steps", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()

    for index, precision in enumerate(args.dtype):
        time_dtype(precision, index == 0 and not args.no_peers, args)


if __name__ == "__main__":
    main()
