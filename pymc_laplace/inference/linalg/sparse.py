"""Factors of a batch of precision matrices that are sparse but for a few terms of rank one."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import blas, lapack

from pymc_laplace.inference import settings
from pymc_laplace.inference.linalg.dense import require_small, unit_scale


def _minimum_degree(pattern: Any) -> np.ndarray:
    """Return SuperLU's fill-reducing order, with the rows that touch most others last."""
    from scipy.sparse.linalg import spilu

    degree = np.diff(pattern.indptr)
    is_dense = degree > 10 * np.sqrt(len(degree))  # the rule of Amestoy, Davis and Duff's AMD
    kept = np.flatnonzero(~is_dense)
    if len(kept) > 1:
        # SciPy gives the order only with a factor; this one drops all that it can.
        matrix = pattern[kept][:, kept] + len(degree) * sparse.eye_array(len(kept))
        options = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}
        kept = kept[np.argsort(spilu(matrix.tocsc(), 1.0, 1, **options).perm_c)]
    return np.r_[kept, np.flatnonzero(is_dense)]


class Elimination:
    """The order and pattern of L for a sparse matrix: `count` sparse columns, then dense ones."""

    def __init__(self, size: int, entries: tuple[np.ndarray, np.ndarray]) -> None:
        from pymc_laplace.inference.linalg import kernels  # Numba is slow to import

        self.size, self.kernels = size, kernels
        pattern = sparse.csr_array((np.ones(len(entries[0])), entries), (size, size))
        self.order = _minimum_degree(pattern + pattern.T)
        self.position = np.argsort(self.order)
        column, row = np.sort(self.position[np.array(entries)], axis=0)
        by_row = sparse.csr_array((np.ones(len(row)), (row, column)), (size, size))
        triangle = by_row.indptr.astype(np.int64), by_row.indices.astype(np.int64)
        lengths = np.zeros(size, np.int64)
        kernels.fill(*triangle, lengths, lengths[:0])

        # LAPACK takes over at the column where that leaves the least work.
        left = size - np.arange(size + 1)
        work = np.r_[0, np.cumsum(lengths**2.0)] / 2 + left**3.0 / (6 * settings.BLAS_SPEED)
        self.count = int(np.argmin(work + (left > 0) * (settings.LAPACK_CALL + 4 * left**2)))
        remedy = "Merge levels of the smaller crossed factor, or use pm.sample."
        require_small(size - self.count, "effects that are all coupled to each other", remedy)
        self.starts = np.r_[0, np.cumsum(lengths[: self.count])]
        self.rows = np.empty(self.starts[-1], np.int64)
        kernels.fill(*triangle, self.starts[:-1].copy(), self.rows)
        self.cost = work[self.count] + 10.0 * (len(self.rows) + len(row))
        self.stored = len(self.rows) + (size - self.count) ** 2 + size

        self.entries = row, column
        self.on_diagonal = np.flatnonzero(row == column)[np.argsort(row[row == column])]
        self.in_sparse = np.flatnonzero((row != column) & (column < self.count))
        self.in_dense = np.flatnonzero((row != column) & (column >= self.count))
        keys = np.repeat(np.arange(self.count), lengths[: self.count]) * size + self.rows
        self.places = np.searchsorted(keys, (column * size + row)[self.in_sparse])


class Factors:
    """A batch of matrices Q = S + U U', where S⁻¹ has the root diag(scale) L'⁻¹ diag(spread).

    `scale` gives S a unit diagonal, L is unit triangular, and `spread` holds the inverse square
    roots of the pivots, all in the order of elimination. `log_det` is NaN where S is not positive
    definite. Vectors have a column for each matrix, or any number for a single matrix.
    """

    def __init__(
        self, plan: Elimination, values: np.ndarray, low_rank: np.ndarray, damping: Any = 0.0
    ) -> None:
        self.plan, batch, count = plan, values.shape[1], plan.count
        (row, column), left = plan.entries, plan.size - count
        self.scale = unit_scale(values[plan.on_diagonal])
        scaled = values * self.scale[row] * self.scale[column]
        pivots = scaled[plan.on_diagonal] + damping
        self.lower, rest = np.zeros((len(plan.rows), batch)), np.zeros((left, left, batch))
        self.lower[plan.places] = scaled[plan.in_sparse]
        rest[column[plan.in_dense] - count, row[plan.in_dense] - count] = scaled[plan.in_dense]
        plan.kernels.eliminate(plan.starts, plan.rows, self.lower, pivots, rest)
        self.dense = []
        for b in range(batch if left else 0):
            matrix = np.asfortranarray(rest[..., b].T)
            np.fill_diagonal(matrix, pivots[count:, b])
            root, failed = lapack.dpotrf(matrix, lower=True, overwrite_a=True)
            diagonal = root.diagonal().copy()
            pivots[count:, b] = np.nan if failed else diagonal**2
            self.dense.append(np.divide(root, diagonal, out=root))
        self.spread = np.where(pivots > settings.SMALLEST_PIVOT, pivots, np.nan) ** -0.5

        #: For each u in U: u, the v with u'v = 1 along which u'x is corrected (conditioning by
        #: kriging; Rue and Held, 2005), and the factor by which the sd of u'x shrinks.
        self.constraints: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self.log_det = -2 * np.log(self.scale * self.spread).sum(axis=0)
        for u in low_rank.T:
            towards = self.solve(np.repeat(u[:, None], batch, axis=1))
            variance = u @ towards
            self.constraints.append((u, towards / variance, (1 + variance) ** -0.5))
            self.log_det += np.log1p(variance)

    def _substitute_dense(self, x: np.ndarray, transposed: bool) -> None:
        for b, root in enumerate(self.dense):
            at = slice(self.plan.count, None), slice(b, b + 1 if len(self.dense) > 1 else None)
            x[at] = blas.dtrsm(1.0, root, x[at], lower=1, trans_a=transposed, diag=1)

    def colour(self, z: np.ndarray) -> np.ndarray:
        """Give standard normal vectors the covariance Q⁻¹."""
        plan, x = self.plan, np.ascontiguousarray(self.spread * z)
        self._substitute_dense(x, True)
        plan.kernels.substitute(plan.starts, plan.rows, self.lower, x, True)
        x = (self.scale * x)[plan.position]
        for u, v, shrinkage in self.constraints:
            x -= v * ((1 - shrinkage) * (u @ x))
        return x

    def whiten_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Apply the transpose of `colour`."""
        for u, v, shrinkage in reversed(self.constraints):
            gradient = gradient - u[:, None] * ((1 - shrinkage) * (v * gradient).sum(axis=0))
        plan, z = self.plan, np.ascontiguousarray(self.scale * gradient[self.plan.order])
        plan.kernels.substitute(plan.starts, plan.rows, self.lower, z, False)
        self._substitute_dense(z, False)
        return self.spread * z

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        """Multiply by Q⁻¹."""
        return self.colour(self.whiten_gradient(vectors))
