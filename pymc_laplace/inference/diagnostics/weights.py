"""What importance weights say: their tail, their effective number, and the evidence."""

from typing import Literal, NamedTuple

import numpy as np
from scipy.special import expit

from pymc_laplace.inference import settings


class Evidence(NamedTuple):
    """A log marginal likelihood, with its Monte Carlo error if it has one."""

    value: float = np.nan
    error: float = np.nan
    method: Literal["laplace", "importance sampling", "bridge sampling", "undefined"] = "undefined"


def normalised(log_weights: np.ndarray) -> np.ndarray:
    """Return weights that sum to one."""
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def effective_size(weights: np.ndarray) -> float:
    """Return Kish's effective sample size."""
    return float(np.nan_to_num(weights.sum() ** 2 / (weights @ weights)))


def pareto_k(weights: np.ndarray) -> float:
    """Return the shape of the weights' tail, as ArviZ does (Zhang and Stephens, 2009).

    Importing ArviZ's own would take longer than most fits.
    """
    count = int(np.ceil(min(len(weights) / 5, 3 * np.sqrt(len(weights)))))
    top = np.sort(np.partition(weights, -count - 1)[-count - 1 :])
    tail = top[1:] - top[0]
    if not tail[count // 4] > np.sqrt(settings.ROUNDING) * top[-1]:
        # Weights that are level at the top, as a Gaussian posterior gives, have no tail to fit.
        return 0.0 if top[0] > top[-1] / 2 else np.inf
    grid = 30 + int(np.sqrt(count))
    theta = 1 - np.sqrt(grid / (np.arange(grid) + 0.5))
    theta = theta / (3 * tail[int(count / 4 + 0.5) - 1]) + 1 / tail[-1]
    shapes = np.log1p(-theta[:, None] * tail).mean(axis=1)
    best = theta @ normalised(count * (np.log(-theta / shapes) - shapes - 1))
    return float((np.log1p(-best * tail).sum() + 5) / (count + 10))


def importance_evidence(log_weights: np.ndarray) -> Evidence:
    """Average the weights. Rows of a 2-D array are dependent, and columns independent."""
    top = log_weights.max()
    weights = np.atleast_2d(np.exp(log_weights - top)).mean(axis=0)
    error = weights.std(ddof=1) / weights.mean() / np.sqrt(len(weights))
    return Evidence(top + np.log(weights.mean()), error, "importance sampling")


def lognormal_evidence(log_weights: np.ndarray) -> Evidence:
    """Average weights whose logs are sums of many small terms, and so are normal."""
    count, variance = log_weights.shape[-1], log_weights.var(ddof=1)
    error = np.sqrt((log_weights.mean(axis=0).var() + variance**2 / 2) / count)
    return Evidence(log_weights.mean() + variance / 2, error, "importance sampling")


def bridge_evidence(at_draws: np.ndarray, at_proposals: np.ndarray, ess: float) -> Evidence:
    """Meng and Wong's (1996) bridge, from log p - log q at posterior draws and at draws from q."""
    odds = np.log(ess / len(at_proposals))
    value = float(np.median(at_draws))
    for _ in range(settings.NEWTON_STEPS):
        forward, backward = expit(at_proposals - value + odds), expit(value - odds - at_draws)
        change = np.log(forward.mean() / backward.mean()) - odds
        value += change
        if not abs(change) > settings.CLOSELY:
            break
    variance = forward.var() / forward.mean() ** 2 / len(forward)
    variance += backward.var() / backward.mean() ** 2 / ess
    return Evidence(value, np.sqrt(variance), "bridge sampling")
