"""A generative model's rows under its draws: p(x, y), which is fitted, and p(y | x)."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr
from scipy import sparse, special

_BLOCK_ELEMENTS = 1_000_000
# A block of a Dask array costs a read of its partition, however short the block is.
_LOADED_ROWS = 20_000


class ClassDensities:
    """The log densities of labelled rows under Gaussian classes.

    Attributes
    ----------
    heads
        Each class's log share and determinant, the root of its precision, and its mean times that
        root, with the draw last.
    """

    def __init__(self, X: Any, codes: np.ndarray, posterior: xr.Dataset) -> None:
        def read(name: str) -> np.ndarray:
            values = posterior[name].transpose("chain", "draw", ...).to_numpy()
            return values.reshape(-1, *values.shape[2:])

        self._X, self._codes, mu = X, codes, read("mu")
        self.count = len(mu)
        self._centre = mu.mean(axis=(0, 1))
        if "sigma" in posterior:
            root = diagonal = 1 / read("sigma")
            shift = root * (mu - self._centre)
        else:
            covariance = read("covariance").reshape(len(mu), -1, mu.shape[-1], mu.shape[-1])
            root = np.tril(np.linalg.inv(np.linalg.cholesky(covariance)))
            diagonal = root.diagonal(axis1=-2, axis2=-1)
            shift = (root @ (mu - self._centre)[..., None])[..., 0]
        constant = np.log(read("shares")) + np.log(diagonal).sum(axis=-1)
        self.heads: list[np.ndarray] | None = [
            np.ascontiguousarray(np.moveaxis(a, 0, -1)) for a in (constant, root, shift)
        ]

    def blocks(
        self, rows: np.ndarray, heads: Sequence[np.ndarray] | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield positions, log p(x, y) up to a constant, and log p(y | x)."""
        constant, root, shift = heads or self.heads or ()
        step = max(1, _BLOCK_ELEMENTS // shift.size)
        for first in range(0, len(rows), _LOADED_ROWS):
            wanted = rows[first : first + _LOADED_ROWS]
            X = self._X[wanted]
            X = (X.toarray() if sparse.issparse(X) else np.asarray(X)) - self._centre
            for start in range(0, len(X), step):
                at, x = wanted[start : start + step], X[start : start + step]
                # As (class, feature, row, draw).
                whitened = x @ root if root.ndim == 4 else x.T[..., None] * root[:, :, None]
                whitened = whitened - shift[:, :, None]
                joint = constant[:, None] - np.einsum("kfrs,kfrs->krs", whitened, whitened) / 2
                own = joint[self._codes[at], np.arange(len(at))]
                yield at, own, own - special.logsumexp(joint, axis=0)
