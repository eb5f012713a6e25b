"""A generalised linear model with few rows, on the subspace that those rows can see.

Under a normal prior the posterior is exactly its Laplace approximation in every other direction.
"""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import numpy as np

from pymc_laplace.graph.rowfunction import Wanted, product
from pymc_laplace.graph.rowsum import RowSum
from pymc_laplace.inference.density import Cost, Density, Problem
from pymc_laplace.inference.optimize.newton import Mode
from pymc_laplace.inference.transforms.base import Gaussian, TransformedDensity


def seen_size(sums: Sequence[RowSum]) -> int:
    """Bound the number of directions in which the sums vary."""
    return sum(min(p.length, t.rows) * p.width for t in sums for p in t.function.pieces)


def _premultiplied(total: RowSum, heads: list[np.ndarray]) -> tuple[RowSum, list[np.ndarray]]:
    """Move each design that has more columns than rows into its head."""
    arrays, heads = total.function.prepare(total.arrays), copy(heads)
    for number, piece in enumerate(total.function.pieces):
        if piece.design is not None and piece.length > total.rows:
            heads[number] = product(arrays[piece.design], heads[number]).swapaxes(0, 1)
            arrays[piece.design] = np.eye(total.rows)
    return RowSum(total.function, arrays), heads


class Narrowed(Density):
    """The density of u, for the whitened point `basis @ u` plus normal noise orthogonal to it.

    Parameters
    ----------
    density
        A `GraphDensity` whose heads are affine and whose other terms are quadratic.
    normal
        Its Laplace approximation.
    """

    def __init__(self, density: Any, normal: Gaussian) -> None:
        points = normal.centre[:, None] + np.insert(normal.precision.root, 0, 0, axis=1)
        self._terms = [
            _premultiplied(total, heads)
            for total, heads in zip(density.sums.values(), density.heads(points), strict=True)
        ]
        flat = np.concatenate([h.reshape(-1, h.shape[-1]) for _, hs in self._terms for h in hs])
        self._centre = flat[:, :1]
        self.basis, self._pull = np.linalg.qr((flat[:, 1:] - self._centre).T)
        self.size = len(self._pull)
        point = sum(total.cost for total, _ in self._terms) + self.size**2 / 2
        self.cost = Cost(density.cost.call, point)

        # What the rows leave over is quadratic, so its gradient at the unit vectors fixes it.
        units = np.eye(self.size, self.size + 1, 1)
        values, gradients = TransformedDensity(density, normal).gradient(self.basis @ units)
        row_values, row_gradients = self._rows("gradient", units)
        rest = self.basis.T @ gradients - row_gradients
        self._slope, self._bend = rest[:, :1], rest[:, 1:] - rest[:, :1]
        unseen = density.size - self.size
        self._level = values[0] - row_values[0] + unseen / 2 * np.log(2 * np.pi)

    def _rows(self, wanted: Wanted, points: np.ndarray) -> tuple[Any, np.ndarray]:
        flat, batch = self._centre + self._pull.T @ points, points.shape[1]
        value, slopes, start = 0, [], 0
        for total, examples in self._terms:
            heads = []
            for example in examples:
                stop = start + example[..., 0].size
                heads.append(flat[start:stop].reshape(*example.shape[:2], batch))
                start = stop
            sums = total(wanted, heads)
            value = value + sums.get("value", 0)
            slopes += [sums[number].reshape(-1, batch) for number in range(len(heads))]
        return value, self._pull @ np.concatenate(slopes)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the log density at each point."""
        return self.gradient(points)[0]

    def gradient(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density and its gradient at each point."""
        values, gradients = self._rows("gradient", points)
        bent = self._bend @ points
        rest = self._level + ((self._slope + bent / 2) * points).sum(axis=0)
        return values + rest, gradients + self._slope + bent

    def force(self, points: np.ndarray) -> np.ndarray:
        """Return the gradient alone."""
        return self._rows("force", points)[1] + self._slope + self._bend @ points


def narrow(density: Any, mode: Mode) -> tuple[Problem, Callable]:
    """Return the problem on the directions that the rows see, and a map that adds the others."""
    narrowed = Narrowed(density, mode.transform)

    def widen(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        z = rng.standard_normal((density.size, points.shape[1]))
        z += narrowed.basis @ (points - narrowed.basis.T @ z)
        return mode.transform.apply(z)

    def normal(count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((narrowed.size, count))

    return Problem(narrowed, np.zeros(narrowed.size), normal, log_concave=True), widen
