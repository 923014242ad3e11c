"""What only a GPU can show: graphs, streams, threads, compilation and memory."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import decoder_of, error, random_ids, random_model, read, state_error

from rwkv7 import decoder_rwkv7, device_loop_rwkv7

pytestmark = pytest.mark.gpu
WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4, "vocab_size": 4096}


def generate(model, ids, **options):
    return model.generate(ids, max_new_tokens=24, **options)


def step_logits(model, ids):
    return torch.stack(generate(model, ids, return_dict_in_generate=True, output_logits=True).logits)


@pytest.mark.parametrize("batch", [1, 5, 130])
def test_the_first_call_later_calls_and_eager_launches_give_the_same_bits(batch, monkeypatch):
    model = random_model("cuda", torch.bfloat16, **WIDE)
    ids = random_ids(model, batch, 20)
    logits, tokens = step_logits(model, ids), generate(model, ids)
    assert torch.equal(logits.argmax(2).T, tokens[:, 20:])
    assert all(torch.equal(step_logits(model, ids), logits) for _ in range(10))

    decoder_rwkv7.release_decoder(model.rwkv7)
    for module in (decoder_rwkv7, device_loop_rwkv7):
        monkeypatch.setattr(module, "capture", lambda work, device: work)
    assert torch.equal(step_logits(model, ids), logits)
    assert torch.equal(generate(model, ids), tokens)


def test_a_profile_shows_our_kernels_under_graphs():
    model = random_model("cuda", torch.bfloat16)
    ids = random_ids(model, 1, 20)
    generate(model, ids)
    with torch.profiler.profile() as profile:
        generate(model, ids)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["cudaGraphLaunch"] >= 23
    assert counts["_wkv_kernel"] == counts["_add_parts_kernel"] == 23 * 2
    assert counts["_choose_kernel"] == 24


def test_new_lengths_and_settings_compile_and_capture_nothing(monkeypatch):
    import triton

    model = random_model("cuda", torch.bfloat16)
    generate(model, random_ids(model, 1, 20))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    monkeypatch.setattr(device_loop_rwkv7, "capture", None)
    for length in [*range(1, 41), *range(63, 3000, 321)]:
        options = {"temperature": length / 10, "top_p": 0.9, "presence_penalty": 0.5, "max_new_tokens": 1 + length % 7}
        model.generate(random_ids(model, 1, length), do_sample=True, **options)
    assert compiled == []


def test_side_streams_and_inference_mode():
    model = random_model("cuda", torch.bfloat16)
    ids = random_ids(model, 2, 20)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), torch.inference_mode():
        first = generate(model, ids).cpu()
    assert torch.equal(generate(model, ids).cpu(), first)
    model(ids, labels=ids).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_that_start_together_match_serial_runs(own_streams):
    model = random_model("cuda", torch.bfloat16, **WIDE)
    prompts = [random_ids(model, batch, 20) for batch in (1, 1, 3, 130)]
    barrier, done = threading.Barrier(5), threading.Event()
    torch.cuda.synchronize()

    def work(ids):
        barrier.wait()
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            return generate(model, ids).cpu()

    def allocate():
        barrier.wait()
        held = []
        while not done.wait(0.002):
            held = [*held[-200:], torch.empty(2**22 + 512 * len(held), device="cuda")]

    with ThreadPoolExecutor(5) as pool:
        allocator = pool.submit(allocate)
        try:
            results = list(pool.map(work, prompts))
        finally:
            done.set()
        allocator.result()
    assert all(torch.equal(result, generate(model, ids).cpu()) for result, ids in zip(results, prompts, strict=True))


def test_prompt_graphs_that_share_memory_give_the_eager_results(monkeypatch):
    model = random_model("cuda", torch.bfloat16, **WIDE)
    prompts = [random_ids(model, *shape) for shape in [(1, 32), (2, 256), (1, 128), (1, 1024)]]
    results = [read(model, ids) for ids in prompts * 2]
    monkeypatch.setattr(decoder_of(model).prompts, "max_tokens", 0)
    for ids, (logits, cache) in zip(prompts * 2, results, strict=True):
        expected, final = read(model, ids)
        assert max(error(logits, expected), state_error(cache, final)) < 1e-6


def test_a_streamer_may_call_the_model():
    model = random_model("cuda", torch.bfloat16)
    ids, other = random_ids(model, 2, 9).split(1)
    expected = generate(model, ids)
    streamer = type("Streamer", (), {"put": lambda *_: generate(model, other), "end": lambda _: None})()
    assert torch.equal(generate(model, ids, streamer=streamer), expected)


def test_memory_returns_when_the_model_is_deleted():
    def use():
        model = random_model("cuda", torch.bfloat16, **WIDE)
        for batch in (1, 8, 200):
            generate(model, random_ids(model, batch, 9))

    use()  # cuBLAS keeps its workspaces.
    before = torch.cuda.memory_allocated()
    use()
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.parametrize("on_cpu", ["rwkv7.emb", "rwkv7.blocks.1"])
def test_a_device_map_with_a_part_on_the_cpu(tmp_path, on_cpu):
    model = random_model("cuda")
    model.save_pretrained(tmp_path)
    parts = ["rwkv7.emb", "rwkv7.blocks.0", "rwkv7.blocks.1", "rwkv7.ln_out", "head"]
    split = type(model).from_pretrained(tmp_path, device_map=dict.fromkeys(parts, 0) | {on_cpu: "cpu"})
    ids = random_ids(model, 2, 9)
    assert torch.equal(generate(split, ids, eos_token_id=None), generate(model, ids))
    decoder = decoder_of(split)
    assert (decoder is not None) == (on_cpu == "rwkv7.emb")
    generate(split, ids)
    assert decoder_of(split) is decoder


def test_a_cache_on_another_device_is_refused():
    model = random_model("cuda")
    ids = random_ids(model, 1, 1)
    _, cache = read(model, ids)
    with pytest.raises(ValueError, match=r"cache\.to"):
        read(model, ids, cache.to("cpu"))
    read(model, ids, cache)


def test_more_than_65535_heads_in_a_batch():
    model = random_model("cuda", torch.bfloat16, num_hidden_layers=1)
    ids = random_ids(model, 40, 3)
    expected, _ = read(model, ids)
    _, cache = read(model, ids[:, :2].repeat(900, 1))
    assert error(read(model, ids[:, 2:].repeat(900, 1), cache)[0][-40:], expected[:, 2:]) < 0.03


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_on_a_gpu_that_is_not_the_current_one():
    first, second = random_model("cuda:0"), random_model("cuda:1")
    ids = random_ids(first, 2, 9)
    assert torch.equal(generate(second, ids.to(1)).to(0), generate(first, ids))


@pytest.mark.parametrize("batch", [3, 37])
def test_a_ragged_batch_replays_a_larger_graph_whatever_that_last_held(batch, monkeypatch):
    model = random_model("cuda", **WIDE)
    ids = random_ids(model, batch, 24)
    mask = torch.arange(24, device="cuda") >= torch.randint(24, (batch, 1), device="cuda")

    def twice():
        _, cache = read(model, ids, attention_mask=mask)
        return read(model, ids, cache, attention_mask=mask)

    with torch.no_grad():
        model(inputs_embeds=torch.full((decoder_rwkv7.bucket(batch), 32, 1024), torch.nan, device="cuda"))
    logits, cache = twice()
    assert {key[0] for key, *_ in decoder_of(model).prompts.shelf.idle} == {decoder_rwkv7.bucket(batch)}
    monkeypatch.setattr(decoder_of(model).prompts, "max_tokens", 0)
    expected, final = twice()
    assert max(error(logits, expected), state_error(cache, final)) < 2e-5
