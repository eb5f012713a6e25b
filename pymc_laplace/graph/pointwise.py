"""An observed variable's log-likelihood at given draws, a block of observations at a time."""

from collections.abc import Iterator, Mapping

import numpy as np

from pymc_laplace.backend.program import Program
from pymc_laplace.graph.density import GraphTarget
from pymc_laplace.graph.model import ModelGraph

_BLOCK_ELEMENTS = 2_000_000
# A block of a Dask array costs a read of its partition, however short the block is.
_LOADED_ROWS = 100_000


def log_likelihood_blocks(
    graph: ModelGraph, name: str, draws: Mapping[str, np.ndarray]
) -> Iterator[np.ndarray]:
    """Yield (row, ..., draw) arrays. `graph` is untransformed, and `draws` have the draw last."""
    values = [draws[block.rv.name] for block in graph.blocks]
    for block, value in zip(graph.blocks, values, strict=True):
        if value.shape[:-1] != block.start.shape:
            raise ValueError(
                f"'{block.name}' has shape {value.shape[:-1]} in the fit and {block.start.shape} "
                "in the model. Pass the model that was fitted."
            )
    count, term = values[0].shape[-1], graph.likelihoods[name]
    target = GraphTarget(graph)
    if name in target.sums and term.ndim:
        points = np.concatenate([value.reshape(-1, count) for value in values])
        total, heads = target.sums[name], target.heads(points)[list(target.sums).index(name)]
        step = max(1, _BLOCK_ELEMENTS // (count * total.function.program("pointwise").width))
        for first in range(0, total.rows, _LOADED_ROWS):
            loaded = total.select(first, first + _LOADED_ROWS)
            for start in range(0, loaded.rows, step):
                yield loaded.select(start, start + step).pointwise(heads)
        return
    # Rows that are not separate are all computed for each block, so the blocks are long.
    term = term if term.ndim else term[None]
    (shape,) = Program(graph.examples(), graph.data, [term]).shapes
    step = max(1, 10 * _BLOCK_ELEMENTS // (count * int(np.prod(shape[1:]))))
    for start in range(0, shape[0], step):
        program = Program(graph.examples(), graph.data, [term[start : start + step]])
        (rows,) = program.in_chunks(*values)
        yield np.broadcast_to(rows, (*rows.shape[:-1], count))
