"""Folders that earlier releases saved."""

from checkpoint_fixtures import world_checkpoint
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

import rwkv7


def test_a_word_level_tokenizer_keeps_its_template_and_settings(tmp_path):
    folder, text = tmp_path / "model", "from . import x , 中文 🙂"
    rwkv7.convert(world_checkpoint(tmp_path), folder)
    saved = PreTrainedTokenizerFast.from_pretrained(folder)
    saved.backend_tokenizer.model = WordLevel(saved.get_vocab(), unk_token=saved.eos_token)  # as in 0.1.0
    saved.chat_template, saved.model_max_length = "Q: {{ messages[0].content }}", 777
    saved.save_pretrained(folder)

    _, tokenizer = rwkv7.load(folder)
    assert (tokenizer.chat_template, tokenizer.model_max_length) == (saved.chat_template, 777)
    assert tokenizer.encode(text) == saved.encode(text)
    assert tokenizer.decode(saved.encode(text), clean_up_tokenization_spaces=True, skip_special_tokens=True) == text
