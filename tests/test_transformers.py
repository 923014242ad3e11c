"""The rest of transformers and PyTorch: loading, saving, resizing, offloading, classifying, compiling, exporting."""

import importlib.util
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, error, random_ids, random_model, read, state_error
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.dynamic_module_utils import get_imports, get_relative_import_files

from rwkv7 import Rwkv7ForCausalLM
from rwkv7.generation_rwkv7 import CACHE_NAME

EXACT = 2e-5


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    random_model().save_pretrained(path)
    return path


def load(auto_class, folder, **options):
    return auto_class.from_pretrained(folder, trust_remote_code=True, **options)


@pytest.mark.parametrize(("auto_class", "prefix"), [(AutoModelForCausalLM, ""), (AutoModel, "rwkv7.")])
def test_every_loaded_tensor_equals_the_file(folder, auto_class, prefix):
    saved = load_file(folder / "model.safetensors")
    loaded = {prefix + name: x for name, x in load(auto_class, folder).state_dict().items()}
    assert saved.keys() - loaded.keys() == ({"head.weight"} if prefix else set())
    assert all(torch.equal(x, saved[name]) for name, x in loaded.items())


def test_the_tensors_have_the_official_names_and_shapes(folder):
    saved = load_file(folder / "model.safetensors")
    att = {name.rpartition("att.")[2]: list(x.shape) for name, x in saved.items() if "blocks.0.att." in name}
    assert att == {
        **{name: [1, 1, 128] for name in "x_r x_w x_k x_v x_a x_g w0 a0 v0 k_k k_a".split()},  # noqa: SIM905
        **{f"{name}1": [128, rank] for name, rank in zip("wavg", (16, 24, 8, 48), strict=True)},
        **{f"{name}2": [rank, 128] for name, rank in zip("wavg", (16, 24, 8, 48), strict=True)},
        **{f"{name}.weight": [128, 128] for name in ("receptance", "key", "value", "output")},
        **{"r_k": [2, 64], "ln_x.weight": [128], "ln_x.bias": [128]},
    }


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda weights: weights.pop("rwkv7.blocks.1.att.k_k"), "lacks rwkv7.blocks.1.att.k_k"),
        (lambda weights: weights.pop("head.weight"), "lacks head.weight"),
        (lambda weights: weights.update({"rwkv7.blocks.0.ffn.s_emb.weight": torch.ones(1)}), "holds .*s_emb"),
    ],
)
def test_a_folder_that_does_not_match_the_model_is_refused(folder, tmp_path, edit, message):
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    with pytest.raises(ValueError, match=f"{tmp_path.name} {message}"):
        Rwkv7ForCausalLM.from_pretrained(tmp_path)


def test_a_saved_folder_holds_its_code_and_needs_only_torch_and_transformers(folder):
    needed = [folder / "modeling_rwkv7.py", *get_relative_import_files(folder / "modeling_rwkv7.py")]
    assert {path.name for path in ROOT.glob("rwkv7_triton_*.py")} <= {path.name for path in folder.iterdir()}
    imported = {name for path in needed for name in get_imports(path)} - sys.stdlib_module_names
    assert imported == {"numpy", "safetensors", "torch", "transformers"}


BESIDE_FLA = """
import fla.models, transformers
generator = transformers.pipeline("text-generation", model=".", trust_remote_code=True)
print(generator("Once upon", do_sample=False, max_new_tokens=4))
print(transformers.AutoConfig.for_model("rwkv7").__module__)
"""


def test_the_clone_generates_beside_fla_and_leaves_its_classes_alone():
    if importlib.util.find_spec("fla") is None:
        pytest.skip("needs flash-linear-attention")
    output = subprocess.check_output([sys.executable, "-c", BESIDE_FLA], cwd=ROOT, text=True)
    assert "Once upon a time there" in output
    assert "fla.models.rwkv7" in output


def test_a_cache_passes_between_the_installed_copy_and_a_remote_copy(folder):
    remote, installed = load(AutoModelForCausalLM, folder), Rwkv7ForCausalLM.from_pretrained(folder)
    assert type(remote) is not type(installed)
    ids = random_ids(remote, 1, 6)
    logits, _ = read(remote, ids[:, 4:], read(installed, ids[:, :4])[1])
    assert error(logits, installed(ids).logits[:, 4:]) < EXACT


@pytest.mark.parametrize("tied", [False, True])
def test_resized_embeddings_generate_save_and_load(device, tmp_path, tied):
    model = random_model(device, tie_word_embeddings=tied)
    ids = random_ids(model, 1, 5)
    before = model(ids).logits
    model.generate(ids, max_new_tokens=2)
    model.resize_token_embeddings(101)
    assert error(model(ids).logits[..., :96], before) < 1e-6
    ids[0, 2] = 100
    expected = model.generate(ids, max_new_tokens=5)
    assert torch.equal(expected, model.generate(ids, max_new_tokens=5, use_cache=False))
    model.save_pretrained(tmp_path)
    loaded = Rwkv7ForCausalLM.from_pretrained(tmp_path).to(device)
    assert (loaded.head.weight is loaded.rwkv7.emb.weight) == tied
    assert torch.equal(loaded.generate(ids, max_new_tokens=5), expected)


@pytest.mark.parametrize("offloaded", [["rwkv7.blocks.1"], ["rwkv7.emb", "rwkv7.blocks.0", "rwkv7.ln_out", "head"]])
def test_offloaded_layers_match_one_device(folder, tmp_path, device, offloaded):
    parts = ["rwkv7.emb", "rwkv7.blocks.0", "rwkv7.blocks.1", "rwkv7.ln_out", "head"]
    device_map = dict.fromkeys(parts, 0 if device == "cuda" else "cpu") | dict.fromkeys(offloaded, "disk")
    split = Rwkv7ForCausalLM.from_pretrained(folder, device_map=device_map, offload_folder=tmp_path)
    model = random_model(device)
    ids = random_ids(model, 2, 9)
    options = {"attention_mask": torch.ones_like(ids).triu(), "max_new_tokens": 5, "eos_token_id": None}
    assert error(read(split, ids)[0], read(model, ids)[0]) < EXACT
    assert torch.equal(split.generate(ids, **options), model.generate(ids, **options))


def test_classification_scores_each_rows_last_real_token(folder, device):
    model = load(AutoModelForSequenceClassification, folder, num_labels=3).to(device)
    ids = random_ids(model, 2, 6)
    mask = torch.tensor([[1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1]], device=device)
    labels = torch.tensor([2, 0], device=device)
    output = model(ids, attention_mask=mask, labels=labels)
    backbone = random_model(device).rwkv7
    hidden = torch.cat([backbone(row).last_hidden_state[:, -1] for row in (ids[:1, :3], ids[1:, 2:])])
    assert error(output.logits, model.score(hidden)) < EXACT
    assert error(output.loss, torch.nn.functional.cross_entropy(output.logits, labels)) < 1e-6


def test_the_model_compiles_to_one_graph(device):
    model = random_model(device, num_hidden_layers=1)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    ids = random_ids(model, 2, 20)
    mask = torch.ones_like(ids).triu()
    expected, final = read(model, ids, attention_mask=mask)
    prompt, cache = read(compiled, ids[:, :-1], attention_mask=mask[:, :-1])
    step, _ = read(compiled, ids[:, -1:], cache)
    assert error(torch.cat([prompt, step], dim=1), expected) < EXACT
    assert state_error(cache, final) < EXACT
    assert cache.get_seq_length() == 20

    positions = torch.arange(20, device=device).remainder(7)[None]
    losses = [m.train()(ids, position_ids=positions, labels=ids).loss for m in (compiled, model)]
    gradients = [torch.autograd.grad(loss, model.rwkv7.blocks[0].att.w0)[0] for loss in losses]
    assert error(*losses) < EXACT
    assert error(*gradients) < 1e-4


def test_the_model_exports_with_and_without_its_state(device):
    model = random_model(device, num_hidden_layers=1)
    ids, other = random_ids(model, 2, 20), random_ids(model, 2, 20)
    with torch.no_grad():
        whole = torch.export.export(model, (ids,), {"use_cache": False}).module()
        step = torch.export.export(model, (ids[:, :1],), {"cache": read(model, ids)[1]}).module()
        expected, cache = read(model, other)[0], read(model, other[:, :18])[1]
        assert error(whole(other, use_cache=False).logits, expected) < EXACT
        for column in (18, 19):
            output = step(other[:, column, None], cache=cache)
            cache = output[CACHE_NAME]
            assert error(output.logits[:, 0], expected[:, column]) < EXACT
