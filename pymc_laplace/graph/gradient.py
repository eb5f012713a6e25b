"""A model's log density and gradient.

The log density is rest(x) + rows(heads(x)), where a head is what multiplies a design matrix in a
linear predictor. With c the gradient of the rows in the heads, the whole gradient is that of
rest + c'heads.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from pymc_laplace.backend.derivatives import NoDerivativeError, gradients
from pymc_laplace.backend.program import Program, full_batch
from pymc_laplace.errors import LaplaceError
from pymc_laplace.graph.convexity import op_name
from pymc_laplace.graph.model import ModelGraph
from pymc_laplace.graph.rowfunction import RowFunction, Wanted
from pymc_laplace.graph.rows import find_rows, is_lazy
from pymc_laplace.graph.rowsum import RowSum
from pymc_laplace.inference import settings
from pymc_laplace.inference.density import Cost, Density

# Below this size dense algebra is quicker than the overhead of sparse.
SMALL_CURVATURE = 120


class GraphGradient(Density):
    """The log density of a `ModelGraph`, and its gradient.

    Parameters
    ----------
    graph
        The model's terms.
    inner
        Limit `expand` to this many leading entries, and keep its curvature sparse if large.
    structured
        Whether to look for linear predictors.
    sums_apart
        Whether that sparse curvature leaves out terms in the sum of a whole variable. `summed`
        then has those variables' places.
    """

    def __init__(
        self,
        graph: ModelGraph,
        inner: int | None = None,
        structured: bool = True,
        sums_apart: bool = True,
    ) -> None:
        self.graph, self.size, self.inner = graph, graph.size, inner
        self.sums: dict[str, RowSum] = {}
        self.head_graphs: list[Any] = []
        rest = list(graph.priors.values())
        for name, term in graph.likelihoods.items():
            structure = find_rows(term, graph.inputs, graph.data) if structured else None
            try:
                function = structure and RowFunction(structure)
            except NoDerivativeError:
                function = None
            if not (structure and function):
                rest.append(term)
                continue
            arrays = RowFunction.arrays_of(structure) or [np.empty((structure.rows, 0))]
            total = RowSum(function, arrays)
            self.sums[name] = total.condensed() if function.is_quadratic else total
            self.head_graphs += [p.head for ps in structure.predictors.values() for p in ps]
            rest += structure.rest
        self.rest = pt.add(*(term.sum() for term in rest))
        terms = list(ancestors([self.rest, *self.head_graphs]))
        if any(is_lazy(graph.data.get(variable)) for variable in terms):
            raise LaplaceError(
                "Dask data must enter the likelihood row by row, as in the builders."
            )
        self.is_lazy = any(total.lazy for total in self.sums.values())

        places = {b.input: b.at for b in graph.blocks if b.at.stop <= (inner or 0) * sums_apart}
        sums = (v for v in terms if op_name(v) == "Sum" and not v.ndim)
        self._totals = [
            total
            for total in sums
            if (at := places.get(total.owner.inputs[0])) and at.stop - at.start > SMALL_CURVATURE
        ]
        self.summed = [places[v] for v in dict.fromkeys(t.owner.inputs[0] for t in self._totals)]

        self._weights = [head.type() for head in self.head_graphs]
        self._examples = graph.examples() | {w: np.ones((*w.type.shape, 2)) for w in self._weights}
        self._forward = Program(graph.examples(), graph.data, self.head_graphs)
        self._density = Program(graph.examples(), graph.data, [self.rest, *self.head_graphs])
        self._backward: Program | None = None
        try:
            self._slopes = self._pulled_back(self.rest)
            self._backward = self._derivatives(self._examples, [self.rest, *self._slopes])
        except NoDerivativeError as error:
            if self.size > settings.MIXTURE_SIZE:
                raise LaplaceError(
                    f"PyTensor cannot differentiate the model ({error}), and {self.size} "
                    "parameters are too many to fit without a gradient. Give that op one."
                ) from error
        self._count_cost()

    def _count_cost(self) -> None:
        programs = [self._forward, self._backward or self._density]
        call = sum(p.overhead for p in programs) + sum(t.overhead for t in self.sums.values())
        point = sum(p.cost for p in programs) + sum(t.cost for t in self.sums.values())
        differences = 1 if self._backward else 2 * self.size
        self.cost = Cost(call + 50 * settings.NUMPY_CALL, differences * (point + 10 * self.size))

    @property
    def has_gradient(self) -> bool:
        """Whether the gradient is PyTensor's, rather than differenced."""
        return self._backward is not None

    def _pulled_back(self, rest: Any) -> list[Any]:
        pulled = [(h * w).sum() for h, w in zip(self.head_graphs, self._weights, strict=True)]
        return gradients(pt.add(rest, *pulled), self.graph.inputs)

    def _derivatives(self, examples: dict, outputs: list[Any]) -> Program:
        return Program(examples, self.graph.data, outputs, [self.rest, *self.head_graphs])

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

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the log density at each point."""
        if points.shape[1] > _MAX_BATCH:
            return np.concatenate([self.log_density(part) for part in _batches(points)])
        value, *heads = self._density.in_chunks(*self.graph.split(points))
        dealt = self.heads_by_term(heads, points.shape[1])
        for total, own in zip(self.sums.values(), dealt, strict=True):
            value = value + total("density", own)["value"]
        return full_batch(value, points.shape[1])

    def supports(self, points: np.ndarray) -> np.ndarray:
        """Tell which points the priors and potentials allow."""
        return np.isfinite(self._density.in_chunks(*self.graph.split(points))[0])

    def _differentiate(
        self, wanted: Wanted, program: Any, points: np.ndarray
    ) -> tuple[Any, Any, list, list]:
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
        value, *gradient = program.in_chunks(*inputs)
        value = full_batch(value + sum(result.get("value", 0) for result in results), batch)
        return value, stacked(gradient, batch), inputs, results

    def gradient(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density and its gradient at each point."""
        if not self._backward:
            return super().gradient(points)
        parts = [
            self._differentiate("gradient", self._backward, part)[:2] for part in _batches(points)
        ]
        values, slopes = zip(*parts, strict=True)
        return np.concatenate(values), np.hstack(slopes)

    def force(self, points: np.ndarray) -> np.ndarray:
        """Return the gradient alone."""
        if not self._backward:
            return super().force(points)
        return np.hstack(
            [self._differentiate("force", self._backward, part)[1] for part in _batches(points)]
        )

    @cached_property
    def _inner_backward(self) -> Program | None:
        count = sum(block.at.start < (self.inner or self.size) for block in self.graph.blocks)
        if count == len(self.graph.blocks) or not self._backward:
            return self._backward
        return self._derivatives(self._examples, [self.rest, *self._slopes[:count]])

    def inner_gradient(
        self, points: np.ndarray, wanted: Wanted = "gradient"
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density, unless only the "force" is wanted, and the inner gradient."""
        if self._inner_backward:
            parts = [
                self._differentiate(wanted, self._inner_backward, p)[:2] for p in _batches(points)
            ]
        else:
            parts = [self.gradient(points)]
        values, slopes = zip(*parts, strict=True)
        return np.concatenate(values), np.hstack(slopes)[: self.inner]


# Longer batches leave too few rows in a block for matrix products to be efficient.
_MAX_BATCH = 512


def _batches(points: np.ndarray) -> list[np.ndarray]:
    count = -(-points.shape[1] // _MAX_BATCH)
    return [points] if count == 1 else np.array_split(points, count, axis=1)


def stacked(arrays: Sequence[np.ndarray], batch: int) -> np.ndarray:
    """Flatten a program's outputs into one array with a column for each batch member."""
    return np.concatenate([full_batch(array, batch).reshape(-1, batch) for array in arrays])
