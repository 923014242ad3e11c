"""Every layout loads to the same model."""

import json
import re
import subprocess
import sys
from argparse import Namespace

import pytest
import torch
import torch.nn.functional as F
from checkpoint_fixtures import assert_holds, assert_same_bits, logits, original_weights, pypi_logits, save
from helpers import ROOT, error
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import pipeline

import rwkv7


@pytest.fixture
def weights():
    return original_weights()


def folder_of(path, tensors, **config):
    path.mkdir(exist_ok=True)
    save_file(tensors, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(config))
    return path


def official(weights):
    return {name if name == "head.weight" else f"rwkv7.{name}": tensor for name, tensor in weights.items()}


def test_an_original_file_gives_the_logits_of_pypi_rwkv(weights, tmp_path):
    path = save(weights, tmp_path / "model.pth")
    assert_holds(rwkv7.load(path)[0], weights)
    assert error(logits(rwkv7.load(path, dtype=torch.float32)[0]), pypi_logits(path)) < 1e-5


def flat_views(weights):
    """As DeepSpeed leaves them."""
    pieces = torch.cat([tensor.flatten() for tensor in weights.values()]).split([x.numel() for x in weights.values()])
    return {name: piece.view_as(weights[name]) for name, piece in zip(weights, pieces, strict=True)}


@pytest.mark.parametrize(
    "form",
    [
        lambda weights: {"state_dict": weights, "epoch": 3, "hyper_parameters": Namespace(lr=0.1)},
        lambda weights: {"module": {f"_forward_module.{name}": tensor for name, tensor in weights.items()}},
        lambda weights: {f"module._orig_mod.{name}": torch.nn.Parameter(tensor) for name, tensor in weights.items()},
        lambda weights: {name: tensor.squeeze() for name, tensor in weights.items()},
        lambda weights: {name: x.float() if x.ndim != 2 else x.T.contiguous().T for name, x in weights.items()},
        flat_views,
    ],
    ids=["lightning", "deepspeed", "parameters", "squeezed", "mixed dtypes and strides", "views"],
)
def test_what_training_leaves_behind(weights, tmp_path, form):
    path = save(form(weights), tmp_path / "last.ckpt")
    assert_holds(rwkv7.load(path)[0], weights)
    rwkv7.convert(path, tmp_path / "folder")
    assert_holds(rwkv7.load(tmp_path / "folder")[0], weights)


def test_the_same_names_in_safetensors(weights, tmp_path):
    save_file(weights, tmp_path / "weights.safetensors")
    assert_holds(rwkv7.load(tmp_path / "weights.safetensors")[0], weights)
    assert_holds(rwkv7.load(tmp_path)[0], weights)


@pytest.mark.parametrize(
    ("index", "suffix", "write"), [("model.safetensors", "safetensors", save_file), ("pytorch_model.bin", "bin", save)]
)
def test_official_shards(weights, tmp_path, index, suffix, write):
    weights |= {f"blocks.0.att.v{i}": weights[f"blocks.1.att.v{i}"] + 1 for i in range(3)}
    tensors = official(weights)
    weight_map = {name: f"shard-{number % 3}.{suffix}" for number, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        write({name: tensor for name, tensor in tensors.items() if weight_map[name] == shard}, tmp_path / shard)
    (tmp_path / f"{index}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_holds(rwkv7.load(tmp_path)[0], weights)
    (tmp_path / f"shard-1.{suffix}").unlink()
    with pytest.raises(rwkv7.CheckpointError, match=f"shard-1.{suffix} is missing"):
        rwkv7.load(tmp_path)


FOREIGN_WRITERS = """
import sys, torch
from rwkv7_hf.converter import main
main(["--input", "model.pth", "--output", "rwkv7-hf", "--precision", "bf16"])

from fla.models.rwkv7 import RWKV7Config, RWKV7ForCausalLM
from safetensors.torch import load_file
ranks = dict(decay_low_rank_dim=8, a_low_rank_dim=12, v_low_rank_dim=16, gate_low_rank_dim=20)
model = RWKV7ForCausalLM(RWKV7Config(vocab_size=300, hidden_size=128, num_hidden_layers=2, **ranks)).bfloat16()
tensors = load_file("rwkv7-hf/model.safetensors")
model.load_state_dict({name: tensors[name].view_as(tensor) for name, tensor in model.state_dict().items()})
model.save_pretrained("fla", max_shard_size="400KB")
"""


def test_folders_written_by_rwkv7_hf_and_fla(weights, tmp_path):
    save(weights, tmp_path / "model.pth")
    subprocess.run([sys.executable, "-c", FOREIGN_WRITERS], cwd=tmp_path, check=True)  # Both alter the Auto classes.
    for module in (tmp_path / "rwkv7-hf").glob("*.py"):
        module.write_text("raise SystemExit('foreign code ran')")
    for name in ("rwkv7-hf", "fla"):
        model, _ = rwkv7.load(tmp_path / name, trust_remote_code=True)
        assert_holds(model, weights)
        assert model.config.bos_token_id == model.generation_config.eos_token_id == 0

    tensors = load_file(tmp_path / "rwkv7-hf" / "model.safetensors")
    for prefix in ("model.layers.0.attn.x_", "model.layers.1.attn.x_"):
        tensors[f"{prefix}x"] = torch.stack([tensors.pop(prefix + letter).flatten() for letter in "rwkvag"])
    assert_holds(rwkv7.load(folder_of(tmp_path / "old fla", tensors, num_heads=32, attn=None))[0], weights)


def rwkv_rs(weights):
    renames = {
        r"^emb": "model.embed_tokens",
        r"^blocks.0.ln0": "model.embedding_norm",
        r"^ln_out": "model.norm",
        r"^head": "lm_head",
        r"^blocks": "model.layers",
        r"\.ln1": ".input_layernorm",
        r"\.ln2": ".post_attention_layernorm",
        r"\.att\.(r|k|v|o)(eceptance|ey|alue|utput)": r".att.\1_proj",
        r"\.ln_x": ".g_norm",
        r"\.att": ".linear_attn",
        r"\.ffn": ".mlp",
    }
    for pattern, replacement in renames.items():
        weights = {re.sub(pattern, replacement, name): tensor.squeeze() for name, tensor in weights.items()}
    return weights


def test_rwkv_rs(weights, tmp_path):
    assert_holds(rwkv7.load(folder_of(tmp_path, rwkv_rs(weights), model_type="rwkv"))[0], weights)


@pytest.mark.parametrize("keeps_the_norm", [False, True])
def test_rwkv_rs_with_the_first_norm_folded_in(tmp_path, keeps_the_norm):
    weights = original_weights(dtype=torch.float32)
    expected = pypi_logits(save(weights, tmp_path / "model.pth"))
    take = weights.get if keeps_the_norm else weights.pop
    norm = take("blocks.0.ln0.weight"), take("blocks.0.ln0.bias")
    weights["emb.weight"] = F.layer_norm(weights["emb.weight"], [128], *norm)
    folder = folder_of(tmp_path / "fused", rwkv_rs(weights), embedding_layer_norm_fused=True)
    assert error(logits(rwkv7.load(folder)[0]), expected) < 1e-5


def test_a_tied_head(weights, tmp_path):
    del weights["head.weight"]
    model, _ = rwkv7.load(folder_of(tmp_path / "tied", official(weights), tie_word_embeddings=True))
    assert model.head.weight is model.rwkv7.emb.weight
    rwkv7.convert(tmp_path / "tied", tmp_path / "model.pth")
    assert error(logits(model.float()), pypi_logits(tmp_path / "model.pth")) < 1e-5
    untied, _ = rwkv7.load(tmp_path / "model.pth")
    assert untied.head.weight.data_ptr() != untied.rwkv7.emb.weight.data_ptr()


def test_a_model_outlives_its_file(weights, tmp_path):
    model, _ = rwkv7.load(save(weights, tmp_path / "model.pth"))
    save(original_weights(), tmp_path / "model.pth")
    assert_holds(model, weights)


def test_from_pretrained_arguments(weights, tmp_path):
    path = save(weights, tmp_path / "model.pth")
    device_map = {"rwkv7.emb": "cpu", "rwkv7.blocks": "disk", "rwkv7.ln_out": "cpu", "head": "cpu"}
    model, _ = rwkv7.load(
        path, dtype="float32", backend="torch", device_map=device_map, offload_folder=tmp_path / "off"
    )
    assert (model.config.backend, model.name_or_path) == ("torch", str(path))
    assert error(logits(model), pypi_logits(path)) < 1e-5


def test_tuned_states(weights, tmp_path):
    state = {f"blocks.{layer}.att.time_state": torch.randn(2, 64, 64) for layer in range(2)}
    base, alone = save(weights, tmp_path / "base.pth"), save(state, tmp_path / "state.pth")
    merged = save(weights | state, tmp_path / "merged.pth")
    rwkv7.convert(base, tmp_path / "folder", state=alone)
    expected = pypi_logits(base, state.values())
    for source, tuned in ((base, alone), (base, merged), (merged, None), (tmp_path / "folder", None)):
        model, _ = rwkv7.load(source, state=tuned, dtype=torch.float32)
        assert error(logits(model), expected) < 1e-5
    rwkv7.save_state(model, tmp_path / "saved.pth")
    assert_same_bits(torch.load(tmp_path / "saved.pth"), state)


def test_a_new_tuned_state_starts_at_zero(weights, tmp_path):
    path = save(weights, tmp_path / "model.pth")
    with pytest.raises(ValueError, match="no tuned state"):
        rwkv7.save_state(rwkv7.load(path)[0], tmp_path / "state.pth")
    rwkv7.save_state(rwkv7.load(path, tuned_state=True)[0], tmp_path / "state.pth")
    assert [tensor.any() for tensor in torch.load(tmp_path / "state.pth").values()] == [False, False]


@pytest.fixture
def world_weights():
    return official(original_weights(vocab=65536, width=8, head=4, layers=1))


def test_another_build_of_the_world_tokenizer_is_replaced(world_weights, tmp_path):
    folder = folder_of(tmp_path, world_weights, bos_token_id=1, eos_token_id=2)
    (folder / "generation_config.json").write_text('{"eos_token_id": 2}')
    theirs = Tokenizer(models.WordPiece({"?": 0, " Hello": 36786}, unk_token="?"))
    theirs.save(str(folder / "tokenizer.json"))
    model, tokenizer = rwkv7.load(folder)
    assert tokenizer.encode("Hello ") == [33155, 33]
    assert model.generation_config.eos_token_id == model.config.eos_token_id == 0
    assert model.generation_config.chat_marker == tokenizer.encode("Assistant:")


def test_a_pipeline_keeps_the_spaces_before_punctuation(world_weights, tmp_path):
    model, tokenizer = rwkv7.load(folder_of(tmp_path, world_weights))
    options = {"sequence_bias": [[tokenizer.encode(" ."), 1e4]], "max_new_tokens": 2, "do_sample": False}
    assert pipeline("text-generation", model, tokenizer=tokenizer)("from", **options)[0]["generated_text"] == "from . ."


def test_a_saved_model_keeps_its_own_tokenizer_and_settings(world_weights, tmp_path):
    model, tokenizer = rwkv7.load(folder_of(tmp_path / "base", world_weights))
    tokenizer.add_tokens(["<tool>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.generation_config.presence_penalty = 0.3
    model.save_pretrained(tmp_path / "tuned")
    tokenizer.save_pretrained(tmp_path / "tuned")
    model, tokenizer = rwkv7.load(tmp_path / "tuned")
    assert (tokenizer.encode("<tool>"), model.generation_config.presence_penalty) == ([65536], 0.3)


def test_another_vocabulary_needs_its_tokenizer_named(weights, tmp_path, caplog):
    path = save(weights, tmp_path / "model.pth")
    assert rwkv7.load(path)[1] is None
    assert "no tokenizer is known for a vocabulary of 300" in caplog.text
    Tokenizer(models.BPE({chr(32 + index): index for index in range(95)}, [])).save(str(tmp_path / "ascii.json"))
    _, tokenizer = rwkv7.load(path, tokenizer=tmp_path / "ascii.json")
    assert tokenizer(["#", "#."], padding=True).input_ids == [[0, 3], [3, 14]]
    with pytest.raises(rwkv7.CheckpointError, match="65536 ids, and the model only 300"):
        rwkv7.load(path, tokenizer=ROOT)
