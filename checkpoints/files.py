"""The tensors in a checkpoint's files, mapped into memory rather than read, with no code run."""

import json
import pickle
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from .errors import CheckpointError
from .sources import folder_weights

WRAPPERS = ("state_dict", "model_state_dict", "module", "model")
IMPOSTORS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself: run `git lfs pull`",
    b"<!doctype html": "is a web page: download the file that it links to",
    b"\x80\x02\x8a\nl\xfc": "is in the format of PyTorch before 1.6, which cannot be read safely: save it again",
    b"gguf": "is a GGUF file: use the checkpoint that it was made from",
}
DAMAGED = "is truncated or is not a checkpoint: download it again"


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Everything in a file, in a folder's weights, or in the shards that an index names."""
    if path.is_dir():
        path = path / folder_weights(path)[0]
    if not path.name.endswith(".index.json"):
        return read_file(path)
    tensors = {}
    for shard in sorted(set(read_json(path).get("weight_map", {}).values())):
        if not (path.parent / shard).is_file():
            raise CheckpointError(path, f"its shard {shard} is missing")
        tensors.update(read_file(path.parent / shard))
    return tensors


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    refuse_impostor(path)
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise CheckpointError(path, f"is not a JSON object: {error}") from error


def refuse_impostor(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(64).lstrip().lower()
    for signature, cause in IMPOSTORS.items():
        if start.startswith(signature):
            raise CheckpointError(path, cause)


def read_file(path: Path) -> dict[str, Tensor]:
    refuse_impostor(path)
    if path.suffix != ".safetensors":
        return unwrap(path, unpickle(path))
    try:
        return load_file(path)
    except SafetensorError as error:
        raise CheckpointError(path, DAMAGED) from error


def unpickle(path: Path) -> Any:
    try:
        with torch.serialization.safe_globals([Namespace]):  # Lightning keeps the trainer's arguments in one.
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        code = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"its pickle calls {code[1]}, and code is never run: save the tensors alone" if code else DAMAGED
        raise CheckpointError(path, cause) from error
    except (OSError, RuntimeError) as error:
        raise CheckpointError(path, DAMAGED) from error


def unwrap(path: Path, contents: Any) -> dict[str, Tensor]:
    """The model's tensors, out of whatever else a trainer saved with them."""
    if not isinstance(contents, dict):
        raise CheckpointError(path, f"holds a {type(contents).__name__}, not a dictionary of tensors")
    for key in WRAPPERS:
        if isinstance(contents.get(key), dict):
            return unwrap(path, contents[key])
    for name, value in contents.items():
        if not (isinstance(name, str) and isinstance(value, Tensor)):
            raise CheckpointError(path, f"its entry {name!r} is not a named tensor")
    return {name: tensor.detach() for name, tensor in contents.items()}
