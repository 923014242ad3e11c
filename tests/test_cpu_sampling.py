"""The CPU's top-p against transformers' own."""

import pytest
import torch
from transformers import TopPLogitsWarper

from rwkv7.cpu_sampling_rwkv7 import process


@pytest.mark.parametrize("top_p", [0.0, 0.3, 0.9, 0.99])
@pytest.mark.parametrize("spread", [0.01, 2, 30])
@pytest.mark.parametrize("settings", [{}, {"filter_value": -50.0}, {"min_tokens_to_keep": 3}])
def test_the_same_tokens_are_kept(top_p, spread, settings):
    scores = torch.randn(3, 5000) * spread
    scores[1, 100:] = -torch.inf
    warper, before = TopPLogitsWarper(top_p, **settings), scores.clone()
    for rows in (scores, scores[:1]):
        assert torch.equal(process(warper, None, rows), warper(None, rows))
    assert torch.equal(scores, before)


def test_as_many_tied_tokens_are_kept():
    """Which of them transformers keeps is up to an unstable sort."""
    scores, warper = (torch.randn(3, 5000) * 2).bfloat16().float(), TopPLogitsWarper(0.9)
    ours = process(warper, None, scores)
    assert torch.equal(ours.sort().values, warper(None, scores).sort().values)
    assert ((ours == scores) | ours.isinf()).all()
