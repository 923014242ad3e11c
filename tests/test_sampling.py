"""The sampling kernels against transformers' own processors."""

import pytest
import torch
from transformers import LogitsProcessorList
from transformers import generation as stock

from rwkv7.processors_rwkv7 import Rwkv7Penalties
from rwkv7.sampling_rwkv7 import IDLE, RING, read_sampling

pytest.importorskip("triton")


def run(logits, prompt, processors, eos=(), do_sample=True):
    """The tokens `[rows, steps]` that the kernels choose from `logits [steps, rows, vocabulary]`."""
    from rwkv7.rwkv7_triton_sampling import Sampler

    sampling = read_sampling(prompt, logits[0], processors, torch.tensor(eos).long(), do_sample)
    slots = torch.arange(len(prompt), device=logits.device)
    sampler = Sampler(torch.zeros_like(slots), slots, logits.shape[2])
    sampler.load(sampling)
    tokens = []
    for step, row in enumerate(logits):
        sampling.ring.fill_(IDLE)
        sampler.choose(row.contiguous())
        slots.cpu()
        tokens.append(sampling.ring[step % RING].clone())
    return torch.stack(tokens, dim=1)


WARPERS = {
    "plain": [],
    "temperature": [stock.TemperatureLogitsWarper(0.6)],
    "top-k": [stock.TopKLogitsWarper(5)],
    "top-p": [stock.TopPLogitsWarper(0.4)],
    "min-p": [stock.MinPLogitsWarper(0.3)],
    "all": [
        stock.RepetitionPenaltyLogitsProcessor(1.5),
        stock.TemperatureLogitsWarper(1.4),
        stock.TopKLogitsWarper(9),
        stock.TopPLogitsWarper(0.7),
        stock.MinPLogitsWarper(0.05),
    ],
}


@pytest.mark.parametrize("name", WARPERS)
def test_samples_have_the_distribution_of_transformers_processors(device, name):
    draws, vocabulary = (2048, 65536) if device == "cuda" else (96, 40)
    calls = 16 if device == "cuda" else 1
    logits = torch.randn(1, vocabulary, device=device) * (3 if device == "cuda" else 1.5)
    prompt = logits.topk(3).indices[:, 1:]
    expected = LogitsProcessorList(WARPERS[name])(prompt, logits.clone())[0].softmax(0).cpu() * draws * calls
    samples = [run(logits.expand(1, draws, -1), prompt.expand(draws, -1), WARPERS[name]) for _ in range(calls)]
    counts = torch.cat(samples)[:, 0].bincount(minlength=vocabulary)
    assert not counts[expected == 0].any()

    common = expected >= 5
    observed, expected = (torch.cat([x[common], x[~common].sum()[None]]) for x in (counts, expected))
    chi_square = ((observed - expected) ** 2 / expected.clamp_min(1e-9)).sum()
    assert torch.special.gammaincc(common.sum() / 2, chi_square / 2) > 1e-3


def test_top_k_keeps_ties_and_skips_banned_tokens(device):
    logits = torch.full((1, 48, 2500), -torch.inf, device=device)
    logits[..., [3, 1100, 2499, 2050]] = torch.tensor([1.0, 0.5, 0.5, 0.49], device=device)
    tokens = run(logits, torch.zeros(48, 1, dtype=torch.long), [stock.TopKLogitsWarper(2)])
    assert set(tokens.flatten().tolist()) == {3, 1100, 2499}


def test_penalties_and_a_minimum_length_match_step_by_step(device):
    logits = torch.randn(1, 2, 1100, device=device) + 0.1 * torch.randn(12, 2, 1100, device=device)
    logits[:, 0, 7] = 30
    ids = prompt = logits[0].topk(2).indices
    processors = [
        stock.RepetitionPenaltyLogitsProcessor(1.1),
        stock.MinNewTokensLengthLogitsProcessor(2, 9, 7, device=device),
        Rwkv7Penalties(0.1, 0.4, 0.7, prompt_length=2),
    ]
    for row in logits:
        ids = torch.cat([ids, LogitsProcessorList(processors)(ids, row.clone()).argmax(1, keepdim=True)], dim=1)
    ids[0, 12:] = IDLE
    assert ids[0, 11] == 7
    assert torch.equal(run(logits, prompt, processors, [7], do_sample=False), ids[:, 2:].cpu())


@pytest.mark.parametrize(
    "processors",
    [
        [stock.TypicalLogitsWarper(0.5)],
        [stock.TopKLogitsWarper(5), stock.TemperatureLogitsWarper(0.5)],
        [stock.TemperatureLogitsWarper(0.5), stock.TemperatureLogitsWarper(0.5)],
        [stock.TopPLogitsWarper(0.5, min_tokens_to_keep=3)],
        [stock.MinLengthLogitsProcessor(5, eos_token_id=1)],
    ],
)
def test_what_the_kernels_cannot_reproduce_is_left_to_the_host(processors):
    assert (
        read_sampling(torch.zeros(1, 1, dtype=torch.long), torch.zeros(1, 9), processors, torch.zeros(0), True) is None
    )
