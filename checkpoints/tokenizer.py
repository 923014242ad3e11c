"""The tokenizer that goes with a checkpoint, and the generation settings that follow from it."""

from typing import Any

from transformers import PreTrainedTokenizerFast


def generation_settings(tokenizer: PreTrainedTokenizerFast) -> dict[str, Any]:
    """The contents of generation_config.json.

    `generate()` has no tokenizer, so it is told in ids what a chat looks like. A prompt that holds `chat_marker` is a
    chat. Its reply ends at any pattern of `turn_ends`, which lists the ids allowed at each position of a blank line
    followed by "User:".
    """
    texts = tokenizer.backend_tokenizer.decode_batch([[index] for index in range(len(tokenizer))])
    blank_line = [index for index, text in enumerate(texts) if text.endswith("\n\n")]
    line_end = [index for index, text in enumerate(texts) if text.endswith("\n")]
    colon = [index for index, text in enumerate(texts) if text.startswith(":")]
    newline, user = ([[index] for index in tokenizer.encode(text, add_special_tokens=False)] for text in ("\n", "User"))
    return {
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": 0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "penalty_decay": 0.996,
        "chat_marker": tokenizer.encode("Assistant:", add_special_tokens=False),
        "turn_ends": [[blank_line, *user, colon], [line_end, *newline, *user, colon]],
    }
