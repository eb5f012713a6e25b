"""NumPy kernels for PyTensor's tensor ops, on arrays with trailing batch axes.

With the batch at the end, axis numbers and indices mean what they mean in the graph, and the
inner loops run over the batch however small the variables are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, singledispatch
from threading import RLock
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.mode import Mode
from pytensor.graph.op import HasInnerGraph
from pytensor.scalar.basic import ScalarInnerGraphOp
from pytensor.sparse.math import Dot as SparseDot
from pytensor.sparse.math import StructuredDot
from pytensor.tensor import basic, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape

from pymc_laplace.backend.elementwise import array_function
from pymc_laplace.backend.linalg import matrix_function

SPARSE_PRODUCTS = (SparseDot, StructuredDot)
INDEXING = (subtensor.Subtensor, subtensor.AdvancedSubtensor)
SCATTERING = (subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)
# A compiled function reuses its storage, and a user's op may too, so threads take turns.
_FOREIGN_OP = RLock()


@dataclass(frozen=True)
class Site:
    """What is known of a node's inputs before they have values."""

    shapes: list[tuple[int, ...]]
    constants: list[Any]  # None where the input varies
    batch_ndim: int


@dataclass(frozen=True)
class Kernel:
    """A function of a node's first `operands` inputs; the others are built into it."""

    function: Callable
    operands: int = 1
    # Each output element is a copy of one input element.
    moves: bool = False
    # The part of the output that the second operand lands in, or the axes that are reduced.
    index: tuple | None = None


def _batch_shape(arrays: Sequence[np.ndarray], batch_ndim: int) -> tuple[int, ...]:
    return np.broadcast_shapes(*(a.shape[a.ndim - batch_ndim :] for a in arrays))


def _index(op: Any, values: list) -> tuple | None:
    if any(value is None for value in values):
        return None
    plain = [int(v) if np.ndim(v) == 0 else v for v in values]
    return (*subtensor.unflatten_index_variables(plain, op.idx_list), ...)


@singledispatch
def kernel(op: Any, site: Site) -> Kernel | None:
    """Return the batched kernel of an op, or None if it must be run point by point."""
    function = matrix_function(op.core_op if isinstance(op, Blockwise) else op)
    if function is None or (isinstance(op, Dot) and {len(s) for s in site.shapes} != {2}):
        return None
    back, front = range(-site.batch_ndim, 0), range(site.batch_ndim)

    def apply(*arrays: np.ndarray) -> np.ndarray:
        return np.moveaxis(function(*(np.moveaxis(a, back, front) for a in arrays)), front, back)

    return Kernel(apply, len(site.shapes))


@kernel.register(DimShuffle)
def _dimshuffle(op: Any, site: Site) -> Kernel:
    (shape,) = site.shapes
    order = [*op.shuffle, *op.drop, *range(len(shape), len(shape) + site.batch_ndim)]
    core = tuple(1 if axis == "x" else shape[axis] for axis in op.new_order)
    return Kernel(lambda x: x.transpose(order).reshape(core + x.shape[len(shape) :]), moves=True)


@kernel.register(CAReduce)
def _reduce(op: Any, site: Site) -> Kernel | None:
    (shape,) = site.shapes
    axes = tuple(range(len(shape)) if op.axis is None else op.axis)
    if all(shape[axis] == 1 for axis in axes):
        return Kernel(lambda x: x.squeeze(axes), moves=True)
    ufunc = array_function(op.scalar_op)
    if not isinstance(ufunc, np.ufunc):
        return None
    logical: dict[Any, Any] = {np.bitwise_and: np.logical_and, np.bitwise_or: np.logical_or}
    return Kernel(partial(logical.get(ufunc, ufunc).reduce, axis=axes), index=axes)


@kernel.register(CumOp)
def _cumulate(op: Any, site: Site) -> Kernel:
    return Kernel(partial(np.cumsum if op.mode == "add" else np.cumprod, axis=op.axis))


@kernel.register(subtensor.Subtensor)
@kernel.register(subtensor.AdvancedSubtensor)
def _take(op: Any, site: Site) -> Kernel | None:
    index = _index(op, site.constants[1:])
    return None if index is None else Kernel(lambda x: x[index], moves=True)


@kernel.register(subtensor.IncSubtensor)
@kernel.register(subtensor.AdvancedIncSubtensor)
def _scatter(op: Any, site: Site) -> Kernel | None:
    index = _index(op, site.constants[2:])
    if index is None:
        return None
    shape = site.shapes[0]
    places = np.arange(np.prod(shape, dtype=int)).reshape(shape)[index]
    repeats = np.bincount(places.ravel()).max(initial=0) > 1

    def apply(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        result = np.empty(shape + _batch_shape([x, y], site.batch_ndim), np.result_type(x, y))
        result[...] = x
        if op.set_instead_of_inc:
            result[index] = y
        elif repeats:
            np.add.at(result, index, y)
        else:
            result[index] += y
        return result

    return Kernel(apply, 2, index=index)


def broadcast_kernel(core: Sequence[int], batch_ndim: int) -> Kernel:
    """Return the kernel that broadcasts a variable to a shape."""
    return Kernel(
        lambda x: np.broadcast_to(x, (*core, *x.shape[x.ndim - batch_ndim :])), moves=True
    )


@kernel.register(basic.Alloc)
def _alloc(op: Any, site: Site) -> Kernel:
    return broadcast_kernel([int(size) for size in site.constants[1:]], site.batch_ndim)


@kernel.register(Reshape)
def _reshape(op: Any, site: Site) -> Kernel:
    core, ndim = tuple(site.constants[1]), len(site.shapes[0])
    return Kernel(lambda x: x.reshape(core + x.shape[ndim:]), moves=True)


@kernel.register(basic.Join)
def _join(op: Any, site: Site) -> Kernel:
    def apply(*arrays: np.ndarray) -> np.ndarray:
        batch = _batch_shape(arrays, site.batch_ndim)
        full = [np.broadcast_to(a, s + batch) for a, s in zip(arrays, site.shapes, strict=True)]
        return np.concatenate(full, axis=op.axis)

    return Kernel(apply, len(site.shapes), moves=True)


@kernel.register(basic.Split)
def _split(op: Any, site: Site) -> Kernel:
    cuts = np.cumsum(site.constants[-1])[:-1]
    return Kernel(lambda x: np.split(x, cuts, axis=op.axis))


@kernel.register(basic.MakeVector)
def _stack(op: Any, site: Site) -> Kernel | None:
    if not site.shapes:
        return None
    return Kernel(lambda *x: np.stack(np.broadcast_arrays(*x)), len(site.shapes), moves=True)


@kernel.register(basic.ExtractDiag)
def _diagonal(op: Any, site: Site) -> Kernel:
    last = len(site.shapes[0]) - 2
    return Kernel(
        lambda x: np.moveaxis(x.diagonal(op.offset, op.axis1, op.axis2), -1, last), moves=True
    )


def _performer(node: Any, compiled: bool) -> Callable:
    """Run a node on plain values. Loops inside an op (Scan, series) repay Numba's compile time."""
    op = node.op
    if isinstance(op, HasInnerGraph) or isinstance(
        getattr(op, "scalar_op", None), ScalarInnerGraphOp
    ):
        inputs = [variable.type() for variable in node.inputs]
        outputs = op.make_node(*inputs).outputs
        mode = "NUMBA" if compiled else Mode(linker="py", optimizer=None)
        return pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore")

    def perform(*values: Any) -> list:
        storage = [[None] for _ in node.outputs]
        op.perform(node, list(values), storage)
        return [cell[0] for cell in storage]

    return perform


def pointwise_kernel(node: Any, site: Site) -> Callable:
    """Return a function of a node's varying inputs that runs it one batch member at a time."""
    varying = [i for i, constant in enumerate(site.constants) if constant is None]
    perform = _performer(node, compiled=bool(varying))

    def apply(*arrays: np.ndarray) -> list:
        values = list(site.constants)
        if not arrays:
            return perform(*values)
        batch = _batch_shape(arrays, site.batch_ndim)
        full = [
            np.broadcast_to(array, site.shapes[i] + batch)
            for i, array in zip(varying, arrays, strict=True)
        ]
        results = []
        with _FOREIGN_OP:
            for at in np.ndindex(batch):
                for i, array in zip(varying, full, strict=True):
                    values[i] = np.array(array[..., *at], dtype=node.inputs[i].type.dtype)
                results.append([np.array(result) for result in perform(*values)])
        return [
            np.stack(output, axis=-1).reshape(output[0].shape + batch)
            for output in zip(*results, strict=True)
        ]

    return apply
