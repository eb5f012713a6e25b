"""Split a request on a Dask collection into in-memory requests, one per partition."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from pymc_laplace.data.containers import as_column, library
from pymc_laplace.data.table import Request, is_reference


@dataclass(frozen=True)
class Partition:
    """One partition's rows, as delayed values."""

    number: int
    request: Request

    def submit(self, function: Callable[[Request], Any]) -> Any:
        """Return the delayed value of a function of this partition's in-memory request."""
        import dask

        task = dask.delayed(partial(_run, function, self.number), name="laplace", pure=False)
        return task(self.request.X, self.request.arguments, self.request.groups)


def split(request: Request, columns: Sequence[str]) -> list[Partition]:
    """Split the rows as X is split, reading only these columns and those of the row arguments."""
    X = request.X
    sources = [*request.arguments.values(), *request.groups.values()]
    if hasattr(X, "columns"):
        needed = {*columns, *request.named_columns}
        if needed and needed <= {str(name) for name in X.columns}:
            X = X[[name for name in X.columns if str(name) in needed]]
    else:
        X = (X[:, None] if X.ndim == 1 else X).rechunk({1: -1})
    # Optimising collections one by one would merge their partitions differently, and would read
    # a source that they share once for each.
    blocks = _blocks(X, optimize=not any(library(source) == "dask" for source in sources))
    sizes: list[int] = []

    def align(name: str, source: Any) -> list[Any]:
        if is_reference(source):
            return [source] * len(blocks)
        if library(source) == "dask" and _split_alike(source, X):
            return _blocks(source, optimize=False)
        sizes[:] = sizes or block_sizes(X, blocks)
        return _resplit(source, sizes, name, by_label=hasattr(X, "columns"))

    arguments = {name: align(name, source) for name, source in request.arguments.items()}
    groups = {name: align("groups", source) for name, source in request.groups.items()}
    return [
        Partition(
            i,
            Request(
                block,
                {name: parts[i] for name, parts in arguments.items()},
                {name: parts[i] for name, parts in groups.items()},
            ),
        )
        for i, block in enumerate(blocks)
    ]


def block_sizes(collection: Any, blocks: list[Any]) -> list[int]:
    """Return the rows in each block, reading the data unless Dask already knows."""
    import dask

    return _known_sizes(collection) or list(dask.compute(*map(dask.delayed(len), blocks)))


def join(blocks: list[Any], sizes: list[int], row_shape: tuple[int, ...], dtype: Any) -> Any:
    """Stack delayed blocks into a Dask array with known chunks."""
    import dask.array as da

    meta = np.empty((0, *row_shape), dtype)
    arrays = [
        da.from_delayed(block, (size, *row_shape), meta=meta)
        for block, size in zip(blocks, sizes, strict=True)
        if size
    ]
    return da.concatenate(arrays) if arrays else da.from_array(meta)


def _run(function: Callable[[Request], Any], number: int, *fields: Any) -> Any:
    try:
        return function(Request(*fields))
    except ValueError as error:
        raise ValueError(f"In partition {number}: {error}") from error


def _blocks(collection: Any, optimize: bool) -> list[Any]:
    blocks = collection.to_delayed(optimize_graph=optimize)
    return list(blocks.ravel() if isinstance(blocks, np.ndarray) else blocks)


def _known_sizes(collection: Any) -> list[int] | None:
    known = hasattr(collection, "dask") and isinstance(
        getattr(collection, "numblocks", None), tuple
    )
    if known and not np.isnan(collection.chunks[0]).any():
        return list(collection.chunks[0])
    return None


def _split_alike(source: Any, X: Any) -> bool:
    """Tell whether partitions correspond; where sizes are unknown, each task checks its own."""
    sizes = _known_sizes(source), _known_sizes(X)
    return source.npartitions == X.npartitions and (None in sizes or sizes[0] == sizes[1])


def _resplit(source: Any, sizes: list[int], name: str, by_label: bool) -> list[Any]:
    """Cut a row argument, lazy or not, at the boundaries of X's partitions."""
    import dask

    if library(source) == "dask":
        pieces = _blocks(source, optimize=False)
        lengths = block_sizes(source, pieces)
    else:
        column = as_column(source, name)
        if by_label and not column.index.is_monotonic_increasing:
            raise ValueError(
                f"Dask sorts a frame by its index, so {name} may not be in the order of X. Make "
                f"it a column of X and pass its name, or pass {name}.to_numpy() if it is in order."
            )
        pieces, lengths = [column], [len(column)]
    if sum(lengths) != sum(sizes):
        raise ValueError(
            f"X has {sum(sizes)} rows but {name} has {sum(lengths)} values: the lengths must agree."
        )
    starts, edges = np.cumsum([0, *lengths]), np.cumsum([0, *sizes])
    parts = []
    for low, high in pairwise(edges):
        first = min(np.searchsorted(starts, low, side="right") - 1, len(pieces) - 1)
        last = max(np.searchsorted(starts, high), first + 1)
        cut = dask.delayed(_cut) if library(source) == "dask" else _cut
        parts.append(cut(pieces[first:last], low - starts[first], high - starts[first], name))
    return parts


def _cut(pieces: list[Any], start: int, stop: int, name: str) -> Any:
    # Without its index, as rows are matched by position.
    return pd.concat([as_column(piece, name) for piece in pieces]).array[start:stop]
