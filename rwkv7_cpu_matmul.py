"""Matrix products on a CPU, without gradients: which of PyTorch's routines is quick for a dtype, a layout and a batch.

`x @ matrix` is often far from the best. It reads memory at a third of the rate for a row or two, and it has only a
scalar loop for 16-bit floats on a processor that cannot multiply them. Here a matrix is always `[inputs, outputs]`.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .matrix_rwkv7 import Matrix

Product = Callable[[Tensor], Tensor]

ISA = torch.backends.cpu.get_cpu_capability()
HAS_BF16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "avx_ne_convert")))
FEW_ROWS = 8  # Up to here, a routine that reads the matrix once for each row can beat BLAS.
BAG_ELEMENTS = 1 << 17  # A thread is not worth waking for less.
MAX_BAGS = 16
ONEDNN_WORK = 1 << 20  # multiplications. Below this, setting up oneDNN takes longer than BLAS does in all.
SWAPPED_ROWS = range(FEW_ROWS, 33)  # oneDNN repacks its second operand, so with these rows `x` takes that place.
PIECE_ELEMENTS = 1 << 22  # How much of a matrix is widened at a time.


def _is_x86() -> bool:
    return ISA.startswith("AVX")


def _has_onednn() -> bool:
    return _is_x86() and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def _has_blas(dtype: torch.dtype) -> bool:
    """Whether PyTorch hands products of this dtype to a library."""
    if dtype == torch.bfloat16:
        return _has_onednn() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if dtype == torch.float16:
        return _has_onednn() and torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return True


def _is_native(dtype: torch.dtype) -> bool:
    """Whether that library is quick with it. On plain AVX-512, oneDNN emulates bf16 at half the speed of FP32."""
    return _has_blas(dtype) and (dtype != torch.bfloat16 or HAS_BF16)


def prefers_contiguous(dtype: torch.dtype) -> bool:
    """Whether decoding is quicker with each input's weights side by side, which is not how `nn.Linear` has them."""
    return _is_x86() and _has_blas(dtype)


def product(matrix: Tensor, rows: int) -> Product:
    """The quickest way to `x @ matrix` for an `x` of `[rows, inputs]` in the matrix's dtype."""
    native, few = _is_native(matrix.dtype), 0 < rows <= FEW_ROWS
    if matrix.is_contiguous():
        beats_blas = _is_x86() and (rows <= 2 or matrix.numel() <= BAG_ELEMENTS or not _has_onednn())
        if few and (beats_blas or not native):
            return _bags(matrix, rows)
    elif few and not native and (rows <= 4 or not _has_onednn()):
        return lambda x: x.mm(matrix)  # In this layout, PyTorch has vector code: a dot product for each output.
    if not native:
        return lambda x: _widened(matrix, x.float()).to(x.dtype)
    if _onednn_wins(matrix, rows):
        weight = matrix.t()
        if matrix.dtype == torch.float32 and rows in SWAPPED_ROWS and weight.is_contiguous():
            return lambda x: _onednn(weight, x.contiguous()).t().contiguous()
        return lambda x: _onednn(x, weight)
    return lambda x: x.mm(matrix)


def sparse_product(matrix: Tensor, rows: int) -> Product:
    """`product` for an `x` that is mostly zeros, whose weights need not be read."""
    if rows > FEW_ROWS or not matrix.is_contiguous():
        return product(matrix, rows)
    parts = _threads(matrix, rows)
    starts = _layout(len(matrix), rows, parts)[1]

    def multiply(x: Tensor) -> Tensor:
        x = x.view(-1)
        places = x.nonzero().view(-1)
        units = places if rows == 1 else places % len(matrix)
        return _sum_bags(matrix, units, torch.searchsorted(places, starts), x.index_select(0, places), parts)

    return multiply


def scaled_product(quantized: Matrix, rows: int, dtype: torch.dtype) -> Product:
    """`product` with a projection's int8 or FP8 weight, for an `x` of `dtype`."""
    assert quantized.scale is not None
    weight, codes, scale = quantized.values, quantized.values.t(), quantized.scale.t()
    # PyTorch's int8 product has vector code for bf16 only, which takes whole, aligned vectors for granted.
    aligned = weight.is_contiguous() and len(codes) % 32 == 0 and codes.data_ptr() % 32 == 0
    if (codes.dtype, dtype) == (torch.int8, torch.bfloat16) and aligned and 0 < rows <= FEW_ROWS:
        ones = weight.new_ones(len(weight), dtype=dtype)

        def multiply(x: Tensor) -> Tensor:
            x = x.clone(memory_format=torch.contiguous_format)  # New memory is aligned.
            return (torch._weight_int8pack_mm(x, weight, ones) * scale).to(dtype)

        return multiply
    wide = dtype if dtype == torch.bfloat16 and _is_native(dtype) else torch.float32  # fp16 would overflow.
    return lambda x: (_widened(codes, x.to(wide)) * scale).to(dtype)


def over_rows(x: Tensor, choose: Callable[[int], Product]) -> Tensor:
    """Applies the product that `choose` gives for so many rows to an `x` with any leading axes."""
    rows = x.flatten(0, -2)
    return choose(len(rows))(rows).unflatten(0, x.shape[:-1])


def _onednn(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")


def _onednn_wins(matrix: Tensor, rows: int) -> bool:
    """MKL leaves AVX-512 unused on AMD's processors, and is slow for a few rows on any."""
    if not _has_onednn() or rows * matrix.numel() < ONEDNN_WORK:
        return False
    return matrix.t().is_contiguous() or (matrix.is_contiguous() and (ISA == "AVX512" or rows <= 16))


def _widened(matrix: Tensor, x: Tensor) -> Tensor:
    """`x @ matrix` in the dtype of `x`."""
    pieces = matrix.split(max(PIECE_ELEMENTS // len(matrix), 1), dim=1)
    results = [product(_widen(piece, x.dtype), len(x))(x) for piece in pieces]
    return results[0] if len(results) == 1 else torch.cat(results, dim=1)


def _widen(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    if matrix.dtype != torch.float8_e4m3fn:
        return matrix.to(dtype)
    # PyTorch converts FP8 an element at a time. Its bits, moved into place, are an fp16 that is 256 times too small.
    bits = matrix.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).to(dtype).mul_(256)


# A weighted `embedding_bag` over a matrix's rows is a vector-matrix product. It has vector code for every dtype, sums
# in FP32, and reads memory in order. Each thread takes one bag, so each row of `x` is cut into `parts`.


def _threads(matrix: Tensor, rows: int) -> int:
    return max(min(torch.get_num_threads() // rows, matrix.numel() // BAG_ELEMENTS, MAX_BAGS), 1)


@functools.lru_cache(256)
def _layout(inputs: int, rows: int, parts: int) -> tuple[Tensor, Tensor]:
    """For the elements of `x` in order: the matrix row of each, and where each bag starts."""
    units = torch.arange(inputs, device="cpu").repeat(rows)
    return units, torch.arange(rows * parts, device="cpu") * inputs // parts


def _bags(matrix: Tensor, rows: int) -> Product:
    parts = _threads(matrix, rows)
    units, starts = _layout(len(matrix), rows, parts)
    return lambda x: _sum_bags(matrix, units, starts, x.ravel(), parts)


def _sum_bags(matrix: Tensor, units: Tensor, starts: Tensor, factors: Tensor, parts: int) -> Tensor:
    sums = torch.embedding_bag(matrix, units, starts, False, 0, False, factors)[0]
    if parts == 1:
        return sums
    return sums.sum(0, True) if starts.numel() == parts else sums.view(-1, parts, sums.shape[1]).sum(1)
