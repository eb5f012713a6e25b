"""A normal approximation for a density whose highest point is on a kink or a boundary."""

import numpy as np

from pymc_laplace.inference.mode import Mode, NoModeError
from pymc_laplace.inference.precision import Precision
from pymc_laplace.inference.target import Target

_ROUNDS = 30


def _widths(target: Target, point: np.ndarray, value: float) -> np.ndarray:
    """Return how far each coordinate goes, on its freer side, before the density falls by ½."""
    low, high = np.full((2, 2 * target.size), [[-30.0], [30.0]])
    axes = np.hstack([np.eye(target.size), -np.eye(target.size)])
    for _ in range(9):
        middle = (low + high) / 2
        within = target.density(point[:, None] + axes * np.exp(middle)) > value - 0.5
        low, high = np.where(within, middle, low), np.where(within, high, middle)
    widths = high.reshape(2, -1).max(axis=0)
    if (widths == 30).any():
        raise NoModeError("flat", widths == 30)
    return np.exp(widths)


def smoothed_mode(target: Target, best: np.ndarray) -> Mode:
    """Fit a normal to the gradients at its own draws, which averages the kinks away."""
    rng, size = np.random.default_rng(0), target.size
    value = target.density(best[:, None])[0]
    widths = _widths(target, best, value)
    centre, root = best, np.diag(widths)
    for _ in range(_ROUNDS):
        z = rng.normal(size=(size, 100 + 10 * size))
        values, gradients = target.gradient(centre[:, None] + root @ z)
        inside = np.isfinite(values + gradients.sum(axis=0))
        if inside.mean() < 0.9:
            break  # gradients say nothing of a wall
        z, gradients = z[:, inside], root.T @ gradients[:, inside]
        slope = np.linalg.lstsq(np.vstack([z, np.ones(z.shape[1])]).T, gradients.T)[0]
        bends, axes = np.linalg.eigh(-(slope[:-1] + slope[:-1].T) / 2)
        change = axes * bends.clip(0.25, 4) ** -0.5
        step = change.T @ slope[-1]
        root = root @ change
        centre = centre + root @ step / max(1, np.abs(step).max() / 2)
        if max(np.abs(step).max(), np.abs(bends - 1).max()) < 0.3:
            break
    if (growth := np.linalg.norm(root, axis=1) / widths).max() > 1e6:
        raise NoModeError("flat", growth)
    inverse = np.linalg.inv(root)
    return Mode(centre, target.density(centre[:, None])[0], Precision(inverse.T @ inverse))
