"""A few weighted points that stand in for many draws, as in the unscented transform.

The points have exactly the draws' mean and covariance (Julier and Uhlmann, 1997), so they give
the draws' average of any function that is nearly quadratic across them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# A second set of points, of no weight, is this much farther out: in any direction, about as far as
# the farthest draw. A function that is not smooth across the draws shows it there.
_STRETCH = 2.0
_FEWEST_PAIRS = 16
# Draws more than this many sd from the mean are too far beyond the points to be vouched for.
_FARTHEST = 12.0


class SigmaPoints(NamedTuple):
    """Arrays like those of the draws, with points in place of draws, and the points' weights."""

    points: list[np.ndarray]
    weights: np.ndarray


def sigma_points(arrays: Sequence[np.ndarray]) -> SigmaPoints | None:
    """Summarise arrays that have the draw last, unless that saves little or they have outliers."""
    count = arrays[0].shape[-1]
    flat = [array.reshape(-1, count) for array in arrays]
    moving = [np.ptp(rows, axis=1) != 0 for rows in flat]
    size = sum(int(flags.sum()) for flags in moving)
    if not size or 4 * max(size, _FEWEST_PAIRS) > count / 2:
        return None
    draws = np.concatenate([rows[flags] for rows, flags in zip(flat, moving, strict=True)])
    mean, sd = draws.mean(axis=1, keepdims=True), draws.std(axis=1, keepdims=True)
    standard = (draws - mean) / sd
    if not np.abs(standard).max() <= _FARTHEST:
        return None
    variances, axes = np.linalg.eigh(standard @ standard.T / count)
    varies = variances > 1e-13 * variances[-1]
    lengths, axes = np.sqrt(variances[varies]), axes[:, varies]

    # Turned at random, so that no direction of interest lies along a single pair.
    pairs = max(len(lengths), _FEWEST_PAIRS)
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(pairs, len(lengths)))).Q.T
    steps = sd * (axes * lengths) @ turn * np.sqrt(pairs)
    every = np.repeat(np.concatenate([rows[:, :1] for rows in flat]), 4 * pairs, axis=1)
    every[np.concatenate(moving)] = mean + np.kron([1, -1, _STRETCH, -_STRETCH], steps)
    points = np.split(every, np.cumsum([len(rows) for rows in flat])[:-1])
    weights = np.repeat([0.5, 0.5, 0, 0], pairs) / pairs
    shaped = [
        part.reshape(*a.shape[:-1], 4 * pairs) for part, a in zip(points, arrays, strict=True)
    ]
    return SigmaPoints(shaped, weights)
