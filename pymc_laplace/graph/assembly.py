"""A block's exact curvature J'A'WAJ - H at a batch of points, by index arrays made once.

The notation is that of `graph.density`. Which products add to which entry never changes, so each
step is one sparse matrix times an array with a column for each point.
"""

from itertools import product
from typing import Any

import numpy as np
from scipy import sparse

from pymc_laplace.backend.sparsity import Colouring
from pymc_laplace.graph.density import GraphDensity
from pymc_laplace.inference import settings
from pymc_laplace.inference.density import Cost


class TooLargeError(Exception):
    """The index arrays would not repay their memory."""


def _pairs(left: Any, right: Any, rows: tuple[Any, Any]) -> tuple[np.ndarray, ...]:
    """Pair each entry in some rows of one CSR matrix with each in the matching rows of another.

    Returns the match that each pair comes from, and the positions of its two entries.
    """
    lengths = np.diff(left.indptr)[rows[0]], np.diff(right.indptr)[rows[1]]
    counts = lengths[0].astype(int) * lengths[1]
    if counts.sum() > settings.IN_MEMORY / 2:
        raise TooLargeError
    match = np.repeat(np.arange(len(counts)), counts)
    first, second = np.divmod(
        np.arange(len(match)) - (np.cumsum(counts) - counts)[match], lengths[1][match]
    )
    return match, left.indptr[rows[0]][match] + first, right.indptr[rows[1]][match] + second


def _summing(targets: np.ndarray, sources: np.ndarray, values: Any, shape: tuple[int, int]) -> Any:
    matrix = sparse.csr_array((values, (targets, sources)), shape)
    return matrix.toarray() if matrix.nnz * settings.BLAS_SPEED > np.prod(shape) else matrix


def _designs(density: GraphDensity, moves: np.ndarray) -> tuple[Any, list[list[int]]]:
    """Return, for each column of W that the block moves, the matrix from the heads to its rows."""
    parts, columns, offset = [], [], 0
    for total in density.sums.values():
        arrays = total.function.prepare(total.arrays)
        entries: dict[int, Any] = {}
        for piece in total.function.pieces:
            if moves[offset : offset + piece.length * piece.width].any():
                design = np.ones((total.rows, 1)) if piece.design is None else arrays[piece.design]
                if design.size > settings.IN_MEMORY / 4:
                    raise TooLargeError
                design = sparse.coo_array(design)
                for column in range(piece.width):
                    at = design.row, offset + design.col * piece.width + column
                    part = sparse.csr_array((design.data, at), (total.rows, len(moves)))
                    entries[piece.first + column] = entries.get(piece.first + column, 0) + part
            offset += piece.length * piece.width
        parts.append(list(entries.values()))
        columns.append(list(entries))
    return parts, columns


class Assembly:
    """Computes the lower `entries` of a density's inner curvature. Raises `TooLargeError`."""

    def __init__(self, density: GraphDensity, entries: tuple[np.ndarray, np.ndarray]) -> None:
        self._density, pattern = density, density.dependence
        size, self._colouring = pattern.shape[1], Colouring(pattern)
        hessian, jacobian = sparse.coo_array(pattern[:size]), pattern[size:]
        keys = entries[0].astype(int) * size + entries[1]
        heads = jacobian.shape[0]

        def place(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Return which of some entries are wanted, and where they go."""
            wanted = np.flatnonzero((rows >= columns) & (rows <= entries[0][-1]))
            return wanted, np.searchsorted(keys, rows[wanted].astype(int) * size + columns[wanted])

        # W's rows, column pair after column pair, make G = A'WA.
        designs, self._columns = _designs(density, np.diff(jacobian.indptr) > 0)
        parts, start = [(np.zeros(0, int),) * 3], 0
        for left, right in (pair for own in designs for pair in product(own, own)):
            row, a, b = _pairs(left, right, (np.arange(left.shape[0]),) * 2)
            cells = left.indices[a].astype(int) * heads + right.indices[b]
            parts.append((cells, start + row, left.data[a] * right.data[b]))
            start += left.shape[0]
            if sum(len(part[0]) for part in parts) > settings.IN_MEMORY / 2:
                raise TooLargeError
        cells, sources, values = map(np.concatenate, zip(*parts, strict=True))
        cells, targets = np.unique(cells, return_inverse=True)

        # Each entry of G meets those in its two rows of J.
        cell, a, b = _pairs(jacobian, jacobian, np.divmod(cells, max(heads, 1)))
        wanted, places = place(jacobian.indices[a], jacobian.indices[b])
        used, cell = np.unique(cell[wanted], return_inverse=True)
        gram = sparse.coo_array(
            sparse.csr_array((values, (targets, sources)), (len(cells), start))[used]
        )
        self._gram = _summing(gram.row, gram.col, gram.data, gram.shape)
        self._factors = hessian.nnz + a[wanted], cell, hessian.nnz + b[wanted]
        self._add = sparse.csr_array(
            (np.ones(len(wanted)), (places, np.arange(len(wanted)))), (len(keys), len(wanted))
        )
        self._rest = place(hessian.row, hessian.col)

        directions = self._colouring.directions.shape[1]
        sums = gram.nnz if sparse.issparse(self._gram) else self._gram.size / settings.BLAS_SPEED
        rows = sum(
            t.cost * (1 + len(c) ** 2)
            for t, c in zip(density.sums.values(), self._columns, strict=True)
        )
        point = (
            directions * density.batched_second.cost + rows + sums + 8 * (len(wanted) + pattern.nnz)
        )
        self.cost = Cost(3 * density.cost.call, density.cost.point + point)

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the log density, the block's gradient and the entries, at each point."""
        density, batch = self._density, points.shape[1]
        values, gradients, products = density.inner_products(points, self._colouring.directions)
        found = products[self._colouring.read]
        weights = [np.zeros((0, batch))]
        for total, heads, columns in zip(
            density.sums.values(), density.heads(points), self._columns, strict=True
        ):
            weights += total.weights(heads, columns)
        left, cell, right = self._factors
        terms = (self._gram @ np.concatenate(weights))[cell]
        terms *= found[left]
        terms *= found[right]
        entries = self._add @ terms
        entries[self._rest[1]] -= found[self._rest[0]]
        return values, gradients, entries
