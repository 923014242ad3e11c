"""Bad checkpoints are refused in one line that names the file and the cause, and nothing is written."""

import json
import os

import pytest
import torch
from checkpoint_fixtures import original_weights, save
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import rwkv7

WEIGHTS = original_weights(vocab=20, width=8, head=4)


def assert_refused(source, cause, culprit=None, **options):
    before = set(source.parent.iterdir())
    for action in (rwkv7.load, lambda *args, **kwargs: rwkv7.convert(*args, source.parent / "new" / "out", **kwargs)):
        with pytest.raises(rwkv7.CheckpointError, match=cause) as refusal:
            action(source, **options)
        assert str(refusal.value).startswith(str(culprit or source))
        assert "\n" not in str(refusal.value)
    assert set(source.parent.iterdir()) == before


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("m.pth", save),
        ("m.safetensors", save_file),
    ],
)
@settings(derandomize=True, deadline=None, max_examples=25)
@given(share=st.floats(0, 0.9999))
def test_a_file_cut_anywhere(tmp_path_factory, name, write, share):
    path = tmp_path_factory.mktemp("cut") / name
    write(WEIGHTS, path)
    os.truncate(path, int(share * path.stat().st_size))
    assert_refused(path, "truncated")


@pytest.mark.parametrize("name", ["m.pth", "m.safetensors"])
@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>\n<html>", "web page"),
        (b"GGUF\x03\0\0\0", "GGUF"),
        (b"just some notes", "not a checkpoint"),
    ],
)
def test_other_kinds_of_file(tmp_path, name, contents, cause):
    (tmp_path / name).write_bytes(contents)
    assert_refused(tmp_path / name, cause)


def test_the_old_torch_format(tmp_path):
    assert_refused(save(WEIGHTS, tmp_path / "m.pth", _use_new_zipfile_serialization=False), "before 1.6")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"blocks.0.att.time_first": torch.ones(8)}, "is RWKV-4"),
        ({"blocks.0.att.time_decay": torch.ones(8), "blocks.0.att.time_maa_x": torch.ones(8)}, "is RWKV-6"),
        ({"blocks.0.ffn.s_emb.weight": torch.ones(8)}, "is RWKV-7a"),
        ({"blocks.0.ffn.s_emb.weight": torch.ones(8), "blocks.0.qkv.qq.weight": torch.ones(8)}, "is RWKV-7b"),
        ({"blocks.1.att.g0": torch.ones(8)}, "unknown tensor blocks.1.att.g0"),
        ({"module.ln_out.bias": torch.ones(8)}, "ln_out.bias twice"),
        ({"blocks.1.att.w1": torch.ones(12, 8)}, r"blocks.1.att.w1 has shape \(12, 8\), not \(8, 8\)"),
        ({"blocks.1.ffn.key.weight": torch.ones(8, 32)}, r"has shape \(8, 32\), not \(32, 8\)"),
        ({"emb.weight": torch.ones(8)}, "no matrix"),
        ({"blocks.0.att.r_k": torch.ones(2, 3)}, "heads of 3"),
        ({"head.weight": torch.ones(20, 8, dtype=torch.int8)}, "quantised"),
        ({"blocks.0.att.time_state": torch.ones(2, 4, 4)}, "lacks blocks.1.att.time_state"),
        ({"step": 3}, "'step' is not a named tensor"),
    ],
)
def test_other_tensors(tmp_path, changes, cause):
    assert_refused(save(WEIGHTS | changes, tmp_path / "m.pth"), cause)


def test_any_missing_tensor(tmp_path):
    for missing in WEIGHTS:
        path = save({name: tensor for name, tensor in WEIGHTS.items() if name != missing}, tmp_path / "m.pth")
        with pytest.raises(rwkv7.CheckpointError, match=f"lacks {missing}$"):
            rwkv7.load(path)


@pytest.mark.parametrize(
    ("contents", "cause"), [({}, "not RWKV-7"), ({"wte.weight": torch.ones(2, 2)}, "not RWKV-7"), ([1], "holds a list")]
)
def test_other_contents(tmp_path, contents, cause):
    assert_refused(save(contents, tmp_path / "m.pth"), cause)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (json.dumps({"attn": {"layers": [1]}}), "hybrid"),
        (json.dumps({"hidden_act": "gelu"}), "uses gelu"),
        (json.dumps({"num_hidden_layers": 3}), "lacks blocks.2"),
        ('{"cut": ', "config.json: is not a JSON object"),
    ],
)
def test_other_configs(tmp_path, config, cause):
    save_file(WEIGHTS, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(config)
    assert_refused(tmp_path, cause)


def test_a_pickle_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert_refused(save(WEIGHTS | {"hook": MakesAFolder()}, tmp_path / "m.pth"), "mkdir, and code is never run")


def test_states_that_do_not_fit(tmp_path):
    model = save(WEIGHTS, tmp_path / "m.pth")
    state = save({f"blocks.{i}.att.time_state": torch.ones(4, 4, 4) for i in range(2)}, tmp_path / "state.pth")
    assert_refused(state, "is a tuned state")
    assert_refused(model, r"not \(2, 4, 4\)", culprit=state, state=state)
    assert_refused(model, "lacks blocks.0.att.time_state", state=model)


def test_places_without_one_checkpoint(tmp_path):
    assert_refused(tmp_path / "absent.pth", "no such file")
    assert_refused(tmp_path, "holds no weights")
    save(WEIGHTS, tmp_path / "a.pth")
    save(WEIGHTS, tmp_path / "b.pth")
    assert_refused(tmp_path, "holds 2 checkpoints: name one")
