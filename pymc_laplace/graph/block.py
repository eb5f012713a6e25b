"""The curvature of a model's effects, at a batch of points."""

from contextlib import suppress
from itertools import combinations
from typing import Any

import numpy as np
from scipy import sparse

from pymc_laplace.backend.derivatives import NoDerivativeError
from pymc_laplace.backend.sparsity import Colouring
from pymc_laplace.graph.assembly import Assembly, TooLargeError
from pymc_laplace.graph.density import GraphDensity
from pymc_laplace.graph.model import ModelGraph
from pymc_laplace.inference import settings
from pymc_laplace.inference.density import Cost
from pymc_laplace.inference.linalg.dense import require_small, unit_scale

# Assembling one exact sparse curvature takes SciPy this many nanoseconds, besides the arithmetic.
_ASSEMBLY = 3e6
_DENSE_SIZE = 24


def _refuse_crossed(graph: ModelGraph, pattern: Any) -> None:
    """Refuse two large factors that are crossed, before the long search for an order."""
    large = [
        b
        for b in graph.blocks
        if b.at.stop <= pattern.shape[0] and b.start.size > settings.MAX_DENSE_SIZE
    ]
    for first, second in combinations(large, 2):
        # Each level of a nested factor meets one level of the other, in each of its columns.
        if pattern[first.at, second.at].nnz > 2 * first.start.size * second.start[0].size:
            remedy = f"Merge levels of {second.name}, or use pm.sample."
            require_small(
                second.start.size, f"effects in {second.name}, crossed with {first.name}", remedy
            )


class GraphBlock:
    """A density's leading `inner` coordinates, as the inference's `Block`.

    Curvatures come from PyTensor's second derivatives, for all the points at once or for one at a
    time, or from differences of the gradient along a few directions: whichever is quickest.
    """

    def __init__(self, density: GraphDensity, is_quadratic: bool) -> None:
        self._density, self._is_quadratic = density, is_quadratic
        self.size = size = density.inner or 0
        point = density.graph.start
        self.low_rank, self._colouring = np.zeros((size, 0)), None
        # For a few coordinates, finding the pattern would take longer than ignoring it.
        is_small = size <= _DENSE_SIZE or not density.has_gradient
        pattern = (
            sparse.csr_array(np.ones((size, size), bool)) if is_small else self._pattern(point)
        )
        density = self._density
        pattern = (pattern + pattern.T + sparse.eye_array(size, dtype=bool)).tocsr()
        pattern.sort_indices()
        _refuse_crossed(density.graph, pattern)
        rows = np.repeat(np.arange(size), np.diff(pattern.indptr))
        self._lower = np.flatnonzero(rows >= pattern.indices)
        self.entries = rows[self._lower], pattern.indices[self._lower]

        # One exact curvature at a time, unless either way with batches is quicker.
        point_cost, sides = density.cost.point, 1 if is_quadratic else 2
        self.cost = Cost(density.cost.call, _ASSEMBLY + 4 * point_cost + 100 * len(rows))
        self._assembly, differenced = None, sides * Colouring.fewest(pattern) * point_cost
        if differenced > density.cost.call / 2 and density.has_gradient and not density.is_lazy:
            with suppress(NoDerivativeError, TooLargeError):
                assembly = Assembly(density, self.entries)
                assembly(point[:, None])
                if assembly.cost.point < min(self.cost.point, differenced):
                    self._assembly, self.cost = assembly, assembly.cost
        if differenced < self.cost.point:
            colouring = Colouring(pattern)
            cost = (1 + sides * colouring.directions.shape[1]) * (point_cost + 5 * size)
            if cost < self.cost.point:
                self._assembly, self._colouring, self.cost = (
                    None,
                    colouring,
                    Cost(2 * density.cost.call, cost),
                )
        # Differences take their steps from the scale that they themselves find.
        self._scale = np.ones(size)
        for _ in range(2 if self._colouring else 0):
            diagonal = self.expand(point[:, None])[2][np.equal(*self.entries), 0]
            self._scale = unit_scale(np.nan_to_num(diagonal, posinf=0, neginf=0))

    def _pattern(self, point: np.ndarray) -> Any:
        """Return the sparse part's pattern. What a penalty on a sum adds is kept as rank one."""
        density = self._density
        if not density.summed:
            return density.pattern()
        matrix = density.expand(point).curvature
        move = np.zeros((density.size, 1))
        move[: self.size, 0] = settings.CURVATURE_STEP * unit_scale(matrix.diagonal())
        move *= np.random.default_rng(0).uniform(size=move.shape)
        forces = density.force(point[:, None] + np.hstack([-move, move]))[: self.size]
        product = (forces[:, 0] - forces[:, 1]) / 2
        rest, columns = product - matrix @ move[: self.size, 0], []
        for at in density.summed:
            columns.append(np.zeros(self.size))
            columns[-1][at] = np.sqrt(max(0, rest[at].mean() / move[at].sum()))
            rest[at] -= columns[-1][at] ** 2 * move[at].sum()
        if np.linalg.norm(rest) < settings.NEARBY * np.linalg.norm(product):
            self.low_rank = np.array(columns).T
        else:
            # The sums enter in some other way, as in centring, and the curvature really is dense.
            self._density = GraphDensity(density.graph, self.size, sums_apart=False)
        return self._density.pattern()

    def gradient(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density and the block's gradient at each point."""
        return self._density.inner_gradient(points)

    def expand(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the log density, the block's gradient and the entries, at each point."""
        if self._assembly:
            return self._assembly(points)
        if self._colouring is None:
            values, gradients, matrices = zip(*map(self._density.expand, points.T), strict=True)
            entries = [matrix[self.entries] for matrix in matrices]
            return np.array(values), np.stack(gradients, axis=1), np.stack(entries, axis=1)
        size, batch, colouring = self.size, points.shape[1], self._colouring
        values, gradients = self.gradient(points)
        # A quadratic's differences are exact, and long steps lose fewer digits.
        steps = self._scale[:, None] + settings.NEARBY * np.abs(points[:size])
        steps *= 1 if self._is_quadratic else settings.CURVATURE_STEP
        moves = colouring.directions[..., None] * steps[:, None]

        def forces(side: int) -> np.ndarray:
            moved = np.repeat(points[:, None], moves.shape[1], axis=1)
            moved[:size] += side * moves
            return self._density.inner_gradient(moved.reshape(len(points), -1), "force")[1].reshape(
                size, -1, batch
            )

        if self._is_quadratic:
            products = gradients[:, None] - forces(1)
        else:
            products = (forces(-1) - forces(1)) / 2
        for u in self.low_rank.T:
            products -= u[:, None, None] * np.tensordot(u, moves, 1)
        row, colour, moved = (index[self._lower] for index in (*colouring.read, colouring.moved))
        return values, gradients, products[row, colour] / steps[moved]
