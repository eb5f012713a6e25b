"""A frame that shifts, stretches and skews each coordinate on its own.

Group effects and the coefficients of rare columns are each skewed by their own few rows, and that
is most of what the normal approximation misses on large data.
"""

import numpy as np

from pymc_laplace.inference.frames import Frame, Placed
from pymc_laplace.inference.probe import Probe

# The bend sqrt(4 + z²) is a parabola where the mass is and a line beyond, so the map is one to one.
_KNEE = 4.0
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(40)
_BEND = _WEIGHTS * np.sqrt(_KNEE + _NODES**2) / _WEIGHTS.sum()
# Its mean, and its coefficient of z² - 1.
_LEVEL, _CURVE = _BEND.sum(), _BEND @ (_NODES**2 - 1) / 2
_MOST_SKEW = 0.7


def _coefficient(values: np.ndarray, term: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Regress each row on two terms, and return the first's coefficient where it is clear."""

    def slope(y: np.ndarray, x: np.ndarray) -> np.ndarray:
        return (x * y).sum(axis=1, keepdims=True) / (x * x).sum(axis=1, keepdims=True)

    values, term = (array - slope(array, other) * other for array in (values, term))
    found = slope(values, term)
    variance = ((values - found * term) ** 2).mean(axis=1) / (term**2).sum(axis=1)
    return np.nan_to_num(found * np.maximum(0, 1 - 6 * variance[:, None] / found**2))


class Skewed(Frame):
    """Applies centre + scale (z + skew bend(z)) to each coordinate, and then another frame."""

    def __init__(self, outer: Frame, parameters: np.ndarray) -> None:
        self.outer, self.parameters = outer, parameters
        self._centre, self._scale, self._skew = parameters[0], np.exp(parameters[1]), parameters[2]

    @classmethod
    def unbent(cls, outer: Frame, size: int) -> "Skewed":
        """Return the outer frame as it is."""
        return cls(outer, np.zeros((3, size, 1)))

    @property
    def strongest(self) -> float:
        """The largest skew of any coordinate."""
        return float(np.abs(self._skew).max())

    def improved(self, found: Probe) -> "Skewed":
        """Take out each coordinate's own part in the residuals of a probe of this frame."""
        z, even, odd = found.z, found.even, found.odd
        bend = _coefficient(even, z * z - 1, np.ones_like(z))
        shift = (even - bend * (z * z - 1)).mean(axis=1, keepdims=True)
        stretch = _coefficient(odd, z, z**3 - 3 * z)
        change = self._scale * shift, np.clip(stretch / 2, -0.3, 0.3), bend / (3 * _CURVE)
        parameters = self.parameters + change
        parameters[2] = np.clip(parameters[2], -_MOST_SKEW, _MOST_SKEW)
        return Skewed(self.outer, parameters)

    def place(self, z: np.ndarray) -> Placed:
        """Map standard points to the target's coordinates."""
        bend = np.sqrt(_KNEE + z * z)
        placed = self.outer.place(self._centre + self._scale * (z + self._skew * (bend - _LEVEL)))
        tilt = self._skew / bend
        slope = 1 + tilt * z

        def pull(gradient: np.ndarray) -> np.ndarray:
            return placed.pull(gradient) * self._scale * slope + _KNEE * tilt / (bend**2 * slope)

        log_jacobian = np.log(slope).sum(axis=0) + self.parameters[1].sum()
        return Placed(placed.points, placed.log_jacobian + log_jacobian, pull)
