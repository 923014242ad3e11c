"""Several thin matrix products in one launch, on tensor cores, each with its own activation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .matrix_rwkv7 import Matrix
from .rwkv7_step_settings import Launch
from .rwkv7_triton_codes import PLAIN, bits, coding, decode_pairs, load_scale
from .rwkv7_triton_launch import INTERPRETED, OPTIONS, tl, triton
from .rwkv7_triton_math import load_residual, prefetch
from .rwkv7_triton_step import IDENTITY, SQUARED_RELU, activate, find_group, options, pick, wait

AHEAD = tl.constexpr(512)  # input channels of weights that are fetched while the kernel before still runs
FP16_MAX = tl.constexpr(65504.0)
FP16_SQUARE_SCALE = 256.0  # fp16 holds the squared ReLU divided by this, so it has room for inputs up to 4,094.
LINEAR = IDENTITY.value
Product = tuple[Tensor, Matrix, int]  # input, weight, activation


@triton.jit
def _finish_products() -> None:
    """Hopper's products read decoded weights from registers, which Triton 3.6 would overwrite while they still run."""
    if tl.target_info.cuda_capability_geq(9) and not tl.target_info.cuda_capability_geq(10):
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)


@triton.jit(do_not_specialize=["tokens"])
def _matmul_kernel(
    xs: tl.tuple,
    weights: tl.tuple,
    row_scales: tl.tuple,
    outs: tl.tuple,
    active: tl.tensor,
    tokens: tl.tensor,
    sizes: tl.tuple,
    depths: tl.tuple,
    scale: tl.tensor,
    ACTIVATIONS: tl.constexpr,
    CODING: tl.constexpr,
    COLUMN_MAJOR: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    group, block = find_group(tl.program_id(1), sizes, BLOCK_N)
    x, weight, out = pick(xs, group), pick(weights, group), pick(outs, group)
    size, depth = pick(sizes, group), pick(depths, group)
    # The weights are the left operand, because Hopper's fastest product wants 64 rows there and as few as 8 columns.
    n = block * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    # A tensor's sizes are powers of two, so a tile of tokens may take two tensors.
    REST: tl.constexpr = BLOCK_M & (BLOCK_M - 1)  # all but the lowest bit
    ms: tl.tuple = (tl.program_id(0) * BLOCK_M + tl.arange(REST, BLOCK_M)[None, :],)
    if REST > 0:
        ms += (tl.program_id(0) * BLOCK_M + tl.arange(0, REST)[None, :],)
    steps = tl.cdiv(depth, BLOCK_K * PARTS)
    first = tl.program_id(2) * steps * BLOCK_K
    stride_n, stride_k = (1, size) if COLUMN_MAJOR else (depth, 1)
    if PDL:
        LINE: tl.constexpr = 64 if CODING == PLAIN else 128  # weights in a cache line
        if COLUMN_MAJOR:
            n_ahead = block * BLOCK_N + tl.arange(0, max(BLOCK_N // LINE, 1))[:, None] * LINE
            k_ahead = tl.arange(0, AHEAD)[None, :]
        else:
            n_ahead, k_ahead = n, tl.arange(0, AHEAD // LINE)[None, :] * LINE
        ahead = (n_ahead < size) & (k_ahead < tl.minimum(steps * BLOCK_K, depth - first)) & (tl.program_id(0) == 0)
        prefetch(weight + n_ahead * stride_n + (first + k_ahead) * stride_k, ahead)
    wait(PDL)

    ys = [tl.zeros((BLOCK_N, m.shape[1]), tl.float32) for m in ms]
    for step in range(steps):
        if CODING != PLAIN and not INTERPRETED:
            _finish_products()
        k = first + step * BLOCK_K + tl.arange(0, BLOCK_K)
        wanted = k < depth
        if active is not None and ACTIVATIONS[0] != SQUARED_RELU:
            wanted = tl.load(active + k, wanted, 0) != 0
        left = tl.load(weight + n * stride_n + k[None, :] * stride_k, (n < size) & wanted[None, :], 0)
        rights = [tl.load(x + k[:, None] + m * depth, (k < depth)[:, None] & (m < tokens), 0.0) for m in ms]
        left = decode_pairs(left, rights[0], CODING)
        sums: tl.tuple = ()
        for i in tl.static_range(len(ms)):
            sums += (tl.dot(left, rights[i], ys[i]),)
        ys = sums

    for i in tl.static_range(len(ms)):
        y, m = ys[i], ms[i]
        if CODING != PLAIN:
            y *= load_scale(pick(row_scales, group) + n, n < size, CODING)
        y = activate(y, pick(ACTIVATIONS, group)) * scale
        if ACTIVATIONS[0] == SQUARED_RELU and out.dtype.element_ty == tl.float16:
            y = tl.where(y > FP16_MAX, FP16_MAX, y)
        if active is not None and ACTIVATIONS[0] == SQUARED_RELU:
            tl.store(active + n, tl.max((y != 0).to(tl.int32), 1, keep_dims=True), n < size)
        tl.store(out + (tl.program_id(2) * tokens + m) * size + n, y, (m < tokens) & (n < size))


def project(
    products: Sequence[Product],
    launch: Launch,
    scale: float = 1.0,
    in_parts: bool = False,
    active: Tensor | None = None,
) -> list[Tensor]:
    """`activation(x @ weight.T) * scale` for each `(x, weight, activation)`, in one launch.

    The weights must be `alike`. `in_parts` returns FP32 partial sums along a new first axis.
    `active` serves one product over one tile of tokens. A squared ReLU marks in it the units that any token fires,
    and the next product reads the weights of those alone.
    """
    xs, matrices, activations = zip(*products, strict=True)
    weights = tuple(map(bits, matrices))
    leading, parts = xs[0].shape[:-1], launch.parts if in_parts else 1
    sizes, depths = zip(*(weight.shape for weight in weights), strict=True)
    shape, dtype = ((parts, *leading), torch.float32) if in_parts else (leading, xs[0].dtype)
    outs = tuple(xs[0].new_empty(*shape, size, dtype=dtype) for size in sizes)
    tokens = leading.numel()
    grid = triton.cdiv(tokens, launch.tokens), sum(triton.cdiv(size, launch.outputs) for size in sizes), parts
    _matmul_kernel[grid](
        tuple(x.contiguous() for x in xs),
        weights,
        tuple(matrix.scale for matrix in matrices),
        outs,
        active,
        tokens,
        sizes,
        depths,
        scale,
        ACTIVATIONS=activations,
        CODING=coding(matrices[0]),
        COLUMN_MAJOR=not all(weight.is_contiguous() for weight in weights),
        BLOCK_M=launch.tokens,
        BLOCK_N=launch.outputs,
        BLOCK_K=launch.inputs,
        PARTS=parts,
        num_stages=2 * launch.stages - 1 if launch.sparse else launch.stages,  # Half of them load `active`.
        **options(launch),
    )
    return list(outs)


@triton.jit
def _sum_parts_kernel(
    parts: tl.tensor, out: tl.tensor, size: tl.tensor, PARTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + cells, load_residual(parts, parts + size, cells, cells < size, size, PARTS - 1), cells < size)


def sum_parts(parts: Tensor, dtype: torch.dtype) -> Tensor:
    """`parts.sum(0).to(dtype)`, which is slow over so short an axis."""
    out, block = torch.empty_like(parts[0], dtype=dtype), 1024
    _sum_parts_kernel[(triton.cdiv(out.numel(), block),)](parts, out, out.numel(), len(parts), block, **OPTIONS)
    return out
