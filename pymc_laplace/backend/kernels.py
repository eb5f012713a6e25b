"""NumPy kernels for PyTensor's tensor ops, on arrays with trailing batch axes.

A kernel is registered for an exact op class. A subclass may mean anything, so it gets none.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor.math as ptm
from pytensor.sparse.math import Dot as SparseDot
from pytensor.sparse.math import StructuredDot
from pytensor.tensor import basic, extra_ops, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape
from pytensor.tensor.sort import ArgSortOp, SortOp
from scipy import sparse

from pymc_laplace.backend import indexing, linalg
from pymc_laplace.backend.elementwise import array_function
from pymc_laplace.backend.slots import Kernel, Site, batch_shape, expanded

SPARSE_PRODUCTS = (SparseDot, StructuredDot)
INDEXING = (subtensor.Subtensor, subtensor.AdvancedSubtensor)
SCATTERING = (subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)

KERNELS: dict[type, Callable[[Any, Site], Kernel | None]] = {
    **dict.fromkeys(INDEXING, indexing.take),
    **dict.fromkeys(SCATTERING, indexing.scatter),
}


def kernel(op: Any, site: Site) -> Kernel | None:
    """Return the batched kernel of an op, or None if it must be run point by point."""
    core = op.core_op if type(op) is Blockwise else op
    if type(core) is extra_ops.SearchsortedOp:
        return _search(core, site)
    if type(core) in linalg.KERNELS:
        return linalg.KERNELS[type(core)](core, site)
    if type(core) not in KERNELS:
        return None
    return KERNELS[type(op)](op, site) if core is op else _blockwise(op, site)


def _blockwise(op: Any, site: Site) -> Kernel | None:
    """Treat the axes that an op is mapped over as more batch axes."""
    count = len(site.shapes[0]) - len(op.inputs_sig[0])
    stack = np.broadcast_shapes(*(shape[:count] for shape in site.shapes))
    varies = [v or math.prod(s[:count]) != 1 for v, s in zip(site.varies, site.shapes, strict=True)]
    shapes = [shape[count:] for shape in site.shapes]
    constants = [
        None if flag else value.reshape(shape)
        for flag, value, shape in zip(varies, site.constants, shapes, strict=True)
    ]
    ndim = site.batch_ndim + count
    core = kernel(op.core_op, Site(shapes, constants, varies, site.dtypes, ndim))
    if core is None or len(op.outputs_sig) > 1:
        return None
    front, back = range(count), range(-ndim, -site.batch_ndim)

    def apply(*arrays: np.ndarray) -> np.ndarray:
        result = np.moveaxis(
            core.function(*(np.moveaxis(a, front, back) for a in arrays)), back, front
        )
        return expanded(result, stack + result.shape[count:])

    return Kernel(apply, core.operands, passes=core.passes, calls=core.calls + 10)


def _register(*classes: type) -> Callable:
    def add(function: Callable) -> Callable:
        KERNELS.update(dict.fromkeys(classes, function))
        return function

    return add


def _reshaped(core: tuple[int, ...], site: Site) -> Kernel:
    ndim = len(site.shapes[0])
    return Kernel(lambda x: x.reshape(core + x.shape[ndim:]), moves=True, cost=0, calls=0.5)


@_register(DimShuffle)
def _dimshuffle(op: Any, site: Site) -> Kernel:
    (shape,) = site.shapes
    core = tuple(1 if axis == "x" else shape[axis] for axis in op.new_order)
    if list(op.shuffle) == sorted(op.shuffle):
        return _reshaped(core, site)
    order = [*op.shuffle, *op.drop, *range(len(shape), len(shape) + site.batch_ndim)]
    return Kernel(
        lambda x: x.transpose(order).reshape(core + x.shape[len(shape) :]), moves=True, cost=0
    )


@_register(Reshape)
def _reshape(op: Any, site: Site) -> Kernel | None:
    if site.varies[1]:
        return None
    return _reshaped(np.broadcast_to(0, site.shapes[0]).reshape(site.constants[1]).shape, site)


@_register(JoinDims)
def _join_dims(op: Any, site: Site) -> Kernel:
    shape, start, stop = site.shapes[0], op.start_axis, op.start_axis + op.n_axes
    return _reshaped((*shape[:start], math.prod(shape[start:stop]), *shape[stop:]), site)


@_register(SplitDims)
def _split_dims(op: Any, site: Site) -> Kernel | None:
    if any(site.varies[1:]):
        return None
    shape, sizes = site.shapes[0], np.ravel(site.constants[1:]).tolist()
    return _reshaped((*shape[: op.axis], *sizes, *shape[op.axis + 1 :]), site)


@_register(CAReduce, ptm.Sum, ptm.Prod, ptm.Max, ptm.Min, ptm.All, ptm.Any)
def _reduce(op: Any, site: Site) -> Kernel | None:
    (shape,) = site.shapes
    axes = tuple(range(len(shape)) if op.axis is None or not shape else sorted(op.axis))
    core = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    length = math.prod(shape[axis] for axis in axes)
    if length == 1:
        return _reshaped(core, site)
    logical: dict[type, Any] = {ptm.All: np.logical_and, ptm.Any: np.logical_or}
    ufunc = logical.get(type(op)) or array_function(op.scalar_op)
    if not isinstance(ufunc, np.ufunc):
        return None
    general = partial(ufunc.reduce, axis=axes)
    adjacent = axes[-1] - axes[0] < len(axes)
    if ufunc is not np.add or not (site.varies[0] and adjacent and length > 8):
        return Kernel(general, index=axes, calls=2)
    ones, before = np.ones(length), math.prod(shape[: axes[0]])

    def total(x: np.ndarray) -> np.ndarray:
        # NumPy's inner loop would be only as long as the batch.
        if x.dtype != float or not x.flags.c_contiguous or not x.size:
            return general(x)
        return (ones @ x.reshape(before, length, -1)).reshape(core + x.shape[len(shape) :])

    return Kernel(total, index=axes, passes=0.5, calls=2)


@_register(ptm.ProdWithoutZeros)
def _product_without_zeros(op: Any, site: Site) -> Kernel:
    axes = tuple(range(len(site.shapes[0])) if op.axis is None else op.axis)
    return Kernel(lambda x: (x + (x == 0)).prod(axes) * x.any(axes), passes=4, calls=6)


@_register(ptm.Argmax)
def _argmax(op: Any, site: Site) -> Kernel:
    axes = tuple(range(len(site.shapes[0])) if op.axis is None else op.axis)

    def apply(x: np.ndarray) -> np.ndarray:
        x = np.moveaxis(x, axes, range(len(axes)))
        return x.reshape(-1, *x.shape[len(axes) :]).argmax(axis=0)

    return Kernel(apply, passes=3, calls=5)


@_register(extra_ops.CumOp)
def _cumulate(op: Any, site: Site) -> Kernel:
    return Kernel(partial(np.cumsum if op.mode == "add" else np.cumprod, axis=op.axis), passes=3)


@_register(extra_ops.Repeat)
def _repeat(op: Any, site: Site) -> Kernel | None:
    if site.varies[1]:
        return None
    return Kernel(partial(np.repeat, repeats=site.constants[1], axis=op.axis), moves=True)


@_register(SortOp, ArgSortOp)
def _sort(op: Any, site: Site) -> Kernel | None:
    if any(site.varies[1:]):
        return None
    axis = int(site.constants[1] if len(site.shapes) > 1 else op.axis) % len(site.shapes[0])
    function = np.sort if type(op) is SortOp else np.argsort
    return Kernel(partial(function, axis=axis, kind=op.kind), passes=20, calls=2)


def _search(op: Any, site: Site) -> Kernel | None:
    """Search along the knots' last axis. Inside a `Blockwise`, their others match the values'."""
    if len(site.shapes) > 2:
        return None
    (*stack, count), shape = site.shapes
    if not site.varies[0] and math.prod(stack) == 1:
        return Kernel(lambda knots, x: np.searchsorted(knots.ravel(), x, op.side), 2, passes=20)
    before, axis = np.less if op.side == "left" else np.less_equal, len(stack)
    inner = tuple(range(axis + 1, 1 + len(shape)))

    def apply(knots: np.ndarray, x: np.ndarray) -> np.ndarray:
        return before(np.expand_dims(knots, inner), np.expand_dims(x, axis)).sum(axis=axis)

    size = count * max(math.prod(shape), math.prod(stack))
    return Kernel(apply, 2, cost=size, width=size, calls=6)


@_register(basic.Join)
def _join(op: Any, site: Site) -> Kernel:
    def apply(*arrays: np.ndarray) -> np.ndarray:
        batch = batch_shape(arrays, site.batch_ndim)
        full = [expanded(a, s + batch) for a, s in zip(arrays, site.shapes, strict=True)]
        return np.concatenate(full, axis=op.axis)

    return Kernel(apply, len(site.shapes), moves=True, calls=2 + len(site.shapes))


@_register(basic.Split)
def _split(op: Any, site: Site) -> Kernel | None:
    if site.varies[-1]:
        return None
    stops = np.cumsum(site.constants[-1]).tolist()
    parts = [
        (slice(None),) * op.axis + (slice(a, b),) for a, b in zip([0, *stops], stops, strict=False)
    ]
    return Kernel(lambda x: [x[part] for part in parts], cost=0)


@_register(basic.MakeVector)
def _stack(op: Any, site: Site) -> Kernel | None:
    def apply(*arrays: np.ndarray) -> np.ndarray:
        batch = batch_shape(arrays, site.batch_ndim)
        return np.array([expanded(array, batch) for array in arrays])

    return Kernel(apply, len(site.shapes), moves=True, calls=3) if site.shapes else None


@_register(basic.ExtractDiag)
def _diagonal(op: Any, site: Site) -> Kernel:
    last = len(site.shapes[0]) - 2
    return Kernel(
        lambda x: np.moveaxis(x.diagonal(op.offset, op.axis1, op.axis2), -1, last),
        moves=True,
        calls=3,
    )


@_register(*SPARSE_PRODUCTS)
def _sparse_product(op: Any, site: Site) -> Kernel | None:
    left, right = site.constants
    if sparse.issparse(left) == sparse.issparse(right):
        return None
    matrix, axis = (left, 0) if sparse.issparse(left) else (right.T, len(site.shapes[0]) - 1)
    dense = int(sparse.issparse(left))

    def apply(*arrays: Any) -> np.ndarray:
        x = arrays[dense].swapaxes(0, axis)
        return (matrix @ x.reshape(len(x), -1)).reshape(-1, *x.shape[1:]).swapaxes(0, axis)

    columns = math.prod(site.shapes[dense]) // max(1, matrix.shape[1])
    return Kernel(apply, 2, cost=(matrix.nnz + matrix.shape[0]) * columns, calls=6)
