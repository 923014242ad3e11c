"""Every way of generating, against the slowest right way: no cache, and the whole text read again for each token."""

import pytest
import torch
from helpers import error, random_ids, random_model, read, state_error
from transformers import DynamicCache, GenerationConfig, StoppingCriteriaList

from rwkv7 import Rwkv7Cache
from rwkv7.generation_rwkv7 import CACHE_NAME

EXACT = 2e-5
NEW = 12
METHODS = {"greedy": {}, "beams": {"num_beams": 3}, "lookup": {"prompt_lookup_num_tokens": 4}}


@pytest.fixture
def model(device):
    model = random_model(device)
    model.generation_config.max_new_tokens = NEW
    return model


@pytest.fixture(params=METHODS)
def method(request):
    return METHODS[request.param]


def slow(model, ids, **options):
    options.pop("prompt_lookup_num_tokens", None)
    return model.generate(ids, use_cache=False, **options)


class Collector:
    def __init__(self):
        self.pieces, self.ended = [], False

    def put(self, tokens):
        self.pieces.append(tokens if tokens.ndim == 2 else tokens[:, None])

    def end(self):
        self.ended = True


def test_generation_without_a_cache_is_the_argmax_of_the_forward_pass(model):
    ids = random_ids(model, 2, 5)
    ids[:, 0] = 0  # It is the pad id too, but with no mask it is a token.
    sequences = slow(model, ids)
    assert torch.equal(model(sequences).logits[:, 4:-1].argmax(-1), sequences[:, 5:])


@pytest.mark.parametrize("length", [1, 20])
@pytest.mark.parametrize("cache", [lambda: None, Rwkv7Cache, DynamicCache])
def test_no_cache_and_empty_caches_behave_alike(model, method, length, cache):
    ids = random_ids(model, 1, length)
    assert torch.equal(model.generate(ids, past_key_values=cache(), **method), slow(model, ids, **method))


@pytest.mark.parametrize("read_already", [1, 10, 19, 20])
def test_the_history_in_a_cache_is_not_read_twice(model, method, read_already):
    ids = random_ids(model, 1, 20)
    _, cache = read(model, ids[:, :read_already])
    assert torch.equal(model.generate(ids, cache=cache, **method), slow(model, ids, **method))


@pytest.mark.parametrize("new", [1, 10, 25])
@pytest.mark.parametrize("whole_mask", [False, True])
def test_new_ids_alone_are_never_dropped(model, method, new, whole_mask):
    ids = random_ids(model, 1, 10 + new)
    mask = {"attention_mask": torch.ones_like(ids)} if whole_mask else {}
    sequences = model.generate(ids[:, 10:], cache=read(model, ids[:, :10])[1], **mask, **method)
    assert torch.equal(sequences, slow(model, ids, **method)[:, 10:])


def test_a_wide_mask_marks_a_repeat_of_the_history_as_new(model):
    ids = random_ids(model, 1, 10).repeat(1, 2)
    sequences = model.generate(ids[:, 10:], cache=read(model, ids[:, :10])[1], attention_mask=torch.ones_like(ids))
    assert torch.equal(sequences, slow(model, ids)[:, 10:])


def test_a_prompt_that_departs_from_the_history_is_refused(model):
    document, q1, q2 = (random_ids(model, 1, length) for length in (20, 3, 30))
    _, cache = read(model, document)
    model.generate(torch.cat([document, q1], dim=1), cache=cache)
    with pytest.raises(ValueError, match=r"cache\.copy\(\)"):
        model.generate(torch.cat([document, q2], dim=1), cache=cache)


def test_stacked_caches_of_different_lengths_continue_their_own_histories(model):
    ids = random_ids(model, 2, 20)
    mask = torch.ones_like(ids)
    mask[0, :6] = 0
    cache = Rwkv7Cache.stack([read(model, ids[:1, 6:9])[1], read(model, ids[1:])[1]])
    assert torch.equal(model.generate(ids, attention_mask=mask, cache=cache), slow(model, ids, attention_mask=mask))


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prefill_chunk_size": 2}, {"use_cache": False}])
def test_padding_on_any_side_continues_from_the_last_real_token(model, options):
    ids = random_ids(model, 4, 5)
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 0, 0, 0], [1, 1, 0, 0, 1], [1, 1, 1, 1, 1]], device=model.device)
    sequences = model.generate(ids, attention_mask=mask, **options)
    for row, real, generated in zip(ids, mask.bool(), sequences[:, 5:], strict=True):
        assert torch.equal(generated, model.generate(row[real][None], **options)[0, -NEW:])


def test_chunked_prefill_from_a_cache(model):
    ids = random_ids(model, 2, 30)
    widths, cache = [], read(model, ids[:, :7])[1]
    model.rwkv7.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    sequences = model.generate(ids, cache=cache, prefill_chunk_size=10)
    assert widths[:4] == [10, 10, 3, 1]
    assert torch.equal(sequences, slow(model, ids))


def test_several_sequences_from_a_cache_leave_it_unchanged(model):
    ids = random_ids(model, 2, 10)
    _, cache = read(model, ids[:, :8])
    before, options = cache.copy(), {"num_beams": 3, "num_return_sequences": 2}
    assert torch.equal(model.generate(ids, cache=cache, **options), slow(model, ids, **options))
    sampled = model.generate(ids, cache=cache, do_sample=True, top_k=1, num_return_sequences=3)
    assert torch.equal(sampled, slow(model, ids).repeat_interleave(3, 0))
    assert state_error(cache, before) == 0


def test_embeddings_give_the_tokens_that_their_ids_give(model):
    ids = random_ids(model, 2, 10)
    embeds, expected = model.get_input_embeddings()(ids).detach(), slow(model, ids)[:, 10:]
    assert torch.equal(model.generate(inputs_embeds=embeds), expected)
    assert torch.equal(model.generate(inputs_embeds=embeds, cache=read(model, ids[:, :4])[1]), expected)


@pytest.mark.parametrize("scores", [False, True])
def test_stopping_is_exact_and_the_cache_matches_each_row(model, scores):
    ids = random_ids(model, 3, 6)
    free = slow(model, ids)[:, 6:]
    ends = [free[0, 2].item(), free[1, 5].item(), free[2, 8].item()]
    streamer = Collector()
    options = {"eos_token_id": ends, "return_dict_in_generate": True, "output_scores": scores}
    output = model.generate(ids, streamer=streamer, **options)
    assert torch.equal(output.sequences, slow(model, ids, eos_token_id=ends))
    assert torch.equal(torch.cat(streamer.pieces, dim=1), output.sequences.cpu())
    assert streamer.ended

    cache = output[CACHE_NAME]
    model.generate(random_ids(model, 3, 6))  # A returned cache survives the next call.
    assert cache.get_seq_length() == output.sequences.shape[1] - 1
    for row, tokens in enumerate(free.tolist()):
        length = 6 + min(i for i, token in enumerate(tokens) if token in ends)
        _, expected = read(model, output.sequences[row, None, :length])
        assert state_error(cache[row], expected) < EXACT
        assert torch.equal(cache[row].fingerprint, expected.fingerprint)


def test_a_returned_cache_continues_the_conversation(model, method):
    output = model.generate(random_ids(model, 1, 6).repeat(1, 2), return_dict_in_generate=True, **method)
    if "num_beams" not in method:
        assert output[CACHE_NAME].tape is None
        ids = torch.cat([output.sequences, random_ids(model, 1, 3)], dim=1)
        assert torch.equal(model.generate(ids, cache=output[CACHE_NAME]), slow(model, ids))
    else:
        assert output[CACHE_NAME].batch_size == 3


def test_scores_logits_and_hidden_states_are_each_steps_own(model):
    ids = random_ids(model, 2, 5)
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True, "suppress_tokens": [3]}
    output = model.generate(ids, **options)
    expected = model(output.sequences[:, :-1]).logits[:, 4:]
    assert error(torch.stack(output.logits, dim=1), expected) < EXACT
    assert all(scores[:, 3].isneginf().all() for scores in output.scores)
    states = model.generate(ids, output_hidden_states=True, **options).hidden_states
    assert error(model.head(torch.cat([step[-1][:, -1:] for step in states], dim=1)), expected) < EXACT


def test_custom_processors_and_criteria(model):
    ids = random_ids(model, 2, 5)
    options = {
        "logits_processor": [lambda ids, scores: scores.roll(ids.shape[1], 1)],
        "stopping_criteria": StoppingCriteriaList([lambda ids, scores: ids.new_full((2,), ids.shape[1] == 9).bool()]),
    }
    sequences = model.generate(ids, **options)
    assert sequences.shape[1] == 9
    assert torch.equal(sequences, slow(model, ids, **options))


@pytest.mark.parametrize("culprit", ["criterion", "streamer"])
def test_an_interrupted_call_leaves_the_model_and_the_cache_right(model, culprit):
    ids, cache, calls = random_ids(model, 2, 5), Rwkv7Cache(), iter(range(3))

    def fail_later(*args):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return torch.zeros(2, dtype=torch.bool, device=model.device)

    streamer = Collector()
    streamer.put = fail_later
    options = {"streamer": streamer} if culprit == "streamer" else {"stopping_criteria": [fail_later]}
    with pytest.raises(KeyboardInterrupt):
        model.generate(ids, cache=cache, **options)
    expected = slow(model, ids)
    assert torch.equal(model.generate(ids), expected)
    assert state_error(cache, read(model, expected[:, : cache.get_seq_length()])[1]) < EXACT


@pytest.mark.parametrize("length", [6, 200])
def test_assisted_decoding_equals_greedy_search_as_target_and_as_draft(model, length):
    from transformers import GPT2Config, GPT2LMHeadModel

    ids = random_ids(model, 1, length)
    similar = random_model(model.device)
    similar.head.weight.data += 0.04 * torch.randn_like(similar.head.weight)
    config = GPT2Config(vocab_size=96, n_embd=32, n_layer=1, n_head=2, eos_token_id=None, bos_token_id=None)
    transformer = GPT2LMHeadModel(config).to(model.device).eval()
    for target, draft in [(model, similar), (model, transformer), (transformer, model)]:
        draft.generation_config.update(assistant_confidence_threshold=0.0, num_assistant_tokens=4)
        assert torch.equal(
            target.generate(ids, assistant_model=draft, max_new_tokens=30), target.generate(ids, max_new_tokens=30)
        )


def test_a_draft_that_rolls_back_exactly_keeps_guessing_right(model):
    """The draft is the target, but for one token that it never proposes. Only there may it be rejected."""
    ids = random_ids(model, 1, 6)
    expected = model.generate(ids, max_new_tokens=40)
    banned = expected[0, 8]
    draft = random_model(model.device)
    draft.head.weight.data[banned] = 0
    draft.generation_config.update(assistant_confidence_threshold=0.0, num_assistant_tokens=40)
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    assert torch.equal(model.generate(ids, assistant_model=draft, max_new_tokens=40), expected)
    assert 2 <= len(passes) <= 1 + (expected[0, 6:] == banned).sum()


def test_penalties_follow_rwkvs_definition(model, method):
    if "num_beams" in method:
        options = {"presence_penalty": 0.7, "frequency_penalty": 0.9, **method}
        ids = random_ids(model, 2, 4)
        assert torch.equal(model.generate(ids, **options), slow(model, ids, **options))
        return
    ids = expected = random_ids(model, 1, 30)
    counts = {}
    for _ in range(40):
        logits = model(expected).logits[0, -1].detach()
        for token, count in counts.items():
            logits[token] -= 0.2 + 0.9 * count
        token = int(logits.argmax())
        counts = {seen: count * 0.8 for seen, count in counts.items()}
        counts[token] = counts.get(token, 0) + 1
        expected = torch.cat([expected, expected.new_tensor([[token]])], dim=1)
    options = {"presence_penalty": 0.2, "frequency_penalty": 0.9, "penalty_decay": 0.8, "max_new_tokens": 40, **method}
    assert torch.equal(model.generate(ids, **options), expected)
    assert torch.equal(model.generate(ids, generation_config=GenerationConfig(**options)), expected)
    assert not torch.equal(model.generate(ids, max_new_tokens=40), expected)


@pytest.mark.parametrize("keep_cache", [False, True])
def test_a_chat_stops_at_the_end_of_its_turn_and_other_rows_run_on(model, keep_cache):
    ids = random_ids(model, 3, 6)
    ids[:2, 1:3] = torch.tensor([0, 0])
    free = slow(model, ids)
    ends = [[[token] for token in free[row, stop - 2 : stop].tolist()] for row, stop in enumerate((9, 13, 10))]
    model.generation_config.chat_marker, model.generation_config.turn_ends = [0, 0], ends
    expected = free.clone()
    expected[0, 9:] = expected[1, 13:] = 0
    cache = Rwkv7Cache() if keep_cache else None
    assert torch.equal(model.generate(ids, cache=cache), expected)
    if keep_cache:
        assert state_error(cache[1], read(model, free[1:2, :12])[1]) < EXACT
    assert torch.equal(model.generate(ids[:1], prompt_lookup_num_tokens=1), free[:1, :9])


def test_sampling_obeys_the_seed(model):
    def sample(seed):
        torch.manual_seed(seed)
        return model.generate(ids, do_sample=True, top_p=0.9, repetition_penalty=1.1)

    ids = random_ids(model, 1, 4).expand(2, -1)
    assert torch.equal(sample(1), sample(1))
    assert not torch.equal(sample(1), sample(2))
    assert not torch.equal(*sample(1))


def test_bad_prompts_and_caches_are_refused(model):
    ids = random_ids(model, 2, 4)
    for message, prompt, options in [
        ("empty", ids[:, :0], {}),
        ("empty", ids, {"attention_mask": torch.tensor([[0] * 4, [1] * 4], device=model.device)}),
        ("outside the vocabulary", ids + 96, {}),
        ("1 rows and the input 2", ids, {"cache": read(model, ids[:1])[1]}),
    ]:
        with pytest.raises(ValueError, match=message):
            model.generate(prompt, **options)
    assert torch.equal(model.generate(ids), slow(model, ids))
