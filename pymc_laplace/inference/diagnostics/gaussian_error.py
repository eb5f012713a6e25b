"""Measure how far a whitened posterior is from the standard normal, in a few gradients.

For a standard normal the residual r(z) = ∇log p(z) + z vanishes. To first order its mean is the
error of the mean, and half its covariance with z the relative error of the standard deviation.
Mirrored pairs separate the two, and the noise shrinks with the error itself, so a few dozen points
do what would take thousands of weighted draws.
"""

from typing import NamedTuple

import numpy as np

from pymc_laplace.inference import settings
from pymc_laplace.inference.diagnostics import weights
from pymc_laplace.inference.transforms.base import (
    TransformedDensity,
    squared_norm,
    standard_log_density,
)


class GaussianError(NamedTuple):
    """Errors of the worst coordinate of the model, in its posterior sd."""

    mean_error: float
    sd_error: float
    #: The sd of the residual's even part: skewness / √2, and the like between coordinates.
    roughness: float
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
    def noise(self) -> float:
        """The standard error of `mean_error`."""
        return self.roughness / np.sqrt(self.z.shape[1])

    @property
    def shift(self) -> np.ndarray:
        """The correction to the mean, in standard coordinates."""
        return self.even.mean(axis=1)

    @property
    def second_order(self) -> float:
        """A bound on what `mean_error` leaves out: the residual's covariance with the log weights.

        Slight errors in thousands of group effects add up to a large one in their common scale.
        """
        return (self.roughness + self.sd_error) * float(self.log_weights.std())

    @property
    def is_smooth(self) -> bool:
        """Whether gradients account for the log weights' variance, by Poincaré's inequality."""
        bound = (squared_norm(self.even) + squared_norm(self.odd)).mean()
        return not self.outside and self.log_weights.var() < 2 * bound + settings.BIAS**2

    @property
    def pareto_k(self) -> float:
        """The shape of the weights' tail."""
        return weights.pareto_k(weights.normalised(self.log_weights.ravel()))

    @property
    def evidence(self) -> weights.Evidence:
        """The weights' average."""
        few_suffice = self.log_weights.var() < 1
        average = weights.importance_evidence if few_suffice else weights.lognormal_evidence
        return average(self.log_weights)


def worst_direction(residuals: np.ndarray) -> float:
    """Return the length of the columns' mean, less what their scatter would give it by chance."""
    noise = residuals.var(axis=1, ddof=1) / residuals.shape[1]
    chance = noise.sum() + settings.SIGNIFICANT * np.sqrt(2 * noise @ noise)
    return float(np.sqrt(max(0, (residuals.mean(axis=1) ** 2).sum() - chance)))


def _with_sum(rows: np.ndarray) -> np.ndarray:
    return np.vstack([rows, rows.sum(axis=0)])


def gaussian_error(
    density: TransformedDensity, rng: np.random.Generator, refine: float | None = None
) -> GaussianError:
    """Compare the density with the standard normal.

    If `refine` is given and the normal may be near enough, pairs are added until there are that
    many and the noise is small.
    """
    fewest, usual, most = settings.PAIRS
    transform, size = density.transform, density.size
    spread = rng.normal(size=(size, int(np.clip(3 * settings.IN_CACHE / size, 96, 1024))))
    moves = transform.tangents(spread)
    sd = moves.std(axis=1, keepdims=True)
    total_sd = (moves / sd).sum(axis=0).std()
    outside = 1 - density.supports(spread).mean()

    def in_sds(directions: np.ndarray) -> np.ndarray:
        """Return the moves of each of the model's coordinates, and of their sum."""
        rows = _with_sum(transform.tangents(directions) / sd)
        rows[-1] /= total_sd
        return rows

    pairs, batches = density.cost.affords(2 * settings.INSTANT, fewest, usual), []
    while pairs > 0:
        z = rng.normal(size=(size, pairs))
        both = np.hstack([z, -z])
        values, gradients = density.gradient(both)
        plus, minus = np.hsplit(np.where(np.isfinite(values), gradients + both, 0), 2)
        even, odd = (plus + minus) / 2, (plus - minus) / 2
        ratios = (values - standard_log_density(both)).reshape(2, pairs)
        batches.append((z, even, odd, ratios, in_sds(even), in_sds(odd) * in_sds(z) / 2))
        z, even, odd, ratios, shifts, stretches = map(np.hstack, zip(*batches, strict=True))
        count, roughness = z.shape[1], float(shifts.std(axis=1, ddof=1).max())
        errors = np.abs(shifts[:-1].mean(axis=1)).max(), np.abs(stretches.mean(axis=1)).max()
        # From few pairs, the largest of many errors comes out too large.
        promising = roughness < settings.MOST_ROUGHNESS * (1 + 6 / np.sqrt(count))
        promising &= errors[0] < 2 * settings.BIAS + 4 * roughness / np.sqrt(count)
        scatter = max(roughness, 1.3 * stretches.std(axis=1).max())
        needed = (settings.SIGNIFICANT * scatter / settings.BIAS) ** 2
        wanted = min(max(needed, refine or 0), 3 * count, most)
        more = refine is not None and promising and wanted > 1.2 * count
        pairs = int(wanted) - count if more else 0

    share = weights.normalised(ratios.ravel())
    if outside and count >= usual and weights.effective_size(share) > count:
        # Gradients blow up near a boundary, and overstate the errors; weights do not.
        x = transform.tangents(np.hstack([z, -z]))
        true_sd = np.sqrt((x - (x @ share)[:, None]) ** 2 @ share)
        errors = np.abs(x @ share / true_sd).max(), np.abs(x.std(axis=1) / true_sd - 1).max()
    mean_error, sd_error, roughness = np.nan_to_num(
        [*errors, roughness], nan=np.inf, posinf=np.inf
    ).tolist()
    outside = max(outside, np.isinf(ratios).mean())
    return GaussianError(mean_error, sd_error, roughness, outside, z, even, odd, ratios, sd)


def remeasure(
    density: TransformedDensity, found: GaussianError, centre: np.ndarray
) -> tuple[np.ndarray, float, float, float]:
    """Return the shift that a centre still needs, and the errors of a unit normal there.

    They are those of the worst coordinate's mean, the worst direction's mean and the worst sd.

    Under the posterior itself the gradient averages to zero, so the first measurement's points,
    bent to have the posterior's spread and skew to first order, give these to second order.
    """
    # The map to the posterior takes a term of degree k in the log density by its gradient / k.
    spread, skew = found.z + found.odd / 2, (found.even - found.shift[:, None]) / 3
    bent = np.hstack([skew + spread, skew - spread])
    gradients = density.force(centre[:, None] + bent)
    residual, offsets = (
        density.transform.tangents(vectors, centre[:, None]) / found.sd
        for vectors in (gradients + bent, bent)
    )
    error = residual.mean(axis=1, keepdims=True)
    stretches = np.add(*np.hsplit((residual - error) * offsets, 2)) / 4
    # The largest of n estimates is √(2 log n) standard errors too large; a few of those are margin.
    chance = max(0, np.sqrt(2 * np.log(len(stretches))) - settings.SIGNIFICANT)
    noise = stretches.std(axis=1) / np.sqrt(stretches.shape[1])
    stretch = np.abs(stretches.mean(axis=1)) - chance * noise
    together = worst_direction(np.add(*np.hsplit(gradients, 2)) / 2)
    return gradients.mean(axis=1), np.abs(error).max(), together, stretch.max()
