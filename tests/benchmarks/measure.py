"""Clocks, peak memory (from Linux's /proc) and fresh processes."""

import logging
import multiprocessing
import os
import re
import signal
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

MOST_REPEATS = 7


def timed(call):
    with warnings.catch_warnings(action="ignore"):
        start = time.perf_counter()
        result = call()
        return time.perf_counter() - start, result


class Unfinished(BaseException):
    """Time ran out. Not an Exception, which the code being timed might catch."""


@contextmanager
def deadline(seconds):
    """Raise Unfinished in the main thread, at its first line of Python after the time is up."""

    def stop(*_):
        raise Unfinished(f"unfinished after {seconds:.3g} s")

    before = signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def median_time(call, budget):
    times = []
    while not times or (sum(times) < budget and len(times) < MOST_REPEATS):
        seconds, result = timed(call)
        times.append(seconds)
    return statistics.median(times), result


def resident_bytes(field="VmHWM"):
    """Return this process's peak resident memory, or with "VmRSS" the present one."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak: int  # of the whole process, libraries and data included
    extra: int  # above what the process held before the call


def cost(call, summarise, budget):
    """Return a call's cost and a summary of its result. Memory is that of the first run."""
    # Resets the peak, which making the data has raised.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    seconds, result = timed(call)
    peak, summary = resident_bytes(), summarise(result)
    del result
    if seconds < budget:
        seconds, _ = median_time(call, budget)
    return Cost(seconds, peak, peak - before), summary


def in_fresh_process(function, *arguments, environment=()):
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(_quietly, function, *arguments).result()


def with_empty_caches(function, *arguments):
    with tempfile.TemporaryDirectory() as cache:
        empty = {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache}
        return in_fresh_process(function, *arguments, environment=empty)


def _quietly(function, *arguments):
    logging.disable(logging.WARNING)
    return function(*arguments)
