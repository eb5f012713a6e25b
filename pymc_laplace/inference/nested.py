"""Integrate the leading coordinates of a target out by a Laplace approximation."""

from itertools import combinations

import numpy as np
from scipy import sparse

from pymc_laplace.inference.mode import Mode, NoModeError, approach, newton
from pymc_laplace.inference.precision import Elimination
from pymc_laplace.inference.target import Expansion, Target

# The log-determinant moves with the inner point to first order, so that must be found closely.
_INNER_TOLERANCE = 1e-11
# The decrement at which the marginal's mode is found; one more step is then taken.
_OUTER_TOLERANCE = 1e-3
# The step of the marginal's differences, in its conditional standard deviations.
_STEP = 0.05


class _Conditional(Target):
    """The inner coordinates at fixed outer ones."""

    def __init__(self, joint: Target, outer: np.ndarray) -> None:
        self.joint, self.outer = joint, outer
        self.size, self.cost, self.streamed = joint.size - len(outer), joint.cost, joint.streamed

    def _whole(self, points: np.ndarray) -> np.ndarray:
        return np.concatenate([points, np.repeat(self.outer[:, None], points.shape[1], axis=1)])

    def density(self, points: np.ndarray) -> np.ndarray:
        return self.joint.density(self._whole(points))

    def gradient(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = self.joint.gradient(self._whole(points))
        return values, gradients[: self.size]

    def expand(self, point: np.ndarray) -> Expansion:
        value, gradient, curvature = self.joint.expand(np.concatenate([point, self.outer]))
        if curvature.shape[0] > self.size:
            curvature = curvature[: self.size, : self.size]
        return Expansion(value, gradient[: self.size], curvature)


class Marginal(Target):
    """The Laplace marginal of a joint target's trailing coordinates.

    Parameters
    ----------
    joint
        A target whose curvature covers the inner coordinates only.
    start
        A starting point for all coordinates.
    priority
        For each inner coordinate, how late it should be eliminated.
    """

    # Outer coordinates are mostly logs of scales, and an inner search far out is slow.
    longest_step = 2.0

    def __init__(self, joint: Target, start: np.ndarray, priority: np.ndarray) -> None:
        self.joint, self.inner_size = joint, len(priority)
        self.size, self.cost = joint.size - self.inner_size, np.inf
        self.start = start[self.inner_size :]
        # Away from the start's zeros, so that no entry of the pattern vanishes by accident.
        nudge = np.random.default_rng(0).uniform(0.01, 0.02, joint.size)
        curvature = joint.expand(start + nudge).curvature[: self.inner_size, : self.inner_size]
        self._elimination = (
            Elimination.of(curvature, priority) if sparse.issparse(curvature) else None
        )
        self._inner_start = start[: self.inner_size]
        self._steps = 0.01 * np.maximum(1, np.abs(self.start))
        self._anchor: tuple[np.ndarray, Mode] | None = None
        self._latest: tuple[np.ndarray, Mode] | None = None
        #: The derivative of the inner mode in the outer coordinates, at the last expansion.
        self.slopes = np.zeros((self.inner_size, self.size))

    def conditional(self, outer: np.ndarray, guess: np.ndarray | None = None) -> Mode:
        """Return the inner mode at these outer coordinates, or raise `NoModeError`."""
        if self._latest and np.array_equal(self._latest[0], outer):
            return self._latest[1]
        target = _Conditional(self.joint, outer)
        if self._anchor:
            at, mode = self._anchor
            if guess is None:
                trust = min(1, 1 / max(np.abs(outer - at).max(), 1e-9))
                guess = mode.point + trust * self.slopes @ (outer - at)
            if self._elimination and not self.joint.streamed:
                guess = approach(target, guess, mode.precision, _INNER_TOLERANCE / 3)
        start = self._inner_start if guess is None else guess
        self._latest = outer.copy(), newton(target, start, _INNER_TOLERANCE, self._elimination)
        return self._latest[1]

    def density(self, points: np.ndarray) -> np.ndarray:
        """Return the log marginal density at each point; -inf where the inner search fails."""
        values = np.full(points.shape[1], -np.inf)
        for index, outer in enumerate(points.T):
            try:
                values[index] = self.conditional(outer).log_evidence
            except NoModeError:
                continue
        return values

    def gradient(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log marginal density and its gradient at each point."""
        values, gradients, _ = zip(*map(self.expand, points.T), strict=True)
        return np.array(values), np.stack(gradients, axis=1)

    def expand(self, point: np.ndarray) -> Expansion:
        """Expand by differences of the marginal, whose log-determinant has no cheap derivative."""
        centre, steps = self.conditional(point), self._steps
        self._anchor = point, centre
        offsets = np.diag(steps)
        up = [self.conditional(point + offset) for offset in offsets]
        down = [
            self.conditional(point - offset, 2 * centre.point - mode.point)
            for offset, mode in zip(offsets, up, strict=True)
        ]
        rise, fall = (
            np.array([m.log_evidence for m in side]) - centre.log_evidence for side in (up, down)
        )
        curvature = np.diag(-(rise + fall) / steps**2)
        for i, j in combinations(range(self.size), 2):
            guess = up[i].point + up[j].point - centre.point
            corner = self.conditional(point + offsets[i] + offsets[j], guess).log_evidence
            twist = corner - centre.log_evidence - rise[i] - rise[j]
            curvature[i, j] = curvature[j, i] = -twist / (steps[i] * steps[j])
        for i in range(self.size):
            self.slopes[:, i] = (up[i].point - down[i].point) / (2 * steps[i])
        self._steps = np.minimum(_STEP / np.sqrt(np.abs(curvature.diagonal())), 3 * steps)
        return Expansion(centre.log_evidence, (rise - fall) / (2 * steps), curvature)

    def find_mode(self) -> Mode:
        """Return the marginal's mode; blame for a failure covers all the joint's coordinates."""
        try:
            return newton(self, self.start, _OUTER_TOLERANCE)
        except NoModeError as error:
            blame = np.zeros(self.joint.size)
            outer = len(error.blame) == self.size
            blame[slice(self.inner_size, None) if outer else slice(self.inner_size)] = error.blame
            raise NoModeError(error.reason, blame) from None
