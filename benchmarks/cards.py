"""Times the kernels and tiles that other cards would select, on the GPU that is here.

    python benchmarks/cards.py --cards 75:float16 86:bfloat16

It shows that a selection is right, and what it costs beside this GPU's own. It does not predict those cards' times:
tiles for few processors leave a larger GPU partly idle. The checks and methods are those of `speed.py` and
`operator_speed.py`.
"""

import argparse
import sys
from pathlib import Path

import operator_speed
import speed
import torch
from common import SHAPES, hardware, limits, print_header, synthetic_model

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from compile_ahead import can_run_as, running_as

CARDS = ["90:bfloat16", "75:float16", "75:bfloat16", "80:bfloat16", "86:bfloat16", "89:bfloat16", "120:bfloat16"]


def run(card: int, dtype: str, args: argparse.Namespace) -> None:
    model = synthetic_model(args.size, getattr(torch, dtype))
    limits(model.dtype)
    name, shapes = f"sm{card}, {dtype}", argparse.Namespace(shapes=args.operator, dtype=dtype, no_peers=True)
    with running_as(card):
        print_header(
            "Selection", "Batch x tokens", "p10 ms", "p50 ms", "p90 ms", "Tokens/s", "Peak GiB", "Of the limit"
        )
        with torch.no_grad():
            for batch in args.decode:
                speed.time_decode(name, model, model, batch, args.steps, args.repeats)
            for shape in args.prefill:
                speed.time_prefill(name, model, model, *map(int, shape.split("x")), args.repeats)
        operator_speed.tables(shapes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cards", nargs="+", default=CARDS, metavar="CAPABILITY:DTYPE")
    parser.add_argument("--size", choices=SHAPES, default="1.5B")
    parser.add_argument("--decode", nargs="*", type=int, default=[1, 8], metavar="BATCH")
    parser.add_argument("--prefill", nargs="*", default=["1x2048"], metavar="BATCHxTOKENS")
    parser.add_argument("--operator", nargs="*", default=["1x2048x32", "8x4096x32"], metavar="BxTxH")
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")

    print(hardware())
    for card, dtype in (case.split(":") for case in args.cards):
        if can_run_as(int(card)):
            run(int(card), dtype, args)
        else:
            print(f"\nThis GPU cannot run what sm{card} would select.")


if __name__ == "__main__":
    main()
