"""A time mix's eleven matrix products in as few launches as its weights allow, for prompts and decoding alike."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .inspection_rwkv7 import matrices_of
from .matrix_rwkv7 import Matrix, alike
from .rwkv7_step_settings import Launch
from .rwkv7_triton_matmul import LINEAR, Product, project
from .rwkv7_triton_step import SIGMOID, TANH

Multiply = Callable[[Sequence[Product], Launch], list[Tensor]]


def large_products(att: Any, inputs: Sequence[Tensor]) -> list[Product]:
    """Those of r, k and v, or none if any is its module's job. `inputs` are in the order of `att.mixers`."""
    matrices = matrices_of(*att.projections)
    if not (matrices and alike(matrices)):
        return []
    return [(x, matrix, LINEAR) for x, matrix in zip(inputs[:3], matrices, strict=True)]


def _gate_products(att: Any, inputs: Sequence[Tensor]) -> list[Product]:
    xv, xw, xa, xg = inputs[2:]
    gates = zip((xw, xa, xv, xg), att.reductions, (TANH.value, LINEAR, LINEAR, SIGMOID.value), strict=True)
    return [(x, Matrix(weight.t()), activation) for x, weight, activation in gates]


def input_projections(
    att: Any, inputs: Sequence[Tensor], multiply: Multiply, rkv: Launch | None, low_rank_in: Launch
) -> list[Tensor]:
    """r, k and v, then the first halves of the decay, learning-rate, value and output gates."""
    small = _gate_products(att, inputs)
    if not (rkv and (large := large_products(att, inputs))):
        gates = multiply(small, low_rank_in)
        return [*att.project_rkv(inputs), *gates]
    if alike(matrix for _, matrix, _ in large + small):
        return multiply(large + small, rkv)
    gates = multiply(small, low_rank_in)
    return multiply(large, rkv) + gates


def time_mix_projections(
    att: Any, blends: Sequence[Tensor], rkv: Launch | None, low_rank_in: Launch, low_rank_out: Launch
) -> list[Tensor]:
    """r, k and v, then the four gates, each shaped like a blend."""
    r, k, v, *gates = input_projections(att, blends, project, rkv, low_rank_in)
    expansions = [(x, Matrix(weight.t()), LINEAR) for x, weight in zip(gates, att.expansions, strict=True)]
    return [r, k, v, *project(expansions, low_rank_out)]
