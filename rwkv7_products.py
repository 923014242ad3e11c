"""A time mix's eleven matrix products in as few launches as its weights allow, for prompts and decoding alike."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from .inspection_rwkv7 import matrix_of
from .matrix_rwkv7 import Matrix, alike
from .rwkv7_step_settings import Plan
from .rwkv7_triton_matmul import LINEAR, Product, project
from .rwkv7_triton_step import SIGMOID, TANH


def large_products(att: Any, inputs: Sequence[Tensor]) -> list[Product]:
    """Those of r, k and v, or none if any is its module's job. `inputs` are in the order of `att.mixers`."""
    matrices = [matrix for module in att.projections if (matrix := matrix_of(module))]
    if len(matrices) < 3 or not alike(matrices):
        return []
    return [(x, matrix, LINEAR) for x, matrix in zip(inputs[:3], matrices, strict=True)]


def gate_products(att: Any, inputs: Sequence[Tensor]) -> list[Product]:
    """The first halves of the decay, learning-rate, value and output gates."""
    xv, xw, xa, xg = inputs[2:]
    gates = zip((xw, xa, xv, xg), att.reductions, (TANH.value, LINEAR, LINEAR, SIGMOID.value), strict=True)
    return [(x, Matrix(weight.t()), activation) for x, weight, activation in gates]


def time_mix_projections(
    att: Any, blends: Sequence[Tensor], plan: Plan, linear: Callable[[nn.Module, Tensor], Tensor]
) -> list[Tensor]:
    """r, k and v, then the four gates, each shaped like a blend."""
    assert plan.low_rank_in and plan.low_rank_out  # noqa: PT018
    rows = [x.flatten(0, -2) for x in blends]
    large, small = large_products(att, rows) if plan.rkv else [], gate_products(att, rows)
    if plan.rkv and large and alike(matrix for _, matrix, _ in large + small):
        r, k, v, *gates = project(large + small, plan.rkv)
    else:
        gates = project(small, plan.low_rank_in)
        r, k, v = project(large, plan.rkv) if plan.rkv and large else map(linear, att.projections, blends)
    expansions = [(x, Matrix(weight.t()), LINEAR) for x, weight in zip(gates, att.expansions, strict=True)]
    return [x.view(blends[0].shape) for x in (r, k, v, *project(expansions, plan.low_rank_out))]
