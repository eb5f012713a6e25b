"""Each column's mean, spread and finiteness, from one pass over the rows."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from pymc_laplace.data.blocks import map_blocks, row_blocks
from pymc_laplace.data.columns import require_finite
from pymc_laplace.data.containers import Matrix

# Two megabytes of floats stay in cache between the few operations on a block.
_BLOCK_SIZE = 2**18
# Enough rows to show that a continuous column has more than two values.
_GLANCE = 16


@dataclass(frozen=True)
class Moments:
    """Weighted summaries of the columns of some rows.

    `low` and `high` may be infinite for a column with more than two values.
    """

    weight: float
    mean: np.ndarray
    squares: np.ndarray  # about the mean
    low: np.ndarray
    high: np.ndarray

    @property
    def ones(self) -> np.ndarray:
        """Flag the columns that hold nothing but ones."""
        return (self.low == 1) & (self.high == 1)

    @property
    def spread(self) -> np.ndarray:
        """The standard deviation, or half the range of a column with at most two values.

        The two agree for a balanced indicator, but a rare one has a tiny standard deviation, which
        would all but remove the prior from the coefficient that needs it most.
        """
        variance = self.squares / self.weight
        # Only two-valued columns reach this bound on the variance (Bhatia and Davis).
        with np.errstate(invalid="ignore"):
            bound = (self.mean - self.low) * (self.high - self.mean)
            two_valued = (self.low == self.high) | (variance >= bound * (1 - 1e-6))
        return np.where(two_valued, (self.high - self.low) / 2, np.sqrt(variance))

    def select(self, columns: np.ndarray) -> "Moments":
        """Keep some columns."""
        parts = (self.mean, self.squares, self.low, self.high)
        return Moments(self.weight, *(part[columns] for part in parts))


def measure(
    X: Matrix, weights: np.ndarray | None, names: list[str], index: pd.Index, threads: bool
) -> list[Moments]:
    """Return the moments of X as a list for `combine`: empty if no row has any weight."""
    is_sparse = sparse.issparse(X)
    width = X.nnz // max(X.shape[0], 1) if is_sparse else X.shape[1]  # type: ignore[union-attr]

    def summarise(rows: slice) -> list[Moments]:
        block = X[rows]
        weight = np.ones(block.shape[0]) if weights is None else weights[rows]
        if weights is not None and not weight.all():
            require_finite_matrix(block, names, index[rows])
            block, weight = block[weight > 0], weight[weight > 0]
            if not len(weight):
                return []
        with np.errstate(invalid="ignore", over="ignore"):
            moments = (
                _sparse(block, weight) if is_sparse else _dense(block, weight, weights is None)
            )
        if not (finite := np.isfinite(moments.squares)).all():
            require_finite_matrix(X, names, index)
            raise ValueError(
                f"Column {names[finite.argmin()]!r} is too large to square. Rescale it."
            )
        return [moments]

    # Each block's summary is as long as a row, so wide blocks still take many rows.
    blocks = row_blocks(X.shape[0], max(_BLOCK_SIZE // max(width, 1), 4 * _GLANCE))
    parts = [part for parts in map_blocks(summarise, blocks, threads) for part in parts]
    return [combine(parts)] if parts else []


def combine(parts: list[Moments]) -> Moments:
    """Merge the moments of disjoint sets of rows."""
    if not parts:
        raise ValueError("Every row has zero weight or zero trials, so there is nothing to fit.")
    if len(parts) == 1:
        return parts[0]
    weights = np.array([part.weight for part in parts])
    means = np.array([part.mean for part in parts])
    mean = weights @ means / weights.sum()
    squares = np.sum([part.squares for part in parts], axis=0) + weights @ (means - mean) ** 2
    low = np.min([part.low for part in parts], axis=0)
    high = np.max([part.high for part in parts], axis=0)
    return Moments(weights.sum(), mean, squares, low, high)


def require_finite_matrix(X: Matrix, names: list[str], index: pd.Index) -> None:
    """Refuse NaN and infinities, naming the first column that has one and its rows."""
    with np.errstate(invalid="ignore", over="ignore"):
        suspects = np.flatnonzero(~np.isfinite(np.ones(X.shape[0]) @ X))
    for column in suspects:
        values = X[:, [column]].toarray() if sparse.issparse(X) else X[:, column]  # type: ignore[union-attr]
        require_finite(values.ravel(), index, f"Column {names[column]!r}")


def _dense(block: np.ndarray, weight: np.ndarray, unweighted: bool) -> Moments:
    total = weight.sum()
    mean = weight @ block / total
    deviations = block - mean
    weighted = deviations if unweighted else deviations * weight[:, None]
    squares = np.einsum("ij,ij->j", weighted, deviations)

    glance = block[:_GLANCE]
    if ((glance == glance.min(axis=0)) | (glance == glance.max(axis=0))).all(axis=0).any():
        return Moments(total, mean, squares, block.min(axis=0), block.max(axis=0))
    unbounded = np.full(block.shape[1], np.inf)
    return Moments(total, mean, squares, -unbounded, unbounded)


def _sparse(block: sparse.csr_matrix, weight: np.ndarray) -> Moments:
    total, width = weight.sum(), block.shape[1]
    columns, values = block.indices, block.data
    weight = np.repeat(weight, np.diff(block.indptr))
    mean = np.bincount(columns, weight * values, width) / total
    has_zeros = np.bincount(columns, minlength=width) < block.shape[0]
    weight_of_zeros = (total - np.bincount(columns, weight, width)) * has_zeros
    squares = np.bincount(columns, weight * (values - mean[columns]) ** 2, width)
    low, high = np.where(has_zeros, 0, np.inf), np.where(has_zeros, 0, -np.inf)
    np.minimum.at(low, columns, values)
    np.maximum.at(high, columns, values)
    return Moments(total, mean, squares + weight_of_zeros * mean**2, low, high)
