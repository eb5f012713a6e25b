"""Turn a PyTensor graph into a list of NumPy calls by running it once on example inputs.

The run fixes every shape, so shape arithmetic and everything that depends on data alone become
constants. This takes milliseconds where compiling takes seconds.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph import Constant
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from scipy import sparse

from pymc_laplace.backend import kernels
from pymc_laplace.backend.elementwise import array_function
from pymc_laplace.backend.kernels import Kernel, Site

_TRANSPARENT = (CheckAndRaise, ScalarFromTensor, SpecifyShape, TensorFromScalar, TypeCastingOp)


@dataclass(eq=False)
class Slot:
    """One value of a trace: a constant, an input, or the result of a call."""

    value: Any  # has batch axes if it varies
    shape: tuple[int, ...]
    varies: bool
    kernel: Kernel | None = None
    arguments: Sequence["Slot"] = ()
    op: Any = None


def constant(value: Any) -> Slot:
    """Wrap a value that is the same at every point."""
    if isinstance(value, np.generic | int | float):
        value = np.asarray(value)
    return Slot(value, getattr(value, "shape", ()), varies=False)


def batched(slot: Slot, batch_ndim: int) -> Any:
    """Return a slot's value with batch axes, of length one for a constant."""
    return slot.value if slot.varies else slot.value[(...,) + (None,) * batch_ndim]


class Tracer:
    """Records the calls that compute variables from the given inputs and data."""

    def __init__(
        self, examples: Mapping[Any, np.ndarray], data: Mapping[Any, Any], batch_ndim: int
    ) -> None:
        self.batch_ndim = batch_ndim
        self.calls: list[Slot] = []
        self.slots = {variable: constant(value) for variable, value in data.items()}
        for variable, value in examples.items():
            self.slots[variable] = Slot(value, value.shape[: value.ndim - batch_ndim], True)
        self._seen: dict[tuple, Any] = {}

    def trace(self, outputs: Sequence[Any], slots: dict | None = None) -> list[Slot]:
        """Record whatever the outputs need that is not yet recorded."""
        known = self.slots if slots is None else slots

        def slot_of(variable: Any) -> Slot:
            if variable not in known:
                known[variable] = self._leaf(variable)
            return known[variable]

        with np.errstate(all="ignore"):
            for node in toposort(outputs, blockers=list(known)):
                arguments = [slot_of(variable) for variable in node.inputs]
                key = (node.op, *arguments)
                if key not in self._seen:
                    self._seen[key] = self._lower(node, arguments)
                for variable, slot in zip(node.outputs, self._seen[key], strict=True):
                    known.setdefault(variable, slot)
        return [slot_of(variable) for variable in outputs]

    def _leaf(self, variable: Any) -> Slot:
        if isinstance(variable, SharedVariable):
            return constant(variable.get_value(borrow=True))
        if not isinstance(variable, Constant):
            raise ValueError(f"The model's graph needs a value for '{variable}'.")
        return constant(variable.data)

    def _lower(self, node: Any, arguments: list[Slot]) -> list[Slot]:
        op = node.op
        if isinstance(op, Shape | Shape_i):
            shape = np.array(arguments[0].shape, dtype="int64")
            return [constant(shape[op.i] if isinstance(op, Shape_i) else shape)]
        if isinstance(op, CheckParameterValue):
            value, otherwise = arguments[0], constant(-np.inf)
            for condition in arguments[1:]:
                value = self._select(condition, value, otherwise)
            return [value]
        if isinstance(op, _TRANSPARENT):
            return arguments[:1]
        if isinstance(op, OpFromGraph):
            return self.trace(op.inner_outputs, dict(zip(op.inner_inputs, arguments, strict=True)))
        if isinstance(op, Elemwise) and (slot := self._elementwise(node, arguments)):
            return [slot]
        if isinstance(op, kernels.SPARSE_PRODUCTS) and sparse.issparse(arguments[0].value):
            return [self._sparse_product(arguments[0].value, arguments[1])]

        constants = [None if slot.varies else slot.value for slot in arguments]
        site = Site([slot.shape for slot in arguments], constants, self.batch_ndim)
        kernel = kernels.kernel(op, site)
        if kernel:
            arguments = arguments[: kernel.operands]
        else:
            run = kernels.pointwise_kernel(node, site)
            arguments = [slot for slot in arguments if slot.varies]
            if not arguments:
                return [constant(value) for value in run()]
            kernel = Kernel(run)
        result = self._call(kernel, arguments, op)
        if not isinstance(result.value, list):
            return [result]
        if not result.varies:
            return [constant(part) for part in result.value]
        return [self._call(Kernel(itemgetter(i)), [result]) for i in range(len(node.outputs))]

    def _call(self, kernel: Kernel, arguments: Sequence[Slot], op: Any = None) -> Slot:
        value = kernel.function(*(batched(slot, self.batch_ndim) for slot in arguments))
        if not any(slot.varies for slot in arguments):
            core = (...,) + (0,) * self.batch_ndim
            return constant([v[core] for v in value] if isinstance(value, list) else value[core])
        shape = () if isinstance(value, list) else value.shape[: value.ndim - self.batch_ndim]
        self.calls.append(Slot(value, shape, True, kernel, arguments, op))
        return self.calls[-1]

    def _map(self, function: Callable, *arguments: Slot) -> Slot:
        """Apply an elementwise function; the function stands as the call's op."""
        key = (function, *arguments)
        if key not in self._seen:
            self._seen[key] = self._call(Kernel(function), arguments, op=Elemwise)
        return self._seen[key]

    def _broadcast(self, slot: Slot, *shapes: tuple[int, ...]) -> Slot:
        shape = np.broadcast_shapes(slot.shape, *shapes)
        if shape == slot.shape:
            return slot
        return self._call(kernels.broadcast_kernel(shape, self.batch_ndim), [slot])

    def _cast(self, slot: Slot, dtype: str) -> Slot:
        # Double precision throughout, whatever the graph was built in.
        dtype = "float64" if dtype.startswith("float") else dtype
        return slot if slot.value.dtype == dtype else self._map(methodcaller("astype", dtype), slot)

    def _select(self, condition: Slot, yes: Slot, no: Slot) -> Slot:
        if not condition.varies and (condition.value.all() or not condition.value.any()):
            chosen = yes if condition.value.all() else no
            return self._broadcast(chosen, condition.shape, yes.shape, no.shape)
        return self._map(np.where, condition, yes, no)

    def _elementwise(self, node: Any, arguments: list[Slot]) -> Slot | None:
        scalar_op, dtype = node.op.scalar_op, node.outputs[0].type.dtype
        if isinstance(scalar_op, ps.Second):
            return self._broadcast(arguments[1], arguments[0].shape)
        if isinstance(scalar_op, ps.Cast | ps.Identity):
            return self._cast(arguments[0], dtype)
        if isinstance(scalar_op, ps.Switch):
            return self._select(arguments[0], *(self._cast(slot, dtype) for slot in arguments[1:]))
        function = array_function(scalar_op)
        if function is None:
            return None
        if dtype != "bool":
            arguments = [self._cast(slot, dtype) for slot in arguments]
        if not isinstance(scalar_op, ps.Add | ps.Mul):
            return self._map(function, *arguments)
        # Constants first, so that they fold; gradient graphs are full of neutral ones.
        neutral = int(isinstance(scalar_op, ps.Mul))
        terms = [s for s in arguments if s.varies or not (s.value == neutral).all()]
        terms = sorted(terms or arguments[:1], key=lambda s: np.size(s.value) if s.varies else 0)
        result = reduce(lambda a, b: self._map(function, a, b), terms)
        return self._broadcast(result, *(slot.shape for slot in arguments))

    def _sparse_product(self, matrix: Any, dense: Slot) -> Slot:
        def product(x: np.ndarray) -> np.ndarray:
            return (matrix @ x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])

        return self._call(Kernel(product), [dense])


def evaluate(outputs: Sequence[Any], data: Mapping[Any, Any]) -> list[Any]:
    """Compute variables that depend on data alone."""
    return [slot.value for slot in Tracer({}, data, batch_ndim=1).trace(outputs)]
