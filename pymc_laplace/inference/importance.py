"""Pareto-smoothed importance resampling from an adapted Student-t proposal."""

import numpy as np
from scipy.special import gammaln

from pymc_laplace.inference.frames import Affine, Warped, squared_norm
from pymc_laplace.inference.heavy import Reined
from pymc_laplace.inference.sample import Progress, Sample
from pymc_laplace.inference.target import Target
from pymc_laplace.inference.weights import efficiency, importance_evidence, normalised, smooth

# Below this, Hamiltonian moves buy an effective draw for less.
_LEAST_EFFICIENCY = 0.3
# Pareto k cannot see a long tail that the proposal misses, so there a close match is asked for.
_LEAST_WITH_LONG_TAILS = 0.7
# Stricter than the usual 0.7, because standard deviations and tail quantiles must be right too.
_LARGEST_K = 0.55
_PILOT, _ADAPTATIONS = 500, 3
# In more dimensions than this, the pilot's moments are mostly noise.
_ADAPTED_SIZE = 100


def student_t(size: int, count: int, nu: float, rng: np.random.Generator) -> np.ndarray:
    """Draw from the multivariate t with an identity scale matrix."""
    return rng.normal(size=(size, count)) * np.sqrt(nu / rng.chisquare(nu, count))


def _weigh(
    target: Target, frame: Affine, count: int, nu: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    z, size = student_t(target.size, count, nu, rng), target.size
    log_q = gammaln((nu + size) / 2) - gammaln(nu / 2) - size / 2 * np.log(nu * np.pi)
    log_q -= (nu + size) / 2 * np.log1p(squared_norm(z) / nu)
    return z, Warped(target, frame).density(z) - log_q


def _matched(z: np.ndarray, log_weights: np.ndarray, nu: float) -> Affine:
    """Move the proposal to the weighted moments, as far as so many effective draws can tell."""
    weights = normalised(log_weights)
    weights = normalised(np.log(np.minimum(weights, len(weights) ** -0.5)))
    mean = z @ weights
    covariance = (z - mean[:, None]) * weights @ (z - mean[:, None]).T
    # A scale between the covariance and the t with that covariance keeps the tails covered.
    change = covariance * (nu - 1) / nu - np.eye(len(z))
    noise = len(z) * (len(z) + 1) * (weights**2).sum()
    trust = max(0.0, 1 - 0.7 * noise / (change**2).sum())
    return Affine(mean, np.linalg.cholesky(np.eye(len(z)) + 0.95 * trust * change))


def importance_sample(
    target: Warped, shift: np.ndarray, count: int, rng: np.random.Generator, progress: Progress
) -> Sample | None:
    """Draw in the coordinates behind the frame, or return None if the weights are too uneven."""
    least = _LEAST_WITH_LONG_TAILS if isinstance(target.frame, Reined) else _LEAST_EFFICIENCY
    # In many dimensions a t's draws spread over radii that the posterior never visits.
    nu = max(5.0, 1.5 * target.size)
    adapt = target.size <= _ADAPTED_SIZE
    root = np.eye(target.size) if adapt else np.ones(target.size)
    frame = Affine(shift / max(1, np.linalg.norm(shift) / 2), root)
    for adaptation in range(_ADAPTATIONS):
        z, log_weights = _weigh(target, frame, _PILOT, nu, rng)
        found = efficiency(log_weights)
        if found < least * (adaptation + 0.5) / _ADAPTATIONS:
            return None
        if found > 0.75 or not adapt:
            break
        frame = frame.after(_matched(z, log_weights, nu))
        if found > 0.55 and target.cost > 20_000:
            break

    # Cheap targets take more proposals, which leaves fewer repeats among the draws.
    wanted = count * (2.0 if target.cost < 10_000 else 1.05)
    z, log_weights = _weigh(target, frame, count, nu, rng)
    while (short := wanted / max(efficiency(log_weights), 1e-9) - len(log_weights)) > 0.05 * count:
        if efficiency(log_weights) < least:
            return None
        progress("importance sampling", len(log_weights) / (len(log_weights) + short))
        more, more_weights = _weigh(target, frame, int(min(short, 2 * count)), nu, rng)
        z, log_weights = np.hstack([z, more]), np.concatenate([log_weights, more_weights])
    weights, k = smooth(log_weights)
    # A long tail that the proposal barely covers shows in the weighted squares before the weights.
    _, k_of_squares = smooth(log_weights + np.log1p(squared_norm(z)))
    if k > _LARGEST_K or k_of_squares > _LARGEST_K + 0.1:
        return None

    # Systematic resampling repeats a draw only if its weight is over 1 / count. Going by radius
    # also keeps the tails' share exact.
    order = np.argsort(squared_norm(z))
    marks = (rng.random() + np.arange(count)) / count * weights.sum()
    chosen = order[np.searchsorted(np.cumsum(weights[order]), marks).clip(max=len(order) - 1)]
    ess = count**2 / (np.bincount(chosen) ** 2).sum()
    points = target.frame.place_all(frame.place(z[:, rng.permutation(chosen)]).points)
    return Sample(points, "importance sampling", ess, k, importance_evidence(log_weights))
