"""A projection's weight as the kernels read it: plain, or torchao's 8-bit codes with a scale for each row."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

CODES = {"Int8Tensor": torch.int8, "Float8Tensor": torch.float8_e4m3fn}
WORD = 4  # Codes are read this many at a time.


class Matrix(NamedTuple):
    values: Tensor  # [outputs, inputs], by rows or by columns
    scale: Tensor | None = None  # [outputs, 1]


def alike(matrices: Iterable[Matrix]) -> bool:
    """Whether one launch can read them: they have one dtype, and all lie by rows or all by columns."""
    values = [matrix.values for matrix in matrices]
    one_layout = all(x.is_contiguous() for x in values) or all(x.t().is_contiguous() for x in values)
    return one_layout and len({x.dtype for x in values}) == 1


def quantized(weight: Any) -> Matrix | None:
    """The parts of a row-wise, weight-only int8 or FP8 tensor of torchao's, or None for anything else."""
    kind = type(weight)
    if kind.__name__ not in CODES or not kind.__module__.startswith("torchao."):
        return None
    codes, scale = weight.qdata, weight.scale
    weight_only = weight.act_quant_kwargs is None and getattr(weight, "act_pre_scale", None) is None
    row_wise = codes.ndim == 2 and scale.shape == (len(codes), 1) and scale.is_contiguous()
    whole_words = all(size % WORD == 0 for size in codes.shape)
    readable = codes.dtype == CODES[kind.__name__] and (codes.is_contiguous() or codes.t().is_contiguous())
    return Matrix(codes, scale) if weight_only and row_wise and whole_words and readable else None
