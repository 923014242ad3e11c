import json
from importlib.resources import files

import pytest
import torch
from helpers import ROOT
from hypothesis import example, given, settings
from hypothesis import strategies as st
from rwkv.rwkv_tokenizer import TRIE_TOKENIZER
from transformers import AutoTokenizer, TextIteratorStreamer

from rwkv7.checkpoints.tokenizer import generation_settings

SETTINGS = json.loads((ROOT / "generation_config.json").read_text())


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(ROOT, trust_remote_code=False)


@pytest.fixture(scope="module")
def original():
    return TRIE_TOKENIZER(str(files("rwkv") / "rwkv_vocab_v20230424.txt"))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.text() | st.integers(1, 65529), max_size=20))
@example(["a <|endoftext|> b <|unused_65530|>"])
@example(["  tabs\t and\r\n\r\nblank lines \n\n\n", "中文 한국어 👩‍👩‍👧 \x00 , isn't it ?"])
def test_any_text_gets_the_original_ids_and_round_trips(tokenizer, original, pieces):
    text = "".join(piece if isinstance(piece, str) else original.decode([piece]) for piece in pieces)
    ids = tokenizer.encode(text)
    assert ids == original.encode(text)
    assert tokenizer.decode(ids) == text


def test_every_id_decodes_as_in_the_original(tokenizer, original):
    texts = tokenizer.batch_decode([[index] for index in range(65536)])
    assert all(texts)
    assert texts[1:65530] == [original.idx2token[index].decode(errors="replace") for index in range(1, 65530)]


def test_spaces_stay_where_they_are(tokenizer):
    assert tokenizer.encode(" Hello") == [36786]
    assert tokenizer.encode("Hello ") == [33155, 33]
    assert tokenizer.encode("\n\n") == [261]


@pytest.mark.parametrize("unit", ["a", " ", "长", "-" * 63 + "x"])
def test_long_text_without_breaks_round_trips(tokenizer, unit):
    """A construction that is not linear in time would not finish."""
    text = unit * (200_000 // len(unit))
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_long_left_padding_decodes(tokenizer):
    assert tokenizer.decode([0] * 50_000 + [33155]).endswith("Hello")


def test_id_0_begins_ends_and_pads_on_the_left(tokenizer):
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        assert getattr(tokenizer, name) == SETTINGS[name] == 0
    assert tokenizer.encode(f"{tokenizer.bos_token}Hello{tokenizer.eos_token}") == [0, 33155, 0]
    batch = tokenizer(["Hello", "Hello "], padding=True)
    assert dict(batch) == {"input_ids": [[0, 33155], [33155, 33]], "attention_mask": [[0, 1], [1, 1]]}


def test_id_0_is_silent_only_at_the_end_of_a_text(tokenizer):
    assert tokenizer.decode([33155, 0, 0]) == "Hello"
    assert tokenizer.decode([33155, 0, 33155]) == f"Hello{tokenizer.eos_token}Hello"
    assert tokenizer.decode([0]) == tokenizer.decode([0, 0, 0]) == tokenizer.eos_token


@pytest.mark.parametrize("text", ["똠방각하 안녕하세요\n", "龘靐齉 你好，世界", "a 👩‍👩‍👧🦜 b"])  # noqa: RUF001
def test_streamed_text_joins_up(tokenizer, text):
    streamer = TextIteratorStreamer(tokenizer)
    for index in tokenizer.encode(text):
        streamer.put(torch.tensor([index]))
    streamer.end()
    assert "".join(streamer) == text


def test_generation_config_follows_from_the_tokenizer(tokenizer):
    assert generation_settings(tokenizer).items() <= SETTINGS.items()


def ends_turn(ids):
    return any(
        len(ids) >= len(pattern) and all(map(list.__contains__, pattern, ids[-len(pattern) :]))
        for pattern in SETTINGS["turn_ends"]
    )


def test_chat_markers_are_found_after_any_token(tokenizer):
    texts = tokenizer.batch_decode([[index] for index in range(1, 65530)])
    texts = [text for text in texts if not text[-1].isalnum()]
    assert all(map(ends_turn, tokenizer([f"{text}\n\nUser:" for text in texts]).input_ids))
    marker = SETTINGS["chat_marker"]
    prompts = tokenizer([f"{text}\n\nAssistant: Hello" for text in texts]).input_ids
    assert all(ids[-len(marker) - 1 : -1] == marker for ids in prompts)


@pytest.mark.parametrize("text", ["Hi.\nUser:", "Hi.\n\n", "Hi.\n\nUser", "Hi.\n\nUsers:", "Hi.\n\n User:"])
def test_other_text_does_not_end_a_turn(tokenizer, text):
    assert not ends_turn(tokenizer.encode(text))
