"""A transform that shifts, stretches and skews each coordinate on its own.

Group effects and the coefficients of rare columns are each skewed by their own few rows, and that
is most of what the normal approximation misses on large data.
"""

import numpy as np

from pymc_laplace.inference import settings
from pymc_laplace.inference.transforms.base import Mapped, Transform

# The bend sqrt(knee² + z²) is a parabola where the mass is and a line beyond, so the map is one
# to one. These are its mean under a normal, and its coefficient of z² - 1.
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(40)
_BEND = _WEIGHTS * np.hypot(settings.KNEE, _NODES) / _WEIGHTS.sum()
_LEVEL, _CURVE = _BEND.sum(), _BEND @ (_NODES**2 - 1) / 2


def _coefficient(values: np.ndarray, term: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Regress each row on two terms, and return the first's coefficient where it is clear."""

    def slope(y: np.ndarray, x: np.ndarray) -> np.ndarray:
        return (x * y).sum(axis=1, keepdims=True) / (x * x).sum(axis=1, keepdims=True)

    values, term = (array - slope(array, other) * other for array in (values, term))
    found = slope(values, term)
    variance = ((values - found * term) ** 2).mean(axis=1) / (term**2).sum(axis=1)
    shrinkage = settings.SIGNIFICANT**2 * variance[:, None] / found**2
    return np.nan_to_num(found * np.maximum(0, 1 - shrinkage))


class Skew(Transform):
    """centre + scale (z + skew bend(z)), from a (3, size, 1) array with the scale's log."""

    def __init__(self, parameters: np.ndarray) -> None:
        self.parameters, self.cost = parameters, 30.0 * parameters.shape[1]
        self._centre, self._scale, self.skew = parameters[0], np.exp(parameters[1]), parameters[2]

    def improved(self, z: np.ndarray, even: np.ndarray, odd: np.ndarray) -> "Skew":
        """Take out each coordinate's own part in the residuals that `gaussian_error` found."""
        bend = _coefficient(even, z * z - 1, np.ones_like(z))
        shift = (even - bend * (z * z - 1)).mean(axis=1, keepdims=True)
        stretch = _coefficient(odd, z, z * (z * z - 3)) / 2
        most = settings.MOST_SKEW
        change = self._scale * shift, np.clip(stretch, -most / 2, most / 2), bend / (3 * _CURVE)
        parameters = self.parameters + change
        parameters[2] = np.clip(parameters[2], -most, most)
        return Skew(parameters)

    def forward(self, z: np.ndarray) -> Mapped:
        """Map standard points to skewed ones."""
        bend = np.sqrt(settings.KNEE**2 + z * z)
        tilt = self.skew / bend
        slope = 1 + tilt * z
        return Mapped(
            self._centre + self._scale * (z + self.skew * (bend - _LEVEL)),
            np.log(slope).sum(axis=0) + self.parameters[1].sum(),
            lambda g: g * self._scale * slope + settings.KNEE**2 * tilt / (bend**2 * slope),
        )
