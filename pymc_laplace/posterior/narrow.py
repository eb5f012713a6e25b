"""Predict rows whose score the posterior leaves little doubt about, without scoring every draw.

A class's probability is a smooth function of the scores. Where their sd is small, its average
depends only on their mean and covariance, up to a third-order remainder that can be bounded. Any
few draws with the posterior's mean and covariance then give the same average as all of them.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import fft, special

from pymc_laplace.models.links import Link
from pymc_laplace.models.scores import Scores

#: The most that a probability, or an end of its interval, may differ from that of all the draws.
TOLERANCE = 1e-3
# Below this many scores, scoring every draw takes only milliseconds.
_WORTHWHILE = 2**22
# The rows on which the scores' departure from a normal is measured, besides each coefficient.
_PROBES = 64
# For the rows between them.
_KURTOSIS_MARGIN = 0.3


@dataclass(frozen=True)
class ScoreMoments:
    """The mean and covariance of the constants and slopes, which are stacked in that order."""

    scores: Scores
    mean: np.ndarray  # (1 + feature, contrast)
    deviations: np.ndarray  # (1 + feature, contrast, sample)
    root: np.ndarray  # (1 + feature, contrast, rank)
    white: np.ndarray  # (sample, rank), which the root turns into the deviations
    limit: float  # the largest sd of a score at which a row is narrow

    @classmethod
    def of(cls, scores: Scores, link: Link, rows: int) -> "ScoreMoments | None":
        """Return the moments, unless the model has groups or little would be saved."""
        contrasts, samples = scores.constant.shape
        size = (len(scores.slopes) + 1) * contrasts
        if scores.groups or rows * scores.constant.size < _WORTHWHILE or 12 * size > samples:
            return None
        draws = np.vstack([scores.constant.ravel(), scores.slopes]).reshape(size, samples)
        mean = draws.mean(axis=1)
        deviations = draws - mean[:, None]
        white, upper = np.linalg.qr(deviations.T / np.sqrt(samples))
        sd = np.maximum(deviations.std(axis=1, keepdims=True), 1e-300)
        standard = np.abs(np.vstack([white.T * np.sqrt(samples), deviations / sd]))
        # Taylor's remainder is at most roughness / 6 times a third absolute moment.
        third = (standard * standard * standard).mean(axis=1).max()
        roughness = link.curve.roughness * (1 if contrasts == 1 else 4)
        limit = (6 * TOLERANCE / (roughness * max(third, 1.6))) ** (1 / 3)
        shape = (-1, contrasts)
        return cls(
            scores,
            mean.reshape(shape),
            deviations.reshape(*shape, samples),
            upper.T.reshape(*shape, size),
            white * np.sqrt(samples),
            limit,
        )

    def project(self, X: np.ndarray) -> np.ndarray:
        """Return a single contrast's scores as weights on the whitened draws: (rank, row)."""
        projected = self.root[1:, 0].T @ self.scores.features(X).T
        projected += self.root[0, 0, :, None]
        return projected

    def centre_and_sd(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and sd of a single contrast's score in each row."""
        projected = self.project(X)
        sd = np.sqrt(np.einsum("ij,ij->j", projected, projected))
        return self.scores.features(X) @ self.mean[1:, 0] + self.mean[0, 0], sd

    def few_draws(self) -> Scores:
        """Return pairs of opposite draws that have the posterior's mean and covariance."""
        # The rotation spreads each direction over all the pairs, which keeps their tails light.
        steps = fft.dct(self.root, type=4, norm="ortho") * np.sqrt(self.root.shape[-1])
        draws = self.mean[..., None] + np.concatenate([steps, -steps], axis=-1)
        return replace(self.scores, constant=draws[0], slopes=draws[1:].reshape(-1, draws[0].size))

    def probes(self, X: np.ndarray) -> np.ndarray:
        """Return the standardised draws of each coefficient, and of some rows' scores."""
        rows = self.scores.features(X[:: -(-X.shape[0] // _PROBES)])
        deviations = self.deviations[:, 0]
        probes = np.vstack([deviations, deviations[0] + rows @ deviations[1:]])
        return probes[(sd := probes.std(axis=1)) > 0] / sd[sd > 0, None]

    def quantile_error(self, X: np.ndarray, ends: list[float]) -> float:
        """Return how many sds a score's quantile may be from a normal's, with a margin."""
        gaps = sorted_quantiles(np.sort(self.probes(X)), ends) - special.ndtri(ends)
        return 1.3 * np.abs(gaps).max(initial=0)

    def exact_ends(self, X: np.ndarray, ends: list[float]) -> np.ndarray:
        """Return the quantiles, over all draws, of each row's score less its mean."""
        deviations = self.deviations[:, 0]
        scores = self.scores.features(X) @ deviations[1:]
        scores += deviations[0]
        # Sorting is vectorised, and is twice as fast in single precision.
        return sorted_quantiles(np.sort(scores.astype(np.float32)), ends)


@dataclass(frozen=True)
class Skewness:
    """The third moments of one contrast's coefficients, which take the shortcut to wider rows.

    A score's density is taken for a normal times a cubic (Gram and Charlier), and integrated by
    Gauss-Hermite quadrature. What is left is of fourth order in the sd.
    """

    moments: ScoreMoments
    third: np.ndarray  # (pair, coefficient), of the whitened coefficients
    limit: float  # the largest sd for which it will do

    @classmethod
    def of(cls, moments: ScoreMoments, link: Link, X: np.ndarray) -> "Skewness | None":
        """Return the third moments, unless they would cost a row as much as the draws do."""
        white = moments.white
        samples, size = white.shape
        if size**3 > 4 * samples:
            return None
        first, second = np.triu_indices(size)
        pairs = white[:, first] * white[:, second] * np.where(first == second, 1, 2)
        squares = moments.probes(X) ** 2
        excess = np.abs((squares * squares).mean(axis=1) - 3).max(initial=0) + _KURTOSIS_MARGIN
        # Neither curve's fourth derivative exceeds 1.4 times the largest third.
        limit = (24 * TOLERANCE / (1.4 * link.curve.roughness * excess)) ** (1 / 4)
        return cls(moments, pairs.T @ white / samples, limit)

    def quadrature(self, X: np.ndarray, sd: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return nodes, in sds from the mean, and their weights in each row."""
        unit = self.moments.project(X) / sd
        first, second = np.triu_indices(len(unit))
        skewness = np.einsum("ij,ij->j", self.third.T @ (unit[first] * unit[second]), unit)
        nodes, weights = special.roots_hermitenorm(4)
        tilt = 1 + np.outer(nodes**3 - 3 * nodes, skewness / 6)
        return nodes, tilt * (weights / weights.sum())[:, None]


def sorted_quantiles(values: np.ndarray, shares: list[float]) -> np.ndarray:
    """Return `np.quantile` along a sorted last axis, with the shares as the last axis."""
    places = np.multiply(shares, values.shape[-1] - 1)
    low, high = np.floor(places).astype(int), np.ceil(places).astype(int)
    return values[..., low] + (values[..., high] - values[..., low]) * (places - low)
