"""Checkpoints written as self-contained model folders or as original `.pth` files, whole or not at all."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers.dynamic_module_utils import get_relative_import_files

from ..configuration_rwkv7 import Rwkv7Config
from .errors import CheckpointError
from .files import read_tensors
from .reading import Checkpoint
from .sources import TOKENIZER_FILES
from .tokenizer import PACKAGE
from .weights import UNUSED, is_state

SHARD_BYTES = 2 * 10**9  # At most one shard is in memory at a time.
MODEL_CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags: [rwkv, rwkv7]
---

# {name}

An RWKV-7 language model of {parameters:,} parameters ({config.num_hidden_layers} layers of width \
{config.hidden_size}), converted from `{source}` by `rwkv7 convert`.

```python
from transformers import pipeline

generate = pipeline("text-generation", model="path/to/{name}", trust_remote_code=True)
print(generate("Once upon a time")[0]["generated_text"])
```

It needs torch and transformers 5.17 or later, and runs on Triton kernels where there is a CUDA device.
The code in this folder is under Apache-2.0. The weights keep the licence of their source.
"""


def convert(
    source: str | Path,
    destination: str | Path,
    *,
    state: str | Path | None = None,
    tokenizer: str | Path | None = None,
    dtype: torch.dtype | None = None,
    overwrite: bool = False,
    **hub_options: Any,
) -> None:
    """Writes a checkpoint as a model folder or, if `destination` ends in `.pth`, in the original layout.

    Args:
        source, state, tokenizer: As for `load`.
        dtype: What to cast the weights to. By default every tensor keeps its bits.
        overwrite: Whether to replace an existing file, or the model in an existing folder.
        hub_options: `revision`, `token`, `cache_dir`, `local_files_only` or `force_download`.
    """
    destination = Path(destination)
    if destination.suffix == ".safetensors":
        raise CheckpointError(destination, "the destination must be a folder or a .pth file")
    with staged(destination, overwrite, is_folder=destination.suffix != ".pth") as draft:
        checkpoint = Checkpoint.read(source, state, **hub_options)
        if checkpoint.is_quantized:
            raise CheckpointError(source, "is quantised: use it as it is, or convert the checkpoint that it came from")
        size = sum(tensor.numel() * (dtype or tensor.dtype).itemsize for tensor in checkpoint.tensors.values())
        needed, free = size if draft.is_dir() else 2 * size, shutil.disk_usage(draft.parent).free
        if needed > free:
            raise CheckpointError(destination, f"needs {needed / 1e9:.1f} GB of disk, and {free / 1e9:.1f} GB is free")
        if draft.is_dir():
            checkpoint.attach_tokenizer(tokenizer)
            write_folder(checkpoint, draft, dtype)
        else:
            write_pth(checkpoint, draft, dtype)


def save_state(model: nn.Module, destination: str | Path, *, overwrite: bool = False) -> None:
    """Writes a model's tuned state as RWKV-PEFT does: `blocks.i.att.time_state`, as [head, value, key]."""
    state = {name[name.index("blocks.") :]: x for name, x in model.state_dict().items() if is_state(name)}
    if not state:
        raise ValueError("The model has no tuned state: load it with tuned_state=True to train one")
    with staged(Path(destination), overwrite, is_folder=False) as draft:
        torch.save({name: tensor.to("cpu", copy=True) for name, tensor in state.items()}, draft)


@contextmanager
def staged(destination: Path, overwrite: bool, is_folder: bool) -> Iterator[Path]:
    """A temporary place to write, whose contents move to `destination` if nothing goes wrong."""
    target = destination.expanduser().resolve()
    if target.exists() and target.is_dir() != is_folder:
        raise CheckpointError(destination, f"is not a {'folder' if is_folder else 'file'}")
    if not overwrite and (target.is_file() or any(target.glob("*"))):
        raise CheckpointError(destination, "already exists: choose another name, or ask to `overwrite` it")
    nearest = next(folder for folder in (target, *target.parents) if folder.is_dir())
    with TemporaryDirectory(prefix=".rwkv7-", dir=nearest) as scratch:
        draft = Path(scratch, target.name)
        if is_folder:
            draft.mkdir()
        yield draft
        if target.is_dir():
            replace_model(target, draft)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(target)


def replace_model(folder: Path, draft: Path) -> None:
    """Moves a model's files in, and removes those of an earlier model that would be read in their place."""
    new = {file.replace(folder / file.name) for file in list(draft.iterdir())}
    for pattern in ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors", *TOKENIZER_FILES):
        for file in set(folder.glob(pattern)) - new:
            file.unlink()


def write_folder(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype | None) -> None:
    config = checkpoint.config
    config.dtype = dtype or config.dtype
    checkpoint.save_settings(folder)
    entry = PACKAGE / "modeling_rwkv7.py"
    for module in (entry, *map(Path, get_relative_import_files(entry))):
        shutil.copyfile(module, folder / module.name)
    parameters = sum(tensor.numel() for tensor in checkpoint.tensors.values())
    card = MODEL_CARD.format(
        name=folder.name, source=Path(checkpoint.source).name, parameters=parameters, config=config
    )
    (folder / "README.md").write_text(card, encoding="utf-8")
    write_shards(checkpoint.official_tensors(), folder, dtype)
    for shard in folder.glob("*.safetensors"):  # safetensors makes files that only their owner can read.
        shutil.copymode(folder / "README.md", shard)


def write_shards(tensors: dict[str, Tensor], folder: Path, dtype: torch.dtype | None) -> None:
    sizes = {name: torch.empty_like(tensor, dtype=dtype, device="meta") for name, tensor in tensors.items()}
    split = split_torch_state_dict_into_shards(sizes, max_shard_size=SHARD_BYTES)
    with tqdm(desc="Writing", total=split.metadata["total_size"], unit="B", unit_scale=True, delay=1) as progress:
        for filename, names in split.filename_to_tensors.items():
            # Copies, because safetensors refuses tensors that share memory.
            shard = {name: tensors[name].to(sizes[name].dtype, copy=True) for name in names}
            save_file(shard, folder / filename, metadata={"format": "pt"})
            del shard
            progress.update(sum(sizes[name].nbytes for name in names))
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def write_pth(checkpoint: Checkpoint, file: Path, dtype: torch.dtype | None) -> None:
    config, tensors = checkpoint.config, checkpoint.tensors
    if (config.norm_eps, config.norm_bias) != (Rwkv7Config.norm_eps, Rwkv7Config.norm_bias):
        raise CheckpointError(checkpoint.source, "a .pth file cannot record its norm_eps and norm_bias")
    if not any(tensors[name].any() for name in UNUSED):  # They were filled in, so the round trip leaves them out.
        tensors = {name: tensor for name, tensor in tensors.items() if name not in UNUSED}
    # torch.save wants every tensor at once, so they wait on disk, already cast, and not in memory.
    write_shards(tensors, file.parent, dtype)
    stored = read_tensors(file.parent)
    stored.setdefault("head.weight", stored["emb.weight"])
    torch.save({name: stored[name] for name in (*tensors, "head.weight")}, file)
