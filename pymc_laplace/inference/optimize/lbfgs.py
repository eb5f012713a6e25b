"""L-BFGS (Liu and Nocedal, 1989) on a batch of starts, for a roughly whitened density."""

from collections import deque
from collections.abc import Callable

import numpy as np

from pymc_laplace.inference import settings
from pymc_laplace.inference.density import Density


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", a, b)


def _ascent(gradient: np.ndarray, history: deque, scale: np.ndarray) -> np.ndarray:
    direction, shares = gradient.copy(), []
    for step, change, inverse in reversed(history):
        shares.append(inverse * _dot(step, direction))
        direction -= shares[-1] * change
    direction *= scale
    for (step, change, inverse), share in zip(history, reversed(shares), strict=True):
        direction += (share - inverse * _dot(change, direction)) * step
    return direction


def lbfgs(
    density: Density,
    starts: np.ndarray,
    iterations: int,
    tolerance: float,
    stop: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Move each start uphill, and return the points and their log densities.

    A point stops when twice its expected gain is below `tolerance`, or when `stop` says so,
    given the points and their log densities.
    Each iteration is one batched gradient; a step that fails is shortened in the next one.
    """
    points = starts.copy()
    values, gradient = density.gradient(points)
    active: np.ndarray = np.arange(points.shape[1])
    history: deque = deque(maxlen=settings.LBFGS_MEMORY)
    length, scale = np.ones((2, len(active)))
    for _ in range(iterations):
        direction = _ascent(gradient, history, scale)
        gain = _dot(gradient, direction)
        going = (
            (gain > tolerance) & np.isfinite(gain + values[active]) & (length > settings.ROUNDING)
        )
        if stop:
            going &= ~stop(points[:, active], values[active])
        if not going.all():
            state = active, gradient, direction, gain, length, scale
            active, gradient, direction, gain, length, scale = (a[..., going] for a in state)
            history = deque(
                ([a[..., going] for a in pair] for pair in history), settings.LBFGS_MEMORY
            )
        if not active.size:
            break
        step = length * direction
        new_values, new_gradient = density.gradient(points[:, active] + step)
        slack = settings.ROUNDING * np.abs(values[active])
        better = new_values >= values[active] + settings.ARMIJO * length * gain - slack
        better &= np.isfinite(new_gradient).all(axis=0)
        step, change = np.where(better, step, 0), np.where(better, gradient - new_gradient, 0)
        bend = _dot(step, change)
        curved = bend > 0
        if curved.any():
            history.append((step, change, np.where(curved, 1 / bend, 0)))
        scale = np.where(curved, bend / _dot(change, change), np.where(better, 3 * scale, scale))
        points[:, active] += step
        values[active] = np.where(better, new_values, values[active])
        gradient = gradient - change
        length = np.where(better, np.minimum(4 * length, 1), length / 8)
    return points, values
