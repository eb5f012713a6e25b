"""The Cholesky factor of a dense precision matrix."""

from functools import cached_property

import numpy as np
from scipy.linalg import blas, lapack

from pymc_laplace.errors import LaplaceError
from pymc_laplace.inference import settings


def require_small(size: int, what: str, remedy: str) -> None:
    """Refuse a dense factor that would take minutes, or more memory than is likely to exist."""
    if size > settings.MAX_DENSE_SIZE:
        raise LaplaceError(
            f"The model has {size:,} {what}, and the limit is {settings.MAX_DENSE_SIZE:,}: their "
            f"curvature and its factors would need {6 * 8 * size**2 / 1e9:,.1f} GB. {remedy}"
        )


def unit_scale(diagonal: np.ndarray) -> np.ndarray:
    """Return the scaling that gives a matrix a diagonal of ones, minus ones and zeros."""
    return np.where(diagonal == 0, 1.0, np.abs(diagonal)) ** -0.5


class Precision:
    """A factored positive-definite matrix J, with R R' = J⁻¹. Vectors are columns of 2-D arrays.

    `damping` is added to the diagonal after scaling that to one. Raises `LinAlgError` if the
    matrix has a flat or negative direction.
    """

    def __init__(self, matrix: np.ndarray, damping: float = 0) -> None:
        self.scale = unit_scale(matrix.diagonal())
        scaled = matrix * self.scale
        scaled *= self.scale[:, None]
        scaled.flat[:: len(scaled) + 1] += damping
        self._lower, failed = lapack.dpotrf(scaled.T, lower=True, overwrite_a=True)
        if failed or not (self._lower.diagonal() ** 2 > settings.SMALLEST_PIVOT).all():
            raise np.linalg.LinAlgError
        self.log_det = 2 * float(np.log(self._lower.diagonal() / self.scale).sum())

    def colour(self, z: np.ndarray) -> np.ndarray:
        """Multiply by R, which gives standard normal vectors the covariance J⁻¹."""
        # From the right on the transpose, which suits a C-ordered array.
        return self.scale[:, None] * blas.dtrsm(1.0, self._lower, z.T, side=1, lower=1).T

    def whiten(self, offsets: np.ndarray) -> np.ndarray:
        """Multiply by R⁻¹."""
        return self._lower.T @ (offsets / self.scale[:, None])

    def whiten_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Multiply by R'."""
        scaled = (self.scale[:, None] * gradient).T
        return blas.dtrsm(1.0, self._lower, scaled, side=1, lower=1, trans_a=1, overwrite_b=1).T

    def solve(self, vectors: np.ndarray) -> np.ndarray:
        """Multiply by J⁻¹."""
        return self.colour(self.whiten_gradient(vectors))

    @cached_property
    def root(self) -> np.ndarray:
        """The matrix R."""
        return self.scale[:, None] * lapack.dtrtri(self._lower, lower=True)[0].T

    @cached_property
    def sd(self) -> np.ndarray:
        """The square root of the diagonal of J⁻¹."""
        return np.linalg.norm(self.root, axis=1)
