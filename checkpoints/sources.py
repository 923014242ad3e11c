"""From a path or a Hub name to a file or model folder on this machine."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from huggingface_hub import hf_hub_download, is_offline_mode, list_repo_files, snapshot_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from .errors import CheckpointError

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt")
FOLDER_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
SETTINGS_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES)
HUB_URL = re.compile(r"https://huggingface\.co/([^/]+/[^/?]+)(?:/(?:blob|resolve|tree)/([^/?]+))?([^?]*)(?:\?.*)?")
HUB_FAULTS: dict[type[Exception], str] = {
    GatedRepoError: "the Hub repository is gated: accept its terms and run `hf auth login`",
    RepositoryNotFoundError: "no such file, folder or Hub repository (a private one needs `hf auth login`)",
    HFValidationError: "no such file or folder",
    RevisionNotFoundError: "the Hub repository has no such revision",
    LocalEntryNotFoundError: "no such file or folder; the Hub is out of reach and its cache has no copy",
    EntryNotFoundError: "the Hub repository has no such file",
}


def locate(source: str | Path, **hub_options: Any) -> Path:
    """A lone file of tensors, or a folder whose weights have one of the names in `FOLDER_WEIGHTS`."""
    path = Path(source).expanduser()
    if not path.exists():
        return download(source, weights=True, **hub_options)
    if path.name in FOLDER_WEIGHTS and [path.name] == folder_weights(path.parent)[:1]:
        return path.parent
    if path.is_dir() and not folder_weights(path):
        return path / only_checkpoint(source, (file.name for file in path.iterdir()))
    return path


def folder_weights(folder: Path) -> list[str]:
    return [name for name in FOLDER_WEIGHTS if (folder / name).exists()]


def only_checkpoint(source: str | Path, names: Iterable[str]) -> str:
    found = sorted(name for name in names if name.endswith(SUFFIXES))
    if not found:
        raise CheckpointError(source, f"holds no weights (no {', '.join(SUFFIXES)} file)")
    if len(found) > 1:
        raise CheckpointError(source, f"holds {len(found)} checkpoints: name one, such as {source}/{found[-1]}")
    return found[0]


def download(source: str | Path, weights: bool, **hub_options: Any) -> Path:
    """Fetches `owner/repo`, `owner/repo/path` or the address of its page. Code is never among the files."""
    name = str(source)
    if url := HUB_URL.fullmatch(name):
        name, hub_options = url[1] + unquote(url[3]), {"revision": url[2], **hub_options}
    parts = name.rstrip("/").split("/")
    repo, inside = "/".join(parts[:2]), "/".join(parts[2:])
    if len(parts) < 2 or not re.match(r"\w", repo) or repo.endswith(SUFFIXES):
        raise CheckpointError(source, "no such file or folder")

    def fetch(*patterns: str) -> Path:
        allowed = [f"{inside}/{pattern}".lstrip("/") for pattern in patterns]
        return Path(snapshot_download(repo, allow_patterns=allowed, **hub_options), inside)

    try:
        if not weights:
            return fetch(*TOKENIZER_FILES)
        if parts[-1] in FOLDER_WEIGHTS:
            inside = "/".join(parts[2:-1])
        if not inside.endswith(SUFFIXES):
            for pattern in ("model*.safetensors", "pytorch_model*.bin"):
                folder = fetch(pattern, f"{pattern}.index.json", *SETTINGS_FILES)
                if folder_weights(folder):
                    return folder
            if hub_options.get("local_files_only") or is_offline_mode():
                return folder / only_checkpoint(source, (file.name for file in folder.glob("*")))
            names = list_repo_files(repo, revision=hub_options.get("revision"), token=hub_options.get("token"))
            prefix = f"{inside}/".lstrip("/")
            inside = prefix + only_checkpoint(source, (n.removeprefix(prefix) for n in names if n.startswith(prefix)))
        return Path(hf_hub_download(repo, inside, **hub_options))
    except tuple(HUB_FAULTS) as error:
        cause = next(cause for kind, cause in HUB_FAULTS.items() if isinstance(error, kind))
        raise CheckpointError(source, cause) from error
