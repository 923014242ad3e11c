"""The WKV operator in plain PyTorch: the specification, and the path that CPUs and MPS take.

`step` is the recurrence itself. `chunked` gives the same result a chunk at a time (docs/derivation.md).
Both work in FP32 and are differentiable.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CHUNK = 32
MILD_DECAY = -1.0  # Above this `w_log`, as the model's always is, a chunk's decay is safe to divide by.


def wkv(
    r: Tensor,
    w_log: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor | None,
    return_state: bool,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """`rwkv7_kernels.rwkv7` on checked arguments. The final state may be None when it is not asked for."""
    device = r.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return wkv(r, w_log, k, v, a, b, state, return_state, cu_seqlens)

    batch, length, heads, size = r.shape
    inputs = [x.float() for x in (r, w_log, k, v, a, b)]
    if state is None and (cu_seqlens is None or return_state):
        state = inputs[0].new_zeros(batch if cu_seqlens is None else len(cu_seqlens) - 1, heads, size, size)
    if cu_seqlens is not None:
        y, state = packed(inputs, state, cu_seqlens)
        return y.to(v.dtype), state
    assert state is not None
    if length == 1:
        y, state = step([x.transpose(1, 2) for x in inputs], state)
        return y.transpose(1, 2).to(v.dtype), state
    y, state = chunked(inputs, state)
    return y.to(v.dtype), state


def step(inputs: Sequence[Tensor], state: Tensor, in_place: bool = False) -> tuple[Tensor, Tensor]:
    """One token, as row vectors `[..., 1, N]`: `S = S diag(w) + (S a) b^T + v k^T`, then `y = S r`."""
    r, w_log, k, v, a, b = inputs
    u, w = a @ state.mT, w_log.exp()
    state = (state.mul_(w) if in_place else state * w).addcmul_(u.mT, b).addcmul_(v.mT, k)
    return r @ state.mT, state


def chunked(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    """Sequences of one length, side by side."""
    length = inputs[0].shape[1]
    outputs = []
    for chunk in _solve_chunks([_split(x) for x in inputs]):
        y, state = _advance(state, *chunk)
        outputs.append(y)
    return torch.cat(outputs, dim=1)[:, :length].contiguous(), state


def packed(inputs: list[Tensor], states: Tensor | None, cu_seqlens: Tensor) -> tuple[Tensor, Tensor | None]:
    """Sequences laid end to end. Each is moved to the start of a chunk, so that no chunk holds two."""
    _, length, heads, size = inputs[0].shape
    starts, stops = cu_seqlens[:-1].long(), cu_seqlens[1:].long()
    counts = (stops - starts + CHUNK - 1) // CHUNK
    ends = counts.cumsum(0)
    # A traced program cannot read the number of chunks, so it takes the most that there can be.
    total = length // CHUNK + min(len(counts), length) if torch.compiler.is_compiling() else int(ends[-1])

    index = torch.arange(max(total, 1), device=ends.device)
    owner = torch.searchsorted(ends, index, right=True).clamp(max=len(counts) - 1)
    rank = index - (ends - counts)[owner]
    tokens = (starts[owner] + rank * CHUNK)[:, None] + torch.arange(CHUNK, device=ends.device)
    tokens = torch.where(tokens < stops[owner, None], tokens, length).flatten()  # `length` is a token of zeros

    state = zero = inputs[0].new_zeros(1, heads, size, size)
    initials = [zero] * len(index) if states is None else states[owner].split(1)
    chunks = _solve_chunks([_split(F.pad(x, (0, 0, 0, 0, 0, 1))[:, tokens]) for x in inputs])
    outputs, finals = [], []
    for chunk, first, initial in zip(chunks, rank == 0, initials, strict=True):
        y, state = _advance(torch.where(first, initial, state), *chunk)
        outputs.append(y)
        finals.append(state)

    y = zero.new_zeros(1, length + 1, heads, size).index_add(1, tokens, torch.cat(outputs, dim=1))[:, :length]
    if states is not None:
        states = torch.where((counts > 0).view(-1, 1, 1, 1), torch.cat(finals)[ends - 1], states)
    return y, states


def _split(x: Tensor) -> Tensor:
    """[B, T, H, N] as [chunks, B, H, CHUNK, N], filled up with tokens of zeros, which change nothing."""
    length = x.shape[1]
    if length == 0 or length % CHUNK:
        x = F.pad(x, (0, 0, 0, 0, 0, CHUNK - length % CHUNK))
    return x.unflatten(1, (-1, CHUNK)).permute(1, 0, 3, 2, 4).contiguous()


def _solve_chunks(inputs: list[Tensor]) -> list[tuple[Tensor, ...]]:
    """For every chunk, all that does not involve the state: the arguments of `_advance`."""
    r, w_log, k, v, a, b = inputs
    decay, readers, writers, scores = _score(r, w_log, k, a, b)
    identity = torch.eye(CHUNK, dtype=r.dtype, device=r.device)
    inverse = torch.linalg.solve_triangular(identity - scores[..., :CHUNK, :CHUNK], identity, upper=False)
    parts = decay, readers, writers, inverse, scores[..., :CHUNK, CHUNK:] @ v, scores[..., CHUNK:, :], v
    return list(zip(*(x.unbind() for x in parts), strict=True))


def _score(r: Tensor, w_log: Tensor, k: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    """How much each reader (a, r) of a chunk sees of each writer (b, k) before it, through the decay between them.

    Returns the chunk's whole decay, its readers decayed from its start, its writers decayed to its end, and those
    scores. Readers are all the a and then all the r, and writers all the b and then all the k.
    """
    if not is_eager_on_cpu(w_log):
        return _score_by_joining(r, w_log, k, a, b)
    # Each chunk of each head goes by its own decay, so that its result does not depend on its neighbours.
    strong = w_log.amin((-2, -1)) < MILD_DECAY
    if not strong.any():
        return _score_by_dividing(r, w_log, k, a, b)
    divided = _score_by_dividing(r, w_log.clamp(min=MILD_DECAY), k, a, b)
    joined = _score_by_joining(*(x[strong] for x in (r, w_log, k, a, b)))
    return tuple(x.index_put((strong,), y) for x, y in zip(divided, joined, strict=True))


def is_eager_on_cpu(x: Tensor) -> bool:
    """Whether `x` has values that can be read without waiting for a device, and nothing records or maps the call."""
    if torch.compiler.is_compiling() or not x.is_cpu or type(x) not in (Tensor, nn.Parameter):
        return False
    modes = torch.jit.is_tracing(), torch._C._are_functorch_transforms_active(), torch._C._len_torch_dispatch_stack()
    return not any(modes)


def _score_by_dividing(r: Tensor, w_log: Tensor, k: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    """The decay between two tokens is the ratio of their decays since the chunk's start. It must be mild."""
    earlier = r.new_ones(CHUNK + 1, CHUNK).tril(-1)
    fades = (earlier @ w_log).exp_()  # before each token, and after the last
    before, after, decay = fades[..., :-1, :], fades[..., 1:, :], fades[..., -1:, :]
    readers, writers = torch.cat((a * before, r * after), dim=-2), torch.cat((b / after, k / after), dim=-2)
    seen = torch.cat((earlier[:-1], earlier[1:])).repeat(1, 2)  # r alone sees its own token
    return decay, readers, writers * decay, (readers @ writers.mT).mul_(seen)


def _score_by_joining(r: Tensor, w_log: Tensor, k: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    """Spans of one token are joined in pairs until they fill the chunk.

    This is several times the work, but decays are only ever multiplied, so none overflows.
    Until the end, rows alternate: a, r, a, r and b, k, b, k.
    """
    w = w_log.exp()
    decay, readers, writers = w.unsqueeze(-2), torch.stack((a, r * w), dim=-2), torch.stack((b, k), dim=-2)
    scores = F.pad((r.unsqueeze(-2) * writers).sum(-1).unsqueeze(-2), (0, 0, 1, 0))  # r alone sees its own token
    while decay.shape[-3] > 1:
        decay, readers, writers, scores = (x.unflatten(-3, (-1, 2)) for x in (decay, readers, writers, scores))
        (early, late), (upper, lower) = decay.unbind(-3), scores.unbind(-3)
        across = readers.select(-3, 1) @ writers.select(-3, 0).mT
        scores = torch.cat((F.pad(upper, (0, upper.shape[-1])), torch.cat((across, lower), dim=-1)), dim=-2)
        one = torch.ones_like(early)
        readers = (readers * torch.stack((one, early), dim=-3)).flatten(-3, -2)
        writers = (writers * torch.stack((late, one), dim=-3)).flatten(-3, -2)
        decay = early * late
    decay, readers, writers, scores = (x.squeeze(-3) for x in (decay, readers, writers, scores))
    return decay, _unzip(readers), _unzip(writers), _unzip(_unzip(scores.mT).mT)


def _unzip(x: Tensor) -> Tensor:
    """The even rows, then the odd ones."""
    return torch.cat((x[..., 0::2, :], x[..., 1::2, :]), dim=-2)


def _advance(
    state: Tensor,
    decay: Tensor,
    readers: Tensor,
    writers: Tensor,
    inverse: Tensor,
    akv: Tensor,
    r_scores: Tensor,
    v: Tensor,
) -> tuple[Tensor, Tensor]:
    """One chunk's output, [B, CHUNK, H, N], and the state after it. Row t of `u` is the recurrence's `S a`."""
    seen = readers @ state.mT
    u = inverse @ (seen[..., :CHUNK, :] + akv)
    written = torch.cat((u, v), dim=-2)
    y = (r_scores @ written).add_(seen[..., CHUNK:, :])
    return y.transpose(1, 2), (written.mT @ writers).addcmul_(state, decay)
