"""The bundled model and its tokenizer, used as the README uses them."""

import pytest
import torch
from helpers import ROOT, read, state_error
from transformers import TextIteratorStreamer, pipeline

from rwkv7 import Rwkv7Cache

TALE = "Once upon a time there lived a king and a queen who had three daughters. The youngest was the most beautiful."


@pytest.fixture(scope="module")
def generator():
    return pipeline("text-generation", model=str(ROOT), trust_remote_code=True, dtype="float32")


def encode(generator, texts):
    return generator.tokenizer(texts, padding=True, return_tensors="pt").to(generator.device)


def test_the_model_is_small_and_knows_fairy_tales(generator):
    assert (ROOT / "model.safetensors").stat().st_size < 20e6
    text = generator("Once upon", do_sample=False, max_new_tokens=5)[0]["generated_text"]
    assert text == "Once upon a time there was a"
    ids = encode(generator, [TALE]).input_ids
    assert generator.model(ids, labels=ids).loss < 2.5
    assert generator.model(ids.flip(1), labels=ids.flip(1)).loss > 6


def test_a_batched_pipeline_equals_single_prompts(generator):
    prompts, options = ["The", TALE, "The old woman said"], {"do_sample": False, "max_new_tokens": 12}
    assert generator(prompts, batch_size=3, **options) == [generator(prompt, **options) for prompt in prompts]


@pytest.mark.parametrize("keep_cache", [False, True])
def test_stop_strings_end_each_row_and_its_stream(generator, keep_cache):
    model, tokenizer = generator.model, generator.tokenizer
    inputs = encode(generator, ["Once upon a time", "There was"])
    start, stops = inputs.input_ids.shape[1], ["who h", "ughte"]
    free = model.generate(**inputs, max_new_tokens=40)[:, start:]
    cache = Rwkv7Cache() if keep_cache else None
    output = model.generate(**inputs, max_new_tokens=40, stop_strings=stops, tokenizer=tokenizer, cache=cache)
    lengths = [next(n for n in range(40) if any(s in tokenizer.decode(row[:n]) for s in stops)) for row in free]
    assert output.shape[1] == start + max(lengths) > start + min(lengths)
    for row, length in enumerate(lengths):
        assert torch.equal(output[row, start : start + length], free[row, :length])
        assert not output[row, start + length :].any()
        if keep_cache:
            fed = output[row, : start + length - 1]
            assert state_error(cache[row], read(model, fed[fed != 0][None])[1]) < 1e-4

    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    options = {"max_new_tokens": 40, "stop_strings": stops, "tokenizer": tokenizer, "streamer": streamer}
    model.generate(**encode(generator, ["There was"]), **options)
    assert "".join(streamer) == tokenizer.decode(free[1, : lengths[1]])
