"""The cache as a value: copied, regrouped, moved, saved and rolled back."""

import copy
import pickle

import pytest
import torch
from helpers import error, random_ids, random_model, read, state_error
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from transformers import DynamicCache

from rwkv7 import Rwkv7Cache

EXACT = 2e-5


@pytest.fixture
def model(device):
    return random_model(device)


def test_the_size_does_not_depend_on_length(model):
    short, long = (read(model, random_ids(model, 2, length))[1] for length in (1, 300))
    assert [x.untyped_storage().nbytes() for x in long.tensors()] == [x.nbytes for x in short.tensors()]
    assert long.states[0].wkv.shape == (2, 2, 64, 64)


@pytest.mark.parametrize(
    "duplicate",
    [
        Rwkv7Cache.copy,
        Rwkv7Cache.detach,
        copy.copy,
        copy.deepcopy,
        lambda c: c[:],
        lambda c: pickle.loads(pickle.dumps(c)),
    ],
)
def test_a_copy_answers_alike_and_leaves_the_original_unchanged(model, duplicate):
    _, document = read(model, random_ids(model, 1, 20))
    before = [x.clone() for x in document.tensors()]
    q1, q2 = random_ids(model, 1, 1), random_ids(model, 1, 30)
    first, _, again = (read(model, question, duplicate(document))[0] for question in (q1, q2, q1))
    assert torch.equal(first, again)
    assert all(map(torch.equal, document.tensors(), before))
    assert document.get_seq_length() == 20


def test_rows_can_be_stacked_sliced_expanded_and_moved(model):
    prompts = [random_ids(model, rows, length) for rows, length in [(1, 4), (2, 9)]]
    caches = [read(model, prompt)[1] for prompt in prompts]
    ids = random_ids(model, 3, 2)
    expected = torch.cat([read(model, ids[:1], caches[0].copy())[0], read(model, ids[1:], caches[1].copy())[0]])
    batch = Rwkv7Cache.stack(caches)
    for rows in (slice(None), slice(1, 3), [2, 0], torch.tensor([True, False, True])):
        assert error(read(model, ids[rows], batch[rows])[0], expected[rows]) < EXACT
    twice = read(model, ids.repeat_interleave(2, 0), batch.expand(2).to("cpu").to(model.device))[0]
    assert error(twice, expected.repeat_interleave(2, 0)) < EXACT
    with pytest.raises(ValueError, match="same model"):
        Rwkv7Cache.stack([batch, read(random_model(model.device, num_hidden_layers=1), ids)[1]])


def test_a_saved_cache_continues_the_same_text(model, tmp_path):
    ids = random_ids(model, 2, 20)
    _, cache = read(model.half(), ids[:, :15])
    cache.save(tmp_path / "state.safetensors")
    loaded = Rwkv7Cache.load(tmp_path / "state.safetensors", model.device)
    assert state_error(loaded, cache) == 0
    assert all(x.dtype == torch.float32 for x in loaded.tensors())
    assert torch.equal(*(model.generate(ids, cache=c, max_new_tokens=5) for c in (loaded, cache)))


def test_format_1_opens(tmp_path):
    """Written out by hand, hashes included: files like this one must open in every release."""
    model = random_model(num_hidden_layers=1)
    ids = torch.arange(1, 13)[None]
    state, hidden = (cache := read(model, ids[:, :10])[1]).states[0], cache.hidden
    tensors = {
        "blocks.0.att_shift": state.att_shift,
        "blocks.0.wkv": state.wkv,
        "blocks.0.ffn_shift": state.ffn_shift,
        "hidden": hidden,
        "fingerprint": torch.tensor([[10, -5121112271147410363, 3932158279214339308]]),
        "length": torch.tensor(10),
    }
    save_file(tensors, tmp_path / "v1", {"format": "rwkv7-cache", "version": "1", "layers": "1"})
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    logits = model.generate(ids, cache=Rwkv7Cache.load(tmp_path / "v1"), **options).logits[0]
    assert error(logits, model(ids).logits[:, -1]) < EXACT


def test_other_files_are_refused_by_name(model, tmp_path):
    read(model, random_ids(model, 1, 2))[1].save(tmp_path / "whole")
    (tmp_path / "cut").write_bytes((tmp_path / "whole").read_bytes()[:-9])
    save_file({"x": torch.zeros(1)}, tmp_path / "weights")
    save_file({}, tmp_path / "future", {"format": "rwkv7-cache", "version": "2"})
    for name, cause in [("cut", "damaged"), ("weights", "not a saved"), ("future", "newer")]:
        with pytest.raises(ValueError, match=f"{name}.*{cause}"):
            Rwkv7Cache.load(tmp_path / name)


def test_an_empty_dynamic_cache_carries_the_state_and_a_used_one_is_refused(model):
    ids, cache = random_ids(model, 1, 4), DynamicCache()
    stepped = torch.cat([read(model, token[:, None], cache)[0] for token in ids.T], dim=1)
    assert error(stepped, read(model, ids)[0]) < EXACT
    used = DynamicCache()
    used.update(torch.zeros(1, 1, 2, 4), torch.zeros(1, 1, 2, 4), 0)
    with pytest.raises(TypeError, match="DynamicCache"):
        read(model, ids, used)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.sampled_from([1, 4, 40, 150]), st.sampled_from([None, 0, 1, 3, 70])), min_size=1, max_size=6)
)
def test_rollback_is_exact_and_keeps_few_states(moves):
    model = random_model("cuda" if torch.cuda.is_available() else "cpu")
    kept = random_ids(model, 1, 2)
    _, cache = read(model, kept)
    cache.activate_past_recording()
    for fed, dropped in moves:
        kept = torch.cat([kept, random_ids(model, 1, fed)], dim=1)
        read(model, kept[:, -fed:], cache)
        if dropped is not None:
            dropped = min(dropped, kept.shape[1] - 2)
            cache.crop(torch.tensor(-dropped))
            kept = kept[:, : kept.shape[1] - dropped]
        assert len(cache.tape.marks) <= 3
    _, expected = read(model, kept)
    assert state_error(cache, expected) < EXACT
    assert cache.get_seq_length() == kept.shape[1]
    assert torch.equal(cache.fingerprint, expected.fingerprint)


def test_rollback_past_the_recording_is_refused(model):
    _, cache = read(model, random_ids(model, 1, 5))
    cache.crop(0)
    with pytest.raises(ValueError, match="activate_past_recording"):
        cache.crop(-1)
