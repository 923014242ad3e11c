"""Hub names, through the real client against a small imitation of the Hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from checkpoint_fixtures import assert_holds, original_weights, save
from huggingface_hub import constants, hf_api
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import rwkv7
from rwkv7.checkpoints import writing

COMMIT = "c" * 40
WEIGHTS = original_weights(vocab=20, width=8, head=4)


class Hub(BaseHTTPRequestHandler):
    """Serves each folder `owner/repo` under `server.root`."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        repo, action, revision, name = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path
        ).groups()
        folder = self.server.root / repo
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        if not files:
            self.answer(404, b"", "RepoNotFound")
        elif revision not in (None, "main", "v2", COMMIT):
            self.answer(404, b"", "RevisionNotFound")
        elif action == "tree":
            tree = [{"type": "file", "path": n, "size": len(data), "oid": digest(data)} for n, data in files.items()]
            self.answer(200, json.dumps(tree).encode())
        elif action != "resolve":
            self.answer(
                200, json.dumps({"id": repo, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}).encode()
            )
        elif name in files:
            self.server.asked.add(name)
            self.answer(200, files[name])
        else:
            self.answer(404, b"", "EntryNotFound")

    do_HEAD = do_GET

    def answer(self, status, body, error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": digest(body), "X-Repo-Commit": COMMIT, "X-Error-Code": error}
        for header, value in headers.items():
            self.send_header(header, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.asked = tmp_path / "hub", set()
        server.repo = server.root / "owner" / "repo"
        server.repo.mkdir(parents=True)
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_one_file_of_a_repository(hub):
    save(WEIGHTS, hub.repo / "small 1.pth")
    assert_holds(rwkv7.load("owner/repo")[0], WEIGHTS)
    save({}, hub.repo / "large.pth")
    for source in ("owner/repo/small 1.pth", "https://huggingface.co/owner/repo/blob/v2/small%201.pth?download=true"):
        assert_holds(rwkv7.load(source)[0], WEIGHTS)
    with pytest.raises(rwkv7.CheckpointError, match=r"name one, such as owner/repo/small 1\.pth"):
        rwkv7.load("owner/repo")
    assert hub.asked == {"small 1.pth"}
    assert_holds(rwkv7.load("owner/repo", local_files_only=True)[0], WEIGHTS)


@pytest.mark.parametrize("subfolder", ["", "sizes/small"])
def test_a_sharded_repository_comes_without_its_code_and_then_from_the_cache(hub, tmp_path, monkeypatch, subfolder):
    monkeypatch.setattr(writing, "SHARD_BYTES", 4000)
    rwkv7.convert(save(WEIGHTS, tmp_path / "m.pth"), hub.repo / subfolder)
    save({}, hub.repo / subfolder / "pytorch_model.bin")
    assert_holds(rwkv7.load("owner/repo", subfolder=subfolder, revision="v2")[0], WEIGHTS)
    assert {name.rpartition(".")[2] for name in hub.asked} == {"json", "safetensors"}
    hub.root = tmp_path / "gone"
    assert_holds(rwkv7.load(f"owner/repo/{subfolder}", revision="v2", local_files_only=True)[0], WEIGHTS)


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("owner/other", {}, "no such file, folder or Hub repository"),
        ("owner/repo/other.pth", {}, "has no such file"),
        ("owner/repo/m.pth", {"revision": "v9"}, "no such revision"),
        ("owner/repo/m.pth", {"local_files_only": True}, "cache has no copy"),
        ("models/typo.pth", {}, "no such file or folder$"),
    ],
)
def test_what_is_not_there(hub, source, options, cause):
    save(WEIGHTS, hub.repo / "m.pth")
    with pytest.raises(rwkv7.CheckpointError, match=f"^{source}: .*{cause}"):
        rwkv7.load(source, **options)


def test_a_pile_model_gets_the_neox_tokenizer(hub, tmp_path):
    source = save(original_weights(vocab=50304, width=8, head=4), tmp_path / "pile.pth")
    with pytest.raises(rwkv7.CheckpointError, match="is a Pile model: pass its `tokenizer`"):
        rwkv7.load(source)
    neox = Tokenizer(models.BPE({"<|endoftext|>": 0, "a": 1, "b": 2, "ab": 3}, [("a", "b")]))
    neox = PreTrainedTokenizerFast(tokenizer_object=neox, eos_token="<|endoftext|>")
    neox.save_pretrained(hub.root / "EleutherAI" / "gpt-neox-20b")
    rwkv7.convert(source, tmp_path / "pile")
    hub.root = tmp_path / "gone"
    assert rwkv7.load(tmp_path / "pile")[1](["ab", "ba"], padding=True).input_ids == [[0, 3], [2, 1]]
