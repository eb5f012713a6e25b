"""Threads over blocks of rows or points. NumPy releases the GIL, so they run at once."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

# Blocks are short NumPy calls, and more threads than this mostly wait for the GIL.
WORKERS = min(os.cpu_count() or 1, 4)
_in_share = ContextVar("in_share", default=False)

# glibc unmaps each freed block, and faults the next one in, unless it has seen a larger one go.
# These untouched pages let it keep the blocks' temporaries, up to its limit of 32 MB.
np.empty(32_000_000, np.uint8)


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
    count = 1 if _in_share.get() else min(WORKERS, len(items))
    if count < 2:
        return [function(items)]

    def run(number: int) -> R:
        _in_share.set(True)
        return function(items[number * len(items) // count : (number + 1) * len(items) // count])

    # NumPy's error state lives in the context too.
    contexts = [copy_context() for _ in range(count)]
    with single_threaded_blas():
        others = [_pool(os.getpid()).submit(contexts[i].run, run, i) for i in range(1, count)]
        return [contexts[0].run(run, 0), *(future.result() for future in others)]
