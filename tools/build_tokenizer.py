"""Rebuild the tokenizer files and generation_config.json in the repository root: python tools/build_tokenizer.py

The World vocabulary, rwkv_vocab_v20230424.txt, is BlinkDL's (Apache-2.0) and is read from PyPI's `rwkv`. Its encoding
is the greedy longest match over UTF-8 bytes. A regular expression that spells out the vocabulary's trie finds that
match in linear time, so a standard tokenizer.json does the job: split on the expression, then look each piece up.
"""

import ast
import json
import re
from importlib.resources import files
from itertools import groupby
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from rwkv7.checkpoints.tokenizer import generation_settings

ROOT = Path(__file__).parent.parent
VOCAB_SIZE = 65536
FAN_OUT = 8  # The most branches that the expression tries one by one.

# Id 0 needs a spelling, because chat templates and trainers insert it as text. This is flash-linear-attention's, which
# leaves "<|endoftext|>", common in real documents, to be encoded as the text that it is.
END_OF_TEXT = "<|rwkv_tokenizer_end_of_text|>"

END_OF_TURN = rf"\s*(?:\n\nUser:|{re.escape(END_OF_TEXT)}).*"
RESPONSE_TEMPLATE = {
    "start_anchor_pattern": rf"(?:\A|\n\n|{re.escape(END_OF_TEXT)})Assistant:",
    "defaults": {"role": "assistant", "content": ""},
    "fields": {
        "reasoning_content": {"open_pattern": r"\A\s*<think>?\s*", "close_pattern": rf"\s*</think>\s*|{END_OF_TURN}"},
        "tool_calls": {
            "open_pattern": r'\s*```json\s*(?=\{\s*"name"\s*:\s*"[^"]*"\s*,\s*"arguments"\s*:.*?\}\s*```)',
            "close_pattern": r"(?<=\})\s*```(?=\s|<|\Z)",
            "content": "json",
            "content_args": {"allow_non_json": True},
            "repeats": True,
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close_pattern": rf"{END_OF_TURN}|\A\s+", "repeats": True, "join": ""},
    },
}


def read_vocabulary() -> dict[str, int]:
    """The ids of the tokens, each spelled with one ByteLevel character a byte."""
    alphabet = bytes_to_unicode()
    vocabulary = {}
    for line in files("rwkv").joinpath("rwkv_vocab_v20230424.txt").read_text("utf-8").rstrip("\n").split("\n"):
        index, rest = line.split(" ", 1)
        token = ast.literal_eval(rest.rsplit(" ", 1)[0])
        data = token.encode() if isinstance(token, str) else token
        vocabulary["".join(alphabet[byte] for byte in data)] = int(index)
    return vocabulary


def longest_match(words: list[str]) -> str:
    """An expression for the longest of the sorted `words` that the text starts with."""
    branches = [
        (first, re.escape(first) + longest_match([word[1:] for word in group]))
        for first, group in groupby(filter(None, words), key=lambda word: word[0])
    ]
    choices = alternatives(branches) + ([""] if "" in words else [])
    return choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices)})"


def alternatives(branches: list[tuple[str, str]]) -> list[str]:
    """The branches' expressions, grouped behind look-aheads on their first character when they are many."""
    if len(branches) <= FAN_OUT:
        return [expression for _, expression in branches]
    size = -(-len(branches) // FAN_OUT)
    groups = [branches[start : start + size] for start in range(0, len(branches), size)]
    return [
        f"(?=[{re.escape(group[0][0])}-{re.escape(group[-1][0])}])(?:{'|'.join(alternatives(group))})"
        for group in groups
    ]


def build_tokenizer() -> Tokenizer:
    vocabulary = read_vocabulary()
    unused = {f"<|unused_{index}|>": index for index in range(len(vocabulary) + 1, VOCAB_SIZE)}
    # This only looks pieces up. For any other kind of model, pipelines would delete the spaces before punctuation.
    tokenizer = Tokenizer(models.BPE({END_OF_TEXT: 0, **vocabulary, **unused}, merges=[], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            pre_tokenizers.Split(Regex(longest_match(sorted(vocabulary))), "isolated"),
        ]
    )
    # With a response template, the text-generation pipeline keeps special tokens even in plain completions, so the
    # decoder drops the id 0s that end and pad a text. Alone, id 0 keeps its name: lm-eval makes a stop string of it.
    # A run is tried from its start only, so that left padding does not take quadratic time.
    name = re.escape(END_OF_TEXT)
    trailing = Regex(rf"(?:(?<=\A{name})|(?<=[\s\S])(?<!{name}))(?:{name})++\z")
    tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Replace(trailing, "")])
    tokenizer.add_special_tokens([END_OF_TEXT])
    return tokenizer


def main() -> None:
    build_tokenizer().save(str(ROOT / "tokenizer.json"), pretty=False)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": END_OF_TEXT,
        "eos_token": END_OF_TEXT,
        "pad_token": END_OF_TEXT,
        "padding_side": "left",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": 2**20,  # The model has no limit, but lm-eval cuts at 2,048 tokens unless one is stated.
        "response_template": RESPONSE_TEMPLATE,
    }
    (ROOT / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")
    settings = generation_settings(PreTrainedTokenizerFast.from_pretrained(ROOT))
    lines = ",\n".join(f'  "{name}": {json.dumps(value)}' for name, value in settings.items())
    (ROOT / "generation_config.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
