"""The forward pass: against PyPI's `rwkv`, in pieces, padded and packed. On a GPU these run the Triton kernels."""

from itertools import accumulate, pairwise

import pytest
import torch
from checkpoint_fixtures import pypi_model
from helpers import error, random_ids, random_model, read, state_error
from hypothesis import given, settings
from hypothesis import strategies as st

from rwkv7 import Rwkv7Cache, Rwkv7Config, Rwkv7ForCausalLM, modeling_rwkv7

EXACT = 2e-5


@pytest.fixture
def model(device):
    return random_model(device)


@pytest.mark.parametrize("head_dim", [64, 32])
def test_logits_match_pypi_rwkv_whole_and_token_by_token(tmp_path, head_dim):
    pytest.importorskip("rwkv")
    model = random_model(num_hidden_layers=3, head_dim=head_dim)
    for block in model.rwkv7.blocks:
        block.att.ln_x.eps = 64e-5  # The peer fixes this at the value for heads of 64.
    torch.save({name.removeprefix("rwkv7."): x for name, x in model.state_dict().items()}, tmp_path / "model.pth")
    ids = random_ids(model, 1, 70)
    expected, state = pypi_model(tmp_path / "model.pth").forward(ids[0].tolist(), None, full_output=True)

    whole, cache = read(model, ids)
    assert error(whole[0], expected) < 1e-4
    assert error(cache.states[2].wkv[0], state[7]) < 1e-4
    cache = Rwkv7Cache()
    assert error(torch.cat([read(model, token[:, None], cache)[0][0] for token in ids.T]), expected) < 1e-4


@pytest.mark.parametrize("pieces", [[1, 129], [63, 1, 66], [1] * 130, [15, 16, 17, 2, 3, 77], [64, 65, 1]])
@pytest.mark.parametrize("warm", [False, True])
def test_any_split_gives_the_same_logits_and_state(model, pieces, warm):
    ids, start = random_ids(model, 2, 130), Rwkv7Cache()
    if warm:
        read(model, ids[:, :1], start)
        for tensor in start.tensors():
            tensor.normal_()
    expected, final = read(model, ids, start.copy())
    logits = [read(model, piece, start)[0] for piece in ids.split(pieces, dim=1)]
    assert error(torch.cat(logits, dim=1), expected) < EXACT
    assert state_error(start, final) < EXACT
    assert start.get_seq_length() == final.get_seq_length() == 130 + warm


@pytest.mark.parametrize(
    "sizes",
    [
        {"hidden_size": 96, "head_dim": 48, "intermediate_size": 200, "decay_low_rank_dim": 5},
        {"hidden_size": 128, "head_dim": 128, "num_hidden_layers": 1, "norm_bias": False},
    ],
)
def test_unusual_sizes_match_the_pytorch_path(device, sizes):
    model, reference = random_model(device, **sizes), random_model(**sizes)
    ids = random_ids(model, 2, 70)
    prompt, cache = read(model, ids[:, :-1])
    logits = torch.cat([prompt, read(model, ids[:, -1:], cache)[0]], dim=1)
    assert error(logits, reference(ids.cpu()).logits) < EXACT


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.data(), st.integers(1, 3), st.sampled_from([1, 5, 70]), st.booleans())
def test_padding_anywhere_equals_the_real_tokens_alone(data, batch, width, warm):
    model = random_model("cuda" if torch.cuda.is_available() else "cpu")
    row = st.lists(st.booleans(), min_size=width, max_size=width)
    mask = torch.tensor(data.draw(st.lists(row, min_size=batch, max_size=batch)), device=model.device)
    ids = random_ids(model, batch, width)
    start = read(model, random_ids(model, batch, 3))[1] if warm else Rwkv7Cache()
    logits, cache = read(model, ids, start.copy(), attention_mask=mask)
    for i, real in enumerate(mask):
        alone = start[i] if warm else Rwkv7Cache()
        if real.any():
            expected, _ = read(model, ids[i, real][None], alone)
            assert error(logits[i, real], expected[0]) < EXACT
            assert error(logits[i, -1], expected[0, -1]) < EXACT
            assert state_error(cache[i], alone) < EXACT
        elif warm:
            assert state_error(cache[i], alone) == 0
        else:
            assert not any(tensor.any() for tensor in cache[i].tensors())


def test_an_unmasked_zero_is_a_token_and_a_masked_id_may_be_anything(model):
    ids = torch.tensor([[0, 0, 5]], device=model.device)
    alone = read(model, ids[:, 2:])[0][:, -1]
    assert error(read(model, ids)[0][:, -1], alone) > 0.01
    assert error(read(model, ids.masked_fill(ids == 0, -100), attention_mask=ids != 0)[0][:, -1], alone) < EXACT


@pytest.mark.parametrize("lengths", [[2, 1], [3, 3, 3], [1, 1, 1], [5, 0, 0, 70, 1, 0]])
@pytest.mark.parametrize("description", ["position_ids", "cu_seq_lens_q", "seq_idx"])
def test_packed_documents_match_separate_runs(model, lengths, description):
    ids, offsets = random_ids(model, 2, sum(lengths)), [0, *accumulate(lengths)]
    boundaries = {
        "position_ids": torch.cat([torch.arange(n) for n in lengths]).expand(2, -1),
        "seq_idx": torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).expand(2, -1),
        "cu_seq_lens_q": torch.tensor([0, *accumulate(lengths * 2)], dtype=torch.int32),
    }
    with torch.no_grad():
        packed = model(ids, **{description: boundaries[description].to(model.device)}).logits
        separate = [model(ids[:, start:stop]).logits for start, stop in pairwise(offsets) if stop > start]
    assert error(packed, torch.cat(separate, dim=1)) < EXACT


def test_long_input_is_read_in_pieces(model, monkeypatch):
    ids = random_ids(model, 2, 200)
    mask = torch.ones_like(ids)
    mask[0, :70] = mask[1, 110:] = 0
    expected, final = read(model, ids, attention_mask=mask)
    monkeypatch.setattr(modeling_rwkv7, "PIECE_TOKENS", 128)
    widths = []
    model.rwkv7.blocks[0].register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[:2].numel()))
    for keep in (0, 1, 80):
        logits, cache = read(model, ids, attention_mask=mask, logits_to_keep=keep)
        assert error(logits, expected[:, -keep:]) < EXACT
        assert state_error(cache, final) < EXACT
    assert max(widths) <= 128


def test_embeddings_labels_hidden_states_and_kept_logits(model):
    ids = random_ids(model, 2, 9)
    output = model(ids, labels=ids, output_hidden_states=True)
    logits = output.logits
    assert error(output.loss, torch.nn.functional.cross_entropy(logits[:, :-1].mT, ids[:, 1:])) < 1e-6
    assert [state.shape for state in output.hidden_states] == [(2, 9, 128)] * 3
    assert error(model.head(output.hidden_states[-1]), logits) < 1e-6
    assert error(model(inputs_embeds=model.get_input_embeddings()(ids)).logits, logits) < 1e-6
    assert error(model(ids, logits_to_keep=2).logits, logits[:, -2:]) < 1e-6
    columns = torch.tensor([0, 4], device=model.device)
    assert error(model(ids, logits_to_keep=columns).logits, logits[:, columns]) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_logits_are_as_close_to_fp32_as_the_pytorch_paths(device, dtype):
    model = random_model(device, dtype, num_hidden_layers=4)
    reference = random_model(device, dtype, num_hidden_layers=4, backend="torch")
    ids = random_ids(model, 3, 140)

    def errors(candidate, rows):
        prompt, cache = read(candidate, ids[:rows, :130])
        steps = torch.cat([read(candidate, token[:, None], cache)[0] for token in ids[:rows, 130:].T], dim=1)
        assert all(tensor.dtype == torch.float32 for tensor in cache.tensors())
        return error(prompt, exact[:rows, :130]), error(steps, exact[:rows, 130:])

    exact = random_model("cpu", dtype, num_hidden_layers=4).float()(ids.cpu()).logits
    for rows in (1, 3):
        for ours, theirs in zip(errors(model, rows), errors(reference, rows), strict=True):
            assert ours < min(1.5 * theirs, 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("batch", [1, 2])
def test_fp16_is_right_when_the_squared_relu_passes_its_maximum(device, batch):
    model = random_model(device, torch.float16)
    for block in model.rwkv7.blocks:
        block.ffn.key.weight.data *= 256
    peaks, exact = [], random_model(backend="torch")
    exact.load_state_dict(model.state_dict())
    exact.rwkv7.blocks[0].ffn.key.register_forward_hook(lambda *call: peaks.append(call[2].max().item() ** 2))
    ids = random_ids(model, batch, 20)
    expected, _ = read(exact, ids.cpu())
    prompt, cache = read(model, ids[:, :-1])
    assert peaks[0] > 4 * 65504
    assert error(torch.cat([prompt, read(model, ids[:, -1:], cache)[0]], dim=1), expected) < 0.01


def test_fp16_stays_close_on_one_repeated_token(device):
    model = random_model(device, torch.float16)
    ids = torch.full((1, 4096), 7, device=device)
    expected = read(random_model("cpu", torch.float16).float(), ids.cpu(), logits_to_keep=64)[0]
    assert error(read(model, ids, logits_to_keep=64)[0], expected) < 0.02


def test_the_state_stays_fp32_under_autocast(model):
    ids = random_ids(model, 2, 20)
    expected, _ = read(model, ids)
    with torch.autocast(model.device.type, torch.bfloat16):
        _, cache = read(model, ids[:, :-1])
        logits, _ = read(model, ids[:, -1:], cache)
    assert all(tensor.dtype == torch.float32 for tensor in cache.tensors())
    assert error(logits, expected[:, -1:]) < 0.03


def test_error_does_not_grow_with_steps(device):
    model = random_model(device, hidden_size=64, num_hidden_layers=1, intermediate_size=64)
    ids, cache = random_ids(model, 1, 8192), Rwkv7Cache()
    expected, final = read(model, ids, logits_to_keep=1)
    for token in ids.T:
        logits, _ = read(model, token[:, None], cache)
    assert error(logits, expected) < EXACT
    assert state_error(cache, final) < EXACT


def test_bad_input_is_refused_and_the_model_stays_usable(model):
    ids = random_ids(model, 2, 4)
    expected, cache = read(model, ids)
    other = read(random_model(model.device, num_hidden_layers=3), ids)[1]
    before = cache.copy()
    for message, arguments in [
        ("id 96 is outside", {"input_ids": torch.full_like(ids, 96), "cache": cache}),
        ("id -1 is outside", {"input_ids": -torch.ones_like(ids[:, :1]), "cache": cache}),
        ("prompt is empty", {"input_ids": ids[:, :0]}),
        ("must be integers", {"input_ids": ids[:, :1] + 0.5, "cache": cache}),
        ("exactly one", {}),
        (r"\[batch, tokens\]", {"input_ids": ids[0]}),
        ("does not cover", {"input_ids": ids, "attention_mask": torch.ones(2, 3)}),
        ("2 rows and the input 1", {"input_ids": ids[:1], "cache": cache}),
        ("another model's", {"input_ids": ids, "cache": other}),
        ("Packed", {"input_ids": ids, "position_ids": torch.tensor([[0, 1, 0, 1]]), "cache": cache}),
    ]:
        with pytest.raises(ValueError, match=message), torch.no_grad():
            model(**arguments)
    assert state_error(cache, before) == 0
    assert torch.equal(read(model, ids)[0], expected)


def test_the_official_initialisation():
    config = Rwkv7Config(vocab_size=512, hidden_size=128, num_hidden_layers=3, gate_low_rank_dim=32)
    model = Rwkv7ForCausalLM(config)
    att, ffn = model.rwkv7.blocks[1].att, model.rwkv7.blocks[1].ffn
    assert not any(weight.any() for weight in (att.output.weight, ffn.value.weight, att.w1, att.g1))
    assert 0 < model.rwkv7.emb.weight.abs().max() <= 1e-4
    for matrix, gain in [(att.key.weight, 0.1), (att.g2, 0.1), (ffn.key.weight, 1), (model.head.weight, 1)]:
        assert torch.linalg.svdvals(matrix).tolist() == pytest.approx([gain] * min(matrix.shape), rel=1e-4)
    assert att.w0.flatten()[[0, -1]].tolist() == pytest.approx([-8.0, 3.0])
    assert att.a0.flatten()[[0, -1]].tolist() == pytest.approx([-0.69, 0.31])
    assert att.x_r[0, 0, 64].item() == pytest.approx(1 - 0.5 ** (0.2 * 2 / 3))
    assert ffn.x_k[0, 0, 64].item() == pytest.approx(1 - 0.5 ** (2 / 3) ** 4)
    assert att.ln_x.weight[0].item() == pytest.approx((2 / 3) ** 0.7)
