"""Measure how far a whitened posterior is from the standard normal, in a few gradients.

For a standard normal the residual r(z) = ∇log p(z) + z vanishes. To first order its mean is the
error of the mean, and half its covariance with z the relative error of the standard deviation.
Mirrored pairs separate the two, and the noise shrinks with the error itself, so a few dozen points
do what would take thousands of weighted draws.
"""

from typing import NamedTuple

import numpy as np

from pymc_laplace.inference.frames import Warped, standard_log_density
from pymc_laplace.inference.weights import Evidence, importance_evidence, smooth

# The fewest pairs for a cheap and for an expensive target (Pareto k needs 25 points), and the most.
_CHEAP_PAIRS, _EXPENSIVE_PAIRS, _MOST_PAIRS = 128, 13, 400
# The standard error, in sd, to which the error of each mean is measured.
_PRECISION = 0.015
#: A roughness of 0.25 is a skewness of up to 0.35, which moves a 5% quantile by 0.1 sd.
MOST_ROUGHNESS = 0.25


class Probe(NamedTuple):
    """Errors of the worst coordinate of the model, in its posterior sd."""

    mean_error: float
    sd_error: float
    #: The sd of the residual's even part: skewness / √2, and the like between coordinates.
    roughness: float
    #: The standard error of `mean_error`.
    noise: float
    #: The share of the normal's mass that is outside the posterior's support.
    outside: float
    #: The correction to the mean, in the frame.
    shift: np.ndarray
    #: One row for each side of the pairs.
    log_weights: np.ndarray

    @property
    def pareto_k(self) -> float:
        """The shape of the weights' tail."""
        return smooth(self.log_weights.ravel())[1]

    @property
    def evidence(self) -> Evidence | None:
        """The weights' average, if they are even enough for so few to give it."""
        return importance_evidence(self.log_weights) if self.log_weights.var() < 1 else None


def probe(
    target: Warped, seed: int, centre: np.ndarray | None = None, refine: bool = False
) -> Probe:
    """Compare the target with a unit normal at `centre`. One seed gives the same points.

    With `refine`, points are added until the noise is small, if the normal may be near enough.
    """
    rng = np.random.default_rng(seed)
    origin = (np.zeros(target.size) if centre is None else centre)[:, None]
    middle = target.frame.place(origin).points

    def outward(z: np.ndarray) -> np.ndarray:
        return (target.frame.place(origin + 1e-3 * z).points - middle) / 1e-3

    spread = rng.normal(size=(target.size, 256 if target.size > 200 else 1024))
    sd = outward(spread).std(axis=1, keepdims=True)
    outside = 1 - target.supports(origin + spread).mean()

    pairs = _EXPENSIVE_PAIRS if target.expensive else _CHEAP_PAIRS
    batches: list[tuple[np.ndarray, ...]] = []
    while pairs > 0:
        z = rng.normal(size=(pairs, target.size)).T
        both = np.hstack([z, -z])
        values, gradients = target.gradient(origin + both)
        plus, minus = np.hsplit(np.where(np.isfinite(values), gradients + both, 0), 2)
        ratios = (values - standard_log_density(both)).reshape(2, pairs)
        batches.append((z, (plus + minus) / 2, (plus - minus) / 2, ratios))
        z, even, odd, ratios = (np.hstack(parts) for parts in zip(*batches, strict=True))
        shifts = outward(even) / sd
        roughness = float(shifts.std(axis=1, ddof=1).max())
        # From few pairs, the largest of many roughnesses comes out too large.
        promising = refine and roughness < MOST_ROUGHNESS * (1 + 6 / np.sqrt(z.shape[1]))
        wanted = min((roughness / _PRECISION) ** 2, 3 * z.shape[1], _MOST_PAIRS) if promising else 0
        pairs = int(wanted) - z.shape[1] if wanted > 1.2 * z.shape[1] else 0

    stretch = (outward(odd) * outward(z) / sd**2).mean(axis=1) / 2
    errors = np.abs(shifts.mean(axis=1)).max(), np.abs(stretch).max(), roughness
    mean_error, sd_error, roughness = np.nan_to_num(errors, nan=np.inf, posinf=np.inf).tolist()
    return Probe(
        mean_error,
        sd_error,
        roughness,
        noise=roughness / np.sqrt(z.shape[1]),
        outside=max(outside, np.isinf(ratios).mean()),
        shift=even.mean(axis=1),
        log_weights=ratios,
    )
