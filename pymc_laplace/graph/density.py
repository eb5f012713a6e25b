"""A model's graph as a `Target`.

The log density is rest(x) + rows(heads(x)). With c the gradient of the rows in the heads, G their
curvature and J the heads' Jacobian, the curvature is J'GJ less the Hessian of rest + c'heads.
"""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.graph.traversal import ancestors
from pytensor.graph.utils import MethodNotDefined
from scipy import sparse

from pymc_laplace.backend.program import Program, full_batch
from pymc_laplace.backend.sparsity import Colouring, dependence
from pymc_laplace.errors import LaplaceError
from pymc_laplace.graph.model import ModelGraph
from pymc_laplace.graph.narrow import Narrowed, seen_size
from pymc_laplace.graph.rowfunction import RowFunction, Wanted, gradients
from pymc_laplace.graph.rows import find_rows, is_lazy
from pymc_laplace.graph.rowsum import RowSum
from pymc_laplace.inference.frames import Gaussian
from pymc_laplace.inference.target import Expansion, Target

_NO_DERIVATIVE = (NullTypeGradError, NotImplementedError, MethodNotDefined)
# Below this size dense algebra is quicker than the overhead of sparse.
SMALL_CURVATURE = 120


class GraphTarget(Target):
    """The log density of a `ModelGraph`.

    Parameters
    ----------
    graph
        The model's terms.
    inner
        Limit `expand`'s curvature to this many leading entries, and keep it sparse if large.
    structured
        Whether to look for linear predictors.
    """

    def __init__(
        self, graph: ModelGraph, inner: int | None = None, structured: bool = True
    ) -> None:
        self.graph, self.size, self.inner = graph, graph.size, inner
        self.differenced = False
        circular = [b for b in graph.blocks if b.name.endswith("_circular__")]
        self.angles = [i for block in circular for i in range(block.at.start, block.at.stop)]
        self.sums: dict[str, RowSum] = {}
        self._heads: list[Any] = []
        rest = list(graph.priors.values())
        try:
            for name, term in graph.likelihoods.items():
                structure = find_rows(term, graph.inputs, graph.data) if structured else None
                if structure is None:
                    rest.append(term)
                    continue
                arrays = RowFunction.arrays_of(structure) or [np.empty((structure.rows, 0))]
                self.sums[name] = RowSum(RowFunction(structure), arrays)
                self._heads += [p.head for ps in structure.predictors.values() for p in ps]
                rest += structure.rest
            self._rest = pt.add(*(term.sum() for term in rest))
            self._weights = [head.type() for head in self._heads]
            pulled = [(h * w).sum() for h, w in zip(self._heads, self._weights, strict=True)]
            self._slopes = gradients(pt.add(self._rest, *pulled), graph.inputs)
        except _NO_DERIVATIVE as error:
            raise LaplaceError(
                f"PyTensor cannot differentiate the model ({error}). Give that op a gradient, or "
                "use pm.sample."
            ) from error
        if any(is_lazy(graph.data.get(v)) for v in ancestors([self._rest, *self._heads])):
            raise LaplaceError(
                "Dask data must enter the likelihood row by row, as in the builders."
            )
        self._examples = graph.examples() | {w: np.ones((*w.type.shape, 2)) for w in self._weights}
        self._forward = Program(graph.examples(), graph.data, self._heads)
        self._density = Program(graph.examples(), graph.data, [self._rest, *self._heads])
        self._backward = self._derivatives(self._examples, [self._rest, *self._slopes])
        self.streamed = any(total.lazy for total in self.sums.values())

    @property
    def cost(self) -> float:  # type: ignore[override]
        """Count the operations in one gradient."""
        return self._backward.cost + sum(total.cost for total in self.sums.values())

    def _derivatives(self, examples: dict, outputs: list[Any]) -> Program:
        return Program(examples, self.graph.data, outputs, [self._rest, *self._heads])

    def heads_by_term(self, heads: Sequence[np.ndarray], batch: int) -> list[list[np.ndarray]]:
        """Deal the heads out to the row sums, shaped as they take them."""
        remaining = iter(heads)
        return [
            [
                full_batch(next(remaining), batch).reshape(piece.length, piece.width, batch)
                for piece in total.function.pieces
            ]
            for total in self.sums.values()
        ]

    def heads(self, points: np.ndarray) -> list[list[np.ndarray]]:
        """Return each row sum's heads at the points."""
        return self.heads_by_term(
            self._forward.in_chunks(*self.graph.split(points)), points.shape[1]
        )

    def density(self, points: np.ndarray) -> np.ndarray:
        """Return the log density at each point."""
        if points.shape[1] > _MAX_BATCH:
            return np.concatenate([self.density(part) for part in _batches(points)])
        value, *heads = self._density.in_chunks(*self.graph.split(points))
        dealt = self.heads_by_term(heads, points.shape[1])
        for total, own in zip(self.sums.values(), dealt, strict=True):
            value = value + total("density", own)["value"]
        return full_batch(value, points.shape[1])

    def supports(self, points: np.ndarray) -> np.ndarray:
        """Tell which points the priors and potentials allow."""
        return np.isfinite(self._density.in_chunks(*self.graph.split(points))[0])

    def _differentiate(self, wanted: Wanted, points: np.ndarray) -> tuple[Any, Any, list, list]:
        batch = points.shape[1]
        results = [
            t(wanted, h) for t, h in zip(self.sums.values(), self.heads(points), strict=True)
        ]
        slopes = [
            result[number]
            for result, total in zip(results, self.sums.values(), strict=True)
            for number in range(len(total.function.pieces))
        ]
        inputs = self.graph.split(points) + [
            full_batch(slope, batch).reshape(*weight.type.shape, batch)
            for slope, weight in zip(slopes, self._weights, strict=True)
        ]
        value, *gradient = self._backward.in_chunks(*inputs)
        value = full_batch(value + sum(result.get("value", 0) for result in results), batch)
        return value, _stacked(gradient, batch), inputs, results

    def gradient(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density and its gradient at each point."""
        parts = [self._differentiate("gradient", part)[:2] for part in _batches(points)]
        values, slopes = zip(*parts, strict=True)
        return np.concatenate(values), np.hstack(slopes)

    def force(self, points: np.ndarray) -> np.ndarray:
        """Return the gradient alone."""
        return np.hstack([self._differentiate("force", part)[1] for part in _batches(points)])

    @cached_property
    def _second(self) -> tuple[Program, Colouring | None] | None:
        """The program that multiplies the Hessian and the heads' Jacobian into directions."""
        wrt = [b.input for b in self.graph.blocks if b.at.start < (self.inner or self.size)]
        slopes, tangents = self._slopes[: len(wrt)], [variable.type() for variable in wrt]
        along = pt.add(*((s * t).sum() for s, t in zip(slopes, tangents, strict=True)))
        try:
            products = gradients(along, wrt + self._weights)
            for total in self.sums.values():
                total.function.program("curvature")
        except _NO_DERIVATIVE:
            self.differenced = True
            return None
        examples = {variable: value[..., :1] for variable, value in self._examples.items()}
        examples |= {t: np.ones((*t.type.shape, 2)) for t in tangents}
        program = self._derivatives(examples, products)
        if (self.inner or 0) <= SMALL_CURVATURE:
            return program, None
        return program, Colouring(
            dependence(self._examples, self.graph.data, slopes + self._heads, wrt)
        )

    def expand(self, point: np.ndarray) -> Expansion:
        """Expand to second order with PyTensor's derivatives, where it has them."""
        size = self.inner or self.size
        if self._second is None:
            value, gradient, curvature = super().expand(point)
            return Expansion(value, gradient, curvature[:size, :size])
        program, colouring = self._second
        value, gradient, inputs, results = self._differentiate("curvature", point[:, None])
        directions = colouring.directions if colouring else np.eye(size)
        tangents = [
            directions[block.at].reshape(*block.start.shape, directions.shape[1])
            for block in self.graph.blocks
            if block.at.start < size
        ]
        products = _stacked(program.in_chunks(*inputs, *tangents), directions.shape[1])
        matrix = colouring.matrix(products) if colouring else products
        curvature, jacobian = -matrix[:size], matrix[size:]
        if results:
            count = jacobian.shape[0]
            if not colouring and size > SMALL_CURVATURE:
                jacobian = sparse.csr_array(jacobian)  # it mostly just picks entries
            gram = self._gram(results, count, dense=not colouring and count <= max(500, 2 * size))
            curvature = curvature + jacobian.T @ (gram @ jacobian)
        return Expansion(value[0], gradient[:, 0], curvature)

    def _gram(self, results: list[dict], count: int, dense: bool) -> Any:
        """Lay the blocks of every term's A'WA out over the flattened heads."""
        placed, offset = [], 0
        for result, total in zip(results, self.sums.values(), strict=True):
            spans = []
            for piece in total.function.pieces:
                stop = offset + piece.length * piece.width
                spans.append([slice(offset + c, stop, piece.width) for c in range(piece.width)])
                offset = stop
            for key in (key for key in result if isinstance(key, tuple)):
                rows, columns = spans[key[0]][key[1]], spans[key[2]][key[3]]
                placed.append((rows, columns, result[key]))
                placed += [(columns, rows, result[key].T)] if rows != columns else []
        if dense:
            gram = np.zeros((count, count))
            for rows, columns, block in placed:
                gram[rows, columns] = block.toarray() if sparse.issparse(block) else block
            return gram
        entries = []
        for rows, columns, block in placed:
            coo = sparse.coo_array(block)
            entries.append(
                (coo.data, rows.start + rows.step * coo.row, columns.start + columns.step * coo.col)
            )
        values, *where = map(np.concatenate, zip(*entries, strict=True))
        return sparse.csr_array((values, tuple(where)), shape=(count, count))

    def sketch(self, rows: int) -> "GraphTarget | None":
        """Return the same model on a random subsample of each long term, scaled up."""
        rows = min(rows, max([4000, *(total.rows // 8 for total in self.sums.values())]))
        long = {name: total for name, total in self.sums.items() if total.rows >= 8 * rows}
        if not long:
            return None
        self._second  # noqa: B018 - built here, so that the copy shares it
        rng, sketch = np.random.default_rng(0), copy(self)
        sketch.streamed = False
        sketch.sums = self.sums | {name: total.sample(rows, rng) for name, total in long.items()}
        return sketch

    def narrowed(self, frame: Gaussian) -> tuple[Target, np.ndarray] | None:
        """Restrict a generalised linear model to the directions its rows see, if they are few."""
        if not 0 < seen_size(list(self.sums.values())) <= self.size / 2 or self.streamed:
            return None
        if not self.is_concave:
            return None
        narrow = Narrowed(self, frame)
        return narrow, narrow.basis

    @cached_property
    def is_concave(self) -> bool:
        """Recognise a generalised linear model under a Gaussian or flat prior.

        The heads and the gradient of the rest must be affine, and single rows concave along
        random lines through near and far points. With `inner`, the other entries are held fixed.
        """
        rng = np.random.default_rng(0)
        ends = rng.normal(size=(2, self.size, 24)) * np.geomspace(0.03, 30, 24)
        held = slice(self.inner or self.size, None)
        ends[:, held] = self.graph.start[held, None]
        lines = np.hstack([ends[0], (ends[0] + ends[1]) / 2, ends[1]])
        inputs = self.graph.split(lines)
        zeros = [np.zeros((*weight.type.shape, 72)) for weight in self._weights]
        rest, *slopes = self._backward.in_chunks(*inputs, *zeros)
        affine = [_stacked(slopes, 72)[: held.start], *self._forward.in_chunks(*inputs)]
        a, middle, b = np.split(_stacked(affine, 72), 3, axis=1)
        if not (np.abs(a + b - 2 * middle) <= 1e-6 * (np.abs(a) + np.abs(b))).all():
            return False
        values = [full_batch(rest, 72)]
        for total, heads in zip(self.sums.values(), self.heads(lines), strict=True):
            values.append(total.select(0, 100).pointwise(heads))
        a, middle, b = np.split(_stacked(values, 72), 3, axis=1)
        return not (a + b - 2 * middle > 1e-9 * (1 + np.abs(a) + np.abs(b))).any()


# Longer batches leave too few rows in a block for matrix products to be efficient.
_MAX_BATCH = 512


def _batches(points: np.ndarray) -> list[np.ndarray]:
    count = -(-points.shape[1] // _MAX_BATCH)
    return [points] if count == 1 else np.array_split(points, count, axis=1)


def _stacked(arrays: Sequence[np.ndarray], batch: int) -> np.ndarray:
    return np.concatenate([full_batch(array, batch).reshape(-1, batch) for array in arrays])
