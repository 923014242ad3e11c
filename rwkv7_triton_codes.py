"""Turns 8-bit weights into numbers. FP8 is decoded by its bits, since Triton has no such type before sm89."""

import torch
from torch import Tensor

from .matrix_rwkv7 import Matrix
from .rwkv7_triton_launch import INTERPRETED, OPTIONS, helper, tl, triton

PLAIN, INT8, FP8 = (tl.constexpr(code) for code in range(3))
FP8_SCALE = tl.constexpr(256.0)  # An FP8 code's bits, read as fp16, are this many times too small.

# PTX for two codes at once. Each is sign-extended into its half of `x`, where its bits become those of a float.
_PAIR = "{{ .reg .b32 x, y, m; cvt.u32.u16 x, $1; prmt.b32 x, x, 0, 0x9180; {} }}"
_INT8_TO_FP16, _INT8_TO_BF16, _FP8_TO_FP16, _FP8_TO_BF16 = (
    tl.constexpr(_PAIR.format(steps))
    for steps in (
        # (1,152 + the code) - 1,152
        "lop3.b32 x, x, 0x00FF00FF, 0x64806480, 0x6A; mov.b32 y, 0x64806480; sub.f16x2 $0, x, y;",
        # (128 + the low seven bits) - (128, or 256 for a negative code)
        "lop3.b32 y, x, 0x00800080, 0xC300C300, 0xEA; lop3.b32 x, x, 0x007F007F, 0x43004300, 0xEA;"
        "mov.b32 m, 0x3F803F80; fma.rn.bf16x2 $0, x, m, y;",
        # the sign, exponent and mantissa moved into place
        "shl.b32 x, x, 7; and.b32 $0, x, 0xBF80BF80;",
        # the same, times 2^112 for bf16's larger bias
        "shl.b32 x, x, 4; and.b32 x, x, 0x87F087F0; mov.b32 m, 0x77807780; mov.b32 y, 0x80008000;"
        "fma.rn.bf16x2 $0, x, m, y;",
    )
)


def coding(matrix: Matrix) -> int:
    return (PLAIN if matrix.scale is None else INT8 if matrix.values.dtype == torch.int8 else FP8).value


def bits(matrix: Matrix) -> Tensor:
    """The values as a kernel's argument."""
    return matrix.values if matrix.scale is None else matrix.values.view(torch.int8)


@helper
def load_scale(pointers: tl.tensor, mask: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """What takes decoded codes to weights."""
    return tl.load(pointers, mask, 0.0).to(tl.float32) * (FP8_SCALE if CODING == FP8 else 1.0)


@helper
def decode(codes: tl.tensor, dtype: tl.constexpr, CODING: tl.constexpr) -> tl.tensor:
    """Exact in every dtype."""
    if CODING == FP8:
        codes = ((codes.to(tl.int16) << 7) & ~0x4000).to(tl.int16).to(tl.float16, bitcast=True)
    return codes.to(dtype)


@helper
def decode_pairs(codes: tl.tensor, like: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """`decode` to the 16-bit dtype of `like` in half the instructions, which tensor cores would have to wait for."""
    if CODING == PLAIN or INTERPRETED:
        values = decode(codes, like.dtype, CODING)
    else:
        TO_FP16: tl.constexpr = _INT8_TO_FP16 if CODING == INT8 else _FP8_TO_FP16
        TO_BF16: tl.constexpr = _INT8_TO_BF16 if CODING == INT8 else _FP8_TO_BF16
        PTX: tl.constexpr = TO_FP16 if like.dtype == tl.float16 else TO_BF16
        values = tl.inline_asm_elementwise(PTX, "=r,h", [codes], like.dtype, is_pure=True, pack=2)
    return values


@helper
def _halves(words: tl.tensor) -> tl.tensor:
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(tl.float16, bitcast=True).to(tl.float32)


@helper
def decode_words(words: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """`decode` to FP32 for rows of four codes a word. It takes two at a time, and needs no integer conversion."""
    if CODING == INT8:  # From 1,024 on, an fp16 number's low bits count in ones.
        even, odd = (words & 0x00FF00FF) ^ 0x64806480, ((words >> 8) & 0x00FF00FF) ^ 0x64806480
        values = tl.join(_halves(even), _halves(odd)) - 1152.0
    else:
        signs = ~0x7FFF7FFF
        even, odd = ((words << 7) & 0x3F803F80) | ((words << 8) & signs), ((words >> 1) & 0x3F803F80) | (words & signs)
        values = tl.join(_halves(even), _halves(odd))
    return tl.reshape(values, (words.shape[0], 4 * words.shape[1]))


@triton.jit
def _dequantize_kernel(
    codes: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    CODING: tl.constexpr,
    BY_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    line, places = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells, mask = line.to(tl.int64) * length + places, places < length
    factors = load_scale(scale + (tl.zeros_like(places) + line if BY_ROWS else places), mask, CODING)
    tl.store(out + cells, decode(tl.load(codes + cells, mask, 0), tl.float32, CODING) * factors, mask)


def dequantize(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """The weights, laid out as the codes are."""
    out, by_rows, block = torch.empty_like(matrix.values, dtype=dtype), matrix.values.is_contiguous(), 2048
    lines, length = out.shape if by_rows else out.t().shape
    grid = lines, triton.cdiv(length, block)
    _dequantize_kernel[grid](bits(matrix), matrix.scale, out, length, coding(matrix), by_rows, block, **OPTIONS)
    return out
