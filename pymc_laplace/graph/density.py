"""A model's graph as a `Density`, with its exact curvature.

In the notation of `graph.gradient`, with G the rows' curvature in the heads and J the heads'
Jacobian, the curvature is J'GJ less the Hessian of rest + c'heads.
"""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from scipy import sparse

from pymc_laplace.backend.derivatives import NoDerivativeError, gradients
from pymc_laplace.backend.program import Program
from pymc_laplace.backend.sparsity import Colouring, dependence
from pymc_laplace.graph.compiled import compile_gradient
from pymc_laplace.graph.convexity import op_name
from pymc_laplace.graph.gradient import SMALL_CURVATURE, GraphGradient, stacked
from pymc_laplace.inference import settings
from pymc_laplace.inference.density import Expansion

# A subsample has so many rows for each parameter, which puts its mode about an sd of one row's
# information away; or, where each pass is slow, as many numbers as fit easily in memory.
_ROWS_PER_PARAMETER, _FEWEST_ROWS = 100, 4000


class GraphDensity(GraphGradient):
    """The log density of a `ModelGraph`, to second order."""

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
            stacked(products, count * batch).reshape(-1, count, batch),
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
        products = stacked(program.in_chunks(*inputs, *tangents), directions.shape[1])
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
    def _compiled(self) -> Callable:
        return compile_gradient(self.graph, super().pointwise())

    def pointwise(self) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
        """Return a function for one point at a time, compiled unless the data outweigh Python."""
        is_dense = all(isinstance(value, np.ndarray) for value in self.graph.data.values())
        repays = self._backward and is_dense and self.cost.point < self.cost.call
        return self._compiled if repays else super().pointwise()
