"""The tiles that the WKV kernels work on: how they are loaded, rounded and masked, and how the decay is factored."""

from .rwkv7_triton_chunk import CHUNK
from .rwkv7_triton_launch import INTERPRETED, tl, triton

LOG2_E = tl.constexpr(1.4426950408889634)
# The most that a chunk may decay, in powers of two, for its factors and their products to stay well inside FP32's
# range. The model's own bound gives 56. Stronger chunks are taken token by token.
MAX_DECAY = tl.constexpr(64.0)


@triton.jit
def tile(
    rows: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """Offsets and mask of `rows` rows of `SIZE` channels."""
    row, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    return row * STRIDE + channel, (row < rows) & (channel < SIZE)


@triton.jit
def load_state(states: tl.tensor, present: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    offsets, mask = tile(tl.where(present, SIZE, 0), SIZE, SIZE, BLOCK, BLOCK)
    return tl.load(states + offsets, mask, 0.0)


@triton.jit
def prefetch_tokens(tensors: tl.tuple, size: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr) -> None:
    """Starts moving a chunk of one head into L2."""
    if not INTERPRETED:
        for i in tl.static_range(len(tensors)):
            _prefetch(tensors[i], size, HEADS * SIZE, SIZE, 256 // tensors[i].dtype.element_ty.primitive_bitwidth)


@triton.jit
def _prefetch(x: tl.tensor, rows: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr, SECTOR: tl.constexpr) -> None:
    for first in tl.static_range(0, SIZE, 64):
        sector = tl.arange(0, CHUNK * 64 // SECTOR) * SECTOR
        offsets = tl.minimum(sector // 64, rows - 1) * STRIDE + tl.minimum(first + sector % 64, SIZE - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [x + offsets], tl.int32, False, 1)


# A tensor core deals each row of a product to four threads, two columns at a time, and a load deals 16 bytes to each.
# Key channels are only ever summed over, so any order of them will do. `shuffle` gives the one in which both deals
# agree, and a tile then goes from memory into a product with no exchange between threads.


@triton.jit
def pieces(rows: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """A 64 x 64 `tile` as pieces of `WIDTH` channels, listed so that each goes to the thread that will need it."""
    piece = tl.arange(0, 4096 // WIDTH)[:, None]
    row = piece // 4 % 8 + piece // 128 % 2 * 8 + piece // 32 % 4 * 16
    channel = tl.arange(0, WIDTH)[None, :] + piece // 512 * WIDTH + piece % 4 * 8 + piece // 256 % 2 * 32
    return row * STRIDE + channel, (row < rows) & (channel < SIZE)


@triton.jit
def from_pieces(x: tl.tensor) -> tl.tensor:
    return x.reshape(8 // x.shape[1], 2, 2, 4, 8, 4, x.shape[1]).permute(3, 2, 4, 1, 5, 0, 6).reshape(64, 64)


@triton.jit
def to_pieces(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return x.reshape(4, 2, 8, 2, 4, 8 // WIDTH, WIDTH).permute(5, 3, 1, 0, 2, 4, 6).reshape(4096 // WIDTH, WIDTH)


@triton.jit
def shuffle(x: tl.tensor) -> tl.tensor:
    """Reorders the columns. Doing it again restores them."""
    return x.reshape(64, 2, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(64, 64)


@triton.jit
def load_shuffled(x: tl.tensor, rows: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    offsets, mask = pieces(rows, STRIDE, SIZE, 128 // x.dtype.element_ty.primitive_bitwidth)
    return shuffle(from_pieces(tl.load(x + offsets, mask, 0.0)))


@triton.jit
def store_shuffled(x: tl.tensor, value: tl.tensor, rows: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr) -> None:
    WIDTH: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    offsets, mask = pieces(rows, STRIDE, SIZE, WIDTH)
    tl.store(x + offsets, to_pieces(shuffle(value.to(x.dtype.element_ty)), WIDTH), mask)


@triton.jit
def narrow(x: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """An FP32 tile, rounded to be an operand of a product."""
    if tl.float32 == DOT:  # tensor cores would truncate to TF32
        x = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    elif not INTERPRETED:  # left alone, the compiler converts some tiles singly, which is far slower than in pairs
        x = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [x], tl.bfloat16, True, 2)
    return x.to(DOT)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """A tile in FP32. Until then, bf16 values stay two to a register."""
    if x.dtype == tl.bfloat16 and not INTERPRETED:
        x = tl.inline_asm_elementwise(
            "shl.b32 $0, $2, 16; and.b32 $1, $2, -65536;", "=&f,=f,r", [x], tl.float32, True, 2
        )
    return x.to(tl.float32)


@triton.jit
def split(x: tl.tensor, DOT: tl.constexpr) -> tl.tuple:
    """`x` narrowed, and what that took off it: two products keep twice the digits."""
    rounded = narrow(x, DOT)
    return rounded, narrow(x - widen(rounded), DOT)


@triton.jit
def causal(scores: tl.tensor, LAG: tl.constexpr, REVERSE: tl.constexpr, DOT: tl.constexpr) -> tl.tensor:
    """The scores whose row comes at least `LAG` tokens after their column (before it, in `REVERSE`), as `DOT`."""
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    # `column - row`, split into the bits that differ between a thread's own values and those that name the thread.
    constant, thread = (column & ~6) - (row & 8), (row & ~8) - (column & 6)
    scores = tl.where(constant - LAG >= thread if REVERSE else constant + LAG <= thread, scores, 0.0)
    return scores if DOT is None else narrow(scores, DOT)


@triton.jit
def triangle(DTYPE: tl.constexpr, UPPER: tl.constexpr) -> tl.tensor:
    """Ones on and below the diagonal, or above it: a product with them is a running sum."""
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    return (row <= column if UPPER else column <= row).to(DTYPE)


@triton.jit
def factor(
    r: tl.tensor, w_log: tl.tensor, k: tl.tensor, a: tl.tensor, b: tl.tensor, g: tl.tensor, DOT: tl.constexpr
) -> tl.tuple:
    """R, K, A and B, scaled so that the product of a reader (R, A) and a writer (K, B) holds the decay between them.

    `g` is the running sum of `w_log`, in powers of two.
    """
    R = narrow(widen(r) * tl.exp2(g), DOT)
    A = narrow(widen(a) * tl.exp2(g - widen(w_log) * LOG2_E), DOT)
    K = narrow(widen(k) * tl.exp2(g * -1.0), DOT)
    B = narrow(widen(b) * tl.exp2(g * -1.0), DOT)
    return R, K, A, B
