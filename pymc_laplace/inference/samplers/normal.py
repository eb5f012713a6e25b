"""Accept a normal approximation, as it is or skewed, where its measured error allows."""

from collections.abc import Callable, Sequence

import numpy as np

from pymc_laplace.inference import settings
from pymc_laplace.inference.diagnostics.accuracy import shortfall
from pymc_laplace.inference.diagnostics.gaussian_error import (
    GaussianError,
    gaussian_error,
    remeasure,
    worst_direction,
)
from pymc_laplace.inference.samplers.sample import Failure, Request, Sample
from pymc_laplace.inference.transforms.base import Transform, TransformedDensity
from pymc_laplace.inference.transforms.skew import Skew
from pymc_laplace.parallel import map_shares

# What remains of a shift this small, once it is made, is negligible.
_NEAR = 2 * settings.BIAS


def draw(
    transform: Transform, size: int, request: Request, adjust: Callable = lambda z, rng: z
) -> np.ndarray:
    """Map standard normals, after `adjust`, through a transform, a piece at a time.

    Draws are centred in runs: among thousands of means, chance alone would put some 0.06 sd off.
    """
    count, points = request.count, np.empty((size - request.first, request.count))
    pieces = max(1, min(count // (4 * settings.SHORTEST_BATCH), size * count // settings.IN_CACHE))
    edges = np.linspace(0, count, pieces + 1).astype(int)

    def fill(jobs: Sequence) -> None:
        for start, stop, rng in jobs:
            z = rng.standard_normal((size, stop - start))
            if count >= settings.FEWEST_DRAWS:
                z -= z.mean(axis=1, keepdims=True)
                z *= np.sqrt(z.shape[1] / (z.shape[1] - 1))
            points[:, start:stop] = transform.forward(adjust(z, rng)).points[request.first :]

    map_shares(fill, list(zip(edges[:-1], edges[1:], request.rng.spawn(pieces), strict=True)))
    return points


def textbook(density: TransformedDensity, found: GaussianError, request: Request) -> Sample:
    """Draw from the normal or the Student-t approximation, uncorrected."""

    def adjust(z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if request.approximation == "normal":
            return z
        return z * np.sqrt(request.nu / rng.chisquare(request.nu, z.shape[1]))

    points = draw(density.transform, density.size, request, adjust)
    return Sample(points, request.approximation, request.count, pareto_k=found.pareto_k)


def skewed(
    density: TransformedDensity, found: GaussianError, rng: np.random.Generator
) -> tuple[TransformedDensity, GaussianError]:
    """Adapt each coordinate, for as long as that brings the density closer to a normal."""
    best, skew = (density, found), Skew(np.zeros((3, density.size, 1)))
    for _ in range(settings.ROUNDS):
        skew = skew.improved(found.z, found.even, found.odd)
        # A stronger skew must be checked further out, but among thousands of like coordinates
        # each point reaches the tails of some.
        pairs = settings.PAIRS[-1] * min(1.25 * np.abs(skew.skew).max(), 500 / density.size)
        after = gaussian_error(trial := density.after(skew), rng, refine=pairs)
        # Either measure is noisy, so it takes both to show that the step was for the worse.
        evener = after.log_weights.std() < 1.3 * found.log_weights.std()
        if not (evener or after.mean_error < 0.7 * found.mean_error):
            break
        stalled = found.mean_error < _NEAR and after.sd_error > 0.8 * found.sd_error
        best, found = (trial, after), after
        if found.mean_error < _NEAR and (stalled or found.sd_error < 0.7 * settings.BIAS):
            break
    return best


def accept(
    density: TransformedDensity, found: GaussianError, request: Request, move: bool
) -> Sample | Failure:
    """Draw from a unit normal if that is accurate; far from zero only if it may `move`."""
    worst, together = found.mean_error + found.noise, worst_direction(found.even)
    # Errors that are slight in each coordinate but add up are worth a shift, which is free.
    centre = found.shift * (together > settings.BIAS / 2)
    scale = max(1, together / settings.LIMIT)
    bias = max(worst + scale * found.second_order, found.sd_error)
    bias = max(bias, found.roughness * settings.BIAS / settings.MOST_ROUGHNESS)
    if move and found.roughness < settings.MOST_ROUGHNESS and found.sd_error < _NEAR:
        # A shift leaves an error of under half its size, and what first order does not see.
        centre, bias = (
            found.shift,
            max(worst / 2, together / 2, 2 * found.second_order, found.sd_error),
        )
        for _ in range(settings.ROUNDS if bias > settings.BIAS else 0):
            previous, (shift, worst, together, sd_error) = (
                together,
                remeasure(density, found, centre),
            )
            # Each shift leaves about the share of itself that it is of the one before.
            left = max(worst / 2, together * min(1, together / max(previous, _NEAR)))
            centre, bias = centre + shift, max(left, sd_error)
            if left < settings.BIAS:
                break
    if not found.is_smooth or shortfall(bias=bias) > 1:
        return Failure("the normal approximation is too far off")
    points = draw(density.transform, density.size, request, lambda z, _: z + centre[:, None])
    method = "skewed normal" if move else "normal"
    return Sample(points, method, request.count, found.evidence, found.pareto_k)
