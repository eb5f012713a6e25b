"""What inference needs of a posterior. Points are the columns of a (size, batch) array."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from pymc_laplace.inference import settings


class Cost(NamedTuple):
    """Rough nanoseconds for a gradient, counted and not timed, so that a seed fixes a fit."""

    call: float
    point: float

    def of(self, points: float, calls: float = 1) -> float:
        """Return the cost of so many points in so many calls."""
        return calls * self.call + points * self.point

    def affords(self, budget: float, fewest: int, most: int) -> int:
        """Return how many points a budget buys, within limits."""
        return int(np.clip(budget / self.point, fewest, most))


class Expansion(NamedTuple):
    """The log density at a point, its gradient, and its negative Hessian."""

    value: float
    gradient: np.ndarray
    curvature: Any


class Density(ABC):
    """An unnormalised log density, which is -inf or NaN outside its support.

    Only `log_density` is required: derivatives are differenced unless they are overridden.
    """

    size: int
    cost: Cost

    @abstractmethod
    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the log density at each point."""

    def gradient(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density and its gradient at each point."""
        steps = settings.DIFFERENCE_STEP * np.maximum(np.abs(points), 1)
        moves = np.eye(self.size)[..., None] * steps
        up, down = (
            self.log_density((points[:, None] + side * moves).reshape(self.size, -1))
            for side in (1, -1)
        )
        return self.log_density(points), (up - down).reshape(points.shape) / (2 * steps)

    def force(self, points: np.ndarray) -> np.ndarray:
        """Return the gradient alone."""
        return self.gradient(points)[1]

    def supports(self, points: np.ndarray) -> np.ndarray:
        """Tell which points may have mass, without a pass over large data."""
        return np.isfinite(self.log_density(points))

    def expand(self, point: np.ndarray) -> Expansion:
        """Expand to second order."""
        value, gradient = self.gradient(point[:, None])
        steps = settings.DIFFERENCE_STEP * np.maximum(np.abs(point), 1)
        # The first round only finds each coordinate's own scale.
        for _ in range(2):
            forces = self.force(point[:, None] + np.hstack([np.diag(steps), -np.diag(steps)]))
            curvature = (forces[:, self.size :] - forces[:, : self.size]) / (2 * steps)
            diagonal = np.abs(np.diag(curvature))
            steps = np.where(diagonal > 0, settings.CURVATURE_STEP / np.sqrt(diagonal), steps)
        return Expansion(value[0], gradient[:, 0], (curvature + curvature.T) / 2)

    def subsampled(self) -> "Density":
        """Return a cheaper stand-in from some rows of the data, or else the density itself."""
        return self

    def pointwise(self) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
        """Return a function for the density and gradient of one point at a time, for one thread."""

        def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
            values, gradients = self.gradient(point[:, None])
            return values[0], gradients[:, 0]

        return evaluate


class Restricted(Density):
    """A density times a factor between 0 and 1, given as a function for its log and gradient."""

    def __init__(self, density: Density, factor: Callable[[np.ndarray], tuple[Any, Any]]) -> None:
        self.density, self._factor = density, factor
        self.size, self.cost = density.size, density.cost

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the log density at each point."""
        return self.density.log_density(points) + self._factor(points)[0]

    def gradient(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density and its gradient at each point."""
        (values, gradients), (logs, slopes) = self.density.gradient(points), self._factor(points)
        return values + logs, gradients + slopes

    def supports(self, points: np.ndarray) -> np.ndarray:
        """Tell which points may have mass."""
        return self.density.supports(points) & np.isfinite(self._factor(points)[0])


class Block(Protocol):
    """A density's leading coordinates, which are nearly normal given the others.

    Their negative Hessian is a sparse matrix plus `low_rank @ low_rank.T`.
    """

    size: int
    #: The row and column of each entry on or below the sparse matrix's diagonal.
    entries: tuple[np.ndarray, np.ndarray]
    low_rank: np.ndarray
    cost: Cost

    def gradient(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density and the block's gradient at each point."""

    def expand(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the log density, the block's gradient and the entries, at each point."""


@dataclass(frozen=True)
class Problem:
    """A density, with what is known of it beforehand."""

    density: Density
    start: np.ndarray
    #: Draws up to so many points from the prior, with NaN in coordinates that it cannot draw.
    prior: Callable[[int, np.random.Generator], np.ndarray]
    #: Whether it is proved log-concave with no walls; with a block, given the other coordinates.
    log_concave: bool = False
    block: Block | None = None
    #: Whether all that is outside the block is proved to be a scale, in which the marginal is slow.
    only_scales: bool = False
    #: The coordinates whose prior is improper.
    improper: Sequence[int] = ()
    #: The coordinates in which the density repeats every 2π.
    angles: Sequence[int] = ()
    #: From a mode to an easier problem with the same mass, and a map from its draws to this one's.
    simplify: Callable[[Any], tuple["Problem", Callable]] | None = None


def valid(values: np.ndarray) -> np.ndarray:
    """Turn the log densities that are NaN or +inf into -inf."""
    return np.where(values < np.inf, values, -np.inf)


def second_differences(
    function: Callable[[np.ndarray], np.ndarray],
    centre: np.ndarray,
    steps: np.ndarray,
    pairs: bool = True,
) -> Expansion:
    """Expand a function of points in one call, with the columns of `steps` as the unit vectors.

    Without `pairs`, only the curvature's diagonal is found.
    """
    size = len(centre)
    i, j = np.triu_indices(size * pairs, 1)
    moves = np.hstack([steps, steps[:, i] + steps[:, j]])
    values = function(centre[:, None] + np.hstack([np.zeros((size, 1)), moves, -moves]))
    up, down = np.split(values[1:] - values[0], 2)
    bends = -(up + down)
    curvature = np.diag(bends[:size])
    curvature[i, j] = curvature[j, i] = (bends[size:] - bends[i] - bends[j]) / 2
    return Expansion(values[0], (up - down)[:size] / 2, curvature)
