"""The fused decode step against the modules: in Triton's interpreter without a GPU, and under graphs with one."""

import copy
import subprocess
import sys
import weakref

import pytest
import torch
from compile_ahead import SHARED_MEMORY, compile_ahead
from helpers import decoder_of, error, random_ids, random_model, read, state_error
from races import races

from rwkv7 import Rwkv7Config, Rwkv7ForCausalLM, decoder_rwkv7, device_loop_rwkv7, rwkv7_step_settings
from rwkv7.generation_rwkv7 import CACHE_NAME

pytest.importorskip("triton")
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
SMALL = {"hidden_size": 64, "intermediate_size": 128}


@pytest.fixture
def steps(monkeypatch):
    """Grows whenever the fused step serves a forward pass or a `generate()` call."""
    calls = []
    for owner, name in [(decoder_rwkv7.Decoder, "step"), (device_loop_rwkv7.Run, "start")]:
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, f=original: calls.append(1) or f(*args))
    return calls


def step_error(model, batch=1, width=1, **options):
    """How far one fused call is from the model's own PyTorch path, from a random state."""
    ids, backend = random_ids(model, batch, width), model.config.backend
    model.config.backend = "torch"
    _, start = read(model, random_ids(model, batch, 3))
    model.config.backend = backend
    logits, cache = read(model, ids, start.copy(), **options)
    model.config.backend = "torch"
    expected, final = read(model, ids, start, **options)
    model.config.backend = backend
    return max(error(logits, expected), state_error(cache, final))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "shape",
    [(1, 1), (3, 1), (1, 3), (2, 2)]
    + [
        pytest.param(shape, marks=pytest.mark.gpu) for shape in [(20, 1), (70, 1), (300, 1), (1, 16), (16, 16), (5, 11)]
    ],
)
def test_the_step_matches_the_modules(device, dtype, shape, steps):
    assert step_error(random_model(device, dtype, backend="triton"), *shape) < TOLERANCE[dtype]
    assert steps


@pytest.mark.parametrize("units", [128, 600])
def test_one_token_with_few_and_with_many_ffn_units_a_program(device, units, steps):
    units *= 16 if device == "cuda" else 1
    assert step_error(random_model(device, backend="triton", hidden_size=64, intermediate_size=units)) < 2e-5
    assert steps


@pytest.mark.parametrize("shape", [(2, 1), (3, 1), (1, 2)])
def test_a_few_tokens_read_only_the_ffn_units_that_they_fire(device, shape, monkeypatch):
    """The other units' weights are NaN here. The graph for three rows has a fourth, which is idle."""
    monkeypatch.setattr(rwkv7_step_settings, "SPARSE_WIDTH", 0)
    model, plain = (random_model(device, torch.float16, backend=backend) for backend in ("triton", "torch"))
    ids, (_, start), inputs = random_ids(model, *shape), read(plain, random_ids(model, shape[0], 3)), []
    for block in plain.rwkv7.blocks:
        block.ffn.key.register_forward_hook(lambda module, args, output: inputs.append(output.flatten(0, 1)))
    expected, _ = read(plain, ids, start.copy())
    for block, x in zip(model.rwkv7.blocks, inputs, strict=True):
        silent = (x < -0.05).all(0)
        assert silent.sum() > 10
        block.ffn.value.weight.data[:, silent] = torch.nan
    assert error(read(model, ids, start)[0], expected) < TOLERANCE[torch.float16]


@pytest.mark.parametrize("batch", [1, 2])
def test_sizes_that_fill_no_tile(device, batch, steps):
    sizes = {"hidden_size": 72, "head_dim": 24, "intermediate_size": 100, "v_low_rank_dim": 1, "norm_bias": False}
    assert step_error(random_model(device, torch.float16, backend="triton", **sizes), batch) < TOLERANCE[torch.float16]
    assert steps


def test_a_masked_row_keeps_its_state(device, steps):
    model = random_model(device, backend="triton", **SMALL)
    assert step_error(model, 3, attention_mask=torch.tensor([[1], [0], [1]], device=device)) < 2e-5
    assert steps


def test_the_device_loop_stops_rows_exactly_and_shrinks_the_batch(device, steps, monkeypatch):
    monkeypatch.setattr(device_loop_rwkv7, "SMALLEST_SHRINK", 1)
    model, reference = (random_model(device, backend=backend, **SMALL) for backend in ("triton", "torch"))
    ids = random_ids(model, 3, 4)
    free = reference.generate(ids, max_new_tokens=3)
    options = {"eos_token_id": [free[0, 4].item(), free[2, 5].item()], "max_new_tokens": 6, "frequency_penalty": 0.01}
    output, expected = (m.generate(ids, return_dict_in_generate=True, **options) for m in (model, reference))
    assert torch.equal(output.sequences, expected.sequences)
    assert state_error(output[CACHE_NAME], expected[CACHE_NAME]) < 2e-5
    assert torch.equal(output[CACHE_NAME].fingerprint, expected[CACHE_NAME].fingerprint)
    assert len(steps) == 1
    assert {key[0] for key, *_ in decoder_of(model).steps.idle} == {1, 2, 4}


def test_the_step_follows_every_change_to_the_weights(device, steps):
    model = random_model(device, backend="triton", **SMALL)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, fused=True)

    def train():
        ids = random_ids(model, 1, 5)
        model(ids, labels=ids).loss.backward()
        optimizer.step()

    def replace():
        value = model.rwkv7.blocks[1].ffn.value
        value.weight.data = torch.randn(value.weight.shape, device=device) / 8

    for change in [
        lambda: None,
        train,
        replace,
        lambda: model.load_state_dict(random_model(seed=1, **SMALL).state_dict()),
        lambda: model.load_state_dict(random_model(device, seed=2, **SMALL).state_dict(), assign=True),
        lambda: model.cpu().to(device),
    ]:
        change()
        steps.clear()
        assert step_error(model) < 2e-5
        assert steps


def test_the_step_follows_every_change_to_an_adapter(device, steps):
    peft = pytest.importorskip("peft")
    model = random_model(device, backend="triton", **SMALL)
    ids = random_ids(model, 1, 3)
    seen = []

    def check():
        steps.clear()
        assert step_error(model) < 2e-5
        assert steps
        seen.append(read(model, ids[:, :1], read(model, ids)[1])[0])

    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.1)
    check()
    adapted = peft.get_peft_model(model, config).eval()
    check()
    adapted.add_adapter("other", copy.deepcopy(config))
    adapted.eval().set_adapter("other")
    check()
    with adapted.disable_adapter():
        check()
    adapted.merge_and_unload()
    check()
    base, first, second, disabled, merged = seen
    assert min(error(first, base), error(second, first)) > 0.01
    assert max(error(disabled, base), error(merged, second)) < 2e-5


@pytest.mark.parametrize("name", ["", "rwkv7.blocks.1", "rwkv7.blocks.0.ln2", "rwkv7.blocks.1.ffn.key", "head"])
def test_hooks_fire_at_every_step(device, name):
    model = random_model(device, backend="triton", **SMALL)
    ids, calls = random_ids(model, 1, 3), []
    expected = model.generate(ids, max_new_tokens=3)
    model.get_submodule(name).register_forward_hook(lambda *_: calls.append(1))
    assert torch.equal(model.generate(ids, max_new_tokens=3), expected)
    assert len(calls) == 3


def test_decoding_leaves_the_weights_as_users_expect_them(device):
    model = random_model(device, backend="triton", **SMALL)
    before = {name: x.clone() for name, x in model.state_dict().items()}
    for restore in (
        model.state_dict,
        model.train,
        lambda: copy.deepcopy(model),
        lambda: model(random_ids(model, 1, 2)),
    ):
        model.eval().generate(random_ids(model, 1, 2), max_new_tokens=1)
        assert not model.rwkv7.blocks[0].ffn.value.weight.is_contiguous()
        assert all(torch.equal(x, before[name]) for name, x in model.named_parameters())
        restore()
        assert all(x.is_contiguous() and torch.equal(x, before[name]) for name, x in model.named_parameters())


def test_graphs_are_bounded_and_freed_with_the_model(device, monkeypatch):
    monkeypatch.setattr(decoder_rwkv7, "MAX_GRAPHS", 2)
    model = random_model(device, backend="triton", **SMALL)
    for batch in (1, 2, 3):
        model.generate(random_ids(model, batch, 2), max_new_tokens=1)
    decoder = weakref.ref(decoder_of(model))
    assert len(decoder().steps.idle) == 2
    del model
    assert decoder() is None


CACHE_KEYS = """
import importlib, sys
modules = {name: vars(importlib.import_module(f"rwkv7.rwkv7_triton_{name}")) for name in sys.argv[1:]}
keys = [(n, kernel.cache_key) for module in modules.values() for n, kernel in module.items() if n.endswith("_kernel")]
print(*sorted(keys), sep="\\n")
"""


def test_cache_keys_do_not_depend_on_which_thread_compiles_first(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    prompt = ["mixing_shift", "matmul", "codes", "mixing_heads", "chunk_walk", "mixing_relu"]
    step = ["step", "step_shift", "step_single", "step_wkv", "sampling"]
    first, second = (
        subprocess.check_output([sys.executable, "-c", CACHE_KEYS, *order], text=True).splitlines()
        for order in (prompt + step, step + prompt)
    )
    assert len(first) > len(prompt + step)
    assert first == second


def launch_steps(width, ranks, dtype, shapes):
    from rwkv7.rwkv7_step import Step
    from rwkv7.rwkv7_triton_sampling import Sampler

    names = (f"{name}_low_rank_dim" for name in ("decay", "a", "v", "gate"))
    with torch.device("meta"):
        config = Rwkv7Config(hidden_size=width, num_hidden_layers=1, **dict(zip(names, ranks, strict=True)))
        model = Rwkv7ForCausalLM(config).to(dtype).rwkv7
    decoder_rwkv7.make_column_major(model)
    for rows, columns in shapes:
        step = Step(model, model.emb.weight, rows, columns)
        step.run()
    Sampler(step.ids, step.slots, 65536).choose(torch.empty(rows, 65536, dtype=dtype, device="meta"))


@pytest.mark.parametrize("capability", [75, 80, 90])
def test_the_kernels_compile_and_fit_the_card(capability):
    dtype = torch.float16 if capability == 75 else torch.bfloat16
    shapes = [(1, 1), (8, 1), (128, 1), (1, 4)]
    kernels = compile_ahead(capability, launch_steps, 2048, (96, 96, 64, 256), dtype, shapes)
    assert {"_gemv_kernel", "_add_parts_kernel", "_mix_kernel", "_wkv_kernel", "_choose_kernel"} <= {
        kernel.name for kernel in kernels
    }
    assert [k.name for k in kernels if k.shared > SHARED_MEMORY[capability] or k.spills > 128] == []
    assert [k.races for k in kernels if k.races] == []
    assert any("griddepcontrol" in kernel.asm["ptx"] for kernel in kernels) == (capability >= 90)


def launch_coded_products():
    from rwkv7.matrix_rwkv7 import Matrix
    from rwkv7.rwkv7_triton_matmul import LINEAR, project

    codes, scale = torch.empty(4096, 4096, dtype=torch.int8, device="meta"), torch.empty(4096, 1, device="meta")
    for tokens, values in (16, codes), (256, codes.t()), (320, codes):
        x = torch.empty(tokens, 4096, dtype=torch.float16, device="meta")
        launch = rwkv7_step_settings.quantized_product(tokens, codes.shape, x.dtype, x.device)
        project([(x, Matrix(values, scale), LINEAR)], launch)


def test_decoded_weights_are_not_overwritten_while_hopper_multiplies_them():
    kernels = compile_ahead(90, launch_coded_products)
    assert [("wgmma.mma_async" in kernel.asm["ptx"], kernel.races) for kernel in kernels] == [(True, [])] * 3


@pytest.mark.parametrize(("pending", "expected"), [(0, []), (1, ["0000: LDS.64 R10, [R2]"])])
def test_a_race_is_found_across_the_end_of_a_loop(pending, expected):
    loop = "LDS.64 R10, [R2]", "HGMMA R24, R8, gdesc[UR4], R24, gsb0", f"WARPGROUP.DEPBAR.LE gsb0, {pending:#x}"
    listing = [f"/*{16 * i:04x}*/ {line} ;" for i, line in enumerate([*loop, "@P0 BRA 0x0", "EXIT"])]
    assert races("\n".join(listing)) == expected
