"""Sparse LDL' loops (Davis, 2006) over a batch of matrices with one pattern, compiled by Numba.

Libraries factor one matrix a call, and a marginal needs thousands of small ones. L is stored by
columns, without its unit diagonal, and the batch is the last axis of every array.
"""

import numba
import numpy as np

_compiled = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})


@_compiled
def fill(starts: np.ndarray, columns: np.ndarray, ends: np.ndarray, rows: np.ndarray) -> None:
    """Walk the elimination tree of a lower triangle, given by rows, to find the pattern of L.

    Each entry of one of L's first `len(ends)` columns advances that column's place in `ends`,
    and is recorded in `rows` unless that is empty.
    """
    size = len(starts) - 1
    parent, seen = np.full(size, -1), np.full(size, -1)
    for row in range(size):
        for column in columns[starts[row] : starts[row + 1]]:
            while column < min(row, len(ends)) and seen[column] != row:
                seen[column] = row
                if len(rows):
                    rows[ends[column]] = row
                ends[column] += 1
                if parent[column] < 0:
                    parent[column] = row
                column = parent[column]


@_compiled
def eliminate(
    starts: np.ndarray, rows: np.ndarray, lower: np.ndarray, pivots: np.ndarray, rest: np.ndarray
) -> None:
    """Factor the sparse columns in place, and leave their Schur complement in `rest`."""
    count, batch = len(starts) - 1, pivots.shape[1]
    ratio = np.empty(batch)
    for column in range(count):
        stop = starts[column + 1]
        for first in range(starts[column], stop):
            row = rows[first]
            for b in range(batch):
                ratio[b] = lower[first, b] / pivots[column, b]
                pivots[row, b] -= ratio[b] * lower[first, b]
            at = starts[min(row, count)]
            for second in range(first + 1, stop):
                if row >= count:
                    for b in range(batch):
                        rest[row - count, rows[second] - count, b] -= ratio[b] * lower[second, b]
                    continue
                while rows[at] != rows[second]:
                    at += 1
                for b in range(batch):
                    lower[at, b] -= ratio[b] * lower[second, b]
            for b in range(batch):
                lower[first, b] = ratio[b]


@_compiled
def substitute(
    starts: np.ndarray, rows: np.ndarray, lower: np.ndarray, x: np.ndarray, transposed: bool
) -> None:
    """Multiply by the inverse of L or of L', in place. `lower` has a batch of one, or of x's."""
    count = len(starts) - 1
    for step in range(count):
        column = count - 1 - step if transposed else step
        for at in range(starts[column], starts[column + 1]):
            target, source = (column, rows[at]) if transposed else (rows[at], column)
            if lower.shape[1] == 1:
                entry = lower[at, 0]
                for b in range(x.shape[1]):
                    x[target, b] -= entry * x[source, b]
            else:
                for b in range(x.shape[1]):
                    x[target, b] -= lower[at, b] * x[source, b]


@_compiled
def substitute_mixed(
    starts: np.ndarray, rows: np.ndarray, patterns: np.ndarray, weights: np.ndarray, x: np.ndarray
) -> None:
    """Multiply by the inverse of L', whose entries are `patterns @ weights`, in place."""
    total = np.empty(x.shape[1])
    for column in range(len(starts) - 2, -1, -1):
        for k in range(len(weights)):
            total[:] = 0
            for at in range(starts[column], starts[column + 1]):
                entry, row = patterns[at, k], rows[at]
                for b in range(len(total)):
                    total[b] += entry * x[row, b]
            for b in range(len(total)):
                x[column, b] -= weights[k, b] * total[b]


@_compiled
def pull_mixed(
    starts: np.ndarray,
    rows: np.ndarray,
    patterns: np.ndarray,
    weights: np.ndarray,
    x: np.ndarray,
    slope: np.ndarray,
) -> np.ndarray:
    """Carry a gradient in `substitute_mixed`'s result x back, in place; return that of weights."""
    by_weight, total, own = np.zeros_like(weights), np.empty(x.shape[1]), np.empty(x.shape[1])
    for column in range(len(starts) - 1):
        for k in range(len(weights)):
            for b in range(len(total)):
                total[b], own[b] = 0, weights[k, b] * slope[column, b]
            for at in range(starts[column], starts[column + 1]):
                entry, row = patterns[at, k], rows[at]
                for b in range(len(total)):
                    total[b] += entry * x[row, b]
                    slope[row, b] -= entry * own[b]
            for b in range(len(total)):
                by_weight[k, b] -= total[b] * slope[column, b]
    return by_weight
