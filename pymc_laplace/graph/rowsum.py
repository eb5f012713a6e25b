"""Sums of a row function over all rows: by threads in memory, by Dask over partitions."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from scipy import linalg, sparse

from pymc_laplace.backend.slots import CALL_COST
from pymc_laplace.graph.rowfunction import RowFunction, Wanted
from pymc_laplace.graph.rows import is_lazy
from pymc_laplace.inference.settings import SLOW_CALL, WORTH_THREADS
from pymc_laplace.parallel import map_shares, workers

# A block of a dense design is read twice, for the predictor and the gradient: keep it in cache.
_DESIGN_ELEMENTS = 400_000
# Every sparse product makes an output as long as the head, or its square, so blocks are longer.
_ROWS_PER_GROUP, _ROWS_PER_SPARSE_COLUMN, _SPARSE_ROWS = 3, 32, 8192
# The most elements in one predictor of a sparse block; longer batches are split.
_PREDICTOR_ELEMENTS = 2_000_000
# A shorter batch makes such short inner loops that its points are quicker one by one.
_SHORT_BATCH = 5
# Condensed rows are dense, which past this many columns loses more than it gains.
_MOST_CONDENSED = 120
# Reading rows from disk takes about this many times the arithmetic of one point.
_READ_COST = 10


def _add(parts: Iterable[dict]) -> dict:
    total: dict = {}
    for part in parts:
        total |= {key: total[key] + value if key in total else value for key, value in part.items()}
    return total


def _join(parts: Sequence[dict]) -> dict:
    return {key: np.concatenate([part[key] for part in parts], axis=-1) for key in parts[0]}


def _take(rows: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
    return [array[rows] for array in arrays]


class RowSum:
    """A row function with its data, times a weight."""

    def __init__(self, function: RowFunction, arrays: Sequence[Any]) -> None:
        self.function, self.rows, self.weight = function, arrays[0].shape[0], 1.0
        self.arrays = [sparse.csr_array(a) if sparse.issparse(a) else a for a in arrays]
        self.lazy = any(map(is_lazy, arrays))
        designs = [(self.arrays[p.design], p) for p in function.pieces if p.design is not None]
        dense = [p for a, p in designs if a.ndim == 2 and not sparse.issparse(a)]
        self._dense_columns = sum(p.length for p in dense)
        self._sparse_rows = sum(
            p.length * (_ROWS_PER_GROUP if a.ndim == 1 else _ROWS_PER_SPARSE_COLUMN)
            for a, p in designs
            if a.ndim == 1 or sparse.issparse(a)
        )
        # In elementwise operations per point; a matrix product does several in the time of one.
        entries = sum(p.width * (a.nnz if sparse.issparse(a) else a.size / 4) for a, p in designs)
        program = function.program("density")
        self.cost = (self.rows * program.cost + entries) / 2
        self.overhead = 2 * program.overhead + 20 * CALL_COST * len(function.pieces)
        if self.lazy:
            self.overhead += SLOW_CALL + _READ_COST * self.cost

    def __call__(self, wanted: Wanted, heads: Sequence[np.ndarray]) -> dict:
        """Sum the row function's results over all rows."""
        self.function.program(wanted)  # traced once, before any thread or worker needs it
        sums = self._over_partitions(wanted, heads) if self.lazy else self._local(wanted, heads)
        return sums if self.weight == 1 else {key: self.weight * sums[key] for key in sums}

    def select(self, start: int, stop: int) -> "RowSum":
        """Return the sum over a run of rows, in memory."""
        if not self.lazy:
            return RowSum(self.function, [array[start:stop] for array in self.arrays])
        return self._load(np.arange(start, min(stop, self.rows)))

    def sample(self, count: int, rng: np.random.Generator) -> "RowSum":
        """Return the sum over random rows, in memory, scaled up to stand in for the whole."""
        rows = np.sort(rng.choice(self.rows, count, replace=False))
        part = self._load(rows) if self.lazy else RowSum(self.function, _take(rows, *self.arrays))
        part.weight = self.rows / count
        return part

    def condensed(self) -> "RowSum":
        """Return the same sum over as few rows as there are columns, if that is many fewer.

        For a row function that is quadratic in its predictors and data, such as a normal's. Its sum
        depends on their means and covariances alone, which the corners of a simplex can match.
        """
        arrays = self.function.prepare(self.arrays) if not self.lazy else []
        widths = [math.prod(array.shape[1:]) for array in arrays]
        size = sum(widths)
        if not 0 < size <= min(_MOST_CONDENSED, self.rows // 4):
            return self

        def table(rows: slice) -> np.ndarray:
            parts = (a[rows].toarray() if sparse.issparse(a) else a[rows] for a in arrays)
            return np.hstack([part.reshape(len(part), -1) for part in parts], dtype=float)

        runs = [slice(i, i + _SPARSE_ROWS) for i in range(0, self.rows, _SPARSE_ROWS)]
        mean, root = sum(table(run).sum(axis=0) for run in runs) / self.rows, np.zeros((0, size))
        for run in runs:
            root = np.linalg.qr(np.vstack([root, table(run) - mean]), mode="r")
        corners = mean + np.sqrt((size + 1) / self.rows) * linalg.helmert(size + 1).T @ root
        parts = zip(np.split(corners, np.cumsum(widths)[:-1], axis=1), arrays, strict=True)
        total = RowSum(self.function, [part.reshape(-1, *a.shape[1:]).copy() for part, a in parts])
        total.weight = self.rows / (size + 1)
        return total

    def weights(self, heads: Sequence[np.ndarray], columns: list[int]) -> list[np.ndarray]:
        """Return each row's entries of W between some columns, pair after pair."""
        found = self.function.weights(heads, self._prepared, columns) if columns else []
        return found if self.weight == 1 else [self.weight * entry for entry in found]

    @cached_property
    def _prepared(self) -> list[Any]:
        return self.function.prepare(self.arrays)

    def pointwise(self, heads: Sequence[np.ndarray]) -> np.ndarray:
        """Return each row's term, with rows first and the batch last."""
        values = self.function("pointwise", heads, self.function.prepare(self.arrays))["value"]
        return np.moveaxis(values[0], -2, 0)

    def _blocks(self, length: int) -> list[list[Any]]:
        count = -(-self.rows // length)
        count += -count % workers() if count > 1 else 0
        edges = np.unique(np.linspace(0, self.rows, count + 1).astype(int)).tolist()
        return [[a[i:j] for a in self.arrays] for i, j in pairwise(edges)]

    @cached_property
    def _sparse_blocks(self) -> list[list[Any]]:
        length = max(_SPARSE_ROWS, min(self._sparse_rows, -(-self.rows // workers())))
        return [self.function.prepare(block) for block in self._blocks(length)]

    def _local(self, wanted: Wanted, heads: Sequence[np.ndarray], threads: bool = True) -> dict:
        batch = heads[0].shape[-1]
        one_by_one = 1 < batch < _SHORT_BATCH and self.rows > 4000
        if self._sparse_rows:
            blocks = self._sparse_blocks
            most = max(16, _PREDICTOR_ELEMENTS // (blocks[0][0].shape[0] * self.function.width))
            if batch > most:
                splits = zip(
                    *(np.array_split(h, -(-batch // most), -1) for h in heads), strict=True
                )
                return _join([self._local(wanted, split, threads) for split in splits])
        else:
            # Gram matrices need long blocks to reach BLAS's full speed.
            in_cache = max(1000, _DESIGN_ELEMENTS // max(1, self._dense_columns))
            step = self.function.rows_per_step(wanted, 1 if one_by_one else batch)
            blocks = self._blocks(
                in_cache if wanted in ("curvature", "coupling") else min(step, in_cache)
            )

        def by_point(block: list[Any]) -> dict:
            points = ([head[..., [i]] for head in heads] for i in range(batch))
            return _join([self.function(wanted, point, block) for point in points])

        def total(share: Sequence[list[Any]]) -> dict:
            at_once = partial(self.function, wanted, heads)
            with np.errstate(all="ignore"):  # a Dask worker has its own state
                return _add(map(by_point if one_by_one else at_once, share))

        worth_threads = threads and self.cost * batch > 3 * WORTH_THREADS * self.overhead
        return _add(map_shares(total, blocks)) if worth_threads else total(blocks)

    @cached_property
    def _partitions(self) -> list[tuple[range, tuple]]:
        """The rows of each partition that has any, and its delayed arrays."""
        import dask.array as da

        lengths = next(array for array in self.arrays if is_lazy(array)).chunks[0]
        arrays = [da.asarray(a).rechunk((lengths, *a.shape[1:])) for a in self.arrays]
        # Unoptimised, so that arrays from one file share the task that reads it.
        delayed = zip(*(a.to_delayed(optimize_graph=False).ravel() for a in arrays), strict=True)
        spans = [range(*ends) for ends in pairwise(accumulate(lengths, initial=0))]
        return [(span, blocks) for span, blocks in zip(spans, delayed, strict=True) if span]

    def _load(self, rows: np.ndarray) -> "RowSum":
        import dask

        parts = []
        for span, blocks in self._partitions:
            if (own := rows[slice(*np.searchsorted(rows, [span.start, span.stop]))]).size:
                parts.append(dask.delayed(_take)(own - span.start, *blocks))
        return RowSum(
            self.function, [np.concatenate(a) for a in zip(*dask.compute(*parts), strict=True)]
        )

    def _over_partitions(self, wanted: Wanted, heads: Sequence[np.ndarray]) -> dict:
        import dask

        request = dask.delayed(_Request(self.function, wanted, heads), traverse=False)
        parts = [dask.delayed(_Request.total)(request, *blocks) for _, blocks in self._partitions]
        while len(parts) > 1:
            parts = [dask.delayed(_add)(parts[i : i + 8]) for i in range(0, len(parts), 8)]
        return parts[0].compute()


class _Request:
    """What every partition is asked in one pass."""

    def __init__(self, function: RowFunction, wanted: Wanted, heads: Sequence[np.ndarray]) -> None:
        self.function, self.wanted, self.heads = function, wanted, heads

    def total(self, *arrays: Any) -> dict:
        partition = RowSum(self.function, arrays)
        return partition._local(self.wanted, self.heads, threads=False)
