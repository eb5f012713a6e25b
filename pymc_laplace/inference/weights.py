"""What importance weights say: their tail, their effective number, and the evidence."""

from typing import Literal, NamedTuple

import numpy as np
from scipy.special import expit

# Past this Monte Carlo error, the estimate of the error is itself unreliable.
_USABLE_ERROR = 0.3


class Evidence(NamedTuple):
    """A log marginal likelihood, with its Monte Carlo error if it has one."""

    value: float
    error: float
    method: Literal["laplace", "importance sampling", "bridge sampling", "undefined"]

    @property
    def usable(self) -> bool:
        """Whether the estimate is precise enough to stand in for the Laplace figure."""
        return self.error < _USABLE_ERROR


def normalised(log_weights: np.ndarray) -> np.ndarray:
    """Return weights that sum to one."""
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def efficiency(log_weights: np.ndarray) -> float:
    """Return the effective sample size per draw."""
    return float(np.nan_to_num(1 / (len(log_weights) * (normalised(log_weights) ** 2).sum())))


def smooth(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Return Pareto-smoothed weights that sum to one, and the tail's shape k."""
    from arviz_stats.base import array_stats  # loads scipy.stats, which is slow

    finite = np.isfinite(log_weights)
    if finite.sum() < 25:
        return normalised(log_weights), np.inf
    # Weights that are level at the top, as a Gaussian posterior gives, have no tail to fit.
    if log_weights.max() - np.quantile(log_weights[finite], 0.98) < 1e-6:
        return normalised(log_weights), 0.0
    smoothed = log_weights.copy()
    smoothed[finite], k = array_stats.psislw(-log_weights[finite])  # it negates its input
    return normalised(smoothed), float(k)


def importance_evidence(log_weights: np.ndarray) -> Evidence:
    """Average the weights. Rows of a 2-D array are dependent, and columns independent."""
    top = log_weights.max()
    weights = np.atleast_2d(np.exp(log_weights - top)).mean(axis=0)
    error = weights.std(ddof=1) / weights.mean() / np.sqrt(len(weights))
    return Evidence(top + np.log(weights.mean()), error, "importance sampling")


def bridge_evidence(at_draws: np.ndarray, at_proposals: np.ndarray, ess: float) -> Evidence:
    """Meng and Wong's optimal bridge, from log p - log q at posterior draws and at draws from q."""
    odds = np.log(ess / len(at_proposals))
    value = float(np.median(at_draws))
    for _ in range(100):
        forward, backward = expit(at_proposals - value + odds), expit(value - odds - at_draws)
        change = np.log(forward.mean() / backward.mean()) - odds
        value += change
        if not abs(change) > 1e-5:
            break
    variance = forward.var() / forward.mean() ** 2 / len(forward)
    variance += backward.var() / backward.mean() ** 2 / ess
    return Evidence(value, np.sqrt(variance), "bridge sampling")
