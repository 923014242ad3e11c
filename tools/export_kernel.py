"""Writes the WKV operator as a Kernel Hub repository, from this project's own source files.

python tools/export_kernel.py FOLDER
"""

import argparse
import hashlib
import json
import shutil
from pathlib import Path

ROOT = Path(__file__).parent.parent
INIT = '''"""The RWKV-7 WKV operator."""

from .rwkv7_kernels import is_available, recurrent_forward, rwkv7

__all__ = ["is_available", "recurrent_forward", "rwkv7"]
'''


def export(folder: Path) -> None:
    sources = [ROOT / f"rwkv7_{name}.py" for name in ("kernels", "reference", "triton_launch")]
    sources += sorted(ROOT.glob("rwkv7_triton_chunk*.py"))
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:7]
    for backend in ("cuda", "cpu"):  # the same files: the operator chooses its backend by itself
        variant = folder / "build" / f"torch-{backend}"
        variant.mkdir(parents=True, exist_ok=True)
        for source in sources:
            shutil.copy(source, variant)
        (variant / "__init__.py").write_text(INIT)
        metadata = {
            "name": "rwkv7",
            "id": f"_rwkv7_{backend}_{digest}",
            "version": 1,
            "license": "Apache-2.0",
            "python-depends": [],
            "backend": {"type": backend},
        }
        (variant / "metadata.json").write_text(json.dumps(metadata, indent=2) + "\n")
    (folder / "benchmarks").mkdir(exist_ok=True)
    shutil.copy(ROOT / "benchmarks" / "benchmark.py", folder / "benchmarks")
    shutil.copy(ROOT / "LICENSE", folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    export(parser.parse_args().folder)
