"""Factor a symmetric positive-definite matrix, dense or sparse."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import blas, lapack

from pymc_laplace.errors import LaplaceError

# With a unit diagonal, a pivot this small is rounding error, whatever the variables' units.
_SMALLEST_PIVOT = 1e-12
# Elimination stops when what is left is this small or this full: LAPACK is then quicker.
_DENSE_SIZE, _DENSE_SHARE = 40, 0.1
MAX_DENSE_SIZE = 10_000


def require_small(size: int, what: str, remedy: str) -> None:
    """Refuse a dense factor that would take minutes, or more memory than is likely to exist."""
    if size > MAX_DENSE_SIZE:
        raise LaplaceError(
            f"The model has {size:,} {what}, and the limit is {MAX_DENSE_SIZE:,}: their "
            f"curvature and its factors would need {6 * 8 * size**2 / 1e9:,.1f} GB. {remedy}"
        )


class NotPositiveDefiniteError(Exception):
    """The matrix has a flat or negative direction."""


@dataclass(frozen=True)
class Elimination:
    """An order of variables in levels, within each of which no two are coupled.

    A level is eliminated by one sparse product. Group effects take one level per coefficient,
    nested groups one per depth, and a chain of n takes log2(n).
    """

    order: np.ndarray
    levels: list[int]

    @classmethod
    def of(cls, matrix: Any, priority: np.ndarray) -> "Elimination":
        """Plan for a sparse matrix's pattern, taking low priorities and then low degrees first."""
        pattern = sparse.csr_array(matrix != 0)
        left, order, levels = np.arange(len(priority)), [], []
        while len(left) > _DENSE_SIZE and pattern.nnz < _DENSE_SHARE * len(left) ** 2:
            free, chosen = np.ones(len(left), bool), np.zeros(len(left), bool)
            degree = np.diff(pattern.indptr)
            for i in np.lexsort((degree, priority[left])).tolist():
                if free[i] and degree[i] < len(left) / 2:
                    chosen[i] = True
                    free[pattern.indices[pattern.indptr[i] : pattern.indptr[i + 1]]] = False
            coupling = pattern[chosen][:, ~chosen]
            pattern = (pattern[~chosen][:, ~chosen] + coupling.T @ coupling).tocsr()
            order.append(left[chosen])
            levels.append(int(chosen.sum()))
            left = left[~chosen]
        remedy = "Merge levels of the smaller crossed factor, or use pm.sample."
        require_small(len(left), "effects that are all coupled to each other", remedy)
        return cls(np.concatenate([*order, left]), levels)


class Precision:
    """A factored matrix J, whose inverse has the square root diag(scale) R diag(spread).

    `scale` gives J a unit diagonal, R is unit triangular in the order of elimination, and
    `spread` holds the inverse square roots of the pivots. Vectors are columns of 2-D arrays.

    Parameters
    ----------
    matrix
        The matrix.
    elimination
        The plan for a sparse matrix.
    damping
        Added to the diagonal after scaling.
    """

    def __init__(self, matrix: Any, elimination: Elimination | None = None, damping: float = 0):
        diagonal = matrix.diagonal()
        self.scale = unit_scale(diagonal)
        self.order: Any = elimination.order if elimination else slice(None)
        self._couplings, pivots = [], []
        if elimination:
            order = elimination.order
            scaled = sparse.csr_array((self.scale[order], order, np.arange(len(diagonal) + 1)))
            rest = scaled @ matrix @ scaled.T
            if damping:
                rest = rest + damping * sparse.eye_array(len(diagonal))
            for count in elimination.levels:
                pivots.append(_checked(rest.diagonal()[:count]))
                block = rest[:count, count:]
                self._couplings.append(sparse.diags_array(1 / pivots[-1]) @ block)
                rest = rest[count:, count:] - block.T.tocsr() @ self._couplings[-1]
            rest = rest.toarray()
        else:
            rest = matrix * self.scale * self.scale[:, None]
            rest.flat[:: len(rest) + 1] += damping
        self._transposed = [coupling.T for coupling in self._couplings]
        root, failed = (
            lapack.dpotrf(rest.T, lower=True, overwrite_a=True) if len(rest) else (rest, 0)
        )
        if failed:
            raise NotPositiveDefiniteError
        pivots.append(_checked(root.diagonal() ** 2))
        self._root = root / root.diagonal()
        self.spread = self.restore(np.concatenate(pivots) ** -0.5)
        self.log_det = -2 * float(np.log(self.scale * self.spread).sum())

    def restore(self, ordered: np.ndarray) -> np.ndarray:
        """Put rows that are in the order of elimination back in the matrix's own."""
        if isinstance(self.order, slice):
            return ordered
        restored = np.empty_like(ordered)
        restored[self.order] = ordered
        return restored

    def _solve_root(self, x: np.ndarray, transposed: bool) -> None:
        # From the right on the transpose, so that BLAS works in place on a C-ordered array.
        if x.size:
            x.T[...] = blas.dtrsm(
                1.0, self._root, x.T, side=1, lower=1, trans_a=transposed, diag=1, overwrite_b=1
            )

    def colour(self, z: np.ndarray) -> np.ndarray:
        """Give standard normal vectors the covariance J⁻¹."""
        x = (self.spread[:, None] * z)[self.order]
        stop = len(x) - len(self._root)
        self._solve_root(x[stop:], transposed=False)
        for coupling in reversed(self._couplings):
            x[stop - coupling.shape[0] : stop] -= coupling @ x[stop:]
            stop -= coupling.shape[0]
        return self.scale[:, None] * self.restore(x)

    def whiten_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Apply the transpose of `colour`."""
        z, start = (self.scale[:, None] * gradient)[self.order], 0
        for coupling in self._transposed:
            stop = start + coupling.shape[1]
            z[stop:] -= coupling @ z[start:stop]
            start = stop
        self._solve_root(z[start:], transposed=True)
        return self.spread[:, None] * self.restore(z)

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        """Multiply by J⁻¹."""
        return self.colour(self.whiten_gradient(vectors))

    @cached_property
    def stages(self) -> list[tuple[slice, slice, Any]]:
        """R as a sequence of steps x[rows] += matrix @ x[columns], in the order of elimination."""
        stop = len(self.scale) - len(self._root)
        stages = []
        if len(self._root):
            inverse, _ = lapack.dtrtri(self._root, lower=True, unitdiag=True)
            stages.append((slice(stop, None), slice(stop, None), np.triu(inverse.T, 1)))
        for coupling in reversed(self._couplings):
            stages.append((slice(stop - coupling.shape[0], stop), slice(stop, None), -coupling))
            stop -= coupling.shape[0]
        return stages

    @cached_property
    def square_root(self) -> np.ndarray:
        """The matrix of `colour`, for a dense J."""
        inverse, _ = lapack.dtrtri(self._root, lower=True, unitdiag=True)
        return self.scale[:, None] * inverse.T * self.spread


def unit_scale(diagonal: np.ndarray) -> np.ndarray:
    """Return the scaling that gives a matrix a diagonal of ones, minus ones and zeros."""
    return np.where(diagonal == 0, 1.0, np.abs(diagonal)) ** -0.5


def _checked(pivots: np.ndarray) -> np.ndarray:
    if not (pivots > _SMALLEST_PIVOT).all():
        raise NotPositiveDefiniteError
    return pivots
