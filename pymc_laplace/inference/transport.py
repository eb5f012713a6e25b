"""A frame for a hierarchy, in which the effects' centre and scale follow the hyperparameters.

Given hyperparameters h, the inner Laplace approximation draws m(h) + s(h) R(h) (t(h) z), in the
notation of `Precision`. Solving for that at every draw would be slow, so m, s and t are found
along each axis of h and interpolated, and R is held at the mode. Any smooth interpolant gives an
exact change of variables; its quality only sets how much is left for the corrections to do.
"""

from itertools import combinations

import numpy as np
from scipy.interpolate import CubicSpline

from pymc_laplace.inference.frames import Frame, Placed
from pymc_laplace.inference.mode import Mode, NoModeError
from pymc_laplace.inference.nested import Marginal

# Where each axis is explored, in its standard deviations, until the density has fallen this far.
_KNOTS, _FALL = (1.0, 2.0, 3.2, 5.0, 8.0, 13.0), 9.0
# An axis along which the scales change less than this per sd needs no more than its curvature.
_GENTLE, _GENTLE_KNOT = 0.06, 2.0
_CORNER = 1.5


def _soft(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a bounded stand-in for x, which keeps interactions tame far out, and its slope."""
    squashed = np.tanh(x / 3)
    return 3 * squashed, 1 - squashed**2


class _Basis:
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
        soft, slope = _soft(x)
        for at, (i, j) in enumerate(self.pairs, row):
            values[at] = soft[i] * soft[j]
            slopes[i, at], slopes[j, at] = slope[i] * soft[j], soft[i] * slope[j]
        return values, slopes


class Transport(Frame):
    """The frame of a nested Laplace approximation, over the joint's coordinates."""

    def __init__(self, marginal: Marginal, mode: Mode) -> None:
        self.outer, self.inner_size = mode, marginal.inner_size
        self._sd = np.linalg.norm(mode.precision.square_root, axis=1)
        self.centre = marginal.conditional(mode.point)
        found = {(0.0,) * marginal.size: _summary(self.centre)}

        def visit(x: np.ndarray, guess: np.ndarray | None = None) -> Mode:
            inner = marginal.conditional(mode.point + self._sd * x, guess)
            found[tuple(x)] = _summary(inner)
            return inner

        knots, gentle = [], self._sd < _GENTLE
        for axis, unit in enumerate(np.eye(marginal.size)):
            reached = [0.0]
            for side in (-1, 1):
                inner = None
                for distance in (_GENTLE_KNOT,) if gentle[axis] else _KNOTS:
                    try:
                        inner = visit(side * distance * unit, inner.point if inner else None)
                    except NoModeError:
                        break  # past a boundary; the spline carries on in a line
                    reached.append(side * distance)
                    if distance > 3 and inner.log_evidence < mode.value - _FALL:
                        break
            if len(reached) == 1:
                raise NoModeError("rough", np.r_[np.zeros(self.inner_size), unit])
            knots.append(np.sort(reached))
        self._basis = _Basis(knots)
        for i, j in self._basis.pairs:
            for sides in ((1, -1),) if gentle[i] or gentle[j] else ((1, -1), (-1, 1)):
                corner = np.zeros(marginal.size)
                corner[[i, j]] = _CORNER * np.array(sides)
                try:
                    visit(corner)
                except NoModeError:
                    continue
        self._fit(np.array(list(found)).T, np.stack(list(found.values()), axis=-1))

    def _fit(self, x: np.ndarray, summaries: np.ndarray) -> None:
        centres, log_scales, log_spreads = summaries
        scales = np.exp(log_scales)
        # A standardised effect that the data pin down has a centre proportional to its scale, and
        # a coefficient a steady one. Each is interpolated in the form that is closer to a line.
        line = np.vstack([np.ones(x.shape[1]), x])
        bend = np.eye(x.shape[1]) - np.linalg.pinv(line) @ line
        plain, relative = np.abs(centres @ bend / scales), np.abs(centres / scales @ bend)
        self._relative = (relative.sum(axis=1) < plain.sum(axis=1))[:, None]
        centres = np.where(self._relative, centres / scales, centres)
        fitted = np.vstack([centres, log_scales, log_spreads])
        self._coefficients = fitted @ np.linalg.pinv(self._basis(x)[0])
        self._log_det = self._coefficients[self.inner_size :].sum(axis=0)

    def place(self, z: np.ndarray) -> Placed:
        """Map standard points to the joint's coordinates."""
        size, root, factor = (
            self.inner_size,
            self.outer.precision.square_root,
            self.centre.precision,
        )
        offsets = root @ z[size:]
        features, slopes = self._basis(offsets / self._sd[:, None])
        fitted = self._coefficients @ features
        np.exp(fitted[size:], out=fitted[size:])
        centre, scale, spread = fitted[:size], fitted[size : 2 * size], fitted[2 * size :]
        spread_out = spread * z[:size]
        scaled = scale * (factor.mix(spread_out) + centre * self._relative)
        points = np.vstack([scaled + centre * ~self._relative, self.outer.point[:, None] + offsets])

        def pull(gradient: np.ndarray) -> np.ndarray:
            inner, weighted = gradient[:size], scale * gradient[:size]
            mixed = factor.mix_transposed(weighted)
            parts = np.where(self._relative, weighted, inner), inner * scaled, mixed * spread_out
            by_feature = self._coefficients.T @ np.vstack(parts) + self._log_det[:, None]
            outer = gradient[size:] + (slopes * by_feature).sum(axis=1) / self._sd[:, None]
            return np.vstack([spread * mixed, root.T @ outer])

        return Placed(points, self._log_det @ features - 0.5 * self.outer.precision.log_det, pull)


def _summary(mode: Mode) -> np.ndarray:
    return np.stack([mode.point, np.log(mode.precision.scale), np.log(mode.precision.spread)])
