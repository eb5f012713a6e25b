"""Work out what a fit's result will need, before starting."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
from pytensor.graph.traversal import ancestors

from pymc_laplace.backend.program import Program
from pymc_laplace.errors import LaplaceError
from pymc_laplace.graph.model import ModelGraph
from pymc_laplace.graph.start import as_tensors

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def first_needed(graph: ModelGraph, variables: Sequence[Any]) -> int:
    """Return how many leading coordinates are effects that none of the variables depends on."""
    needed, effects = set(ancestors(variables)), graph.hierarchy.effects
    wanted = (b.at.start for b in graph.blocks if b.rv in needed or b.rv not in effects)
    return next(wanted, graph.size - 1)


def _available() -> float:
    """Return the bytes that the machine, a container and the process's own limit still allow."""
    process, limits = psutil.Process(), [psutil.virtual_memory().available]
    used = process.memory_info()
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append(limit - used.vms)
    if _CGROUP_LIMIT.exists() and (text := _CGROUP_LIMIT.read_text().strip()).isdigit():
        limits.append(int(text) - used.rss)
    return min(limits)


def _sizes(graph: ModelGraph, variables: Sequence[Any]) -> dict[str, int]:
    """Count each variable's numbers in one draw."""
    sizes = {block.rv.name: block.start.size for block in graph.blocks if block.rv in variables}
    others = [variable for variable in variables if variable.name not in sizes]
    if others:
        shapes = Program(
            graph.examples(), graph.data, graph.express([v.shape for v in as_tensors(others)])
        )
        values = shapes(*graph.examples().values())
        sizes |= {v.name: math.prod(s[:, 0].tolist()) for v, s in zip(others, values, strict=True)}
    return sizes


def require_memory(graph: ModelGraph, variables: Sequence[Any], first: int, count: int) -> None:
    """Refuse a fit whose draws, flat and by name, would not fit in memory."""
    sizes = _sizes(graph, variables)
    needed, available = 8 * count * (sum(sizes.values()) + graph.size - first), _available()
    if needed > available:
        largest = max(sizes, key=sizes.__getitem__)
        raise LaplaceError(
            f"{count:,} draws would need {needed / 1e9:,.1f} GB, and {available / 1e9:,.1f} GB is "
            f"free. '{largest}' has {sizes[largest]:,} numbers in each. Lower draws=, or leave "
            "variables out with var_names=."
        )
