"""torchao's weight-only models, each against a plain model that holds the same weights widened."""

import pytest
import torch
from helpers import ROOT, decoder_of, error, random_ids, random_model, read, state_error
from transformers import AutoModelForCausalLM, TorchAoConfig

import rwkv7
from rwkv7 import Rwkv7ForCausalLM, rwkv7_step_settings

ao = pytest.importorskip("torchao.quantization")
CONFIGS = {"int8": ao.Int8WeightOnlyConfig, "fp8": ao.Float8WeightOnlyConfig}
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
each_format = pytest.mark.parametrize("kind", CONFIGS)


def config(kind, **settings):
    return CONFIGS[kind](set_inductor_config=False, **settings)  # Otherwise it turns on TF32 for the whole process.


def widened(model):
    """A plain FP32 model with the same weights, on the PyTorch path."""
    plain = Rwkv7ForCausalLM(type(model.config)(**model.config.to_dict() | {"backend": "torch"}))
    weights = {n: w.dequantize(torch.float32) if hasattr(w, "qdata") else w for n, w in model.state_dict().items()}
    plain.load_state_dict(weights)
    plain.generation_config = model.generation_config
    return plain.to(model.device).eval()


def quantized_model(quantization, device, dtype=torch.float32, names=("blocks",), **settings):
    model = random_model(device, dtype, **{"backend": "triton"} | settings)
    ao.quantize_(model, quantization, lambda m, name: isinstance(m, torch.nn.Linear) and any(n in name for n in names))
    return model


def every_code(kind):
    """FP8's leave out its two NaNs, and repeat two others to make up the number."""
    codes = torch.arange(256).to(torch.uint8)
    return codes.view(torch.int8) if kind == "int8" else (codes - (codes % 128 == 127).byte()).view(torch.float8_e4m3fn)


def worst_error(model, batch, *widths):
    plain, errors, cache, expected_cache = widened(model), [], None, None
    for width in widths:
        ids = random_ids(model, batch, width)
        (logits, cache), (expected, expected_cache) = read(model, ids, cache), read(plain, ids, expected_cache)
        errors += [error(logits, expected), state_error(cache, expected_cache)]
    return torch.tensor(errors).max()


@each_format
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("batch", [1, 3])
def test_prompts_and_steps_match(device, kind, dtype, batch):
    model = quantized_model(config(kind), device, dtype, hidden_size=64, num_hidden_layers=1)
    assert worst_error(model, batch, 3, 1) < TOLERANCE[dtype]
    (_, (step, _), _), *_ = decoder_of(model).steps.idle
    assert step.single == (batch == 1)


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(("batch", "length"), [(1, 100), (1, 300), (1, 700), (1, 1100), (40, 20), (1100, 2)])
def test_a_wide_model_at_each_size_of_product(device, kind, dtype, batch, length):
    model = quantized_model(config(kind), device, dtype, hidden_size=1088, intermediate_size=4352)
    assert worst_error(model, batch, length, 1, 1) < TOLERANCE[dtype]


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize(("batch", "length"), [(3, 20), (50, 2), (150, 2), (1, 500), (1, 600)])
def test_the_tiles_of_the_widest_models(device, kind, batch, length):
    shape = {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 1}
    model = quantized_model(config(kind), device, torch.float16, **shape)
    assert worst_error(model, batch, length, 1) < TOLERANCE[torch.float16]


@each_format
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_code_reaches_the_tensor_cores_exactly(device, kind, dtype):
    from rwkv7.matrix_rwkv7 import Matrix
    from rwkv7.rwkv7_triton_matmul import LINEAR, project

    if not rwkv7_step_settings.Card.of(torch.device(device)).multiplies(dtype):
        pytest.skip("this card leaves the product to cuBLAS")
    shuffles = torch.rand(256, 32).argsort(0)  # Codes are decoded in pairs, so each meets many neighbours.
    codes = every_code(kind)[shuffles].to(device)
    x, launch = torch.eye(32, device=device, dtype=dtype), rwkv7_step_settings.Launch(4, 64, 32, 16)
    for values in codes, codes.t().contiguous().t():
        (y,) = project([(x, Matrix(values, x.new_ones(len(codes), 1)), LINEAR)], launch)
        assert torch.equal(y.t().float(), codes.float())


@pytest.mark.parametrize("tile", [48, 80])
@pytest.mark.parametrize("tokens", [10, 100])
def test_tiles_of_tokens_in_two_blocks(device, tile, tokens):
    from rwkv7.matrix_rwkv7 import Matrix
    from rwkv7.rwkv7_triton_matmul import LINEAR, project, sum_parts

    x, codes = (torch.randint(-8, 8, (rows, 96), device=device).float() for rows in (tokens, 70))
    matrix = Matrix(codes.to(torch.int8), torch.ones(70, 1, device=device))
    launch = rwkv7_step_settings.Launch(4, 64, 32, tile, parts=3, stages=3)
    (y,) = project([(x.half(), matrix, LINEAR)], launch, in_parts=True)
    assert torch.equal(sum_parts(y, torch.float32), x @ codes.t())


@each_format
def test_every_code_is_decoded_exactly(device, kind):
    from rwkv7.matrix_rwkv7 import Matrix
    from rwkv7.rwkv7_triton_codes import dequantize
    from rwkv7.rwkv7_triton_step_single import add_projection

    codes = every_code(kind).to(device)
    matrix = Matrix(
        codes.view(torch.uint8)[:, None].repeat(1, 4).view(codes.dtype), torch.ones(len(codes), 1).to(device)
    )
    assert torch.equal(dequantize(matrix, torch.float16).float(), matrix.values.float())
    for x in torch.eye(4, device=device):
        y = torch.zeros(1, len(codes), device=device)
        add_projection(y, x[None], matrix, rwkv7_step_settings.Launch(4, 64))
        assert torch.equal(y[0], codes.float())


def test_many_ffn_units_a_program(device):
    units = 600 * (16 if device == "cuda" else 1)
    model = quantized_model(config("int8"), device, hidden_size=64, intermediate_size=units, num_hidden_layers=1)
    assert worst_error(model, 1, 2, 1) < 2e-5


@pytest.mark.parametrize("names", [("att.key",), ("ffn.key", "head"), ("att",)])
def test_only_some_layers_quantised(device, names):
    model = quantized_model(config("int8"), device, torch.float16, names, hidden_size=64, num_hidden_layers=1)
    assert worst_error(model, 1, 2, 1) < TOLERANCE[torch.float16]


def test_other_formats_are_left_to_torchao(device):
    model = quantized_model(config("int8", granularity=ao.PerGroup(32)), device, hidden_size=64, num_hidden_layers=1)
    assert worst_error(model, 1, 2, 1) < 2e-5


def test_the_step_follows_new_codes(device):
    model = quantized_model(config("int8"), device, hidden_size=64, num_hidden_layers=1)
    ids = random_ids(model, 1, 2)
    _, start = read(model, ids)
    before, _ = read(model, ids[:, :1], start.copy())
    weight = model.rwkv7.blocks[0].ffn.key.weight
    weight.qdata = -weight.qdata
    after, _ = read(model, ids[:, :1], start.copy())
    assert error(after, before) > 0.01
    assert error(after, read(widened(model), ids[:, :1], start)[0]) < 2e-5


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_int8_does_not_overflow_fp16(device, backend):
    model = random_model(device, torch.float16, backend=backend, hidden_size=64, num_hidden_layers=1)
    model.rwkv7.blocks[0].ffn.key.weight.data *= 10
    ao.quantize_(model.rwkv7, config("int8"))
    model.rwkv7.blocks[0].ffn.value.register_forward_hook(lambda *_: None)
    assert worst_error(model, 1, 4) < TOLERANCE[torch.float16]


@each_format
def test_loading_saving_and_loading_again(device, kind, tmp_path):
    random_model().save_pretrained(tmp_path / "plain")
    options = {"quantization_config": TorchAoConfig(config(kind)), "device_map": device}
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", trust_remote_code=True, **options)
    assert model.rwkv7.blocks[0].ffn.value.weight.qdata.itemsize == 1
    ids = random_ids(model, 2, 5)
    expected = model.generate(ids, max_new_tokens=6)
    assert torch.equal(expected, widened(model).generate(ids, max_new_tokens=6))
    model.save_pretrained(tmp_path / "small")
    for again in (
        AutoModelForCausalLM.from_pretrained(tmp_path / "small", trust_remote_code=True, device_map=device),
        rwkv7.load(tmp_path / "small", device_map=device)[0],
        rwkv7.load(tmp_path / "plain", **options)[0],
    ):
        assert torch.equal(read(again, ids)[0], read(model, ids)[0])


@each_format
def test_lora_trains_and_decodes(device, kind, tmp_path):
    peft = pytest.importorskip("peft")
    random_model(hidden_size=64, num_hidden_layers=1).save_pretrained(tmp_path)
    quantization = TorchAoConfig(config(kind))
    model, _ = rwkv7.load(tmp_path, quantization_config=quantization, device_map=device, backend="triton")
    ids, results = random_ids(model, 1, 5), []
    for base in (widened(model), model):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        adapted(ids, labels=ids).loss.backward()
        gradients = torch.cat([p.grad.flatten() for p in adapted.parameters() if p.requires_grad])
        results.append((gradients, read(adapted.eval(), ids[:, :1], read(adapted, ids)[1])[0]))
    assert max(map(error, *results)) < 1e-4
    assert decoder_of(model).steps.idle


@each_format
def test_the_bundled_model_loses_under_one_percent(device, kind):
    def loss(**options):
        model, tokenizer = rwkv7.load(ROOT, dtype="float32", device_map=device, **options)
        ids = tokenizer((ROOT / "LICENSE").read_text()[:3000], return_tensors="pt").input_ids.to(device)
        with torch.no_grad():
            return model(ids, labels=ids).loss.item()

    assert 0 < abs(loss(quantization_config=TorchAoConfig(config(kind))) / loss() - 1) < 0.01
