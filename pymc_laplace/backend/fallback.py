"""Run an op that has no kernel by PyTensor's own implementation, one batch member at a time."""

from collections.abc import Callable, Sequence
from threading import RLock
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph.op import HasInnerGraph
from pytensor.scalar.basic import ScalarInnerGraphOp
from pytensor.scan.op import Scan
from pytensor.tensor.basic import ARange, Nonzero
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.extra_ops import Unique
from pytensor.tensor.type import DenseTensorType

from pymc_laplace.backend.slots import Kernel, Slot, batch_shape, constant, expanded, working_dtype
from pymc_laplace.compat import IfElse, building_graphs
from pymc_laplace.errors import LaplaceError

# A compiled function reuses its storage, and a user's op may too, so threads take turns.
_FOREIGN_OP = RLock()
# What an op does is unknown, so these are guesses: per batch member, and per element.
_MEMBER_COST, _ELEMENT_COST = 30_000, 30
_SHAPED_BY_VALUES = (ARange, IfElse, Nonzero, Scan, Unique)


def _performer(node: Any, repeated: bool) -> Callable:
    """Return a function that runs a node on plain values, with no C compiler."""
    op = node.op
    if isinstance(op, IfElse):
        return lambda chosen, *values: values[: node.nout] if chosen else values[node.nout :]
    if isinstance(op, Blockwise):
        return _blockwise(node, repeated)
    if isinstance(getattr(op, "scalar_op", op), HasInnerGraph | ScalarInnerGraphOp):
        inputs = [variable.type() for variable in node.inputs]
        # A loop that runs at every point repays Numba's compile time.
        loops = isinstance(op, Scan) or hasattr(op, "scalar_op")
        mode = "NUMBA" if repeated and loops else Mode(linker="py", optimizer=None)
        outputs = op.make_node(*inputs).outputs
        return pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore")

    def perform(*values: Any) -> list:
        storage = [[None] for _ in node.outputs]
        op.perform(node, list(values), storage)
        return [cell[0] for cell in storage]

    return perform


def _blockwise(node: Any, repeated: bool) -> Callable:
    outer = node.op.batch_ndim(node)
    cores = [pt.tensor(dtype=v.type.dtype, shape=v.type.shape[outer:]) for v in node.inputs]
    perform = _performer(node.op.core_op.make_node(*cores), repeated)

    def apply(*arrays: np.ndarray) -> list:
        stack = np.broadcast_shapes(*(a.shape[:outer] for a in arrays))
        full = [expanded(a, stack + a.shape[outer:]) for a in arrays]
        results = [perform(*(np.array(a[at]) for a in full)) for at in np.ndindex(stack)]
        outputs = map(np.array, zip(*results, strict=True))
        return [a.reshape(stack + a.shape[1:]) for a in outputs]

    return apply


def _as_input(value: Any, variable: Any) -> Any:
    if isinstance(value, np.random.Generator):
        return value.spawn(1)[0]  # PyTensor copies it, so it would repeat its draws
    if isinstance(variable.type, DenseTensorType):
        return np.asarray(value, dtype=variable.type.dtype)
    if isinstance(variable.type, ps.ScalarType):
        return np.dtype(variable.type.dtype).type(value)
    return value


def _is_ragged(node: Any, output: Any, arguments: Sequence[Slot]) -> bool:
    """Tell whether an output might not fit in one array for the whole batch."""
    if not isinstance(output.type, DenseTensorType | ps.ScalarType):
        return True
    sizes = any(s.ragged or (s.varies and s.value.dtype.kind != "f") for s in arguments)
    return None in getattr(output.type, "shape", ()) and (
        sizes or isinstance(node.op, _SHAPED_BY_VALUES)
    )


def _objects(values: Sequence[Any], batch: tuple[int, ...]) -> np.ndarray:
    return np.fromiter(values, object, len(values)).reshape(batch)


def _stacked(values: Sequence[Any], batch: tuple[int, ...], variable: Any) -> np.ndarray:
    """Join the members' values into one array. None stands for a member that failed."""
    shapes = {np.shape(value) for value in values if value is not None}
    if len(shapes) > 1:
        raise LaplaceError(
            f"The shape of {variable} depends on the parameters. Give it a fixed shape, for "
            "instance with pt.where in place of a boolean index."
        )
    (shape,) = shapes
    missing = np.full(shape, np.nan)
    dtype = working_dtype(variable.type.dtype)
    joined = np.array([missing if value is None else value for value in values], dtype)
    return np.moveaxis(joined, 0, -1).reshape(shape + batch)


def stack(tape: Any, slot: Slot, variable: Any) -> Slot:
    """Turn a slot of separate objects into an array, which fails if their shapes differ."""
    return tape.call(
        Kernel(lambda x: _stacked(x.ravel().tolist(), x.shape, variable)), [slot], exact=True
    )


@building_graphs()
def lower(tracer: Any, node: Any, arguments: list[Slot]) -> list[Slot]:
    """Record a node as a loop over the batch."""
    tracer.fill_in(arguments)
    generators = [s.value for s in arguments if isinstance(s.value, np.random.Generator)]
    varying = [i for i, slot in enumerate(arguments) if slot.varies]
    perform = _performer(node, repeated=bool(varying) and not generators)
    constants = [None if slot.varies else slot.value for slot in arguments]
    operands = [arguments[i] for i in varying] + ([tracer.members] if generators else [])
    if not any(slot.varies for slot in operands):
        return [constant(value) for value in perform(*map(_as_input, constants, node.inputs))]
    ragged = [_is_ragged(node, output, arguments) for output in node.outputs]
    forms = [(i, arguments[i].shape, arguments[i].ragged) for i in varying]
    ndim, example = tracer.batch_ndim, list[list]()

    def apply(*arrays: np.ndarray) -> list:
        batch, values, results = batch_shape(arrays, ndim), list(constants), []
        full = [expanded(a, shape + batch) for (_, shape, _), a in zip(forms, arrays, strict=False)]
        with _FOREIGN_OP:
            for at in np.ndindex(batch):
                for (i, _, boxed), array in zip(forms, full, strict=True):
                    values[i] = array[at] if boxed else np.array(array[..., *at])
                try:
                    outputs = perform(*map(_as_input, values, node.inputs))
                    results.append([v.copy() if hasattr(v, "copy") else v for v in outputs])
                except (ValueError, ArithmeticError):
                    # As a solver does far from the posterior: NaN rejects the point.
                    if not example or not all(v.type.dtype.startswith("f") for v in node.outputs):
                        raise
                    results.append([value * np.nan for value in example[0]])
        example[:] = example or results[:1]
        return [
            _objects(column, batch) if boxed else _stacked(column, batch, variable)
            for column, boxed, variable in zip(
                zip(*results, strict=True), ragged, node.outputs, strict=True
            )
        ]

    cost = _MEMBER_COST + _ELEMENT_COST * sum(slot.size for slot in arguments)
    slots = tracer.parts(
        tracer.call(Kernel(apply, cost=cost, calls=10), operands, node.op, exact=True)
    )
    for slot, boxed in zip(slots, ragged, strict=True):
        slot.ragged = boxed
    return [
        constant(generators[0]) if isinstance(first, np.random.Generator) else slot
        for slot, first in zip(slots, example[0], strict=True)
    ]
