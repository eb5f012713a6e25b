"""Work through many rows in blocks, on every core."""

from collections.abc import Callable

from pymc_laplace.parallel import map_shares


def row_blocks(rows: int, size: int) -> list[slice]:
    """Split rows into blocks of at most `size`, and at least one, each."""
    size = max(size, 1)
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def map_blocks[T](function: Callable[[slice], T], blocks: list[slice], threads: bool) -> list[T]:
    """Apply a function to each block, in order; `threads=False` is for use inside a Dask task."""
    if not threads:
        return [function(block) for block in blocks]
    shares = map_shares(lambda share: [function(block) for block in share], blocks)
    return [result for share in shares for result in share]
