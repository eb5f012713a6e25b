"""Measure how far a whitened posterior is from the standard normal, in a few gradients.

For a standard normal the residual r(z) = ∇log p(z) + z vanishes. To first order its mean is the
error of the mean, and half its covariance with z the relative error of the standard deviation.
Mirrored pairs separate the two, and the noise shrinks with the error itself, so a few dozen points
do what would take thousands of weighted draws.
"""

from typing import NamedTuple

import numpy as np

from pymc_laplace.inference.frames import Warped, standard_log_density
from pymc_laplace.inference.weights import (
    Evidence,
    efficiency,
    importance_evidence,
    normalised,
    smooth,
)

# Pairs to start with: as many as these operations buy, but enough for Pareto k's 25 points.
_FIRST_COST, _FEWEST_PAIRS, _FIRST_PAIRS, _MOST_PAIRS = 4e7, 13, 128, 400
# The standard error, in sd, to which the error of each mean is measured.
_PRECISION = 0.015
#: A roughness of 0.25 is a skewness of up to 0.35, which moves a 5% quantile by 0.1 sd.
MOST_ROUGHNESS = 0.25
#: What remains of a shift this small, once it is made, is negligible.
NEAR = 0.08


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
    #: One point of each pair, and the residual's even and odd parts there.
    z: np.ndarray
    even: np.ndarray
    odd: np.ndarray
    #: One row for each side of the pairs.
    log_weights: np.ndarray
    #: The model's coordinates' standard deviations under the normal.
    sd: np.ndarray

    @property
    def shift(self) -> np.ndarray:
        """The correction to the mean, in the frame."""
        return self.even.mean(axis=1)

    @property
    def second_order(self) -> float:
        """A bound on what `mean_error` leaves out: the residual's covariance with the log weights.

        Slight errors in thousands of group effects add up to a large one in their common scale.
        """
        return (self.roughness + self.sd_error) * float(self.log_weights.std())

    @property
    def pareto_k(self) -> float:
        """The shape of the weights' tail."""
        return smooth(self.log_weights.ravel())[1]

    @property
    def evidence(self) -> Evidence | None:
        """The weights' average, if they are even enough for so few to give it."""
        return importance_evidence(self.log_weights) if self.log_weights.var() < 1 else None


def probe(target: Warped, rng: np.random.Generator, refine: float | None = None) -> Probe:
    """Compare the target with the standard normal.

    If `refine` is given and the normal may be near enough, pairs are added until there are that
    many and the noise is small.
    """
    spread = rng.normal(size=(target.size, int(np.clip(2e5 / target.size, 96, 1024))))
    sd = target.outward(spread).std(axis=1, keepdims=True)
    outside = 1 - target.supports(spread).mean()

    pairs = int(np.clip(_FIRST_COST / target.work, _FEWEST_PAIRS, _FIRST_PAIRS))
    batches: list[tuple[np.ndarray, ...]] = []
    while pairs > 0:
        z = rng.normal(size=(pairs, target.size)).T
        both = np.hstack([z, -z])
        values, gradients = target.gradient(both)
        plus, minus = np.hsplit(np.where(np.isfinite(values), gradients + both, 0), 2)
        ratios = (values - standard_log_density(both)).reshape(2, pairs)
        batches.append((z, (plus + minus) / 2, (plus - minus) / 2, ratios))
        z, even, odd, ratios = (np.hstack(parts) for parts in zip(*batches, strict=True))
        shifts = target.outward(even) / sd
        roughness = float(shifts.std(axis=1, ddof=1).max())
        stretches = target.outward(odd) * target.outward(z) / (2 * sd**2)
        errors = np.abs(shifts.mean(axis=1)).max(), np.abs(stretches.mean(axis=1)).max(), roughness
        # From few pairs, the largest of many errors comes out too large.
        count = z.shape[1]
        promising = roughness < MOST_ROUGHNESS * (1 + 6 / np.sqrt(count))
        promising &= errors[0] < NEAR + 4 * roughness / np.sqrt(count)
        scatter = max(roughness, 1.3 * stretches.std(axis=1).max())
        wanted = min(max((scatter / _PRECISION) ** 2, refine or 0), 3 * count, _MOST_PAIRS)
        more = refine is not None and promising and wanted > 1.2 * count
        pairs = int(wanted) - count if more else 0

    if outside and count >= _FIRST_PAIRS and efficiency(ratios.ravel()) > 0.5:
        # Gradients blow up near a boundary, and overstate the errors; weights do not.
        x, weights = target.outward(np.hstack([z, -z])), normalised(ratios.ravel())
        mean = x @ weights
        true_sd = np.sqrt((x - mean[:, None]) ** 2 @ weights)
        errors = np.abs(mean / true_sd).max(), np.abs(x.std(axis=1) / true_sd - 1).max(), roughness
    mean_error, sd_error, roughness = np.nan_to_num(errors, nan=np.inf, posinf=np.inf).tolist()
    return Probe(
        mean_error,
        sd_error,
        roughness,
        noise=roughness / np.sqrt(z.shape[1]),
        outside=max(outside, np.isinf(ratios).mean()),
        z=z,
        even=even,
        odd=odd,
        log_weights=ratios,
        sd=sd,
    )


def remeasure(target: Warped, found: Probe, centre: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Return the shift that a centre still needs, and the worst errors of a unit normal there.

    Under the posterior itself the gradient averages to zero, so the probe's points, bent to
    have the posterior's spread and skew to first order, give these to second order.
    """
    # The map to the posterior takes a term of degree k in the log density by its gradient / k.
    spread, skew = found.z + found.odd / 2, (found.even - found.shift[:, None]) / 3
    bent = np.hstack([skew + spread, skew - spread])
    _, gradients = target.gradient(centre[:, None] + bent)
    residual, offsets = (
        target.outward(vectors, centre[:, None]) / found.sd for vectors in (gradients + bent, bent)
    )
    error = residual.mean(axis=1, keepdims=True)
    stretch = ((residual - error) * offsets).mean(axis=1) / 2
    return gradients.mean(axis=1), np.abs(error).max(), np.abs(stretch).max()
