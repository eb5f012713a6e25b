"""Threads over blocks of rows. NumPy releases the GIL, so they share the cores and the data."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

# Blocks are short NumPy calls, and more threads than this mostly wait for the GIL.
WORKERS = min(os.cpu_count() or 1, 4)


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """One pool per process: a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(WORKERS, thread_name_prefix="pymc_laplace")


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


def single_threaded_blas() -> Any:
    """Return a context in which BLAS leaves the other cores to our threads."""
    return _controller().limit(limits=1, user_api="blas")


def map_shares[T, R](function: Callable[[Sequence[T]], R], items: Sequence[T]) -> list[R]:
    """Split the items into one run per thread, and return the function's result for each run."""
    count = min(WORKERS, len(items))
    if count < 2:
        return [function(items)]
    shares = [items[i * len(items) // count : (i + 1) * len(items) // count] for i in range(count)]
    with single_threaded_blas():
        others = [_pool(os.getpid()).submit(function, share) for share in shares[1:]]
        return [function(shares[0]), *(future.result() for future in others)]
