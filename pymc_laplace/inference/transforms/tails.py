"""Transforms that shorten long tails, which chains would otherwise be slow to enter."""

import numpy as np

from pymc_laplace.inference import settings
from pymc_laplace.inference.transforms.base import Mapped, Transform, TransformedDensity


class PowerTails(Transform):
    """Stretches each side of each axis by ((1 + |z|)^p - 1) / p (Yeo and Johnson, 2000).

    The log of a scale has an exponential tail towards zero, which p = 2 makes normal. The powers
    are those under which the log density has the `falls` at `offsets` that a normal's would.
    """

    def __init__(self, offsets: np.ndarray, falls: np.ndarray) -> None:
        powers = np.linspace(0.45, 2.5, 42)[:, None, None]
        z = (1 + powers * np.abs(offsets)) ** (1 / powers) - 1
        misfit = (z - np.sqrt(2 * falls)) ** 2 * np.exp(-falls / 4)
        tie_break = settings.ROUNDING * np.abs(powers[..., 0] - 1)
        self._left, self._right = (
            powers[np.argmin(np.where(side, misfit, 0).sum(axis=2) + tie_break, axis=0), 0]
            for side in (offsets < 0, offsets > 0)
        )
        self.cost = 30.0 * len(offsets)

    def forward(self, z: np.ndarray) -> Mapped:
        """Map standard points to the stretched coordinates."""
        power, sign, base = np.where(z < 0, self._left, self._right), np.sign(z), 1 + np.abs(z)
        log_slope = (power - 1) * np.log(base)
        slope = np.exp(log_slope)
        return Mapped(
            sign * (base * slope - 1) / power,
            log_slope.sum(axis=0),
            lambda gradient: gradient * slope + sign * (power - 1) / base,
        )


class SinhTails(Transform):
    """Stretches some directions by a sinh on their heavy sides, which suits a power law.

    `heavy` has a row for the negative and for the positive side of each column of `directions`.
    """

    def __init__(self, directions: np.ndarray, heavy: np.ndarray) -> None:
        self._directions, self._heavy = directions, heavy[..., None]
        self._dual = np.linalg.pinv(directions)
        self.cost = 5.0 * len(directions) + 50 * directions.shape[1]

    def forward(self, z: np.ndarray) -> Mapped:
        """Map standard points to the stretched coordinates."""
        along, knee = self._dual @ z, settings.KNEE
        bent = np.where(along < 0, self._heavy[0], self._heavy[1]) * along / knee

        def pullback(gradient: np.ndarray) -> np.ndarray:
            extra = (np.cosh(bent) - 1) * (self._directions.T @ gradient) + np.tanh(bent) / knee
            return gradient + self._dual.T @ extra

        points = z + self._directions @ (knee * (np.sinh(bent) - bent))
        return Mapped(points, np.log(np.cosh(bent)).sum(axis=0), pullback)


def fit_tail_transform(density: TransformedDensity) -> SinhTails | None:
    """Find the directions in which a whitened density falls more slowly than an exponential."""
    # Each of the model's coordinates moves alone, and with the others following it.
    root = density.transform.tangents(np.eye(density.size))
    if not np.abs(root).max(axis=1).min() > 0 or not np.isfinite(root).all():
        return None
    lines = np.hstack([np.linalg.pinv(root / np.abs(root).max(axis=1, keepdims=True)), root.T])
    lines /= np.linalg.norm(lines, axis=0)
    rays = settings.TAIL_DISTANCE * np.hstack([-lines, lines])
    top = density.log_density(np.zeros((density.size, 1)))
    falls = top - density.log_density(rays)
    is_heavy = falls < 2 * settings.NEGLIGIBLE
    if is_heavy.any():
        is_heavy &= falls < settings.LEVELLING * (top - density.log_density(rays / 2))
    is_heavy = is_heavy.reshape(2, -1)
    chosen: list[int] = []
    least = np.where(is_heavy, falls.reshape(2, -1), np.inf).min(axis=0)
    for line in np.argsort(least)[: np.isfinite(least).sum()]:
        if len(chosen) < density.size and np.linalg.svdvals(lines[:, [*chosen, line]]).min() > 0.3:
            chosen.append(line)
    return SinhTails(lines[:, chosen], is_heavy[:, chosen]) if chosen else None
