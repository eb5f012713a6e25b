"""The `Transform` interface, its linear and composite kinds, and a density seen through one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pymc_laplace.inference import settings
from pymc_laplace.inference.density import Cost, Density, valid
from pymc_laplace.inference.linalg.dense import Precision
from pymc_laplace.parallel import map_shares, workers


class Mapped(NamedTuple):
    """The result of a transform."""

    points: np.ndarray
    log_jacobian: Any
    #: From a density's gradient at `points` to the transformed density's, Jacobian included.
    pullback: Callable[[np.ndarray], np.ndarray]


class Transform(ABC):
    """A bijection from standard coordinates to a density's."""

    #: Nanoseconds to take one point forward and its gradient back.
    cost: float

    @abstractmethod
    def forward(self, z: np.ndarray) -> Mapped:
        """Map standard points to the density's coordinates."""

    def apply(self, z: np.ndarray) -> np.ndarray:
        """Return the mapped points alone, however many."""
        cost = Cost(settings.NUMPY_CALL, self.cost)
        return in_pieces(lambda piece: (self.forward(piece).points,), z, cost)[0]

    def tangents(self, directions: np.ndarray, centre: Any = 0) -> np.ndarray:
        """Map directions at a standard point to the density's coordinates."""
        origin, step = np.zeros((len(directions), 1)) + centre, settings.NEARBY
        return (self.apply(origin + step * directions) - self.forward(origin).points) / step


class Gaussian(Transform):
    """Turns a standard normal into the one with this centre and precision."""

    def __init__(self, centre: np.ndarray, precision: Precision) -> None:
        self.centre, self.precision = centre, precision
        self.cost = len(centre) * (5 + len(centre) / settings.BLAS_SPEED)

    def forward(self, z: np.ndarray) -> Mapped:
        """Map standard points to the density's coordinates."""
        points = self.centre[:, None] + self.precision.colour(z)
        return Mapped(points, -0.5 * self.precision.log_det, self.precision.whiten_gradient)


class Affine(Transform):
    """centre + root @ z."""

    def __init__(self, centre: np.ndarray, root: np.ndarray) -> None:
        self._centre, self._root, self._log_det = centre[:, None], root, np.linalg.slogdet(root)[1]
        self.cost = 2 * root.size / settings.BLAS_SPEED

    def forward(self, z: np.ndarray) -> Mapped:
        """Map standard points to the density's coordinates."""
        return Mapped(self._centre + self._root @ z, self._log_det, self._root.T.__matmul__)


class Composed(Transform):
    """Applies `first` to the coordinates from `start` on, and then `second` to all."""

    def __init__(self, first: Transform, second: Transform, start: int = 0) -> None:
        self.first, self.second, self._start = first, second, start
        self.cost = first.cost + second.cost

    def forward(self, z: np.ndarray) -> Mapped:
        """Map standard points to the density's coordinates."""
        start = self._start
        first = self.first.forward(z[start:])
        second = self.second.forward(
            np.vstack([z[:start], first.points]) if start else first.points
        )

        def pullback(gradient: np.ndarray) -> np.ndarray:
            gradient = second.pullback(gradient)
            if not start:
                return first.pullback(gradient)
            gradient[start:] = first.pullback(gradient[start:])
            return gradient

        return Mapped(second.points, first.log_jacobian + second.log_jacobian, pullback)


class TransformedDensity(Density):
    """A density in a transform's standard coordinates. Its mass is unchanged; NaN becomes -inf."""

    def __init__(self, density: Density, transform: Transform) -> None:
        self.density, self.transform, self.size = density, transform, density.size
        point = density.cost.point + transform.cost
        # A transform that is much of the work also makes many calls.
        self.cost = Cost(density.cost.call * (1 + 3 * transform.cost / point), point)

    def after(self, first: Transform) -> "TransformedDensity":
        """Return the density with one more transform in front."""
        return TransformedDensity(self.density, Composed(first, self.transform))

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the log density at each point."""

        def evaluate(z: np.ndarray) -> tuple:
            mapped = self.transform.forward(z)
            return (valid(self.density.log_density(mapped.points) + mapped.log_jacobian),)

        return in_pieces(evaluate, points, self.cost)[0]

    def gradient(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density and its gradient at each point."""

        def evaluate(z: np.ndarray) -> tuple:
            mapped = self.transform.forward(z)
            values, gradients = self.density.gradient(mapped.points)
            return valid(values + mapped.log_jacobian), mapped.pullback(gradients)

        values, gradients = in_pieces(evaluate, points, self.cost)
        return values, gradients

    def force(self, points: np.ndarray) -> np.ndarray:
        """Return the gradient alone."""

        def evaluate(z: np.ndarray) -> tuple:
            mapped = self.transform.forward(z)
            return (mapped.pullback(self.density.force(mapped.points)),)

        return in_pieces(evaluate, points, self.cost)[0]

    def supports(self, points: np.ndarray) -> np.ndarray:
        """Tell which points may have mass."""
        return self.density.supports(self.transform.apply(points))


def in_pieces(
    function: Callable[[np.ndarray], tuple], points: np.ndarray, cost: Cost, width: int = 0
) -> Sequence[np.ndarray]:
    """Split a batch to stay in cache and to use every core, where that repays the extra calls.

    `width` is how many numbers a point needs, if more than its own. Outputs have the batch last.
    """
    batch, width = points.shape[1], max(width, len(points))
    count = int(min(batch * width / settings.IN_CACHE, batch * cost.point / cost.call))
    if batch * cost.point > settings.WORTH_THREADS * cost.call:
        count = -(-max(count, 1) // workers()) * workers()
    count = min(count, batch // settings.SHORTEST_BATCH)
    count = min(max(count, batch * width // settings.IN_MEMORY), batch)
    if count < 2:
        return function(points)
    pieces = np.array_split(points, count, axis=1)
    shares = map_shares(lambda own: [function(piece.copy()) for piece in own], pieces)
    parts = [part for share in shares for part in share]
    return [np.concatenate(outputs, axis=-1) for outputs in zip(*parts, strict=True)]


def squared_norm(z: np.ndarray) -> np.ndarray:
    """Return the squared length of each column."""
    return np.einsum("ij,ij->j", z, z)


def standard_log_density(z: np.ndarray) -> np.ndarray:
    """Return the standard normal log density of each column."""
    return -0.5 * (squared_norm(z) + len(z) * np.log(2 * np.pi))
