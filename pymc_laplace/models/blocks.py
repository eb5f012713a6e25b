"""Work through many rows in blocks, on every core."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_limits

# Starting threads and finding the BLAS libraries costs about as much as this many small blocks.
_FEWEST_THREADED_BLOCKS = 32


def row_blocks(rows: int, size: int) -> list[slice]:
    """Split rows into blocks of at most `size`, and at least one, each."""
    size = max(size, 1)
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def map_blocks[T](function: Callable[[slice], T], blocks: list[slice], threads: bool) -> list[T]:
    """Apply a function to each block, in order; `threads=False` is for use inside a Dask task."""
    if not threads or len(blocks) < _FEWEST_THREADED_BLOCKS:
        return [function(block) for block in blocks]
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, blocks))
