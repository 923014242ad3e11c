"""Times the WKV operator under CUDA graphs, forward and forward plus backward, with fla beside it when installed.

    python benchmarks/operator_speed.py --shapes 1x2048x32 8x4096x32

The limit is each input, output and gradient moved once. Errors are relative L2 against the PyTorch path in FP32, on the
first row's first heads; that of the gradients is the worst of the six.
"""

import argparse
import functools
import importlib.util
import time
from collections.abc import Callable
from itertools import pairwise

import torch
from common import Spread, hardware, limits, print_header, print_row, relative_error
from torch import Tensor

from rwkv7.rwkv7_kernels import is_available, rwkv7

SHAPES = ["1x512x32", "1x2048x32", "1x16384x32", "8x4096x32", "8x4096x64"]
BOUNDS = 0.005, 0.008  # of the output's error and of the gradients'
Operator = Callable[..., Tensor]


def draw(batch: int, length: int, heads: int, dtype: torch.dtype) -> list[Tensor]:
    """The six inputs, with the model's structure, and the output's gradient."""
    r, k, v, decay, rate, direction, dy = (torch.randn(batch, length, heads, 64, device="cuda") for _ in range(7))
    unit = torch.nn.functional.normalize(direction, dim=-1)
    return [x.to(dtype) for x in (r, -0.6065 * decay.sigmoid(), k, v, -unit, unit * rate.sigmoid(), dy)]


def forward(operator: Operator, tensors: list[Tensor]) -> list[Tensor]:
    return [operator(*tensors[:6])]


def forward_backward(operator: Operator, tensors: list[Tensor]) -> list[Tensor]:
    inputs = [x.detach().requires_grad_() for x in tensors[:6]]
    y = operator(*inputs)
    return [y.detach(), *torch.autograd.grad(y, inputs, tensors[6])]


def graph_time(function: Callable[[], object], calls: int = 4, repeats: int = 30) -> Spread:
    """Microseconds a call, replayed in a graph."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            function()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return Spread.of(start.elapsed_time(end) * 1e3 / calls for start, end in pairwise(events))


def checked_error(run: Callable[..., list[Tensor]], tensors: list[Tensor]) -> float:
    exact = run(functools.partial(rwkv7, backend="torch"), [x[:1, :, :2].float() for x in tensors])
    errors = [relative_error(x[:1, :, :2], y) for x, y in zip(run(rwkv7, tensors), exact, strict=True)]
    assert errors[0] < BOUNDS[0], errors
    assert all(error < BOUNDS[1] for error in errors[1:]), errors
    return max(errors)


def table(title: str, run: Callable[..., list[Tensor]], moved: int, args: argparse.Namespace) -> None:
    """`moved` is how many tensors of an input's size must be read or written."""
    peers = {}
    if importlib.util.find_spec("fla") and not args.no_peers:
        from fla.ops.rwkv7 import chunk_rwkv7

        peers["fla"] = lambda *inputs: chunk_rwkv7(*inputs)[0]
    print_header(f"{title}: B, T, H", "p10, us", "p50", "p90", "Limit", "Share of limit", "Error", "Peak, GiB", *peers)
    for shape in args.shapes:
        tensors = draw(*map(int, shape.split("x")), getattr(torch, args.dtype))
        limit = moved * tensors[0].nbytes / limits().bytes_per_second * 1e6
        error = checked_error(run, tensors)
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        run(rwkv7, tensors)
        peak = (torch.cuda.max_memory_allocated() - held) / 2**30
        ours, *others = (graph_time(functools.partial(run, f, tensors)) for f in (rwkv7, *peers.values()))
        print_row(
            shape.replace("x", ", "), *ours, limit, f"{limit / ours.p50:.0%}", error, peak, *(x.p50 for x in others)
        )


def tables(args: argparse.Namespace) -> None:
    table("Forward", forward, 7, args)
    table("Forward + backward", forward_backward, 20, args)


def packing(dtype: torch.dtype) -> None:
    rows = draw(8, 4096, 32, dtype)
    row = [x.flatten(0, 1)[None] for x in rows]
    ends = torch.randint(100, 700, (256,)).cumsum(0)
    cu_seqlens = torch.tensor([0, *ends[ends < 32768].tolist(), 32768], device="cuda")
    packed = functools.partial(rwkv7, cu_seqlens=cu_seqlens)
    print_header("32,768 tokens, 32 heads, us", "8 rows", "Documents of 100 to 700 tokens", "Ratio")
    for title, run in (("Forward", forward), ("Forward + backward", forward_backward)):
        plain, documents = (graph_time(functools.partial(run, *case)).p50 for case in ((rwkv7, rows), (packed, row)))
        print_row(title, plain, documents, documents / plain)


def host_time(dtype: torch.dtype, calls: int = 200) -> None:
    inputs = draw(1, 64, 32, dtype)[:6]
    samples = []
    for _ in range(calls):
        start = time.perf_counter()
        rwkv7(*inputs)
        samples.append((time.perf_counter() - start) * 1e6)
    print(f"\nHost time of an eager forward call: {Spread.of(samples).p50:.0f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="BxTxH")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--no-peers", action="store_true", help="leave out fla, whose autotuning takes minutes")
    args = parser.parse_args()
    if not is_available():
        parser.error("this benchmark needs an NVIDIA GPU and Triton")
    torch.manual_seed(0)
    print(f"{hardware()}, {args.dtype}, {limits().bytes_per_second / 1e12:.2f} TB/s")
    tables(args)
    packing(getattr(torch, args.dtype))
    host_time(getattr(torch, args.dtype))


if __name__ == "__main__":
    main()
