"""Conversion: what it writes, and what it leaves alone."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from checkpoint_fixtures import (
    IDS,
    assert_holds,
    assert_same_bits,
    original_weights,
    pypi_logits,
    save,
    world_checkpoint,
)
from helpers import error
from huggingface_hub import ModelCard
from hypothesis import given, settings
from hypothesis import strategies as st

import rwkv7
from rwkv7.checkpoints import writing


@pytest.fixture
def source(tmp_path):
    return save(original_weights(), tmp_path / "source.pth")


@settings(derandomize=True, deadline=None, max_examples=12)
@given(
    heads=st.integers(1, 3),
    head=st.sampled_from([2, 8, 64]),
    layers=st.integers(1, 3),
    ranks=st.tuples(*[st.integers(1, 5)] * 4),
    dtypes=st.lists(st.sampled_from([torch.bfloat16, torch.float16, torch.float32]), min_size=1, max_size=3),
    with_unused=st.booleans(),
)
def test_the_round_trip_keeps_every_bit(tmp_path_factory, heads, head, layers, ranks, dtypes, with_unused):
    folder = tmp_path_factory.mktemp("trip")
    weights = original_weights(11, heads * head, head, layers, ranks, torch.float32)
    if with_unused:
        shapes = (1, 1, heads * head), (heads * head, ranks[2]), (ranks[2], heads * head)
        weights |= {f"blocks.0.att.v{index}": torch.randn(shape) for index, shape in enumerate(shapes)}
    weights = {name: tensor.to(dtypes[index % len(dtypes)]) for index, (name, tensor) in enumerate(weights.items())}
    rwkv7.convert(save(weights, folder / "a.pth"), folder / "model")
    rwkv7.convert(folder / "model", folder / "b.pth")
    assert_same_bits(torch.load(folder / "b.pth"), weights)
    assert {path.name for path in folder.iterdir()} == {"a.pth", "model", "b.pth"}


def test_shards_and_casts(source, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 400_000)
    expected = {name: tensor.float() for name, tensor in torch.load(source).items()}
    rwkv7.convert(source, tmp_path / "model", dtype=torch.float32)
    shards = list((tmp_path / "model").glob("*.safetensors"))
    assert len(shards) > 3
    assert all(shard.stat().st_size < 410_000 for shard in shards)
    assert_holds(rwkv7.Rwkv7ForCausalLM.from_pretrained(tmp_path / "model"), expected)
    rwkv7.convert(source, tmp_path / "wide.pth", dtype=torch.float32)
    assert_same_bits(torch.load(tmp_path / "wide.pth"), expected)


WITHOUT_US = """
import json, sys
sys.modules["rwkv7"] = sys.modules["triton"] = None
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, pipeline

generate = pipeline("text-generation", model="model", trust_remote_code=True, dtype="float32", device="cpu")
torch.save(generate.model(torch.tensor([json.loads(sys.argv[1])])).logits[0], "logits.pt")
print(generate("Once upon", max_new_tokens=3)[0]["generated_text"][:9])
for auto in (AutoModel, AutoModelForSequenceClassification):
    print(type(auto.from_pretrained("model", trust_remote_code=True)).__name__)
"""


def test_a_folder_runs_without_this_package_or_triton(tmp_path, monkeypatch):
    source = world_checkpoint(tmp_path)
    rwkv7.convert(source, tmp_path / "model")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_US, json.dumps(IDS)], cwd=tmp_path, text=True)
    assert output.splitlines() == ["Once upon", "Rwkv7Model", "Rwkv7ForSequenceClassification"]
    assert error(torch.load(tmp_path / "logits.pt"), pypi_logits(source)) < 1e-5

    card = ModelCard.load(tmp_path / "model" / "README.md")
    assert card.data.pipeline_tag == "text-generation"
    assert "`world.pth`" in card.text
    assert len({file.stat().st_mode for file in (tmp_path / "model").iterdir()}) == 1
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in (tmp_path / "model").iterdir())


def test_nothing_is_overwritten_unasked(source, tmp_path):
    before = source.read_bytes()
    for destination, cause in (
        (source, "already exists"),
        (tmp_path, "already exists"),
        (tmp_path / "m.safetensors", "a folder"),
    ):
        with pytest.raises(rwkv7.CheckpointError, match=cause):
            rwkv7.convert(source, destination)
    assert list(tmp_path.iterdir()) == [source]
    assert source.read_bytes() == before


def test_a_disk_without_room_is_refused_before_writing(source, tmp_path, monkeypatch):
    monkeypatch.setattr(writing.shutil, "disk_usage", lambda path: SimpleNamespace(free=source.stat().st_size))
    rwkv7.convert(source, tmp_path / "model")
    with pytest.raises(rwkv7.CheckpointError, match="GB is free"):
        rwkv7.convert(source, tmp_path / "wide", dtype=torch.float32)


def test_overwriting_replaces_the_model_and_nothing_else(source, tmp_path, monkeypatch):
    folder = tmp_path / "model"
    folder.mkdir()
    rwkv7.convert(source, folder)
    (folder / "notes.txt").write_text("mine")
    newer = save(original_weights(), folder / "newer.pth")
    monkeypatch.setattr(writing, "SHARD_BYTES", 400_000)
    rwkv7.convert(newer, folder, overwrite=True)
    rwkv7.convert(folder, folder, overwrite=True)
    assert_holds(rwkv7.load(folder)[0], torch.load(newer))
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["new/folder", "new.pth", "source.pth", "."])
def test_an_interrupted_conversion_changes_nothing(source, tmp_path, monkeypatch, name):
    def interrupted(tensors, path, metadata):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    before = source.read_bytes()
    monkeypatch.setattr(writing, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        rwkv7.convert(source, tmp_path / name, overwrite=True)
    assert list(tmp_path.iterdir()) == [source]
    assert source.read_bytes() == before
