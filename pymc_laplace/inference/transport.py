"""A frame for a hierarchy, in which the effects' centre and scale follow the hyperparameters.

Given hyperparameters h, the inner Laplace approximation draws m(h) + s(h) R(h) (t(h) z), in the
notation of `Precision`. Solving for that at every draw would be slow, so m, s, R and t are found
along each axis of h and interpolated. Any smooth interpolant gives an exact change of variables;
its quality only sets how much is left for the corrections to do.
"""

from contextlib import suppress
from itertools import combinations

import numpy as np

from pymc_laplace.inference.frames import Frame, Placed
from pymc_laplace.inference.interpolation import Basis, Tails
from pymc_laplace.inference.mixing import Mixing
from pymc_laplace.inference.mode import Mode, NoModeError
from pymc_laplace.inference.nested import Marginal

# Where each axis is explored, in its standard deviations, until the density has fallen this far.
_KNOTS, _FALL = (1.0, 2.0, 3.2, 5.0, 8.0, 13.0, 20.0), 9.0
# An axis along which the scales change less than this per sd needs no more than its curvature.
_GENTLE, _GENTLE_KNOT = 0.06, 2.0
_CORNER = 1.5


def _explore(marginal: Marginal, mode: Mode, sd: np.ndarray) -> dict[tuple, Mode]:
    """Return inner modes along the axes and at corners, by their offsets from the mode in sd."""
    found = {(0.0,) * marginal.size: marginal.conditional(mode.point)}

    def visit(x: np.ndarray, guess: np.ndarray | None = None) -> Mode:
        found[tuple(x)] = inner = marginal.conditional(mode.point + sd * x, guess)
        return inner

    gentle = sd < _GENTLE
    for axis, unit in enumerate(np.eye(marginal.size)):
        before = len(found)
        for side in (-1, 1):
            inner = None
            with suppress(NoModeError):  # past a boundary; the spline carries on in a line
                for distance in (_GENTLE_KNOT,) if gentle[axis] else _KNOTS:
                    inner = visit(side * distance * unit, inner.point if inner else None)
                    if inner.log_evidence < mode.value - _FALL:
                        break
        if len(found) == before:
            raise NoModeError("rough", np.r_[np.zeros(marginal.inner_size), unit])
    for i, j in combinations(range(marginal.size), 2):
        for sides in ((1, -1),) if gentle[i] or gentle[j] else ((1, -1), (-1, 1)):
            corner = np.zeros(marginal.size)
            corner[[i, j]] = _CORNER * np.array(sides)
            with suppress(NoModeError):
                visit(corner)
    return found


class Transport(Frame):
    """The frame of a nested Laplace approximation, over the joint's coordinates."""

    def __init__(self, marginal: Marginal, mode: Mode, bend_tails: bool) -> None:
        self.outer, self.inner_size = mode, marginal.inner_size
        self._sd = np.linalg.norm(mode.precision.square_root, axis=1)
        self._root = mode.precision.square_root / self._sd[:, None]
        found = _explore(marginal, mode, self._sd)
        x, inner = np.array(list(found)).T, list(found.values())
        self.centre = inner[0]
        falls = np.maximum(inner[0].log_evidence - np.array([m.log_evidence for m in inner]), 0)

        on_axis = [~np.delete(x, axis, 0).any(axis=0) for axis in range(len(x))]
        knots = [x[axis, on] for axis, on in enumerate(on_axis)]
        self._basis = Basis([np.sort(k) for k in knots])
        # The axes hold the other hyperparameters fixed, so their falls are the steeper.
        steepness = (np.linalg.inv(self._root) ** 2).sum(axis=0)
        levels = [falls[on] / steep for on, steep in zip(on_axis, steepness, strict=True)]
        self._tails = Tails.fitted(knots, levels) if bend_tails else Tails(np.ones((2, len(x))))

        fit = np.linalg.pinv(self._basis(x)[0])
        factors = [m.precision for m in inner]
        self._mixing = Mixing(factors, fit, np.exp(-np.minimum(falls, 30) / 4))
        centres = np.stack([m.point for m in inner], axis=1)
        scales, spreads = np.stack([(f.scale, f.spread) for f in factors], axis=-1)
        # A standardised effect that the data pin down has a centre proportional to its scale, and
        # a coefficient a steady one. Each is interpolated in the form that is closer to a line.
        line = np.vstack([np.ones(x.shape[1]), x])
        bend = np.eye(x.shape[1]) - np.linalg.pinv(line) @ line
        plain, relative = np.abs(centres @ bend / scales), np.abs(centres / scales @ bend)
        self._relative = (relative.sum(axis=1) < plain.sum(axis=1))[:, None]
        centres = np.where(self._relative, centres / scales, centres)
        self._coefficients = np.vstack([centres, np.log(scales), np.log(spreads)]) @ fit
        self._log_det = self._coefficients[self.inner_size :].sum(axis=0)

    def place(self, z: np.ndarray) -> Placed:
        """Map standard points to the joint's coordinates."""
        size = self.inner_size
        outer = self._tails.place(self._root @ z[size:])
        features, slopes = self._basis(outer.points)
        fitted = self._coefficients @ features
        np.exp(fitted[size:], out=fitted[size:])
        centre, scale, spread = fitted[:size], fitted[size : 2 * size], fitted[2 * size :]
        spread_out = spread * z[:size]
        mixed, unmix = self._mixing(spread_out, features)
        scaled = scale * (mixed + centre * self._relative)
        hyperparameters = self.outer.point[:, None] + self._sd[:, None] * outer.points
        points = np.vstack([scaled + centre * ~self._relative, hyperparameters])

        def pull(gradient: np.ndarray) -> np.ndarray:
            inner, weighted = gradient[:size], scale * gradient[:size]
            unmixed, by_feature = unmix(weighted)
            parts = np.where(self._relative, weighted, inner), inner * scaled, unmixed * spread_out
            by_feature += self._coefficients.T @ np.vstack(parts) + self._log_det[:, None]
            by_offset = self._sd[:, None] * gradient[size:] + (slopes * by_feature).sum(axis=1)
            return np.vstack([spread * unmixed, self._root.T @ outer.pull(by_offset)])

        log_jacobian = self._log_det @ features - 0.5 * self.outer.precision.log_det
        return Placed(points, log_jacobian + outer.log_jacobian, pull)
