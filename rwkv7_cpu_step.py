"""One token for each row on a CPU, where a call into PyTorch costs more than the arithmetic that it asks for.

This is the reference arithmetic without what surrounds it in the modules: checks, look-ups, casts and new states.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .cache_rwkv7 import LayerState
from .inspection_rwkv7 import matrix_of
from .rwkv7_cpu_matmul import Product, product, scaled_product, sparse_product
from .rwkv7_reference import step as wkv_step
from .rwkv7_reference_mixing import head_inputs, head_output, squared_relu


class Vectors:
    """A model's small parameters, stacked and in FP32. They are read again for each step, so they cannot go stale."""

    def __init__(self, model: Any) -> None:
        width = model.config.hidden_size
        count = sum(p.numel() == width for p in model.parameters())
        self.sources: list[Tensor] = []
        self.table = torch.empty(count, width, dtype=torch.float32, device="cpu")

    def add(self, *parameters: Tensor) -> Tensor:
        """Where `parameters` will be found, a row each."""
        self.sources += [p.detach().view(1, -1) for p in parameters]
        return self.table[len(self.sources) - len(parameters) : len(self.sources)]

    def read(self) -> None:
        self.table[: len(self.sources)] = torch.cat(self.sources)


class Norm:
    def __init__(self, norm: nn.LayerNorm, vectors: Vectors) -> None:
        bias = None if norm.bias is None else vectors.add(norm.bias)[0]
        self.arguments = norm.normalized_shape, vectors.add(norm.weight)[0], bias, norm.eps

    def __call__(self, x: Tensor) -> Tensor:
        return torch.layer_norm(x, *self.arguments)


class Layer:
    """One block's weights, each matrix bound to its product for `rows` rows."""

    def __init__(self, block: Any, rows: int, vectors: Vectors) -> None:
        att, ffn = block.att, block.ffn
        heads, size = att.r_k.shape
        self.dtype, self.rows, self.heads = att.r_k.dtype, rows, (rows, heads, 1, size)

        self.ln1, self.ln2, self.eps = Norm(block.ln1, vectors), Norm(block.ln2, vectors), att.ln_x.eps
        self.mixers, self.x_k = vectors.add(*att.mixers)[:, None], vectors.add(ffn.x_k)
        self.biases = vectors.add(att.w0, att.a0, att.v0).view(3, 1, heads, 1, size)
        by_head = vectors.add(att.k_k, att.k_a, att.r_k, att.ln_x.weight, att.ln_x.bias).view(5, heads, 1, size)
        self.k_k, self.k_a, self.r_k, self.gain, self.bias = by_head

        self.receptance, self.key, self.value, self.output, self.ffn_key = (
            self._bind(linear, product) for linear in (*att.projections, att.output, ffn.key)
        )
        self.ffn_value = self._bind(ffn.value, sparse_product)
        self.w1, self.a1, self.v1, self.g1 = (product(weight.detach(), rows) for weight in att.reductions)
        self.w2, self.a2, self.v2, self.g2 = (product(weight.detach(), rows) for weight in att.expansions)

    def _bind(self, linear: nn.Module, plain: Callable[[Tensor, int], Product]) -> Product:
        matrix = matrix_of(linear)
        assert matrix is not None
        if matrix.scale is None:
            return plain(matrix.values.detach().t(), self.rows)
        return scaled_product(matrix, self.rows, self.dtype)

    def time_mix(self, hidden: Tensor, v_first: Tensor | None, state: LayerState) -> Tensor:
        """Adds to `hidden`, and returns the first layer's values."""
        xr, xk, xv, xw, xa, xg = self._blend(self.ln1(hidden), state.att_shift, self.mixers).unbind()
        projections = self.receptance(xr), self.key(xk), self.value(xv), self.g2(self.g1(xg).sigmoid_())
        gates = self.w2(self.w1(xw).tanh_()), self.a2(self.a1(xa)), self.v2(self.v1(xv))
        both = torch.cat(projections + gates).float().view(7, *self.heads)
        both[4:].add_(self.biases).sigmoid_()
        r, k, v, gate, *rates = both.unbind()

        v_first = v if v_first is None else v_first
        w_log, k, v, a, b = head_inputs(k, v, v_first, rates, self.k_k, self.k_a)
        y, _ = wkv_step((r, w_log, k, v, a, b), state.wkv, in_place=True)
        y = self.bias.addcmul(torch.layer_norm(y, self.heads[3:], None, None, self.eps), self.gain)
        hidden += self.output(head_output(y, r, k, v, gate, self.r_k).view(self.rows, -1).type(self.dtype))
        return v_first

    def channel_mix(self, hidden: Tensor, state: LayerState) -> None:
        """Adds to `hidden`."""
        activations, scale = squared_relu(self.ffn_key(self._blend(self.ln2(hidden), state.ffn_shift, self.x_k)))
        update = self.ffn_value(activations)
        hidden += update if scale is None else update * scale

    def _blend(self, x: Tensor, shift: Tensor, mixers: Tensor) -> Tensor:
        blends = x.lerp(shift, mixers)
        shift.copy_(x)
        return blends.type(self.dtype)


class CpuStep:
    """Takes `rows` sequences through the backbone."""

    def __init__(self, model: Any, rows: int) -> None:
        self.table, self.vectors = model.emb.weight.detach(), Vectors(model)
        self.ln0, self.ln_out = Norm(model.blocks[0].ln0, self.vectors), Norm(model.ln_out, self.vectors)
        self.layers = [Layer(block, rows, self.vectors) for block in model.blocks]

    @torch.inference_mode()
    def run(self, ids: Tensor, states: Sequence[LayerState], output: Tensor) -> None:
        """Advances `states` over an id for each row, and fills `output`."""
        self.vectors.read()
        hidden, v_first = self.ln0(self.table.index_select(0, ids).float()), None
        for layer, state in zip(self.layers, states, strict=True):
            v_first = layer.time_mix(hidden, v_first, state)
            layer.channel_mix(hidden, state)
        output.copy_(self.ln_out(hidden))
