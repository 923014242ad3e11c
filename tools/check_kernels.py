"""Compiles every kernel that a card would select for the released models, and checks shared memory, spills and races.

    python tools/check_kernels.py --cards 75 86 --sizes 1.5B --jobs 4

It needs no GPU. Each kernel's row shows the worst of its builds. The exit status is 1 if any build has a fault.
"""

import argparse
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby, product
from pathlib import Path
from typing import NamedTuple

import torch

sys.path += [str(Path(__file__).parent.parent / folder) for folder in ("benchmarks", "tests")]

from common import FORMATS, SHAPES, empty_model, print_header, print_row, quantize
from compile_ahead import SHARED_MEMORY, compiling_for

from rwkv7 import Rwkv7ForCausalLM
from rwkv7.decoder_rwkv7 import MAX_STEP_TOKENS, bucket, make_column_major
from rwkv7.loss_rwkv7 import causal_lm_loss
from rwkv7.rwkv7_step_settings import CODED_TOKENS, SHORT_PROMPT

SPILLS = 128  # bytes of stack a thread
# These hold a chunk's tiles in registers. Outside Hopper a product's operands are there too, and some spill.
CHUNK_SPILLS = {"_walk_kernel": 768, "_gradient_kernel": 1536}
PROMPTS = (16, SHORT_PROMPT, 192, 256, 320, 384, 512, 640, 768, CODED_TOKENS, 2048)  # tokens, to meet each tiling
STEPS = [(rows, 1) for rows in sorted({bucket(rows) for rows in range(1, 513)})] + [(1, 4), (4, MAX_STEP_TOKENS)]


def model_of(size: str, dtype: str, weights: str | None = None) -> Rwkv7ForCausalLM:
    model = empty_model(size, getattr(torch, dtype), num_hidden_layers=1, backend="triton")
    quantize(model.rwkv7, weights)
    return model


def _hidden(model: Rwkv7ForCausalLM, tokens: int = 256) -> torch.Tensor:
    return model.rwkv7.emb(torch.empty(1, tokens, dtype=torch.long, device="meta"))


@torch.no_grad()
def prompt(model: Rwkv7ForCausalLM) -> None:
    """Plain and packed, before and after decoding has re-strided the weights."""
    for tokens in PROMPTS:
        model.rwkv7._run_blocks(_hidden(model, tokens), None, None)
    make_column_major(model.rwkv7)
    for tokens, sequences in product(PROMPTS, (1, 64)):
        offsets = torch.empty(sequences + 1, dtype=torch.int32, device="meta")
        model.rwkv7._run_blocks(_hidden(model, tokens), offsets, [])


def training(model: Rwkv7ForCausalLM) -> None:
    for batch in 1, 64:
        hidden, _ = model.rwkv7._run_blocks(_hidden(model).expand(batch, -1, -1), None, None)
        logits = model.head(hidden.to(model.dtype))
        causal_lm_loss(logits, logits.new_empty(logits.shape[:2], dtype=torch.long), backend="triton").backward()


def decoding(model: Rwkv7ForCausalLM) -> None:
    from rwkv7.rwkv7_step import Step
    from rwkv7.rwkv7_triton_sampling import Sampler

    make_column_major(model.rwkv7)
    for rows, columns in STEPS:
        step = Step(model.rwkv7, model.rwkv7.emb.weight, rows, columns)
        step.run()
        logits = step.output.new_empty(rows, model.config.vocab_size)
        Sampler(step.ids, step.slots, logits.shape[1]).choose(logits)


WORK: dict[str, Callable[[Rwkv7ForCausalLM], None]] = {work.__name__: work for work in (prompt, training, decoding)}


class Build(NamedTuple):
    card: int
    kernel: str
    case: str
    shared: int
    registers: int
    spills: int

    @property
    def fits(self) -> bool:
        return self.shared <= SHARED_MEMORY[self.card] and self.spills <= CHUNK_SPILLS.get(self.kernel, SPILLS)


def check(weights: str | None, work: str, size: str, dtype: str, card: int) -> tuple[list[Build], list[str]]:
    """The kernels that this work launches, and their faults."""
    case, faults = f"sm{card}, {dtype}, {size}{f' in {weights}' if weights else ''}, {work}", []
    model = model_of(size, dtype, weights)
    with compiling_for(card) as kernels:
        try:
            WORK[work](model)
        except Exception as error:  # Each stage of the compiler has errors of its own.
            faults.append(f"{case}: {error!r}")
    builds = [Build(card, k.name, case, k.shared, k.registers, k.spills) for k in kernels]
    faults += [f"{case}: {b.kernel} shares {b.shared} bytes and spills {b.spills}" for b in builds if not b.fits]
    faults += [f"{case}: {k.name} overwrites an operand in use, at {k.races[0]}" for k in kernels if k.races]
    print(*faults or [f"{case}: {len(builds)} kernels fit"], sep="\n", file=sys.stderr, flush=True)
    return builds, faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cards", nargs="+", type=int, choices=SHARED_MEMORY, default=list(SHARED_MEMORY))
    parser.add_argument("--dtypes", nargs="+", choices=["float16", "bfloat16", "float32"])
    parser.add_argument("--sizes", nargs="+", choices=SHAPES, default=[size for size in SHAPES if size != "tiny"])
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--weights", nargs="+", choices=FORMATS, default=[None], help="quantise with torchao")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile side by side")
    parser.set_defaults(dtypes=["float16", "bfloat16"])
    args = parser.parse_args()

    # Cases that share kernels lie far apart, so that the later finds them in Triton's cache.
    cases = product(args.weights, args.work, args.sizes, args.dtypes, args.cards)
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        results = [job.result() for job in [pool.submit(check, *case) for case in cases]]

    print_header("Card", "Kernel", "Shared KiB", "Of", "Registers", "Spilled bytes", "Fits")
    for (card, kernel), group in groupby(sorted(b for builds, _ in results for b in builds), lambda b: b[:2]):
        builds = list(group)
        shared, registers, spills = map(max, zip(*(b[3:] for b in builds), strict=True))
        fits = "yes" if all(b.fits for b in builds) else "NO"
        print_row(f"sm{card}", kernel, shared / 1024, SHARED_MEMORY[card] >> 10, registers, spills, fits)
    faults = [fault for _, faults in results for fault in faults]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
