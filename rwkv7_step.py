"""The fused decode step: the order of its launches, and the buffers that a graph of them reads and writes."""

from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .inspection_rwkv7 import matrices_of, matrix_of
from .linear_rwkv7 import linear
from .rwkv7_products import input_projections, large_products, time_mix_projections
from .rwkv7_step_settings import plan
from .rwkv7_triton_matmul import FP16_SQUARE_SCALE, LINEAR, project
from .rwkv7_triton_step import SQUARED_RELU, Batch, embed
from .rwkv7_triton_step_shift import norm_shift_mix
from .rwkv7_triton_step_single import Mixing, add_parts, add_projection, feed_forward_parts, mix_and_project
from .rwkv7_triton_step_wkv import wkv_step
from .sampling_rwkv7 import IDLE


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

        self.single = rows * width == 1 and all(map(_is_all_matrices, self.blocks))
        key = matrix_of(self.blocks[0].ffn.key)
        coded = key is not None and key.scale is not None
        self.plan = plan(model.config, rows * width, self.single, coded, like.dtype, like.device)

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
        """Five launches a layer, or six where the low-rank gates cannot share one with quantised projections."""
        batch, plan, v_first = self.batch, self.plan, None
        assert plan.rkv and plan.low_rank_in and plan.output and plan.key and plan.value  # noqa: PT018
        shifts, hidden = embed(batch, self.ids, self.table, self.blocks[0].ln0, plan.mix, 2 * len(self.blocks))
        for layer, block in enumerate(self.blocks):
            att, ffn, att_shift, ffn_shift = block.att, block.ffn, shifts[2 * layer], shifts[2 * layer + 1]
            multiply = partial(mix_and_project, hidden, Mixing(batch, 3 * layer, block.ln1, att_shift))
            r, k, v, *gates = input_projections(att, att.mixers, multiply, plan.rkv, plan.low_rank_in)
            v_first = v if v_first is None else v_first
            y = wkv_step(batch, att, (r, k, v, v_first), gates, True, plan.wkv)
            output, key, value = matrices_of(att.output, ffn.key, ffn.value)
            add_projection(hidden, y, output, plan.output)
            mixing = Mixing(batch, 3 * layer + 2, block.ln2, ffn_shift)
            add_parts(hidden, feed_forward_parts(hidden, mixing, ffn.x_k, key, value, plan.key), plan.value)
        return hidden, None

    def _several_tokens(self) -> tuple[Tensor, Tensor | None]:
        """Eight launches a layer. A projection that has an adapter, or that cuBLAS does better, is its module's job."""
        batch, plan, v_first, updates = self.batch, self.plan, None, None
        _, hidden = embed(batch, self.ids, self.table, self.blocks[0].ln0, plan.mix)
        for layer, block in enumerate(self.blocks):
            att, ffn = block.att, block.ffn
            hidden, blends = norm_shift_mix(batch, 3 * layer, hidden, updates, block.ln1, att.mixers, plan.mix)
            if plan.low_rank_in and plan.low_rank_out:
                launches = plan.rkv, plan.low_rank_in, plan.low_rank_out
                r, k, v, *gates = time_mix_projections(att, blends.unbind(), *launches)
            else:
                r, k, v, *gates = att.project(blends.unbind())
            v_first = v if v_first is None else v_first
            y = wkv_step(batch, att, (r, k, v, v_first), gates, False, plan.wkv)
            if plan.output and (output := matrix_of(att.output)):
                (updates,) = project([(y, output, LINEAR)], plan.output, in_parts=True)
            else:
                updates = linear(att.output, y, att.config.backend)[None]

            hidden, (x,) = norm_shift_mix(batch, 3 * layer + 2, hidden, updates, block.ln2, [ffn.x_k], plan.mix)
            updates = self._feed_forward(ffn, x)
        return hidden, updates

    def _feed_forward(self, ffn: Any, x: Tensor) -> Tensor:
        plan, key, value = self.plan, matrix_of(ffn.key), matrix_of(ffn.value)
        if not (plan.key and plan.value and key and value):
            return ffn.feed_forward(x)[None]
        scale = FP16_SQUARE_SCALE if x.dtype == torch.float16 else 1.0
        active = x.new_empty(len(key.values), dtype=torch.int32) if plan.value.sparse else None
        (activations,) = project([(x, key, SQUARED_RELU.value)], plan.key, 1 / scale, active=active)
        return project([(activations, value, LINEAR)], plan.value, scale, in_parts=True, active=active)[0]


def _is_all_matrices(block: Any) -> bool:
    """Whether the kernels for one token can stand in for each of the block's projections."""
    att, others = block.att, matrices_of(block.ffn.key, block.ffn.value, block.att.output)
    return bool(others and large_products(att, att.mixers)) and others[0].values.dtype == others[1].values.dtype
