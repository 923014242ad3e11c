"""`rwkv7 convert`."""

from argparse import Namespace

import torch

from ..checkpoints import convert


def run(args: Namespace) -> None:
    options = {name: getattr(args, name) for name in ("state", "tokenizer", "overwrite", "revision")}
    convert(args.source, args.destination, dtype=args.dtype and getattr(torch, args.dtype), **options)
    print(f"Wrote {args.destination}")
