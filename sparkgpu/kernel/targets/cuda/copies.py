"""The kernel that makes all the copies of a `copy_table` in one launch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from sparkgpu.kernel.targets.copy_table import AXES, HEAD, ROW

THREADS = 256
_PER_THREAD = 4


def deal_blocks(table: np.ndarray) -> int:
    """Mark each row with its first block of threads, and return how many blocks there are."""
    blocks = -(-table[:, 2] // (THREADS * _PER_THREAD))
    table[:, 0] = np.cumsum(blocks) - blocks
    return int(blocks.sum())


def make_kernel(cuda: Any) -> Callable[..., None]:
    """Return the kernel. Its last four arguments are null pointers to 1, 2, 4 and 8 bytes."""
    u32 = np.uint32

    def copy(table: Any, rows: int, bytes1: Any, bytes2: Any, bytes4: Any, bytes8: Any) -> None:
        block, low, high = cuda.blockIdx.x, 0, rows
        while high - low > 1:
            middle = (low + high) >> 1
            if table[middle * ROW] <= block:
                low = middle
            else:
                high = middle
        row = low * ROW
        unit, units = table[row + 1], table[row + 2]
        first = (block - table[row]) * (THREADS * _PER_THREAD) + cuda.threadIdx.x
        for turn in range(_PER_THREAD):
            if first + turn * THREADS < units:
                rest, source, target = u32(first + turn * THREADS), table[row + 3], table[row + 4]
                for axis in range(AXES):
                    at = row + HEAD + 3 * axis
                    length = u32(table[at])
                    ahead = u32(rest // length) if rest >= length else u32(0)
                    index = np.int64(u32(rest - ahead * length))
                    source += index * table[at + 1]
                    target += index * table[at + 2]
                    rest = ahead
                if unit == 8:
                    bytes8[target] = bytes8[source]
                elif unit == 4:
                    bytes4[target] = bytes4[source]
                elif unit == 2:
                    bytes2[target] = bytes2[source]
                else:
                    bytes1[target] = bytes1[source]

    return copy


def signature(types: Any) -> tuple[Any, ...]:
    """Return the kernel's signature, given `numba.types`."""
    units = types.uint8, types.uint16, types.uint32, types.uint64
    return types.CPointer(types.int64), types.int64, *map(types.CPointer, units)
