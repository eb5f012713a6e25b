"""Changes of variables under which a posterior is close to a standard normal."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple, cast

import numpy as np

from pymc_laplace.inference.precision import Precision
from pymc_laplace.inference.target import Target
from pymc_laplace.parallel import map_shares

_BLOCK_ELEMENTS = 100_000
# From this many coordinates, a frame costs about as much as the rows do.
_THREADED_SIZE = 1500
# How many such points go through a frame at a time.
_IN_CACHE = 32


class Placed(NamedTuple):
    """Points mapped out of a frame."""

    points: np.ndarray
    log_jacobian: np.ndarray | float
    #: From a density's gradient at `points` to its gradient in the frame, Jacobian included.
    pull: Callable[[np.ndarray], np.ndarray]


class Frame(ABC):
    """A bijection from standard coordinates to a target's."""

    @abstractmethod
    def place(self, z: np.ndarray) -> Placed:
        """Map standard points to the target's coordinates."""

    def place_all(self, z: np.ndarray) -> np.ndarray:
        """Map many points in place, a block at a time, since each may be very long."""
        step = max(_IN_CACHE, _BLOCK_ELEMENTS // len(z))

        def place(starts: Sequence[int]) -> None:
            for start in starts:
                z[:, start : start + step] = self.place(z[:, start : start + step].copy()).points

        map_shares(place, range(0, z.shape[1], step))
        return z


class Gaussian(Frame):
    """The frame of the normal distribution with this centre and precision."""

    def __init__(self, centre: np.ndarray, precision: Precision) -> None:
        self.centre, self.precision = centre, precision

    def place(self, z: np.ndarray) -> Placed:
        """Map standard points to the target's coordinates."""
        points = self.centre[:, None] + self.precision.colour(z)
        return Placed(points, -0.5 * self.precision.log_det, self.precision.whiten_gradient)


class Affine(Frame):
    """centre + root @ z, with a matrix for root, or a vector for a diagonal one."""

    def __init__(self, centre: np.ndarray, root: np.ndarray) -> None:
        self.centre, self.root = centre, root
        self._log_det = np.linalg.slogdet(root)[1] if root.ndim == 2 else np.log(root).sum()

    def place(self, z: np.ndarray) -> Placed:
        """Map standard points to the target's coordinates."""
        points = self.centre[:, None] + _times(self.root, z)
        return Placed(points, self._log_det, lambda gradient: _times(self.root.T, gradient))

    def after(self, inner: "Affine") -> "Affine":
        """Return the frame that applies `inner` and then this one. Both are diagonal or neither."""
        root = self.root @ inner.root if self.root.ndim == 2 else self.root * inner.root
        return Affine(self.place(inner.centre[:, None]).points[:, 0], root)


def _times(root: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return root @ vectors if root.ndim == 2 else root[:, None] * vectors


def _by_threads[F: Callable](method: F) -> F:
    """Share a batch of long points between the cores, in place of the target's rows."""

    @wraps(method)
    def shared(self: "Warped", points: np.ndarray) -> Any:
        if self.size < _THREADED_SIZE or points.shape[1] < 16 or self.streamed:
            return method(self, points)
        pieces = np.array_split(points, 2 * -(-points.shape[1] // (2 * _IN_CACHE)), axis=1)
        shares = map_shares(lambda own: [method(self, piece.copy()) for piece in own], pieces)
        parts = [part for share in shares for part in share]
        if isinstance(parts[0], tuple):
            return tuple(np.hstack(outputs) for outputs in zip(*parts, strict=True))
        return np.hstack(parts)

    return cast(F, shared)


class Warped(Target):
    """A target seen through a frame. Its total mass is unchanged, and NaN becomes -inf."""

    def __init__(self, target: Target, frame: Frame) -> None:
        self.target, self.frame = target, frame
        self.size, self.cost, self.streamed = target.size, target.cost, target.streamed

    @_by_threads
    def density(self, points: np.ndarray) -> np.ndarray:
        """Return the log density at each point."""
        placed = self.frame.place(points)
        return _valid(self.target.density(placed.points) + placed.log_jacobian)

    @_by_threads
    def gradient(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density and its gradient at each point."""
        placed = self.frame.place(points)
        values, gradients = self.target.gradient(placed.points)
        return _valid(values + placed.log_jacobian), placed.pull(gradients)

    @_by_threads
    def force(self, points: np.ndarray) -> np.ndarray:
        """Return the gradient alone."""
        placed = self.frame.place(points)
        return placed.pull(self.target.force(placed.points))

    def supports(self, points: np.ndarray) -> np.ndarray:
        """Tell which points may have mass."""
        return self.target.supports(self.frame.place(points).points)

    def outward(self, directions: np.ndarray, centre: Any = 0) -> np.ndarray:
        """Map directions at a point of the frame to the coordinates behind it."""
        origin = np.zeros((self.size, 1)) + centre
        middle = self.frame.place(origin).points
        return (self.frame.place_all(origin + 1e-3 * directions) - middle) / 1e-3


def _valid(values: np.ndarray) -> np.ndarray:
    return np.where(values < np.inf, values, -np.inf)


def squared_norm(z: np.ndarray) -> np.ndarray:
    """Return the squared length of each column."""
    return np.einsum("ij,ij->j", z, z)


def standard_log_density(z: np.ndarray) -> np.ndarray:
    """Return the standard normal log density of each column."""
    return -0.5 * (squared_norm(z) + len(z) * np.log(2 * np.pi))
