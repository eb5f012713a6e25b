"""Draws from truncated normals, fast and accurate however far the bounds are in a tail."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special


def truncated_normal(
    rng: np.random.Generator, mu: ArrayLike, sigma: ArrayLike, lower: ArrayLike, upper: ArrayLike
) -> np.ndarray:
    """Draw once from N(mu, sigma²) within (lower, upper) for each element of the broadcast inputs.

    `scipy.stats.truncnorm` does the same, but is slow both to import and to run.
    """
    a, b = np.subtract(lower, mu) / sigma, np.subtract(upper, mu) / sigma
    # Mirrored into the lower tail, where the log CDF keeps its precision.
    sign = np.where(a > -b, -1.0, 1.0)
    a, b = sign * a, sign * b
    low, high = special.log_ndtr(np.minimum(a, b)), special.log_ndtr(np.maximum(a, b))
    log_cdf = high + np.log1p(rng.random(sign.shape) * np.expm1(low - high))
    return np.clip(mu + sign * sigma * special.ndtri_exp(log_cdf), lower, upper)
