"""What only a GPU can show of the operator: great sizes, programs that race, graphs and memory."""

import functools

import pytest
import torch
from helpers import error
from recurrence import draw, with_gradients

from rwkv7.rwkv7_kernels import recurrent_forward, rwkv7

pytestmark = pytest.mark.gpu
sample = functools.partial(draw, dtype=torch.bfloat16, device="cuda")


def differentiate(inputs, dy, **options):
    return with_gradients(lambda *x: (rwkv7(*x, **options),), inputs, [dy])


def test_262145_tokens_equal_their_pieces():
    x = sample(1, 262145)
    y, final = recurrent_forward(*x)
    state, pieces = None, []
    for piece in zip(*(t.split(64 * 999, 1) for t in x), strict=True):
        output, state = recurrent_forward(*piece, state)
        pieces.append(output)
    assert torch.equal(torch.cat(pieces, 1), y)
    assert torch.equal(state, final)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("repeated", [False, True])
def test_error_does_not_grow(dtype, repeated):
    x = sample(2, 8192, dtype=dtype, w_log=-2e-3, repeated=repeated)
    x[3] /= 16  # keeps the true output inside fp16's range
    exact = rwkv7(*(t.float() for t in x), backend="torch")
    assert error(rwkv7(*x)[:, -512:], exact[:, -512:]) < {torch.bfloat16: 5e-3, torch.float16: 1e-3}.get(dtype, 1e-4)


def test_many_rows_and_more_than_2_to_the_31_elements():
    if torch.cuda.get_device_properties().total_memory < 40 << 30:
        pytest.skip("needs 40 GB")
    copies = 2**31 // (4 * 70 * 128) + 1
    x = sample(4, 70)
    r, w_log, k, a = (x[i].repeat(copies, 1, 1, 1) for i in (0, 1, 2, 4))
    y = rwkv7(r, w_log, k, r, a, -a)
    assert torch.equal(y[-4:], rwkv7(x[0], x[1], x[2], x[0], x[4], -x[4]))


def test_every_call_and_every_packing_gives_the_same_bits():
    x = sample(150, 1000)
    dy = torch.randn_like(x[0])
    expected = differentiate(x, dy)
    for ours, exact in zip(expected, differentiate([t[-2:].float() for t in x], dy[-2:], backend="torch"), strict=True):
        assert error(ours[-2:], exact) < 8e-3
    row, cu_seqlens = [t.flatten(0, 1)[None] for t in (*x, dy)], torch.arange(151, device="cuda") * 1000
    for _ in range(10):
        for results in (differentiate(x, dy), differentiate(row[:6], row[6], cu_seqlens=cu_seqlens)):
            assert all(torch.equal(ours.view_as(dy), theirs) for ours, theirs in zip(results, expected, strict=True))


def test_a_graph_follows_new_offsets():
    x = [*sample(1, 500), torch.randn(3, 2, 64, 64, device="cuda")]
    cu_seqlens = torch.tensor([0, 100, 200, 500], device="cuda")
    operator = functools.partial(rwkv7, return_state=True, cu_seqlens=cu_seqlens)
    run = functools.partial(with_gradients, operator, x, (x[0], x[6]))
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run()
    for offsets in ([0, 0, 333, 400], [0, 1, 2, 3], [0, 500, 500, 500]):
        cu_seqlens.copy_(torch.tensor(offsets))
        graph.replay()
        assert all(map(torch.equal, captured, run()))


def test_streams_side_by_side():
    x = sample(1, 32768)
    expected, outputs = rwkv7(*x), []
    torch.cuda.synchronize()
    for priority in (0, -1, 0, -1):
        with torch.cuda.stream(torch.cuda.Stream(priority=priority)):
            outputs.append(rwkv7(*x))
    torch.cuda.synchronize()
    assert all(torch.equal(y, expected) for y in outputs)


def test_peak_memory():
    """As many tokens and heads as 8 x 4096 x 32."""
    x = sample(128, 4096)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    differentiate(x, x[0])
    assert torch.cuda.max_memory_allocated() - held < 1.5 * 2**30
