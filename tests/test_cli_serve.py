"""`rwkv7 serve`, through the real OpenAI client."""

import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from checkpoint_fixtures import world_checkpoint
from helpers import ROOT
from manual import examples

import rwkv7
from rwkv7.cli import main


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return world_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def client(source):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--model", source.name, "--port", str(port), "--device", "cpu"]
    with subprocess.Popen([sys.executable, "-m", "rwkv7.cli", "serve", *options], cwd=source.parent) as server:
        try:
            deadline = time.monotonic() + 180
            while not listening(port):
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.2)
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", timeout=30, max_retries=0)
            server.send_signal(signal.SIGINT)
            assert server.wait(30) in (0, 130)
        finally:
            server.kill()


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def expected(source):
    model, tokenizer = rwkv7.load(source)

    def expected(text):
        messages = [{"role": "user", "content": text}]
        ids = torch.tensor([tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids])
        output = model.generate(ids, max_new_tokens=6, presence_penalty=0.5, frequency_penalty=0.5)
        return tokenizer.decode(output[0, ids.shape[1] :]).strip()

    return expected


def ask(client, text, **options):
    options = {"temperature": 0, "max_tokens": 6} | options
    return client.chat.completions.create(model="rwkv7", messages=[{"role": "user", "content": text}], **options)


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == ["rwkv7"]


def test_a_busy_port_is_refused_in_one_line(client, capsys):
    assert main(["serve", "--port", str(client.base_url.port)]) == 1
    assert "already in use" in capsys.readouterr().err


def test_the_manuals_client(client, capsys):
    (code,) = [code for _, code in examples(ROOT / "docs" / "commands.md") if "OpenAI(" in code]
    exec(code.replace("8000", str(client.base_url.port)).replace("messages=", "max_tokens=4, messages="), {})
    assert capsys.readouterr().out.strip()


def test_concurrent_chats(client, expected):
    texts = ["Hi", "Tell me a story.", "你好", "Why?"]
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda text: ask(client, text).choices[0].message.content, texts)
    assert list(replies) == [expected(text) for text in texts]


def test_streaming(client, expected):
    pieces = [chunk.choices[0].delta.content or "" for chunk in ask(client, "Hi", stream=True)]
    assert len(pieces) > 3
    assert "".join(pieces) == expected("Hi")


def test_a_temperature_samples(client):
    replies = [ask(client, "Hi", temperature=1, top_p=1, seed=seed).choices[0].message.content for seed in (1, 1, 2)]
    assert replies[0] == replies[1] != replies[2]


def test_a_client_that_leaves_frees_the_model(client, expected):
    with ask(client, "Hi", stream=True, max_tokens=10**6, logit_bias={"33155": 100.0}) as endless:
        next(chunk for chunk in endless if chunk.choices[0].delta.content)
    assert ask(client, "Hi").choices[0].message.content == expected("Hi")
