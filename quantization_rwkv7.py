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

from .inspection_rwkv7 import matrix_of
from .matrix_rwkv7 import Matrix, quantized
from .rwkv7_cpu_matmul import over_rows, scaled_product
from .rwkv7_kernels import use_triton
from .rwkv7_reference import is_eager_on_cpu
from .rwkv7_reference_mixing import matmul_dtype
from .rwkv7_step_settings import quantized_product


def holds_codes(module: nn.Module) -> bool:
    """Whether the module's weight is quantised. An adapter shows the weight of the layer that it wraps."""
    return not torch.compiler.is_compiling() and quantized(getattr(module, "weight", None)) is not None


def quantized_linear(module: nn.Module, x: Tensor, backend: str) -> Tensor:
    """`module(x)`, for a module that `holds_codes`."""
    if matrix := matrix_of(module):
        return _linear(x, matrix, backend)
    with QuantizedProducts(backend):
        return module(x)


class QuantizedProducts(TorchFunctionMode):
    def __init__(self, backend: str) -> None:
        super().__init__()
        self.backend = backend

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) == 3 and args[2] is None and (matrix := quantized(args[1])):
            return _linear(args[0], matrix, self.backend)
        return func(*args, **kwargs or {})


def _linear(x: Tensor, matrix: Matrix, backend: str) -> Tensor:
    x, product = x.to(matmul_dtype(x)), _Product.apply if torch.is_grad_enabled() else _multiply
    with torch.cuda.device_of(x):
        return product(x, matrix, use_triton(backend, x.device))


def _multiply(x: Tensor, matrix: Matrix, triton: bool) -> Tensor:
    """A few rows read the codes directly. For many, one matrix at a time is widened."""
    if not triton and is_eager_on_cpu(x):
        return over_rows(x, lambda rows: scaled_product(matrix, rows, x.dtype))
    if not (triton and (launch := quantized_product(x.shape[:-1].numel(), matrix.values.shape, x.dtype, x.device))):
        return F.linear(x, _widen(matrix, x.dtype, triton))
    from .rwkv7_triton_matmul import LINEAR, project, sum_parts

    (y,) = project([(x, matrix, LINEAR)], launch, in_parts=launch.parts > 1)
    return y if launch.parts == 1 else sum_parts(y, x.dtype)


def _widen(matrix: Matrix, dtype: torch.dtype, triton: bool) -> Tensor:
    assert matrix.scale is not None
    if not triton:
        return matrix.values.float().mul_(matrix.scale).to(dtype)
    from .rwkv7_triton_codes import dequantize

    return dequantize(matrix, dtype)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Matrix, triton: bool) -> Tensor:
        ctx.matrix, ctx.triton = matrix, triton
        return _multiply(x, matrix, triton)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad @ _widen(ctx.matrix, grad.dtype, ctx.triton), None, None
