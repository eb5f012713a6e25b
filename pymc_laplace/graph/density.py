"""A model's graph as a `Density`.

The log density is rest(x) + rows(heads(x)), where a head is what multiplies a design matrix in a
linear predictor. With c the gradient of the rows in the heads, G their curvature and J the heads'
Jacobian, the curvature is J'GJ less the Hessian of rest + c'heads.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from scipy import sparse

from pymc_laplace.backend.derivatives import NoDerivativeError, gradients
from pymc_laplace.backend.program import Program, full_batch
from pymc_laplace.backend.sparsity import Colouring, dependence
from pymc_laplace.errors import LaplaceError
from pymc_laplace.graph.convexity import op_name
from pymc_laplace.graph.model import ModelGraph
from pymc_laplace.graph.rowfunction import RowFunction, Wanted
from pymc_laplace.graph.rows import find_rows, is_lazy
from pymc_laplace.graph.rowsum import RowSum
from pymc_laplace.inference import settings
from pymc_laplace.inference.density import Cost, Density, Expansion

# Below this size dense algebra is quicker than the overhead of sparse.
SMALL_CURVATURE = 120
# A subsample has so many rows for each parameter, which puts its mode about an sd of one row's
# information away; or, where each pass is slow, as many numbers as fit easily in memory.
_ROWS_PER_PARAMETER, _FEWEST_ROWS = 100, 4000


class GraphDensity(Density):
    """The log density of a `ModelGraph`.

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

    @property
    def hessian(self) -> str:
        """How curvatures are found."""
        # The incomplete gamma and beta functions are differenced in their shape parameters.
        terms = ancestors([*self.graph.priors.values(), *self.graph.likelihoods.values()])
        shapes = [
            s
            for v in terms
            if op_name(v).startswith(("GammaInc", "BetaInc"))
            for s in v.owner.inputs[:-1]
        ]
        is_exact = set(ancestors(shapes)).isdisjoint(self.graph.inputs)
        return (
            "exact"
            if is_exact and vars(self).get("_second", ()) is not None
            else "differenced gradient"
        )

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
        return value, _stacked(gradient, batch), inputs, results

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

    @cached_property
    def _inner_slopes(self) -> tuple[list[Any], list[Any]]:
        """The inner inputs, and the slopes in them but for the terms in `summed` variables."""
        wrt, slopes = (
            [b.input for b in self.graph.blocks if b.at.start < (self.inner or self.size)],
            self._slopes,
        )
        if self._totals:
            slopes = self._pulled_back(
                graph_replace(self.rest, {t: pt.zeros((), t.type.dtype) for t in self._totals})
            )
        return wrt, slopes[: len(wrt)]

    @cached_property
    def dependence(self) -> Any:
        """The pattern of the Hessian of rest + c'heads, on top of that of the heads' Jacobian."""
        wrt, slopes = self._inner_slopes
        return dependence(self._examples, self.graph.data, slopes + self.head_graphs, wrt)

    @cached_property
    def _products(self) -> tuple[list[Any], list[Any]]:
        """Tangents, and the products of the Hessian and the heads' Jacobian with them."""
        wrt, slopes = self._inner_slopes
        tangents = [variable.type() for variable in wrt]
        along = pt.add(*((s * t).sum() for s, t in zip(slopes, tangents, strict=True)))
        return tangents, gradients(along, wrt + self._weights)

    @cached_property
    def batched_second(self) -> Program:
        """The program for those products, with a point of its own for each direction."""
        tangents, products = self._products
        return self._derivatives(
            self._examples | {t: np.ones((*t.type.shape, 2)) for t in tangents}, products
        )

    def _tangents(self, directions: np.ndarray) -> list[np.ndarray]:
        blocks = (block for block in self.graph.blocks if block.at.start < len(directions))
        return [directions[b.at].reshape(*b.start.shape, directions.shape[1]) for b in blocks]

    def inner_products(self, points: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the log density, the inner gradient, and the (row, direction, point) products."""
        values, slopes, inputs, _ = self._differentiate("gradient", self._inner_backward, points)
        count, batch = directions.shape[1], points.shape[1]
        tangents = self._tangents(np.repeat(directions, batch, axis=1))
        products = self.batched_second.in_chunks(*(np.tile(a, count) for a in inputs), *tangents)
        return (
            values,
            slopes[: self.inner],
            _stacked(products, count * batch).reshape(-1, count, batch),
        )

    def pattern(self) -> Any:
        """Return the entries of `expand`'s curvature that can ever be other than zero."""
        size, inner = self.dependence.shape[1], self.inner
        pattern, jacobian = self.dependence[:size], self.dependence[size:]
        heads = zip(self.sums.values(), self.heads(self.graph.start[:, None]), strict=True)
        results = [total("coupling", own) for total, own in heads]
        if results:
            gram = self._gram(results, jacobian.shape[0], dense=False) != 0
            pattern = pattern + jacobian.T @ gram @ jacobian
        return sparse.csr_array(pattern)[:inner, :inner]

    @cached_property
    def _second(self) -> tuple[Program, Colouring | None] | None:
        """The program that multiplies the Hessian and the heads' Jacobian into directions."""
        if not self._backward:
            return None
        try:
            tangents, products = self._products
            for total in self.sums.values():
                total.function.program("curvature")
        except NoDerivativeError:
            return None
        examples = {variable: value[..., :1] for variable, value in self._examples.items()}
        examples |= {t: np.ones((*t.type.shape, 2)) for t in tangents}
        program = self._derivatives(examples, products)
        if (self.inner or 0) <= SMALL_CURVATURE:
            return program, None
        return program, Colouring(self.dependence)

    def expand(self, point: np.ndarray) -> Expansion:
        """Expand to second order with PyTensor's derivatives, where it has them."""
        size = self.inner or self.size
        if self._second is None:
            value, gradient, curvature = super().expand(point)
            return Expansion(value, gradient[:size], curvature[:size, :size])
        program, colouring = self._second
        value, gradient, inputs, results = self._differentiate(
            "curvature", self._inner_backward, point[:, None]
        )
        # A last variable that is only partly inner is differentiated whole.
        wanted, size = size, max(b.at.stop for b in self.graph.blocks if b.at.start < size)
        directions = colouring.directions if colouring else np.eye(size)
        tangents = self._tangents(directions)
        products = _stacked(program.in_chunks(*inputs, *tangents), directions.shape[1])
        matrix = colouring.matrix(products) if colouring else products
        curvature, jacobian = -matrix[:size], matrix[size:]
        if results:
            count = jacobian.shape[0]
            if not colouring and size > SMALL_CURVATURE:
                jacobian = sparse.csr_array(jacobian)  # it mostly just picks entries
            gram = self._gram(results, count, dense=not colouring and count <= max(500, 2 * size))
            curvature = curvature + jacobian.T @ (gram @ jacobian)
        if size > wanted:
            curvature = curvature[:wanted, :wanted]
        return Expansion(value[0], gradient[:wanted, 0], curvature)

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

    @cached_property
    def _subsample(self) -> "GraphDensity":
        rows = settings.IN_MEMORY // self.size if self.is_lazy else _ROWS_PER_PARAMETER * self.size
        longest = max((total.rows for total in self.sums.values()), default=0)
        rows = max(_FEWEST_ROWS, min(rows, longest // 8))
        long = {name: total for name, total in self.sums.items() if total.rows >= 8 * rows}
        if not long:
            return self
        self._second  # noqa: B018 - built here, so that the copy shares it
        rng, part = np.random.default_rng(0), copy(self)
        part.sums = self.sums | {name: total.sample(rows, rng) for name, total in long.items()}
        part._subsample, part.is_lazy = part, False
        part._count_cost()
        return part

    def subsampled(self) -> "GraphDensity":
        """Return the same model on a random subsample of each long term, scaled up."""
        return self._subsample

    @cached_property
    def _compiled(self) -> Any:
        graph, point = self.graph, pt.dvector()
        inputs = {b.input: point[b.at].reshape(b.start.shape) for b in graph.blocks}
        total = pt.add(*(t.sum() for t in [*graph.priors.values(), *graph.likelihoods.values()]))
        total = graph_replace(total, inputs, strict=False)
        data = [variable for variable in ancestors([total]) if variable in graph.data]
        outputs = [total, pytensor.grad(total, point)]
        function = pytensor.function([point, *data], outputs, mode="NUMBA", trust_input=True)
        return function, [np.asarray(graph.data[v], v.type.dtype, order="C") for v in data]

    def pointwise(self) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
        """Return a function for one point at a time, compiled unless the data outweigh Python."""
        plain = super().pointwise()
        is_dense = all(isinstance(value, np.ndarray) for value in self.graph.data.values())
        if not (self._backward and is_dense and self.cost.point < self.cost.call):
            return plain
        function, data = self._compiled[0].vm.jit_fn, self._compiled[1]

        def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
            try:
                value, gradient = function(point, *data)
            except (np.linalg.LinAlgError, ZeroDivisionError):
                return -np.inf, np.zeros_like(point)
            # PyTensor takes 0 × inf in a gradient for NaN, where the batched program does not.
            return (
                plain(point) if value > -np.inf and np.isnan(gradient.sum()) else (value, gradient)
            )

        return evaluate


# Longer batches leave too few rows in a block for matrix products to be efficient.
_MAX_BATCH = 512


def _batches(points: np.ndarray) -> list[np.ndarray]:
    count = -(-points.shape[1] // _MAX_BATCH)
    return [points] if count == 1 else np.array_split(points, count, axis=1)


def _stacked(arrays: Sequence[np.ndarray], batch: int) -> np.ndarray:
    return np.concatenate([full_batch(array, batch).reshape(-1, batch) for array in arrays])
