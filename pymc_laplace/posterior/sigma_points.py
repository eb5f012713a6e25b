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
    sizes = [array.size // count for array in arrays]
    if 4 * max(sum(sizes), _FEWEST_PAIRS) > count / 2:
        return None
    draws = np.concatenate([array.reshape(-1, count) for array in arrays])
    if not np.isfinite(draws).all():
        return None
    mean, sd = draws.mean(axis=1, keepdims=True), draws.std(axis=1, keepdims=True)
    sd[sd <= 1e-14 * np.abs(mean)] = np.inf
    standard = (draws - mean) / sd
    if np.abs(standard).max() > _FARTHEST:
        return None
    variances, axes = np.linalg.eigh(standard @ standard.T / count)
    varies = variances > 1e-13 * variances[-1]
    lengths, axes = np.sqrt(variances[varies]), axes[:, varies]

    # Turned at random, so that no direction of interest lies along a single pair.
    pairs = max(len(lengths), _FEWEST_PAIRS)
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(pairs, len(lengths)))).Q.T
    steps = np.where(np.isinf(sd), 0, sd) * (axes * lengths) @ turn * np.sqrt(pairs)
    steps = np.kron([1, -1, _STRETCH, -_STRETCH], steps)
    points = np.split(mean + steps, np.cumsum(sizes)[:-1])
    weights = np.repeat([0.5, 0.5, 0, 0], pairs) / pairs
    shaped = [part.reshape(*a.shape[:-1], -1) for part, a in zip(points, arrays, strict=True)]
    return SigmaPoints(shaped, weights)
