"""Threads over blocks of rows or points. NumPy releases the GIL, so they run at once."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

_most_workers: ContextVar[int | None] = ContextVar("most_workers", default=None)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def workers() -> int:
    """Count the threads that work may be shared between here."""
    return min(_cores(), _most_workers.get() or _cores())


@contextmanager
def limit_cores(count: int | None) -> Iterator[None]:
    """Use at most this many cores within the context; None sets no limit."""
    token = _most_workers.set(count)
    try:
        with _controller().limit(limits=count and workers(), user_api="blas"):
            yield
    finally:
        _most_workers.reset(token)


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """One pool per process: a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(_cores(), thread_name_prefix="pymc_laplace")


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


@cache
def keep_freed_memory() -> None:
    """Let glibc reuse the batches' temporaries instead of faulting each one in.

    It unmaps every freed block unless it has seen a larger one go, up to its limit of 32 MB.
    """
    np.empty(32_000_000, np.uint8)


def single_threaded_blas() -> Any:
    """Return a context in which BLAS leaves the other cores to our threads."""
    return _controller().limit(limits=1, user_api="blas")


def map_shares[T, R](function: Callable[[Sequence[T]], R], items: Sequence[T]) -> list[R]:
    """Split the items into one run per thread, and return the function's result for each run."""
    count = min(workers(), len(items))
    if count < 2:
        return [function(items)]

    def run(number: int) -> R:
        _most_workers.set(1)
        return function(items[number * len(items) // count : (number + 1) * len(items) // count])

    # NumPy's error state lives in the context too.
    contexts = [copy_context() for _ in range(count)]
    with single_threaded_blas():
        others = [_pool(os.getpid()).submit(contexts[i].run, run, i) for i in range(1, count)]
        return [contexts[0].run(run, 0), *(future.result() for future in others)]
