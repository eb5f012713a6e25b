"""Kernels that read from and write to parts of arrays."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from pymc_laplace.backend.slots import Kernel, Site, batch_shape, expanded
from pymc_laplace.compat import unflatten_index_variables


def _fixed_index(op: Any, values: list) -> tuple:
    plain = [int(v) if np.ndim(v) == 0 and v.dtype != bool else v for v in values]
    return (*unflatten_index_variables(plain, op.idx_list), ...)


def _numbered(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def _places(op: Any, site: Site, first: int) -> Callable | None:
    """Return a function from indices that vary to flat positions, with their batch axes last."""
    entries = unflatten_index_variables(range(len(site.shapes) - first), op.idx_list)
    ends = {n for e in entries if isinstance(e, slice) for n in (e.start, e.stop, e.step)} - {None}
    masks = any(dtype == "bool" for dtype in site.dtypes[first:])
    if masks or any(site.varies[first + n] for n in ends):
        return None
    axes = [axis for axis, entry in enumerate(entries) if not isinstance(entry, slice)]
    # NumPy puts the axes of the index arrays in their place if they are adjacent, or else first.
    at = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    at += max(len(site.shapes[first + entries[axis]]) for axis in axes)
    numbered, ndim = _numbered(site.shapes[0]), site.batch_ndim

    def places(indices: tuple[np.ndarray, ...]) -> np.ndarray:
        values = [v.item() if n in ends else v for n, v in enumerate(indices)]
        found = numbered[unflatten_index_variables(values, op.idx_list)]
        return np.moveaxis(found, range(at, at + ndim), range(-ndim, 0))

    return places


def _members(batch: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    return np.ix_(*map(np.arange, batch))


def take(op: Any, site: Site) -> Kernel | None:
    """Return the kernel of x[index]."""
    shape, ndim = site.shapes[0], site.batch_ndim
    if any(site.varies[1:]):
        if (places := _places(op, site, 1)) is None:
            return None

        def apply(x: np.ndarray, *indices: np.ndarray) -> np.ndarray:
            batch = x.shape[x.ndim - ndim :]
            return x.reshape(-1, *batch)[places(indices), *_members(batch)]

        return Kernel(apply, len(site.shapes), passes=10, calls=10)
    index = _fixed_index(op, site.constants[1:])
    arrays = [axis for axis, entry in enumerate(index) if isinstance(entry, np.ndarray)]
    if not arrays:
        return Kernel(lambda x: x[index], moves=True, cost=0, calls=0.3)
    if not site.varies[0] or math.prod(shape) > 50 * max(index[axis].size for axis in arrays):
        return Kernel(lambda x: x[index], moves=True, passes=2, calls=3)
    flat = _numbered(shape)[index]
    return Kernel(lambda x: x.reshape(-1, *x.shape[len(shape) :]).take(flat, axis=0), moves=True)


def scatter(op: Any, site: Site) -> Kernel | None:
    """Return the kernel of x[index] = y or x[index] += y, on a copy of x."""
    shape, ndim = site.shapes[0], site.batch_ndim
    accumulates = not (op.set_instead_of_inc or getattr(op, "ignore_duplicates", False))

    def write(target: np.ndarray, index: tuple, y: np.ndarray, repeats: bool) -> None:
        if op.set_instead_of_inc:
            target[index] = y
        elif repeats and accumulates:
            np.add.at(target, index, y)
        else:
            target[index] += y

    def copied(x: np.ndarray, *others: np.ndarray) -> np.ndarray:
        result = np.empty(shape + batch_shape([x, *others], ndim), x.dtype)
        result[...] = x
        return result

    if any(site.varies[2:]):
        if (places := _places(op, site, 2)) is None:
            return None

        def varying(x: np.ndarray, y: np.ndarray, *indices: np.ndarray) -> np.ndarray:
            result = copied(x, y, *indices)
            batch = result.shape[len(shape) :]
            write(result.reshape(-1, *batch), (places(indices), *_members(batch)), y, True)
            return result

        return Kernel(varying, len(site.shapes), passes=30, calls=15)

    index = _fixed_index(op, site.constants[2:])
    advanced = any(isinstance(entry, np.ndarray) for entry in index)
    flat = _numbered(shape)[index] if advanced else None
    if flat is not None and accumulates and site.dtypes[0].startswith("float") and flat.size:
        # A sparse product is many times quicker than np.add.at.
        parts = np.ones(flat.size), flat.ravel(), np.arange(flat.size + 1)
        matrix = sparse.csc_array(parts, shape=(math.prod(shape), flat.size))
        onto_zeros = not site.varies[0] and not site.constants[0].any()
        picked = flat.shape

        def summed(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            batch = y.shape[y.ndim - ndim :]
            total = matrix @ expanded(y, picked + batch).reshape(matrix.shape[1], -1)
            return total.reshape(shape + batch) if onto_zeros else x + total.reshape(shape + batch)

        return Kernel(summed, 2, index=index, cost=2 * flat.size + matrix.shape[0], calls=6)

    def apply(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        result = copied(x, y)
        write(result, index, y, advanced)
        return result

    return Kernel(apply, 2, index=index, passes=2, calls=3)
