"""The WKV recurrence token by token in float64, and inputs like the model's: what the operator is tested against."""

from itertools import pairwise

import torch
from torch.nn import functional as F

NAMES = ("y", "final", "dr", "dw_log", "dk", "dv", "da", "db", "dstate")


def draw(batch, length, heads=2, size=64, dtype=torch.float32, device="cpu", w_log=None, repeated=False):
    """r, w_log, k, v, a and b. `w_log` sets every decay; `repeated` makes all tokens of a row the same."""
    shape = (batch, 1 if repeated else length, heads, size)
    r, k, v, decay, rate, scale = (torch.randn(shape, device=device) for _ in range(6))
    kk = F.normalize(k * (1 + scale / 2), dim=-1)
    w_log = -0.6065 * decay.sigmoid() if w_log is None else torch.full_like(r, w_log)
    return [x.to(dtype).expand(batch, length, -1, -1).contiguous() for x in (r, w_log, k, v, -kk, kk * rate.sigmoid())]


def recurrence(r, w_log, k, v, a, b, state, cu_seqlens=None):
    if cu_seqlens is not None:
        y, finals = v * 0, []
        for (start, stop), initial in zip(pairwise(cu_seqlens.tolist()), state.split(1), strict=True):
            y[:, start:stop], final = recurrence(*(x[:, start:stop] for x in (r, w_log, k, v, a, b)), initial)
            finals.append(final)
        return y, torch.cat(finals)
    outputs = [v[:, :0]]
    for r_t, w_t, k_t, v_t, a_t, b_t in zip(*(x.unsqueeze(-1).unbind(1) for x in (r, w_log, k, v, a, b)), strict=True):
        state = state * w_t.exp().mT + (state @ a_t) @ b_t.mT + v_t @ k_t.mT
        outputs.append((state @ r_t).squeeze(-1).unsqueeze(1))
    return torch.cat(outputs, dim=1), state


def with_gradients(function, inputs, cotangents):
    """`function`'s outputs and then the gradient of each input."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*inputs)
    cotangents = [c.to(x.dtype) for c, x in zip(cotangents, outputs, strict=True)]
    return *outputs, *torch.autograd.grad(outputs, inputs, cotangents, materialize_grads=True)
