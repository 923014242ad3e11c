"""The tokenizer that goes with a checkpoint, and the generation settings that follow from it."""

import logging
from pathlib import Path
from typing import Any

from tokenizers.models import BPE, WordLevel
from transformers import PreTrainedTokenizerFast

from ..processors_rwkv7 import PENALTY_DEFAULTS
from .errors import CheckpointError
from .files import read_json
from .sources import download

PACKAGE = Path(__file__).parent.parent
WORLD_SIZE, PILE_SIZES = 65536, (50277, 50304)
PILE_TOKENIZER = "EleutherAI/gpt-neox-20b"
SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def find_tokenizer(
    source: str | Path, path: Path, vocab_size: int, **hub_options: Any
) -> PreTrainedTokenizerFast | None:
    """The one in the checkpoint's folder, or else the one that the size of its vocabulary implies."""
    if (path / "tokenizer.json").is_file():
        own = read_tokenizer(path, vocab_size)
        migrate(own)
        if not is_other_world_tokenizer(own):
            return own
    if vocab_size == WORLD_SIZE:
        return read_tokenizer(PACKAGE, vocab_size)
    if vocab_size in PILE_SIZES:
        try:
            return read_tokenizer(PILE_TOKENIZER, vocab_size, **hub_options)
        except CheckpointError as error:
            raise CheckpointError(source, f"is a Pile model: pass its `tokenizer` ({error})") from error
    logging.getLogger(__name__).warning("%s: no tokenizer is known for a vocabulary of %d", source, vocab_size)
    return None


def is_world(tokenizer: PreTrainedTokenizerFast) -> bool:
    return tokenizer.encode(" Hello", add_special_tokens=False) == [36786]


def is_other_world_tokenizer(tokenizer: PreTrainedTokenizerFast) -> bool:
    """Other projects' builds of the World vocabulary take quadratic time or give other ids, so ours replaces them."""
    ours = getattr(tokenizer.backend_tokenizer.model, "ignore_merges", False)
    return not ours and len(tokenizer) <= WORLD_SIZE and is_world(tokenizer)


def migrate(tokenizer: PreTrainedTokenizerFast) -> None:
    """Folders from 0.1.0 hold our vocabulary as a WordLevel model. The rest of the tokenizer stays as saved."""
    backend = tokenizer.backend_tokenizer
    if isinstance(backend.model, WordLevel) and is_world(tokenizer):
        backend.model = BPE(backend.get_vocab(with_added_tokens=False), merges=[], ignore_merges=True)


def read_tokenizer(source: str | Path, vocab_size: int, **hub_options: Any) -> PreTrainedTokenizerFast:
    """From a tokenizer.json, or a folder or Hub repository that holds one. The class that it names is never run."""
    path = Path(source).expanduser()
    if not path.exists():
        path = download(source, weights=False, **hub_options)
    if "model" not in read_json(path / "tokenizer.json" if path.is_dir() else path):
        raise CheckpointError(source, "neither is nor holds a tokenizer.json")
    if path.is_dir():
        tokenizer = PreTrainedTokenizerFast.from_pretrained(path, padding_side="left")
    else:
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(path), padding_side="left")
    if len(tokenizer) > vocab_size:
        raise CheckpointError(source, f"its tokenizer has {len(tokenizer)} ids, and the model only {vocab_size}")
    tokenizer.init_kwargs.pop("auto_map", None)
    for name in SPECIAL_IDS:
        if getattr(tokenizer, name) is None:
            setattr(tokenizer, name, tokenizer.eos_token_id or 0)
    return tokenizer


def generation_settings(tokenizer: PreTrainedTokenizerFast) -> dict[str, Any]:
    """The contents of generation_config.json.

    `generate()` has no tokenizer, so it is told in ids what a chat looks like. A prompt that holds `chat_marker` is a
    chat. Its reply ends at any pattern of `turn_ends`, which lists the ids allowed at each position of a blank line
    followed by "User:".
    """
    decode = tokenizer.backend_tokenizer.decode
    texts = [decode([index]) for index in range(len(tokenizer))]  # A batch of lists would set off the collector.
    blank_line = [index for index, text in enumerate(texts) if text.endswith("\n\n")]
    line_end = [index for index, text in enumerate(texts) if text.endswith("\n")]
    colon = [index for index, text in enumerate(texts) if text.startswith(":")]
    newline, user = ([[index] for index in tokenizer.encode(text, add_special_tokens=False)] for text in ("\n", "User"))
    return {
        **{name: getattr(tokenizer, name) for name in SPECIAL_IDS},
        **PENALTY_DEFAULTS,
        "chat_marker": tokenizer.encode("Assistant:", add_special_tokens=False),
        "turn_ends": [[blank_line, *user, colon], [line_end, *newline, *user, colon]],
    }
