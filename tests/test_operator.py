"""The operator's results and gradients, on both backends, against the float64 recurrence."""

import contextlib
import functools
from itertools import accumulate, pairwise

import pytest
import torch
from compile_ahead import can_run_as, running_as
from helpers import error
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from recurrence import NAMES, draw, recurrence, with_gradients

from rwkv7.rwkv7_kernels import recurrent_forward, rwkv7

# Relative L2 error of the outputs and of the gradients.
BOUNDS = {torch.float32: (1e-5, 2e-5), torch.float16: (1e-3, 8e-3), torch.bfloat16: (5e-3, 8e-3)}
ON_A_GPU = ["triton-bfloat16", "triton-float16-75", "triton-bfloat16-75", "triton-bfloat16-86"]  # as that card would
CASES = [
    "torch-float32",
    "triton-float32",
    "triton-float16",
    *(pytest.param(name, marks=pytest.mark.gpu) for name in ON_A_GPU),
]
HEADS = (
    2 if torch.cuda.is_available() else 1
)  # each count of heads is a compilation, and each head slows the interpreter


@pytest.fixture(params=CASES)
def case(request, device):
    backend, dtype, *card = request.param.split("-")
    if card and not can_run_as(int(card[0])):
        pytest.skip(f"needs a GPU that can do what sm{card[0]} does")
    with running_as(int(card[0])) if card else contextlib.nullcontext():
        yield backend, functools.partial(draw, dtype=getattr(torch, dtype), device=device)


def check(backend, inputs, offsets=None):
    """Compares both outputs and all seven gradients, each by itself."""
    batch, _, heads, size = inputs[0].shape
    cu_seqlens = None if offsets is None else torch.tensor(offsets, device=inputs[0].device)
    state, dfinal = torch.randn(2, len(offsets) - 1 if offsets else batch, heads, size, size, device=inputs[0].device)
    inputs, cotangents = [*inputs, state], (torch.randn_like(inputs[3]), dfinal)

    operator = functools.partial(rwkv7, return_state=True, backend=backend, cu_seqlens=cu_seqlens)
    actual = with_gradients(operator, inputs, cotangents)
    exact = functools.partial(recurrence, cu_seqlens=cu_seqlens)
    expected = with_gradients(exact, [x.double() for x in inputs], cotangents)
    assert [x.dtype for x in actual] == [inputs[3].dtype, torch.float32, *(x.dtype for x in inputs)]
    for name, ours, theirs in zip(NAMES, actual, expected, strict=True):
        assert error(ours, theirs) < BOUNDS[inputs[0].dtype][name.startswith("d")], name
    return actual


@pytest.mark.parametrize("length", [1, 15, 16, 17, 63, 64, 65, 129])
def test_lengths(case, length):
    backend, inputs = case
    check(backend, inputs(1, length, HEADS))


def test_rows_are_independent(case):
    backend, inputs = case
    x = inputs(3, 70)
    together = recurrent_forward(*x, backend=backend)
    alone = recurrent_forward(*(t[1:2] for t in x), backend=backend)
    for ours, theirs in zip(together, alone, strict=True):
        assert error(ours[1:2], theirs) < 1e-6


@pytest.mark.parametrize(("size", "dtype"), [(24, torch.float16), (5, torch.float32), (80, torch.float16)])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_head_sizes(backend, device, size, dtype):
    check(backend, draw(2 if size == 24 else 1, 66, 1, size, dtype, device))


@pytest.mark.parametrize("repeated", [False, True])
@pytest.mark.parametrize("w_log", [0.0, -0.6065])
def test_the_models_extremes_of_decay(case, device, w_log, repeated):
    backend, inputs = case
    rows = 32 if device == "cuda" else 1  # a head of repeated tokens is a single sample of bf16's rounding
    check(backend, inputs(rows, 130, HEADS, w_log=w_log, repeated=repeated))


def test_strong_decay(case):
    """The gradient of w_log is as small as the decay, so any cancellation in it would show."""
    backend, inputs = case
    check(backend, inputs(1, 11, w_log=-8.0))


@pytest.mark.parametrize("w_log", [-0.99, -1.01, -3.0])
def test_either_side_of_the_strongest_decay_that_is_summed(device, w_log):
    check("triton", draw(1, 64 if w_log > -1 else 12, HEADS, device=device, w_log=w_log))


@pytest.mark.parametrize("w_log", [-50.0, -1e4, -torch.inf])
def test_one_token_wipes_the_state(case, w_log):
    backend, inputs = case
    x = inputs(1, 10)
    x[1][0, 6, 0, ::2] = w_log
    check(backend, x)


def test_strong_chunk_between_mild_ones(device):
    x = draw(1, 140, dtype=torch.float16, device=device)
    x[1][0, 64:128, 1] *= 3
    check("triton", x)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_w_log_in_float32(backend, device):
    x = draw(1, 130, dtype=torch.float16, device=device)
    x[1] = draw(1, 130, device=device)[1]
    check(backend, x)


@pytest.mark.parametrize("offsets", [[0, 2, 3], [0, 3, 6, 9], [0, 1, 2, 3], [0, 0, 5, 5, 5], [2, 4, 7], [0, 0]])
def test_packed(case, offsets):
    backend, inputs = case
    y, _, *gradients, _ = check(backend, inputs(1, 9), offsets)
    for x in (y, *gradients):
        assert not x[:, : offsets[0]].any()
        assert not x[:, offsets[-1] :].any()


@pytest.mark.parametrize("backend", ["torch", "triton"])
@settings(max_examples=6, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(lengths=st.lists(st.sampled_from([0, 1, 30, 64, 65, 128, 150]), min_size=3, max_size=5).filter(any))
def test_any_packing(backend, device, lengths):
    """The first and last lengths belong to no sequence."""
    *offsets, total = accumulate(lengths)
    check(backend, draw(1, total, HEADS, dtype=torch.float16, device=device), offsets)


def test_sequences_of_several_chunks_packed(case):
    backend, inputs = case
    check(backend, inputs(1, 140, HEADS), [3, 70, 70, 137])


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_packed_without_states(backend, device):
    offsets = [0, 70, *[70] * 260, 140, 141]
    x = draw(1, 141, HEADS, dtype=torch.float16, device=device)
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=device)
    x[2][:, 140] = torch.nan  # stays in its own sequence

    def apart(*x):
        return (torch.cat([rwkv7(*(t[:, i:j] for t in x), backend=backend) for i, j in pairwise(offsets) if i < j], 1),)

    dy = [torch.randn_like(x[0])]
    packed = with_gradients(lambda *x: (rwkv7(*x, backend=backend, cu_seqlens=cu_seqlens),), x, dy)
    for ours, theirs in zip(packed, with_gradients(apart, x, dy), strict=True):
        assert error(ours[:, :140], theirs[:, :140]) < 1e-4


def test_pieces_give_the_same_bits(case):
    backend, inputs = case
    x = inputs(1, 135)
    x[1][0, 130, 0] = -100
    y, final = recurrent_forward(*x, backend=backend)
    head, state = recurrent_forward(*(t[:, :64] for t in x), backend=backend)
    kept = state.clone()
    tail, last = recurrent_forward(*(t[:, 64:] for t in x), state, backend)
    assert torch.equal(torch.cat([head, tail], 1), y)
    assert torch.equal(last, final)
    assert torch.equal(state, kept)


def test_any_strides(case, device):
    backend, inputs = case
    x = [*inputs(2, 5), torch.randn(2, 2, 64, 64, device=device)]
    strided = [t.mT.contiguous().mT for t in x]
    cotangents = [torch.ones((), device=device).expand(t.shape) for t in (x[0], x[6])]
    operator = functools.partial(recurrent_forward, backend=backend)
    for ours, theirs in zip(*(with_gradients(operator, t, cotangents) for t in (strided, x)), strict=True):
        assert error(ours, theirs) < 1e-6


def test_only_the_state_is_trained(case, device):
    backend, inputs = case
    x, state = inputs(1, 5), torch.randn(1, 2, 64, 64, device=device, requires_grad=True)
    [ours] = torch.autograd.grad(recurrent_forward(*x, state, backend)[1].square().sum(), state)
    [exact] = torch.autograd.grad(recurrence(*(t.double() for t in (*x, state)))[1].square().sum(), state)
    assert error(ours, exact) < BOUNDS[x[0].dtype][1]


@pytest.mark.parametrize("length", [1, 40])
def test_autocast_changes_nothing(device, length):
    x = draw(1, length, device=device)
    with torch.autocast(device, torch.bfloat16):
        ours = recurrent_forward(*x, backend="torch")
    assert all(map(torch.equal, ours, recurrent_forward(*x, backend="torch")))


@pytest.mark.parametrize("shape", [(2, 0), (0, 3)])
def test_no_tokens(case, device, shape):
    backend, inputs = case
    state = torch.randn(shape[0], 2, 64, 64, device=device)
    y, final = recurrent_forward(*inputs(*shape), state, backend)
    assert y.shape == (*shape, 2, 64)
    assert torch.equal(final, state)


def test_error_does_not_grow():
    x = draw(1, 8192, 1, 16, w_log=-1e-3)
    state = torch.zeros(1, 1, 16, 16)
    exact, _ = recurrence(*(t.double() for t in (*x, state)))
    assert error(rwkv7(*x, backend="torch")[:, -512:], exact[:, -512:]) < 1e-5
