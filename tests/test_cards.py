"""Other cards: the tool that compiles their kernels and, with a GPU, what they would select, run on it."""

import copy
import runpy

import pytest
import torch
from compile_ahead import can_run_as, compile_ahead, running_as
from helpers import ROOT, error, random_ids, random_model, read, state_error

RANKS = {"decay_low_rank_dim": 96, "a_low_rank_dim": 96, "v_low_rank_dim": 64, "gate_low_rank_dim": 256}
# The card and dtype; then the relative error of logits and states, and of a gradient.
SELECTIONS = [(card, torch.bfloat16, 3e-2, 8e-2) for card in (75, 80, 86, 89, 120)]
SELECTIONS += [(75, torch.float16, 3e-3, 1e-2), (86, torch.float16, 5e-3, 8e-2)]  # sm86's operator multiplies in bf16.


def train_with_the_tool(size, dtype):
    tool = runpy.run_path(ROOT / "tools" / "check_kernels.py")
    tool["training"](tool["model_of"](size, dtype))


def test_the_widest_model_trains_in_bf16_on_a_t4_without_spills():
    kernels = compile_ahead(75, train_with_the_tool, "7.2B", "bfloat16")
    assert {"token_walk_kernel", "_gradient_kernel", "logits_gradient_kernel"} <= {kernel.name for kernel in kernels}
    assert [kernel.name for kernel in kernels if kernel.spills > 128 or "mma" in kernel.asm["ptx"]] == []


@pytest.mark.gpu
@pytest.mark.parametrize(("card", "dtype", "forward", "backward"), SELECTIONS, ids=str)
def test_prompts_steps_and_gradients(card, dtype, forward, backward):
    """Two layers of the 1.5B model on that card's kernels, against FP32 PyTorch."""
    if not can_run_as(card):
        pytest.skip(f"needs a GPU that can do what sm{card} does")
    model = random_model("cuda", dtype, hidden_size=2048, intermediate_size=8192, backend="triton", **RANKS)
    exact = copy.deepcopy(model).float()
    exact.config.backend = "torch"
    with running_as(card):
        check_reading(model, exact, forward)
        check_gradients(model, exact, backward)


def check_reading(model, exact, tolerance):
    for batch, widths in (1, (40, 1, 200)), (8, (20, 1)), (128, (2, 1)):
        cache = expected_cache = None
        for width in widths:
            ids = random_ids(model, batch, width)
            (logits, cache), (expected, expected_cache) = read(model, ids, cache), read(exact, ids, expected_cache)
            assert error(logits, expected) < tolerance, (batch, width)
            assert state_error(cache, expected_cache) < tolerance, (batch, width)


def check_gradients(model, exact, tolerance):
    ids = random_ids(model, 2, 100)
    for each in model, exact:
        each.train()(ids, labels=ids, num_items_in_batch=1).loss.backward()
    for (name, actual), expected in zip(model.named_parameters(), exact.parameters(), strict=True):
        assert error(actual.grad, expected.grad) < tolerance, name
