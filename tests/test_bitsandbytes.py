"""bitsandbytes' 8-bit and NF4 models, each against a plain model that holds the same weights widened."""

import itertools

import pytest
import torch
from helpers import error, random_ids, random_model, read, state_error
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import rwkv7

bnb = pytest.importorskip("bitsandbytes")
FORMATS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
    "int8, weights only": {"load_in_8bit": True, "llm_int8_threshold": 1e-30},  # Every input counts as an outlier.
}
# LLM.int8() also rounds its inputs to 8 bits, and on some CPUs NF4 multiplies in bf16 whatever the dtype.
ROUNDED = 3e-2
PADDED, LONG = ([[0, 0, 1, 1, 1], [1, 1, 0, 1, 0]], [[1], [1]]), ([[1] * 200], [[1]], [[1, 1]])
each_format = pytest.mark.parametrize("kind", ["nf4", "int8"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    random_model().save_pretrained(folder := tmp_path_factory.mktemp("plain"))
    return folder


def options(kind, device, dtype=torch.float32):
    config = BitsAndBytesConfig(**FORMATS[kind], bnb_4bit_compute_dtype=dtype)
    return {"quantization_config": config, "device_map": device, "dtype": dtype}


def widened(model):
    """A plain FP32 model with the same weights. A first pass may repack them, so this precedes it."""

    def widen(weight):
        if isinstance(weight, bnb.nn.Params4bit):
            return bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
        return weight.data * weight.SCB[:, None] / 127 if isinstance(weight, bnb.nn.Int8Params) else weight

    plain = random_model(model.device, backend="torch")
    plain.load_state_dict({name: widen(weight) for name, weight in model.named_parameters()})
    return plain


def worst_error(model, *texts):
    """Over the logits and the state, after each piece. A text is given as the masks of its pieces."""
    plain, errors = widened(model), []
    for masks in texts:
        cache = expected_cache = None
        for mask in (torch.tensor(mask, device=model.device) for mask in masks):
            ids = random_ids(model, *mask.shape)
            logits, cache = read(model, ids, cache, attention_mask=mask)
            expected, expected_cache = read(plain, ids, expected_cache, attention_mask=mask)
            errors += [error(logits[mask == 1], expected[mask == 1]), state_error(cache, expected_cache)]
    return torch.tensor(errors).max()


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*itertools.product(["nf4", "int8"], [torch.float32, torch.float16]), ("nf4", torch.bfloat16)],
)
def test_padded_prompts_and_steps_match(folder, device, kind, dtype):
    model, _ = rwkv7.load(folder, **options(kind, device, dtype))
    assert isinstance(model.rwkv7.blocks[1].ffn.value, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt)
    assert worst_error(model, PADDED, LONG) < ROUNDED


def test_int8_in_bf16_is_as_close_as_on_the_pytorch_path(folder, device):
    """The inputs are rounded twice, to bf16 and then by bitsandbytes, on either path."""
    errors = []
    for backend in ("auto", "torch"):
        torch.manual_seed(0)
        model, _ = rwkv7.load(folder, backend=backend, **options("int8", device, torch.bfloat16))
        errors.append(worst_error(model, PADDED, LONG))
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 3e-3), (torch.bfloat16, 3e-2)])
def test_with_its_inputs_unrounded_int8_matches_closely(folder, device, dtype, tolerance):
    backend = "triton" if dtype == torch.float16 else "auto"
    model, _ = rwkv7.load(folder, backend=backend, **options("int8, weights only", device, dtype))
    assert worst_error(model, PADDED) < tolerance


@each_format
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_squared_relu_beyond_fp16_stays_finite(tmp_path, device, kind, dtype):
    loud = random_model()
    loud.rwkv7.blocks[1].ffn.key.weight.data *= 200
    loud.save_pretrained(tmp_path)
    assert worst_error(rwkv7.load(tmp_path, **options(kind, device, dtype))[0], [[[1] * 4]]) < ROUNDED


@each_format
def test_generation_from_a_padded_batch_and_a_cache(folder, device, kind):
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options(kind, device))
    plain, ids, mask = widened(model), random_ids(model, 2, 8), torch.ones(2, 16, dtype=torch.long, device=device)
    mask[0, :2] = 0
    _, cache = read(model, ids[:, :4], attention_mask=mask[:, :4])
    output = model.generate(ids, attention_mask=mask[:, :8], cache=cache, max_new_tokens=8)
    logits = read(plain, output, attention_mask=mask)[0][:, 7:-1]
    regret = logits.amax(2) - logits.gather(2, output[:, 8:, None])[..., 0]
    assert regret.max() < 4 * ROUNDED * logits.std()


@each_format
def test_saving_and_loading_again(folder, device, kind, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options(kind, device))
    model.save_pretrained(tmp_path)
    ids = random_ids(model, 2, 5)
    for again in (
        AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True, device_map=device),
        rwkv7.load(tmp_path, device_map=device)[0],
        rwkv7.load(folder, **options(kind, device))[0],
    ):
        assert torch.equal(read(again, ids)[0], read(model, ids)[0])


def with_lora(model, **settings):
    peft = pytest.importorskip("peft")
    model = peft.prepare_model_for_kbit_training(model)
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **settings)).train()


@pytest.mark.parametrize("kind", ["nf4", "int8, weights only"])  # The plain model does not round its inputs.
@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
def test_every_adapter_gets_the_plain_models_gradient(folder, device, kind, autocast):
    model, _ = rwkv7.load(folder, **options(kind, device, autocast or torch.float32))
    ids, gradients = random_ids(model, 2, 6), []
    for base, dtype in ((widened(model), None), (model, autocast)):
        adapted = with_lora(base, init_lora_weights=False)
        with torch.autocast(device, dtype, enabled=dtype is not None):
            loss = adapted(ids, labels=ids).loss
        loss.backward()
        gradients.append([p.grad for p in adapted.parameters() if p.requires_grad])
    assert len(gradients[0]) == len(gradients[1]) == 24
    assert max(map(error, gradients[1], gradients[0])) < 3 * ROUNDED  # The worst of them, through both passes.


@each_format
def test_lora_learns_a_text_by_heart(folder, device, kind):
    model, _ = rwkv7.load(folder, **options(kind, device))
    ids = random_ids(model, 1, 8)
    adapted = with_lora(model)
    optimizer = torch.optim.Adam([p for p in adapted.parameters() if p.requires_grad], lr=1e-2)
    for _ in range(10):
        adapted(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert torch.equal(adapted.eval().generate(ids[:, :1], max_new_tokens=7), ids)
