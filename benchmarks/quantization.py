"""Loads one checkpoint file plain and quantised, within a memory cap, and times each as `speed.py` does.

python benchmarks/quantization.py --size 7.2B
"""

import argparse
import gc
import tempfile
import time
from pathlib import Path

import torch
from common import FORMATS, SHAPES, print_header, print_row, relative_error, synthetic_model
from speed import TOLERANCE, time_decode, time_prefill
from transformers import TorchAoConfig

import rwkv7
from rwkv7.cli.quantization import torchao_settings


def load(path: Path, kind: str | None, dtype: str, cap_gib: float) -> rwkv7.Rwkv7ForCausalLM:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    options, start = {}, time.perf_counter()
    if kind is not None:
        options["quantization_config"] = TorchAoConfig(torchao_settings(kind))
        torch.cuda.set_per_process_memory_fraction(cap_gib * 2**30 / torch.cuda.mem_get_info()[1])
    model, _ = rwkv7.load(path, device_map="cuda", dtype=dtype, **options)
    model.generation_config.eos_token_id = None
    seconds, weights = time.perf_counter() - start, torch.cuda.memory_allocated() / 2**30
    model.generate(torch.ones(1, 2048, dtype=torch.long, device="cuda"), max_new_tokens=8)
    print_header("Weights", "Seconds to load", "GiB", "Peak GiB reserved, up to a reply to 2,048 tokens")
    print_row(kind or dtype, seconds, weights, torch.cuda.max_memory_reserved() / 2**30)
    torch.cuda.set_per_process_memory_fraction(1.0)
    return model


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SHAPES, default="7.2B")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--cap", type=float, default=14, help="GiB that loading a quantised model may use")
    parser.add_argument("--decode", nargs="*", type=int, default=[1, 8, 32, 128], metavar="BATCH")
    prefill = ["1x128", "1x320", "1x512", "1x640", "1x1024", "1x2048", "8x1024"]
    parser.add_argument("--prefill", nargs="*", default=prefill, metavar="BATCHxTOKENS")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        path, ids, model = (
            Path(folder) / "model.pth",
            torch.arange(1, 33, device="cuda")[None],
            synthetic_model(args.size),
        )
        expected = model(ids).logits
        torch.save({name.removeprefix("rwkv7."): x for name, x in model.state_dict().items()}, path)
        for kind in (None, *FORMATS):
            del model
            model = load(path, kind, args.dtype, args.cap)
            drift = relative_error(model(ids).logits, expected)
            assert drift < (3 * TOLERANCE if kind else TOLERANCE), drift
            print_header(
                "Weights", "Batch x tokens", "p10 ms", "p50 ms", "p90 ms", "Tokens/s", "Peak GiB", "Of 16 bits' limit"
            )
            for batch in args.decode:
                time_decode(kind or args.dtype, model, model, batch, steps=256, repeats=2)
            for shape in args.prefill:
                time_prefill(kind or args.dtype, model, model, *map(int, shape.split("x")), repeats=2)


if __name__ == "__main__":
    main()
