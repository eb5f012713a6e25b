"""What inference needs of a posterior. Points are the columns of a (size, batch) array."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# Near the cube root of the machine's precision, where a central difference is most accurate.
_DIFFERENCE_STEP = 1e-5
_EXPENSIVE, _COST_PER_COORDINATE = 150_000, 100


class Expansion(NamedTuple):
    """The log density at a point, its gradient, and its negative Hessian (dense or sparse)."""

    value: float
    gradient: np.ndarray
    curvature: Any


class Target(ABC):
    """An unnormalised log density. Outside its support it is -inf or NaN."""

    size: int
    #: Rough count of elementwise operations per gradient, a clock that is the same on every run.
    cost: float
    #: Whether a pass over the data costs much the same however little is asked of it.
    streamed = False
    #: The most that a Newton step may move any coordinate before the density is consulted.
    longest_step = np.inf
    #: The coordinates in which the density repeats every 2π.
    angles: Sequence[int] = ()

    @property
    def work(self) -> float:
        """The cost of a gradient, with that of taking its point through a frame."""
        return self.cost + _COST_PER_COORDINATE * self.size

    @property
    def expensive(self) -> bool:
        """Whether the thousands of evaluations of a correction would take about a second."""
        return self.work > _EXPENSIVE or self.streamed

    @abstractmethod
    def density(self, points: np.ndarray) -> np.ndarray:
        """Return the log density at each point."""

    @abstractmethod
    def gradient(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density and its gradient at each point."""

    def force(self, points: np.ndarray) -> np.ndarray:
        """Return the gradient alone."""
        return self.gradient(points)[1]

    def supports(self, points: np.ndarray) -> np.ndarray:
        """Tell which points may have mass, without a pass over large data."""
        return np.isfinite(self.density(points))

    def expand(self, point: np.ndarray) -> Expansion:
        """Expand to second order, by differences of the gradient unless overridden."""
        value, gradient = self.gradient(point[:, None])
        steps = _DIFFERENCE_STEP * np.maximum(np.abs(point), 1)
        # The first round only finds each coordinate's own scale.
        for _ in range(2):
            forces = self.force(point[:, None] + np.hstack([np.diag(steps), -np.diag(steps)]))
            curvature = (forces[:, self.size :] - forces[:, : self.size]) / (2 * steps)
            diagonal = np.abs(np.diag(curvature))
            steps = np.where(diagonal > 0, 10 * _DIFFERENCE_STEP / np.sqrt(diagonal), steps)
        return Expansion(value[0], gradient[:, 0], (curvature + curvature.T) / 2)

    def sketch(self, rows: int) -> "Target | None":
        """Return a stand-in from about this many rows of the data, if it has many more."""
        return None

    def narrowed(self, frame: Any) -> "tuple[Target, np.ndarray] | None":
        """Return the target on the span of a basis, outside which the frame's normal is exact."""
        return None

    @property
    def is_concave(self) -> bool:
        """Whether the log density is known to have at most one mode."""
        return False
