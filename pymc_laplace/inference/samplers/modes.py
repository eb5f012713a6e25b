"""Split a posterior into one part for each mode, and mix the parts' draws by their masses."""

import numpy as np
from scipy.special import logsumexp, softmax

from pymc_laplace.inference import settings
from pymc_laplace.inference.density import Density, Restricted
from pymc_laplace.inference.diagnostics.weights import Evidence
from pymc_laplace.inference.optimize.newton import Mode
from pymc_laplace.inference.samplers.sample import Failure, Sample


def mode_component(density: Density, modes: list[Mode], own: int) -> Density:
    """Return one mode's part of a density. The parts add up to the whole.

    A point is shared out in proportion to the modes' normal approximations, which cover its
    trailing coordinates.
    """
    if len(modes) == 1:
        return density
    centres = np.stack([mode.point for mode in modes])[..., None]
    whiteners = np.stack([mode.precision.whiten(np.eye(len(mode.point))) for mode in modes])
    tops, first = np.array([[mode.value] for mode in modes]), density.size - centres.shape[1]

    def share(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z = whiteners @ (points[first:] - centres)
        logs = tops - 0.5 * (z * z).sum(axis=1)
        logs -= np.logaddexp.reduce(logs, axis=0)
        slopes, gradient = whiteners.swapaxes(1, 2) @ z, np.zeros_like(points)
        gradient[first:] = (np.exp(logs)[:, None] * slopes).sum(axis=0) - slopes[own]
        return logs[own], gradient

    return Restricted(density, share)


def mix(
    samples: list[Sample], modes: list[Mode], count: int, rng: np.random.Generator
) -> Sample | Failure:
    """Take each part's draws in proportion to its mass, if the masses are known well enough."""
    if len(samples) == 1:
        return samples[0]
    values, errors = np.array([(sample.evidence or Evidence())[:2] for sample in samples]).T
    # Modes that agree this closely are images of each other under a symmetry, and of equal mass.
    marks = np.array([(mode.value, mode.log_evidence) for mode in modes])
    images = (np.abs(marks[:, None] - marks) < settings.ROUGHLY).all(axis=2)
    images = images / images.sum(axis=1, keepdims=True)
    shares = softmax(images @ values)
    # An error in a share moves a mean by about as many sd as it has of its own binomial sd.
    share_errors = shares[:, None] * (images - shares @ images) * errors
    bias = np.max(np.linalg.norm(share_errors, axis=1) / np.sqrt(shares * (1 - shares)))

    edges = np.floor(np.r_[0, np.cumsum(shares)[:-1], 1] * count + rng.random()).astype(int)
    parts = [
        sample.take(np.arange(taken) * sample.points.shape[1] // max(taken, 1))
        for sample, taken in zip(samples, np.diff(edges), strict=True)
    ]
    shared = set.intersection(*(set(part.stats) for part in parts))
    whole = Sample(
        np.hstack([part.points for part in parts]),
        min(sample.method for sample in samples),
        count * min(sample.ess / sample.points.shape[1] for sample in samples),
        Evidence(logsumexp(images @ values), np.linalg.norm(shares * errors), "bridge sampling"),
        r_hat=np.fmax.reduce([sample.r_hat for sample in samples]),
        stats={key: np.concatenate([part.stats[key] for part in parts]) for key in shared},
    ).take(rng.permutation(count))
    return whole if bias < settings.BIAS else Failure("the modes' masses are uncertain", whole)
