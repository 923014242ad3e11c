"""The CPU's step and products against the plain modules, and each change to a model that they must follow."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import error, random_ids, random_model, read, state_error
from recurrence import draw
from torch import nn

from rwkv7 import Rwkv7ForCausalLM, rwkv7_cpu_step
from rwkv7.rwkv7_kernels import rwkv7

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}


@pytest.fixture
def steps(monkeypatch):
    """The number of rows in each step that has run."""
    rows, run = [], rwkv7_cpu_step.CpuStep.run
    monkeypatch.setattr(
        rwkv7_cpu_step.CpuStep, "run", lambda self, ids, *rest: rows.append(len(ids)) or run(self, ids, *rest)
    )
    return rows


def pair(dtype=torch.float32, **settings):
    """A model, and its twin in FP32 that keeps to the modules."""
    return random_model(dtype=dtype, **settings), random_model(dtype=dtype, backend="torch", **settings).float()


def worst_error(model, plain, batch=1, widths=(5, 1, 1)):
    errors, cache, expected_cache = [], None, None
    for width in widths:
        ids = random_ids(model, batch, width)
        (logits, cache), (expected, expected_cache) = read(model, ids, cache), read(plain, ids, expected_cache)
        errors += [error(logits, expected), state_error(cache, expected_cache)]
    return torch.tensor(errors).max()


def decode(model):
    return model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=4)


def moved(model):
    return [name for name, weight in model.named_parameters() if not weight.is_contiguous()]


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("batch", [1, 2, 3, 12])
@pytest.mark.parametrize("onednn", [True, False])
def test_steps_and_prompts_match_the_modules(steps, monkeypatch, dtype, batch, onednn):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    assert worst_error(*pair(dtype), batch, (5, 1, 1, 70, 1)) < TOLERANCE[dtype]
    assert steps == [batch] * 3


@pytest.mark.parametrize(
    "settings",
    [
        {"norm_bias": False},
        {"tie_word_embeddings": True},
        {"tuned_state": True},
        {"head_dim": 32, "hidden_size": 96, "intermediate_size": 100},
        {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_other_configurations(steps, settings):
    model, plain = pair(**settings)
    assert torch.equal(decode(model), decode(plain))
    assert steps == [1] * 3
    assert worst_error(model, plain) < 2e-5


def test_masked_rows_keep_their_state(steps):
    (model, plain), ids = pair(), torch.randint(1, 96, (3, 4))
    (_, cache), (_, expected_cache) = read(model, ids), read(plain, ids)
    for real in ([1, 0, 1], [0, 0, 0]):
        mask, idle = torch.tensor(real)[:, None], cache[1]
        logits, _ = read(model, ids[:, :1], cache, attention_mask=mask)
        assert error(logits, read(plain, ids[:, :1], expected_cache, attention_mask=mask)[0]) < 2e-5
        assert state_error(cache, expected_cache) < 2e-5
        assert state_error(cache[1], idle) == 0
    assert steps == [2]


def update_in_place(model):
    for parameter in model.parameters():
        parameter.data.mul_(1.1)


def replace_data(model):
    for parameter in model.parameters():
        parameter.data = parameter.data * 1.1


def load_other_weights(model):
    model.load_state_dict(random_model(seed=1).state_dict())


def hook(name):
    return lambda model: model.get_submodule(name).register_forward_hook(lambda module, args, output: -output)


def add_bias(model):
    model.rwkv7.blocks[1].att.key.bias = nn.Parameter(torch.ones(128))


def add_adapter(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["value"], init_lora_weights=False), model)


@pytest.mark.parametrize(
    ("change", "still_steps"),
    [
        (update_in_place, True),
        (replace_data, True),
        (load_other_weights, True),
        (hook("head"), True),
        (hook("rwkv7.emb"), False),
        (hook("rwkv7.blocks.0.att.ln_x"), False),
        (hook("rwkv7.blocks.1.ffn.value"), False),
        (add_bias, False),
        (add_adapter, False),
    ],
)
def test_changes_are_followed(steps, change, still_steps):
    model, plain = pair()
    ids = random_ids(model, 1, 3)
    decode(model)
    before, _ = read(plain, ids)
    change(model), change(plain), steps.clear()
    assert error(read(plain, ids)[0], before) > 0.01
    assert worst_error(model, plain) < 2e-5
    assert torch.equal(decode(model), decode(plain))
    assert bool(steps) == bool(moved(model)) == still_steps


def test_a_change_by_a_logits_processor_is_followed():
    def logits_with_a_change(model):
        def change(ids, scores):
            if ids.shape[1] == 5:
                add_bias(model)
            return scores

        options = {"logits_processor": [change], "output_logits": True, "return_dict_in_generate": True}
        return torch.cat(model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=6, **options).logits)

    assert error(*map(logits_with_a_change, pair())) < 2e-5


def test_autocast_is_left_to_the_modules(steps):
    model, plain = pair()
    decode(model), steps.clear()
    with torch.autocast("cpu", torch.bfloat16):
        assert worst_error(model, plain) == 0
    assert not steps


def test_gradients_flow_from_a_cache_that_a_step_advanced(steps):
    gradients, ids = [], torch.tensor([[3, 4]])
    for model in pair():
        _, cache = read(model, ids[:, :1], read(model, ids)[1])
        model(ids[:, 1:], cache=cache).logits.square().sum().backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]))
        read(model, ids[:, :1], cache)
    assert steps == [1, 1]
    assert error(*gradients) < 2e-5


def test_a_cache_passes_in_and_out_of_inference_mode():
    (model, plain), ids = pair(), torch.tensor([[3], [4]])
    with torch.inference_mode():
        _, cache = read(model, ids, read(model, ids)[1])
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0]])
    logits, _ = read(model, ids, read(model, ids, cache)[1], attention_mask=mask)
    assert error(logits, read(plain, ids.repeat(1, 4), attention_mask=mask)[0][:, 3:]) < 2e-5
    assert not logits.is_inference()


@pytest.mark.parametrize("action", [nn.Module.train, nn.Module.state_dict, nn.Module.float, copy.deepcopy])
def test_weights_move_in_place_and_move_back(action):
    model = random_model()
    parameters, values = list(model.parameters()), [p.detach().clone() for p in model.parameters()]
    old_memory = weakref.ref(model.rwkv7.blocks[0].ffn.value.weight.untyped_storage())
    decode(model)
    assert "rwkv7.blocks.0.ffn.value.weight" in moved(model)
    assert old_memory() is None
    action(model)
    assert not moved(model)
    assert all(a is b and torch.equal(a, c) for a, b, c in zip(model.parameters(), parameters, values, strict=True))


def test_a_prompt_alone_moves_nothing():
    model = random_model()
    read(model, random_ids(model, 1, 5))
    assert not moved(model)


def test_a_model_saves_after_decoding(tmp_path):
    model = random_model(tie_word_embeddings=True)
    expected = decode(model)
    model.save_pretrained(tmp_path)
    assert torch.equal(decode(Rwkv7ForCausalLM.from_pretrained(tmp_path)), expected)


@pytest.mark.parametrize("owner", ["a flat buffer", "shared memory"])
def test_weights_that_others_can_see_stay_where_they_are(steps, owner):
    model, plain = pair()
    if owner == "shared memory":
        model.share_memory()
    else:
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()), model.parameters())
    assert torch.equal(decode(model), decode(plain))
    assert steps
    assert not moved(model)


def test_a_model_that_has_decoded_is_freed_without_the_collector():
    model = random_model()
    read(model, torch.tensor([[3]]), read(model, torch.tensor([[3]]))[1])
    decoder = weakref.ref(model.rwkv7._fused)
    gc.disable()
    try:
        del model
        assert decoder() is None
    finally:
        gc.enable()


def test_threads_share_a_model():
    model, plain = pair()
    prompts = [random_ids(model, 1 + i % 2, 4) for i in range(6)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda ids: model.generate(ids, max_new_tokens=12), prompts))
    assert all(map(torch.equal, results, (plain.generate(ids, max_new_tokens=12) for ids in prompts)))


@pytest.mark.parametrize("kind", ["Int8", "Float8"])
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_quantised_weights(steps, kind, dtype):
    ao = pytest.importorskip("torchao.quantization")
    model, plain = pair(dtype)
    ao.quantize_(model, getattr(ao, f"{kind}WeightOnlyConfig")(set_inductor_config=False))
    weights = model.state_dict().items()
    plain.load_state_dict({name: w.dequantize(torch.float32) if hasattr(w, "qdata") else w for name, w in weights})
    assert worst_error(model, plain, 2) < TOLERANCE[dtype]
    assert steps == [2, 2]


def test_the_operator_can_be_mapped():
    """vmap allows no branch on the decay, so this also sets the two ways of scoring a chunk against each other."""
    inputs = draw(3, 70, w_log=-1.0)
    mapped = torch.vmap(lambda *row: rwkv7(*row, state=row[0].new_zeros(1, 2, 64, 64)))(*(x[:, None] for x in inputs))
    assert error(rwkv7(*inputs), mapped[:, 0]) < 2e-6
