"""All that lies between a time mix's large projections, as one step of autograd: gates, stages and the WKV operator.

Autograd would record some thirty steps for it, and a small model's speed in training is that of the host.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .rwkv7_remake import offer
from .rwkv7_triton_chunk_backward import backward as wkv_backward
from .rwkv7_triton_chunk_walk import walk
from .rwkv7_triton_mixing_heads import gated_output, operator_inputs, stage_gradients


class Tensors(NamedTuple):
    """The gates come in the order decay, learning rate, value mix, output."""

    projections: Sequence[Any]  # r, k, v, and the first layer's v
    blends: Sequence[Any]  # the gates' inputs
    reductions: Sequence[Any]
    expansions: Sequence[Any]
    input_weights: Sequence[Any]  # the first three gates' biases, k_k and k_a
    output_weights: Sequence[Any]  # the group norm's weight and bias, and r_k
    rest: Sequence[Any]

    @classmethod
    def of(cls, flat: Sequence[Any]) -> "Tensors":
        return cls(flat[:4], flat[4:8], flat[8:12], flat[12:16], flat[16:21], flat[21:24], flat[24:])


def _expand(t: Tensors, thin: Sequence[Tensor], size: int) -> tuple[list[Tensor], list[Tensor]]:
    """The gates, `[tokens, width]`, and the operator's six inputs."""
    gates = list(map(torch.mm, thin, t.expansions))
    w_log, *others = operator_inputs(size, (*t.projections[1:], *gates[:3]), t.input_weights)
    return gates, [t.projections[0].view_as(w_log), w_log, *others]


def _output_stage(y: Tensor, gates: list[Tensor], inputs: list[Tensor]) -> tuple[Tensor, ...]:
    return y, inputs[0], inputs[2], inputs[3], gates[3]


class MixHeads(torch.autograd.Function):
    """Takes `Tensors`, flat, ending with the initial state and `cu_seqlens`. Returns the output and the final state."""

    @staticmethod
    def forward(ctx: Any, size: int, eps: float, keep_state: bool, *tensors: Any) -> tuple[Tensor, Tensor | None]:
        dtype = tensors[4].dtype
        matrices = [weight if weight.dtype == dtype else weight.to(dtype) for weight in tensors[8:16]]
        t = Tensors.of((*tensors[:8], *matrices, *tensors[16:]))
        state, cu_seqlens = t.rest
        thin = [x.flatten(0, 1).mm(weight) for x, weight in zip(t.blends, t.reductions, strict=True)]
        thin[0].tanh_()
        thin[3].sigmoid_()
        gates, inputs = _expand(t, thin, size)
        y, final, u, states = walk(inputs, state, cu_seqlens, keep_state, True)
        assert y is not None

        trained = Tensors.of(ctx.needs_input_grad[3:]).reductions
        read = [x if wanted else None for x, wanted in zip(t.blends, trained, strict=True)]
        ctx.save_for_backward(*t.projections, *read, *matrices, *tensors[16:24], y, u, states, cu_seqlens, *thin)
        ctx.set_materialize_grads(False)
        ctx.size, ctx.eps, ctx.resumed = size, eps, state is not None
        remade: list = []
        ctx.remade = remade

        def remake(saved: Sequence[Tensor]) -> list[Tensor]:
            """The next projection asks just before this step's own backward pass, which needs the same tensors."""
            t = Tensors.of(saved)
            gates, inputs = _expand(t, t.rest[4:], size)
            remade[:] = t, gates, inputs
            return [gated_output(eps, _output_stage(t.rest[0], gates, inputs), t.output_weights)]

        offer(ctx, 1, remake)
        return gated_output(eps, _output_stage(y, gates, inputs), t.output_weights), final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, d_final: Tensor | None) -> tuple:
        if ctx.remade:
            t, gates, inputs = ctx.remade
            ctx.remade.clear()
        else:
            t = Tensors.of(ctx.saved_tensors)
            gates, inputs = _expand(t, t.rest[4:], ctx.size)
        y, u, states, cu_seqlens, *thin = t.rest
        wanted = Tensors.of(ctx.needs_input_grad[3:])
        grad = torch.zeros_like(t.projections[0]) if grad is None else grad.contiguous()

        (d_y, d_r, *d_bonus, d_gate), d_output_weights = stage_gradients(
            _output_stage(y, gates, inputs), t.output_weights, any(wanted.output_weights), (grad,), ctx.size, ctx.eps
        )
        d_read, *d_inputs, d_state = wkv_backward(inputs, u, states, d_y, d_final, cu_seqlens, ctx.resumed)
        del inputs, d_y
        d_stage, d_input_weights = stage_gradients(
            (*t.projections[1:], *gates[:3]),
            t.input_weights,
            any(wanted.input_weights),
            (*d_inputs, *d_bonus),
            ctx.size,
        )

        d_gates = *d_stage[3:], d_gate
        d_thin = [d_gate.mm(weight.t()) for d_gate, weight in zip(d_gates, t.expansions, strict=True)]
        d_thin[0] = torch.ops.aten.tanh_backward.default(d_thin[0], thin[0])
        d_thin[3] = torch.ops.aten.sigmoid_backward.default(d_thin[3], thin[3])
        return (
            *(None, None, None, d_r.add_(d_read).view_as(grad), *d_stage[:3]),  # type: ignore[arg-type]
            *(d_thin[i].mm(t.reductions[i].t()).view_as(grad) if wanted.blends[i] else None for i in range(4)),
            *(t.blends[i].flatten(0, 1).t().mm(d_thin[i]) if wanted.reductions[i] else None for i in range(4)),
            *(thin[i].t().mm(d_gates[i]) if wanted.expansions[i] else None for i in range(4)),
            *(*d_input_weights, *d_output_weights, d_state, None),
        )
