"""Times a process's first `generate()`, loading aside: with Triton's cache empty, then with it filled.

python benchmarks/startup.py --size 1.5B
"""

import argparse
import os
import subprocess
import sys
import tempfile


def first_call(size: str, label: str) -> None:
    import torch
    from common import DEVICE, seconds, synthetic_model
    from speed import PROMPT, check_greedy

    model, outputs = synthetic_model(size), []
    ids = torch.randint(1, 65000, (1, PROMPT), device=DEVICE)
    time = seconds(lambda: outputs.append(model.generate(ids, max_new_tokens=8)))
    with torch.no_grad():
        check_greedy(model, outputs[0])
    print(f"{size}, {label} caches: {time:.2f} s to the first 8 tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", default="1.5B")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        first_call(args.size, args.child)
    else:
        with tempfile.TemporaryDirectory() as folder:
            caches = {"TRITON_CACHE_DIR": folder, "CUDA_CACHE_PATH": folder}
            for label in ("cold", "warm"):
                command = [sys.executable, __file__, "--size", args.size, "--child", label]
                subprocess.run(command, env=os.environ | caches, check=True)
