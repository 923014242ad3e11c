"""What the mixing kernels share: how they cut their tensors into tiles. They are all bound by memory."""

import functools

TILE = 2048  # Elements of each tensor that a program holds at a time, unless one row is longer.


def blocks(count: int, size: int) -> int:
    return -(-count // size)


@functools.cache
def row_tile(width: int, per_thread: int = 16) -> tuple[int, int, int]:
    """The rows, columns and warps of a tile that holds whole rows."""
    columns = 1 << (width - 1).bit_length()
    rows = max(TILE // columns, 1)
    return rows, columns, min(rows * columns // (32 * per_thread), 16)
