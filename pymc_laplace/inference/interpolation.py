"""Smooth functions of a few hyperparameters, fitted to what was found along their axes."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from scipy.interpolate import CubicSpline

from pymc_laplace.inference.frames import Frame, Placed

_POWERS = np.linspace(0.45, 2.5, 42)


class Basis:
    """One, then natural splines along each axis that vanish at zero, then pairwise products."""

    def __init__(self, knots: list[np.ndarray]) -> None:
        self.knots = knots
        self.splines = [CubicSpline(k, np.eye(len(k))[:, k != 0], bc_type="natural") for k in knots]
        self.pairs = list(combinations(range(len(knots)), 2))

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the features (feature, point) and their slopes (axis, feature, point)."""
        count = 1 + sum(len(k) - 1 for k in self.knots) + len(self.pairs)
        values, slopes = np.ones((count, x.shape[1])), np.zeros((len(x), count, x.shape[1]))
        row = 1
        for axis, (knots, spline) in enumerate(zip(self.knots, self.splines, strict=True)):
            inside, rows = np.clip(x[axis], knots[0], knots[-1]), slice(row, row + len(knots) - 1)
            slopes[axis, rows] = spline(inside, 1).T
            values[rows] = spline(inside).T + (x[axis] - inside) * slopes[axis, rows]
            row = rows.stop
        # A bounded stand-in for x keeps interactions tame far out.
        squashed = np.tanh(x / 3)
        soft, slope = 3 * squashed, 1 - squashed**2
        for at, (i, j) in enumerate(self.pairs, row):
            values[at] = soft[i] * soft[j]
            slopes[i, at], slopes[j, at] = slope[i] * soft[j], soft[i] * slope[j]
        return values, slopes


class Tails(Frame):
    """Stretches each side of each axis by ((1 + |z|)^p - 1) / p, as Yeo and Johnson do.

    The log of a scale has an exponential tail towards zero, which p = 2 makes normal.
    """

    def __init__(self, powers: np.ndarray) -> None:
        self.left, self.right = powers[0, :, None], powers[1, :, None]

    @classmethod
    def fitted(cls, knots: Sequence[np.ndarray], falls: Sequence[np.ndarray]) -> "Tails":
        """Choose the powers under which the log density falls at the knots as a normal's would."""
        powers = np.ones((2, len(knots)))
        for axis, (x, fall) in enumerate(zip(knots, falls, strict=True)):
            for side, on in enumerate((x < 0, x > 0)):
                z = (1 + _POWERS[:, None] * np.abs(x[on])) ** (1 / _POWERS[:, None]) - 1
                misfit = (z - np.sqrt(2 * fall[on])) ** 2 @ np.exp(-fall[on] / 4)
                powers[side, axis] = _POWERS[np.argmin(misfit + 1e-6 * np.abs(_POWERS - 1))]
        return cls(powers)

    def place(self, z: np.ndarray) -> Placed:
        """Map standard points to the stretched coordinates."""
        power, sign, base = np.where(z < 0, self.left, self.right), np.sign(z), 1 + np.abs(z)
        log_slope = (power - 1) * np.log(base)
        slope = np.exp(log_slope)
        return Placed(
            sign * (base * slope - 1) / power,
            log_slope.sum(axis=0),
            lambda gradient: gradient * slope + sign * (power - 1) / base,
        )
