"""The sufficient statistics of Gaussian classes, from one pass over the rows."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from pymc_laplace.data.blocks import map_blocks, row_blocks
from pymc_laplace.data.containers import library
from pymc_laplace.models.blueprint import Covariance

_BLOCK_SIZE = 2**20


@dataclass(frozen=True)
class ClassStatistics:
    """Each class's count, its mean, and the scatter about that mean.

    The scatter has shape (class, d) if diagonal, (class, d, d) if full and (1, d, d) if shared.
    """

    counts: np.ndarray
    means: np.ndarray
    scatter: np.ndarray

    @property
    def pooled_sd(self) -> np.ndarray:
        """Each column's standard deviation within the classes."""
        total = self.scatter.sum(axis=0)
        return np.sqrt((total if total.ndim == 1 else total.diagonal()) / self.counts.sum())


def class_statistics(X: Any, y: Any, classes: int, covariance: Covariance) -> ClassStatistics:
    """Summarise a NumPy, SciPy or Dask matrix by class codes."""
    summarise = partial(_summarise, classes=classes, covariance=covariance)
    if library(X) == "dask":
        import dask

        # Unoptimised, so that a partition is read once for both arrays.
        pairs = (array.to_delayed(optimize_graph=False).ravel() for array in (X, y))
        parts = dask.compute(*map(dask.delayed(summarise), *pairs))
    else:
        blocks = row_blocks(X.shape[0], _BLOCK_SIZE // X.shape[1])
        parts = map_blocks(lambda rows: summarise(X[rows], y[rows]), blocks, threads=True)
    # The whole scatter is that within the parts plus that of their means.
    between = summarise(
        np.concatenate([part.means for part in parts]),
        np.tile(np.arange(classes), len(parts)),
        weights=np.concatenate([part.counts for part in parts]),
    )
    scatter = between.scatter + sum(part.scatter for part in parts)
    return ClassStatistics(between.counts, between.means, scatter)


def _summarise(
    X: Any, y: np.ndarray, classes: int, covariance: Covariance, weights: np.ndarray | None = None
) -> ClassStatistics:
    X = X.toarray() if sparse.issparse(X) else X
    weights = np.ones(len(y)) if weights is None else weights
    counts, width = np.bincount(y, weights, classes), X.shape[1]
    means = np.zeros((classes, width))
    matrices = 1 if covariance == "shared" else classes
    scatter = np.zeros((classes, width) if covariance == "diagonal" else (matrices, width, width))
    for code in np.flatnonzero(counts):
        rows, weight = X[y == code], weights[y == code]
        # About one of the rows, so that a constant column has a scatter of exactly zero.
        origin = rows[weight.argmax()]
        means[code] = origin + weight @ (rows - origin) / counts[code]
        rows = (rows - means[code]) * np.sqrt(weight)[:, None]
        scatter[code % matrices] += (rows**2).sum(axis=0) if scatter.ndim == 2 else rows.T @ rows
    return ClassStatistics(counts, means, scatter)
