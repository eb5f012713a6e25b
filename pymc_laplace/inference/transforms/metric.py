"""The linear transform that chains learn from their draws and gradients.

It minimises the Fisher divergence from a standard normal, as nutpie's does: its covariance S solves
S Cov(gradient) S = Cov(draw). That is exact for a normal, and takes far fewer draws than Cov(draw).
"""

import numpy as np

from pymc_laplace.inference import settings
from pymc_laplace.inference.transforms.base import Mapped, Transform


class Metric(Transform):
    """centre + scale × z, after `root` has acted in the span of an orthonormal basis, or on all."""

    def __init__(
        self, centre: np.ndarray, scale: np.ndarray, basis: np.ndarray | None, root: np.ndarray
    ) -> None:
        self.centre, self.scale, self.basis, self.root = (
            centre[:, None],
            scale[:, None],
            basis,
            root,
        )
        self.log_det = np.linalg.slogdet(root)[1] + np.log(scale).sum()
        self.cost = len(centre) * (5 + 4 * len(root) / settings.BLAS_SPEED)

    @classmethod
    def unit(cls, centre: np.ndarray, dense: bool) -> "Metric":
        """Return a shift, whose refits are dense or else diagonal but for a few directions."""
        size = len(centre)
        return cls(
            centre, np.ones(size), None if dense else np.zeros((size, 0)), np.eye(size * dense)
        )

    def _times(self, root: np.ndarray, z: np.ndarray) -> np.ndarray:
        if self.basis is None:
            return root @ z
        return (
            z + self.basis @ ((root - np.eye(len(root))) @ (self.basis.T @ z)) if len(root) else z
        )

    def forward(self, z: np.ndarray) -> Mapped:
        """Map standard points to the density's coordinates."""
        points = self.centre + self.scale * self._times(self.root, z)
        return Mapped(points, self.log_det, lambda g: self._times(self.root.T, self.scale * g))

    def inverse(self, points: np.ndarray) -> np.ndarray:
        """Map points back to standard coordinates."""
        return self._times(np.linalg.inv(self.root), (points - self.centre) / self.scale)

    def push(self, gradients: np.ndarray) -> np.ndarray:
        """Map gradients out of standard coordinates."""
        return self._times(np.linalg.inv(self.root).T, gradients) / self.scale


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, settings.ROUNDING**2) ** exponent @ vectors.T


def _root(points: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    size, count = points.shape
    prior = settings.METRIC_PRIOR * (1 + 5 * size / count) * np.eye(size)
    half = _power(np.cov(points) + prior, 0.5)
    return _power(half @ _power(half @ (np.cov(gradients) + prior) @ half, -0.5) @ half, 0.5)


def refit(old: Metric, points: np.ndarray, gradients: np.ndarray) -> Metric:
    """Return a better metric, given draws and gradients in the old one's standard coordinates."""
    if old.basis is None:
        root = _root(points, gradients)
        centre = points.mean(axis=1) + np.clip(root @ root @ gradients.mean(axis=1), -0.5, 0.5)
        return Metric(
            old.forward(centre[:, None]).points[:, 0], old.scale[:, 0], None, old.root @ root
        )
    points, gradients = old.forward(points).points, old.push(gradients)
    prior = 2 * settings.METRIC_PRIOR * old.scale[:, 0] ** np.array([[2], [-2]])
    scale = ((points.var(axis=1) + prior[0]) / (gradients.var(axis=1) + prior[1])) ** 0.25
    centre = points.mean(axis=1) + scale * np.clip(scale * gradients.mean(axis=1), -0.5, 0.5)
    points, gradients = (points - centre[:, None]) / scale[:, None], gradients * scale[:, None]
    # A standard normal leaves no residual, so its main directions are where the diagonal fails.
    residuals = points + gradients
    residuals = residuals[:, :: 1 + residuals.shape[1] // (25 * settings.METRIC_RANK)]
    squares, vectors = np.linalg.eigh(residuals.T @ residuals)
    # Past the edge of the spectrum that noise alone would have (Marchenko and Pastur, 1967).
    edge = (
        squares.sum()
        / min(residuals.shape)
        * (1 + (min(residuals.shape) / max(residuals.shape)) ** 0.5) ** 2
    )
    chosen = np.flatnonzero(squares > edge)[-settings.METRIC_RANK :]
    basis = residuals @ vectors[:, chosen] / np.sqrt(squares[chosen])
    root = _root(basis.T @ points, basis.T @ gradients) if len(chosen) else np.eye(0)
    return Metric(centre, scale, basis, root)


def widest(z: np.ndarray) -> float:
    """Return the sd along the principal component, which alternate chains find and measure."""
    z = z - z.mean(axis=1, keepdims=True)
    first, direction = z[:, ::2], z[:, ::2].var(axis=1) ** 4
    for _ in range(settings.ROUNDS):
        direction = first @ (direction @ first)
        direction /= np.linalg.norm(direction)
    return max(
        (direction @ z[:, 1::2]).std(),
        z[z[:, ::2].var(axis=1).argmax(), 1::2].std(),
        np.median(z.std(axis=1)),
    )
