"""Gradients in every way of feeding the model, fresh models, adapters and state tuning."""

import copy
import runpy

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, decoder_of, error, random_ids, random_model
from transformers import AutoModelForCausalLM

import rwkv7
from rwkv7 import Rwkv7Cache, Rwkv7Config, Rwkv7ForCausalLM

SMALL = {"hidden_size": 32, "head_dim": 16, "intermediate_size": 64}


@pytest.fixture
def model(device):
    """On the Triton kernels if there is a GPU."""
    return random_model(device, **SMALL).train()


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_close(actual, expected, tolerance=1e-4):
    """Each gradient by itself."""
    assert actual.keys() == expected.keys()
    errors = {name: error(actual[name], expected[name]) for name in expected}
    assert not {name: value for name, value in errors.items() if not value < tolerance}


def summed_loss(model, ids, **kwargs):
    return model(ids, labels=ids, num_items_in_batch=1, **kwargs).loss


def fit(model, ids, steps, rate):
    """The first and the last loss."""
    optimizer = torch.optim.AdamW(rwkv7.optimizer_groups(model, rate, 0.01), betas=(0.9, 0.99), eps=1e-18)
    losses = []
    for _ in range(steps):
        losses.append(model(ids, labels=ids).loss)
        assert all(grad.isfinite().all() for grad in gradients(model, losses[-1]).values())
        optimizer.step()
    return losses[0].item(), losses[-1].item()


@pytest.mark.parametrize(
    ("dtype", "autocast", "tolerance"),
    [
        (torch.float32, False, 1e-4),
        (torch.float16, True, 1e-2),
        pytest.param(torch.bfloat16, True, 8e-2, marks=pytest.mark.gpu),
        pytest.param(torch.bfloat16, False, 8e-2, marks=pytest.mark.gpu),
    ],
)
def test_the_kernels_give_the_fp32_gradients(device, dtype, autocast, tolerance):
    """Two chained passes over a padded batch, from a tuned state."""
    settings = {"hidden_size": 64, "intermediate_size": 64, "tuned_state": True, "backend": "triton"}
    model = random_model(device, torch.float32 if autocast else dtype, **settings)
    exact = copy.deepcopy(model).float()
    exact.config.backend = "torch"
    ids = random_ids(model, 2, 24)
    if dtype == torch.float32:  # In 16 bits, a repeated token's rounding errors add up, on the PyTorch path too.
        ids[1] = 7
    mask = torch.ones_like(ids)
    mask[0, 2:5] = 0

    def loss(model):
        cache = Rwkv7Cache()
        pieces = zip(ids.chunk(2, 1), mask.chunk(2, 1), strict=True)
        return sum(summed_loss(model, piece, attention_mask=real, cache=cache) for piece, real in pieces)

    with torch.autocast(device, dtype, enabled=autocast):
        actual = loss(model)
    assert_close(gradients(model, actual), gradients(exact, loss(exact)), tolerance)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_checkpointing_changes_no_gradient(model, reentrant, backend):
    ids = random_ids(model, 1, 9)
    expected = gradients(model, summed_loss(model, ids))
    model.config.backend = backend
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradients(model, summed_loss(model, ids)), expected)


@pytest.mark.parametrize("lengths", [[2, 1], [3, 3, 3], [1, 1, 1], [0, 70, 0, 5, 0]])
def test_no_gradient_crosses_a_boundary(model, lengths):
    embeddings = torch.randn(1, sum(lengths), 32, device=model.device, requires_grad=True)
    offsets = torch.tensor([0, *lengths]).cumsum(0).to(model.device, torch.int32)
    packed = model(inputs_embeds=embeddings, cu_seq_lens_q=offsets).logits.split(lengths, 1)
    for document, logits in zip(embeddings.split(lengths, 1), packed, strict=True):
        if document.numel():
            alone = model(inputs_embeds=document).logits
            actual, expected = (
                torch.autograd.grad(x.square().sum(), embeddings, retain_graph=True) for x in (logits, alone)
            )
            assert error(*actual, *expected) < 1e-4
            assert torch.equal(actual[0] != 0, expected[0] != 0)


def test_a_padded_batch_equals_its_rows_accumulated(model):
    ids = random_ids(model, 4, 20)
    lengths = [20, 3, 11, 2]
    mask = torch.arange(20, device=model.device) < torch.tensor(lengths, device=model.device)[:, None]
    expected = gradients(model, model(ids, mask, labels=ids.where(mask, -100)).loss)
    rows = [row[None, :length] for row, length in zip(ids, lengths, strict=True)]
    loss = sum(model(row, labels=row, num_items_in_batch=sum(lengths) - 4).loss for row in rows)
    assert_close(gradients(model, loss), expected)


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_two_chained_passes_give_the_gradients_of_one(model, checkpointing):
    ids = random_ids(model, 2, 131)
    inputs, targets = ids[:, :-1], ids[:, 1:]
    expected = gradients(model, model(inputs, shift_labels=targets).loss)
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    cache = Rwkv7Cache()
    pieces = zip(inputs.chunk(2, 1), targets.chunk(2, 1), strict=True)
    loss = sum(model(piece, shift_labels=labels, cache=cache).loss for piece, labels in pieces) / 2
    assert_close(gradients(model, loss), expected)


def test_a_detached_cache_carries_the_text_but_no_gradient(model):
    ids = random_ids(model, 2, 41)
    whole = F.cross_entropy(model(ids[:, :-1]).logits[:, 20:].flatten(0, 1), ids[:, 21:].flatten())
    cache = Rwkv7Cache()
    gradients(model, model(ids[:, :20], shift_labels=ids[:, 1:21], cache=cache).loss)
    loss = model(ids[:, 20:-1], shift_labels=ids[:, 21:], cache=cache.detach()).loss
    assert error(loss, whole) < 1e-5
    touched = gradients(model, loss)["rwkv7.emb.weight"].any(1).nonzero().flatten()
    assert touched.tolist() == ids[:, 20:-1].unique().tolist()


def test_a_training_step_compiles_whole(model):
    ids = random_ids(model, 1, 5)
    expected = gradients(model, summed_loss(model, ids))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(gradients(model, summed_loss(compiled, ids)), expected)


@pytest.mark.gpu
def test_a_training_step_replays_from_a_graph(model):
    ids, stream = random_ids(model, 2, 70), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        gradients(model, summed_loss(model, ids))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        replayed = gradients(model, summed_loss(model, ids))
    ids.copy_(random_ids(model, 2, 70))
    graph.replay()
    assert_close(replayed, gradients(model, summed_loss(model, ids)))


@pytest.mark.parametrize("layers", [1, 2, 12])
def test_a_fresh_model_overfits_a_small_batch(device, layers):
    model = Rwkv7ForCausalLM(Rwkv7Config(vocab_size=96, num_hidden_layers=layers, **SMALL)).to(device).train()
    ids = torch.stack([torch.arange(0, 8), torch.arange(20, 28)]).to(device)
    ids[:, 4] = 50  # What follows it takes memory.
    first, last = fit(model, ids, steps=40, rate=1e-2)
    assert last < 0.05 < 4 < first


def test_the_official_optimizer_groups(model):
    model.rwkv7.blocks[0].requires_grad_(False)
    names = {parameter: name.removeprefix("rwkv7.") for name, parameter in model.named_parameters()}
    groups = rwkv7.optimizer_groups(model, 1.0, 0.1)
    groups = {(group["lr"], group["weight_decay"]): {names[p] for p in group["params"]} for group in groups}
    projections = "att.receptance", "att.key", "att.value", "att.output", "ffn.key", "ffn.value"
    decaying = {"emb.weight", "head.weight", *(f"blocks.1.{name}.weight" for name in projections)}
    rest = {name for name in names.values() if not name.startswith("blocks.0")} - decaying - {"blocks.1.att.w0"}
    assert groups == {(1, 0.1): decaying, (2, 0): {"blocks.1.att.w0"}, (1, 0): rest}


@pytest.mark.parametrize(("targets", "adapted"), [(None, 8), ("all-linear", 12)])
def test_lora_trains_saves_reloads_merges_and_generates(model, tmp_path, targets, adapted):
    peft = pytest.importorskip("peft")
    base, ids = copy.deepcopy(model), random_ids(model, 2, 12)
    tuned = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets))
    first, last = fit(tuned, ids, steps=20, rate=3e-2)
    assert last < first / 4

    expected = gradients(tuned, summed_loss(tuned, ids))
    assert len(expected) == 2 * adapted
    assert all(grad.any() for grad in expected.values())
    model.config.backend = "triton"
    assert_close(gradients(tuned, summed_loss(tuned, ids)), expected)
    model.config.backend = "auto"

    tuned.eval().save_pretrained(tmp_path)
    logits = tuned(ids).logits
    reloaded = peft.PeftModel.from_pretrained(base, tmp_path).eval()
    for stage in (lambda: reloaded, reloaded.merge_and_unload):
        assert error(stage()(ids).logits, logits) < 1e-4
        assert torch.equal(base.generate(ids[:, :4], max_new_tokens=8), ids)


def test_a_tuned_state_trains_with_frozen_weights_and_travels(model, tmp_path):
    model.save_pretrained(tmp_path / "base")
    before = copy.deepcopy(model.state_dict())
    ids = random_ids(model, 1, 6)
    untuned = model(ids).logits
    rwkv7.tune_state(model)
    assert error(model(ids).logits, untuned) < 1e-6
    first, last = fit(model, ids, steps=30, rate=0.1)
    assert last < first - 1
    assert all(torch.equal(model.state_dict()[name], weight) for name, weight in before.items())

    model.eval().save_pretrained(tmp_path / "tuned")
    rwkv7.save_state(model, tmp_path / "state.pth")
    file = torch.load(tmp_path / "state.pth")
    assert {name: x.shape for name, x in file.items()} == {f"blocks.{i}.att.time_state": (2, 16, 16) for i in (0, 1)}
    for loaded in (
        AutoModelForCausalLM.from_pretrained(tmp_path / "tuned", trust_remote_code=True),
        rwkv7.load(tmp_path / "base", state=tmp_path / "state.pth")[0],
    ):
        loaded.to(model.device)
        assert error(loaded(ids).logits, model(ids).logits) < 1e-5
        options = {"max_new_tokens": 4, "eos_token_id": None}
        assert torch.equal(
            loaded.generate(ids[:, :1], **options), model.generate(ids[:, :1], use_cache=False, **options)
        )


def test_a_16_bit_model_tunes_an_fp32_state_and_keeps_its_fast_decoder(device):
    model = random_model(
        device, torch.float16, backend="triton", num_hidden_layers=1, hidden_size=64, intermediate_size=64
    )
    rwkv7.tune_state(model)
    (grad,) = gradients(model, summed_loss(model, random_ids(model, 2, 5))).values()
    assert grad.dtype == torch.float32
    assert grad.any()
    assert decoder_of(model) is not None


def test_checkpointing_keeps_the_fast_decoder(device):
    model = random_model(device, backend="triton", **SMALL)
    model.gradient_checkpointing_enable()  # It hooks the embedding.
    assert decoder_of(model) is not None
    model.disable_input_require_grads()
    model.get_input_embeddings().register_forward_hook(lambda module, args, output: -output)
    assert decoder_of(model) is None


@pytest.mark.parametrize("method", ["lora", "state"])
def test_the_example_writes_what_loads(tmp_path, monkeypatch, capsys, method):
    peft = pytest.importorskip("peft")
    base, text, output = tmp_path / "base", tmp_path / "text.txt", tmp_path / "tuned.pth"
    (model := random_model(vocab_size=65536, **SMALL)).save_pretrained(base)
    text.write_text("Once upon a time there was a king who had three sons. " * 3)
    options = ["--method", method, "--output", output, "--steps", 2, "--length", 8]
    monkeypatch.setattr("sys.argv", ["finetune.py", *map(str, [base, text, *options])])
    runpy.run_path(str(ROOT / "examples" / "finetune.py"), run_name="__main__")
    assert "Once upon a time there was a" in capsys.readouterr().out

    ids = random_ids(model, 1, 4)
    untuned = model(ids).logits
    tuned = peft.PeftModel.from_pretrained(model, output) if method == "lora" else rwkv7.load(base, state=output)[0]
    assert error(tuned(ids).logits, untuned) > 1e-3
