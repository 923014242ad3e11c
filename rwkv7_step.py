"""The fused decode step: the order of its launches, and the buffers that a graph of them reads and writes."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .inspection_rwkv7 import is_plain_linear
from .rwkv7_step_settings import Launch, plan
from .rwkv7_triton_matmul import FP16_SQUARE_SCALE, expand_gates, gate_products, project
from .rwkv7_triton_step import IDENTITY, SQUARED_RELU, Batch, embed
from .rwkv7_triton_step_shift import norm_shift_mix
from .rwkv7_triton_step_single import (
    Mixing,
    add_parts,
    add_projection,
    feed_forward_parts,
    mix_and_project,
)
from .rwkv7_triton_step_wkv import wkv_step
from .sampling_rwkv7 import IDLE

LINEAR = IDENTITY.value


class Step:
    """Takes `rows` sequences through the backbone for up to `width` tokens. Rows are idle until they are loaded."""

    def __init__(self, model: Any, table: Tensor, rows: int, width: int) -> None:
        self.table, self.blocks, self.ln_out = table, model.blocks, model.ln_out
        like, channels = model.ln_out.weight, table.shape[1]
        # The inputs are parts of one buffer, so that loading them is one copy. Each part starts on 16 bytes.
        sizes = 3 * len(self.blocks) + 1, rows, 1, rows * width
        starts = [0, *accumulate(size + size % 2 for size in sizes)]
        self.parts = [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
        self.inputs = torch.zeros(starts[-1], dtype=torch.long, device=like.device)
        addresses, slots, tokens, ids = (self.inputs[part] for part in self.parts)
        self.slots, self.ids = slots.fill_(IDLE), ids.view(rows, width)
        self.batch = Batch(addresses, slots, tokens.fill_(1))
        self.output = like.new_empty(rows, width, channels)

        projections = [p for block in self.blocks for p in _projections(block)]
        self.single = rows * width == 1 and all(map(is_plain_linear, projections))
        self.plan = plan(model.config, rows * width, self.single, like.dtype, like.device)

    def load(self, addresses: list[int], ids: Tensor, real: Tensor | None) -> None:
        """Points the step at a cache, and gives it `ids` from the host. Rows that are not `real` stay idle."""
        rows, width = ids.shape
        inputs = torch.zeros(len(self.inputs), dtype=torch.long, device="cpu")
        pointers, slots, tokens, padded_ids = (inputs.numpy()[part] for part in self.parts)
        live = slice(rows) if real is None else real.nonzero()[:, 0].numpy()
        pointers[:], slots[:], tokens[:] = addresses, IDLE, width
        slots[live] = range(rows) if real is None else live
        padded_ids.reshape(self.ids.shape)[live, :width] = ids.numpy()[live]
        self.inputs.copy_(inputs, non_blocking=True)

    def take_over(self, other: "Step", places: Tensor) -> None:
        """Carries on with some of another step's rows."""
        self.batch.addresses.copy_(other.batch.addresses)
        self.slots.fill_(IDLE)[: len(places)] = other.slots[places]
        self.ids[: len(places)] = other.ids[places]

    def run(self) -> None:
        """Advances the cache and fills `output`."""
        with torch.no_grad(), torch.autocast("cuda", enabled=False):
            hidden, updates = self._one_token() if self.single else self._several_tokens()
            index = 3 * len(self.blocks)
            norm_shift_mix(self.batch, index, hidden, updates, self.ln_out, (), self.plan.mix, self.output)

    def _one_token(self) -> tuple[Tensor, None]:
        """Five launches a layer."""
        batch, plan, v_first = self.batch, self.plan, None
        assert plan.rkv and plan.output and plan.key and plan.value  # noqa: PT018
        shifts, hidden = embed(batch, self.ids, self.table, self.blocks[0].ln0, plan.mix, 2 * len(self.blocks))
        for layer, block in enumerate(self.blocks):
            att, ffn, att_shift, ffn_shift = block.att, block.ffn, shifts[2 * layer], shifts[2 * layer + 1]
            mixing = Mixing(batch, 3 * layer, block.ln1, att_shift)
            products = _rkv(att, att.mixers) + _low_rank_in(att, att.mixers)
            r, k, v, *gates = mix_and_project(hidden, mixing, products, plan.rkv)
            v_first = v if v_first is None else v_first
            y = wkv_step(batch, att, (r, k, v, v_first), gates, True, plan.wkv)
            add_projection(hidden, y, att.output.weight, plan.output)
            parts = feed_forward_parts(hidden, Mixing(batch, 3 * layer + 2, block.ln2, ffn_shift), ffn, plan.key)
            add_parts(hidden, parts, plan.value)
        return hidden, None

    def _several_tokens(self) -> tuple[Tensor, Tensor | None]:
        """Eight launches a layer. A projection that has an adapter, or that cuBLAS does better, is its module's job."""
        batch, plan, v_first, updates = self.batch, self.plan, None, None
        _, hidden = embed(batch, self.ids, self.table, self.blocks[0].ln0, plan.mix)
        for layer, block in enumerate(self.blocks):
            att, ffn = block.att, block.ffn
            hidden, blends = norm_shift_mix(batch, 3 * layer, hidden, updates, block.ln1, att.mixers, plan.mix)
            r, k, v, *gates = self._time_mix_inputs(att, blends.unbind())
            v_first = v if v_first is None else v_first
            y = wkv_step(batch, att, (r, k, v, v_first), gates, False, plan.wkv)
            if launch := _fused(plan.output, att.output):
                (updates,) = project([(y, att.output.weight, LINEAR)], launch, in_parts=True)
            else:
                updates = att.output(y)[None]

            hidden, (x,) = norm_shift_mix(batch, 3 * layer + 2, hidden, updates, block.ln2, [ffn.x_k], plan.mix)
            updates = self._feed_forward(ffn, x)
        return hidden, updates

    def _time_mix_inputs(self, att: Any, blends: tuple[Tensor, ...]) -> list[Tensor]:
        """r, k and v, then the four gates."""
        plan = self.plan
        if launch := _fused(plan.rkv, att.receptance, att.key, att.value):
            r, k, v, *gates = project(_rkv(att, blends) + _low_rank_in(att, blends), launch)
        else:
            r, k, v = att.receptance(blends[0]), att.key(blends[1]), att.value(blends[2])
            if plan.low_rank_in is None:
                return [r, k, v, *att.low_rank_gates(*blends[2:])]
            gates = project(_low_rank_in(att, blends), plan.low_rank_in)
        assert plan.low_rank_out is not None
        return [r, k, v, *expand_gates(gates, att.expansions, plan.low_rank_out)]

    def _feed_forward(self, ffn: Any, x: Tensor) -> Tensor:
        key, value = _fused(self.plan.key, ffn.key, ffn.value), self.plan.value
        if key is None or value is None:
            return ffn.feed_forward(x)[None]
        scale = FP16_SQUARE_SCALE if x.dtype == torch.float16 else 1.0
        (activations,) = project([(x, ffn.key.weight, SQUARED_RELU.value)], key, 1 / scale)
        return project([(activations, ffn.value.weight, LINEAR)], value, scale, in_parts=True)[0]


def _projections(block: Any) -> list[torch.nn.Module]:
    return [block.att.receptance, block.att.key, block.att.value, block.att.output, block.ffn.key, block.ffn.value]


def _fused(launch: Launch | None, *modules: torch.nn.Module) -> Launch | None:
    return launch if all(map(is_plain_linear, modules)) else None


def _rkv(att: Any, inputs: tuple[Tensor, ...]) -> list[tuple[Tensor, Tensor, int]]:
    """`(input, weight, activation)` of each large projection. `inputs` are in the order of `att.mixers`."""
    return [
        (x, linear.weight, LINEAR) for x, linear in zip(inputs[:3], (att.receptance, att.key, att.value), strict=True)
    ]


def _low_rank_in(att: Any, inputs: tuple[Tensor, ...]) -> list[tuple[Tensor, Tensor, int]]:
    xv, xw, xa, xg = inputs[2:]
    return gate_products((xw, xa, xv, xg), att.reductions)
