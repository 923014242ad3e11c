"""Products with 8-bit weights, outside the fused step.

torchao's own multiplies int8 codes before it scales them, which overflows fp16, and keeps a 16-bit copy of every weight
for the backward pass. So ours takes its place, under any adapter or hook that surrounds it.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .matrix_rwkv7 import Matrix, quantized
from .rwkv7_kernels import use_triton
from .rwkv7_step_settings import quantized_product


def holds_codes(module: nn.Module) -> bool:
    """Whether the module's weight is quantised. An adapter shows the weight of the layer that it wraps."""
    return not torch.compiler.is_compiling() and quantized(getattr(module, "weight", None)) is not None


class QuantizedProducts(TorchFunctionMode):
    def __init__(self, backend: str) -> None:
        super().__init__()
        self.backend = backend

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear or len(args) != 3 or args[2] is not None or not (matrix := quantized(args[1])):
            return func(*args, **kwargs or {})
        x, device = args[0], args[0].device
        if torch.is_autocast_enabled(device.type):
            x = x.to(torch.get_autocast_dtype(device.type))
        with torch.cuda.device_of(x):
            return _Product.apply(x, matrix, use_triton(self.backend, device))


def _dequantize(matrix: Matrix, dtype: torch.dtype, triton: bool) -> Tensor:
    assert matrix.scale is not None
    if not triton:
        return (matrix.values.float() * matrix.scale).to(dtype)
    from .rwkv7_triton_codes import dequantize

    return dequantize(matrix, dtype)


class _Product(torch.autograd.Function):
    """A few rows read the codes directly. For many, one matrix at a time is widened for cuBLAS."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Matrix, triton: bool) -> Tensor:
        ctx.matrix, ctx.triton, rows = matrix, triton, x.flatten(0, -2)
        if not (triton and (launch := quantized_product(len(rows), matrix.values.shape, x.dtype, x.device))):
            return F.linear(x, _dequantize(matrix, x.dtype, triton))
        from .rwkv7_triton_matmul import LINEAR, project

        (y,) = project([(rows.contiguous(), matrix, LINEAR)], launch, in_parts=launch.parts > 1)
        return (y.sum(0).to(x.dtype) if launch.parts > 1 else y).view(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad @ _dequantize(ctx.matrix, grad.dtype, ctx.triton), None, None
