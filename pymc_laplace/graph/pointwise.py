"""An observed variable's log-likelihood at given draws, a block of rows at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_laplace.backend.program import Program, full_batch
from pymc_laplace.graph.model import ModelGraph
from pymc_laplace.graph.rowfunction import RowFunction
from pymc_laplace.graph.rows import find_rows
from pymc_laplace.graph.rowsum import RowSum

#: The positions of some rows, and their values as (row, ..., draw).
type RowBlock = tuple[np.ndarray, np.ndarray]

_BLOCK_ELEMENTS = 400_000
# Where rows are not separate, each block computes them all, so the blocks are long.
_JOINT_BLOCK_ELEMENTS = 20_000_000
# A block of a Dask array costs a read of its partition, however short the block is.
_LOADED_ROWS = 100_000


def untransformed_graph(model: pm.Model) -> ModelGraph:
    """Return the graph whose inputs are the free variables as a result holds them."""
    return ModelGraph(model, np.random.default_rng(0), transformed=False)


def input_draws(graph: ModelGraph, posterior: xr.Dataset) -> list[np.ndarray]:
    """Return the draws of an untransformed graph's inputs, each with the draw last."""
    inputs = []
    for block in graph.blocks:
        draws = posterior[block.rv.name]
        dims = graph.model.named_vars_to_dims.get(block.rv.name, ())
        order = dims if set(dims) == set(draws.dims) - {"chain", "draw"} else [...]
        values = draws.transpose(*order, "chain", "draw").to_numpy()
        if values.shape[:-2] != block.start.shape:
            raise ValueError(
                f"'{block.name}' has shape {values.shape[:-2]} in the fit and {block.start.shape} "
                "in the model. Pass the model that was fitted."
            )
        inputs.append(values.reshape(*block.start.shape, values.shape[-2] * values.shape[-1]))
    return inputs


def term_shape(graph: ModelGraph, name: str) -> tuple[int, ...]:
    """Return the shape of a likelihood term, with one row if it is a scalar."""
    term = graph.likelihoods[name]
    if None in term.type.shape:
        return Program(graph.examples(), graph.data, [term]).shapes[0]
    return term.type.shape or (1,)


class Pointwise:
    """One likelihood term of an untransformed graph, under a posterior's draws.

    Attributes
    ----------
    heads
        If the rows are separate, the draws of the coefficients of their linear predictors, each
        with the draw last. Otherwise None.
    """

    def __init__(self, graph: ModelGraph, name: str, posterior: xr.Dataset) -> None:
        self._graph, self._inputs = graph, input_draws(graph, posterior)
        self.count = self._inputs[0].shape[-1]
        term = graph.likelihoods[name]
        self._term = term if term.ndim else term[None]
        self.shape = term_shape(graph, name)
        self.heads: list[np.ndarray] | None = None
        structure = find_rows(term, graph.inputs, graph.data)
        # With more axes than the term, the structure is that of an observation's elements.
        if structure is None or structure.output.ndim != term.ndim:
            return
        arrays = RowFunction.arrays_of(structure) or [np.empty((structure.rows, 0))]
        self._sum = RowSum(RowFunction(structure), arrays)
        heads = [piece.head for pieces in structure.predictors.values() for piece in pieces]
        values = self._program(heads).in_chunks(*self._inputs)
        self.heads = [
            full_batch(value, self.count).reshape(piece.length, piece.width, self.count)
            for value, piece in zip(values, self._sum.function.pieces, strict=True)
        ]

    def _program(self, outputs: list[Any]) -> Program:
        return Program(self._graph.examples(), self._graph.data, outputs)

    def blocks(
        self, rows: np.ndarray, heads: Sequence[np.ndarray] | None = None
    ) -> Iterator[RowBlock]:
        """Yield some rows, in rising order, at the draws or at other values of the heads."""
        if self.heads is None:
            return self._joint_blocks(rows)
        return self._separate_blocks(rows, self.heads if heads is None else heads)

    def _separate_blocks(self, rows: np.ndarray, heads: Sequence[np.ndarray]) -> Iterator[RowBlock]:
        width = heads[0].shape[-1] * self._sum.function.program("pointwise").width
        step = max(1, _BLOCK_ELEMENTS // width)
        for first in np.unique(rows // _LOADED_ROWS) * _LOADED_ROWS:
            loaded = self._sum.select(first, first + _LOADED_ROWS)
            wanted = rows[slice(*np.searchsorted(rows, [first, first + _LOADED_ROWS]))]
            for start in range(0, len(wanted), step):
                at = wanted[start : start + step]
                arrays = [array[at - first] for array in loaded.arrays]
                yield at, RowSum(loaded.function, arrays).pointwise(heads)

    def _joint_blocks(self, rows: np.ndarray) -> Iterator[RowBlock]:
        step = max(1, _JOINT_BLOCK_ELEMENTS // (self.count * int(np.prod(self.shape[1:]))))
        for start in range(0, len(rows), step):
            at = rows[start : start + step]
            (values,) = self._program([self._term[at]]).in_chunks(*self._inputs)
            yield at, full_batch(values, self.count)
