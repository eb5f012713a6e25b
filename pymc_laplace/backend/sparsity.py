"""Which outputs of a graph depend on which inputs, and how few products recover its Jacobian."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pytensor.tensor.basic import Split
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.math import Dot
from scipy import sparse

from pymc_laplace.backend.kernels import SCATTERING
from pymc_laplace.backend.program import needed_calls
from pymc_laplace.backend.tracing import Slot, Tracer


def _numbered(shape: Sequence[int]) -> np.ndarray:
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


def _link(targets: np.ndarray, sources: np.ndarray, size: int, pattern: Any) -> Any:
    """Give each target element the dependencies of the source elements paired with it."""
    targets, sources = (a.ravel() for a in np.broadcast_arrays(targets, sources))
    keep = sources >= 0
    entries = np.ones(keep.sum(), bool), (targets[keep], sources[keep])
    return sparse.csr_array(entries, shape=(size, pattern.shape[0])) @ pattern


def _through(call: Slot, position: int, pattern: Any) -> Any:
    """Carry one argument's dependencies to the call's result."""
    assert call.kernel is not None
    op, kernel = call.op, call.kernel
    out, source = _numbered(call.shape), _numbered(call.arguments[position].shape)
    if op is Elemwise:
        return _link(out, source, out.size, pattern)
    if kernel.moves:
        marks = [np.full((*slot.shape, 1), -1) for slot in call.arguments]
        marks[position] = source[..., None]
        return _link(out, kernel.function(*marks)[..., 0], out.size, pattern)
    if isinstance(op, SCATTERING) and kernel.index:
        return _link(out[kernel.index] if position else out, source, out.size, pattern)
    if isinstance(op, CAReduce) and kernel.index:
        return _link(np.expand_dims(out, kernel.index), source, out.size, pattern)
    # Otherwise the result depends on the whole argument, or on a whole row, column or matrix.
    axes = tuple(range(source.ndim))
    if isinstance(getattr(op, "core_op", op), Dot):
        axes = (source.ndim - 1 - position,)
    elif isinstance(op, Blockwise) and out.ndim == source.ndim:
        axes = axes[source.ndim - len(op.inputs_sig[position]) :]
    groups = _numbered([1 if i in axes else size for i, size in enumerate(source.shape)])
    merged = _link(groups, source, groups.size, pattern)
    return _link(out, groups if groups.size > 1 else np.array(0), out.size, merged)


def dependence(
    examples: Mapping[Any, np.ndarray], data: Mapping, outputs: Sequence[Any], wrt: Sequence[Any]
) -> Any:
    """Return the pattern of the Jacobian of the flattened outputs in the flattened `wrt`."""
    tracer = Tracer(examples, data, batch_ndim=1)
    results = tracer.trace(outputs)
    inputs = [tracer.slots[variable] for variable in wrt]
    edges = np.cumsum([0, *(np.prod(slot.shape, dtype=int) for slot in inputs)])
    identity = sparse.eye_array(edges[-1], dtype=bool, format="csr")
    patterns = {slot: identity[edges[i] : edges[i + 1]] for i, slot in enumerate(inputs)}
    for call in needed_calls(tracer.calls, results):
        if getattr(call.value, "dtype", np.dtype(float)).kind != "f":
            continue  # conditions and indices have no derivative
        if isinstance(call.arguments[0].op if call.arguments else None, Split):
            # One part of a split is a run of the array that was split.
            (split,), whole = call.arguments, call.arguments[0].arguments[0]
            assert call.kernel and split.kernel
            marks = call.kernel.function(split.kernel.function(_numbered(whole.shape)[..., None]))
            if whole in patterns:
                patterns[call] = patterns[whole][marks.ravel()]
            continue
        for position, argument in enumerate(call.arguments):
            if argument in patterns:
                part = _through(call, position, patterns[argument])
                patterns[call] = patterns[call] + part if call in patterns else part
    empty = [sparse.csr_array((int(np.prod(s.shape)), edges[-1]), dtype=bool) for s in results]
    rows = [patterns.get(slot, none) for slot, none in zip(results, empty, strict=True)]
    return sparse.vstack(rows, format="csr")


def _crowding(counts: np.ndarray) -> tuple[int, int]:
    """Return the length past which rows are best read from columns, and the directions then."""
    ranked = np.r_[np.sort(counts)[::-1], 0]
    # Each crowded row takes a direction, and the others at least the length of the longest.
    best = np.argmin(np.arange(len(ranked)) + ranked)
    return ranked[best], best + ranked[best]


class Colouring:
    """Recovers a symmetric matrix stacked on a Jacobian from products with a few directions.

    Columns that share no row are perturbed together. Crowded rows of the symmetric part would
    keep all columns apart, so they are read from their own columns instead.
    """

    def __init__(self, pattern: Any) -> None:
        size = pattern.shape[1]
        counts = np.diff(pattern.indptr)
        crowded = (np.arange(len(counts)) < size) & (counts > _crowding(counts[:size])[0])
        uncrowded = pattern[~crowded]
        conflicts = (uncrowded.T @ uncrowded).tocsr()
        colours = np.full(size, -1)
        for column in np.flatnonzero(~crowded[:size]).tolist():
            near = conflicts.indices[conflicts.indptr[column] : conflicts.indptr[column + 1]]
            taken = set(colours[near].tolist())
            colours[column] = next(c for c in range(size) if c not in taken)
        colours[crowded[:size]] = colours.max() + 1 + np.arange(crowded.sum())
        self.directions = (colours[:, None] == np.arange(colours.max() + 1)).astype(float)
        self._pattern = pattern
        row, column = np.repeat(np.arange(len(counts)), counts), pattern.indices
        mirrored = crowded[row]
        #: For each entry, the column whose move shows it, and where in the products it is.
        self.moved = np.where(mirrored, row, column)
        self.read = np.where(mirrored, column, row), colours[self.moved]

    @staticmethod
    def fewest(pattern: Any) -> int:
        """Estimate how many directions a symmetric pattern needs, without colouring it."""
        return _crowding(np.diff(pattern.indptr))[1]

    def matrix(self, products: np.ndarray) -> Any:
        """Return the sparse matrix whose products with `directions` are given."""
        pattern = self._pattern
        return sparse.csr_array(
            (products[self.read], pattern.indices, pattern.indptr), pattern.shape
        )
