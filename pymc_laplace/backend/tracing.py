"""Turn a PyTensor graph into a list of NumPy calls by running it once on example inputs.

The run fixes every shape, so shape arithmetic and everything that depends on data alone become
constants. This takes milliseconds where compiling takes seconds.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph import Constant, vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape

from pymc_laplace.backend import fallback, kernels, loops, random
from pymc_laplace.backend.elementwise import array_function
from pymc_laplace.backend.slots import Kernel, Site, Slot, batch_shape, constant
from pymc_laplace.backend.tape import Tape, number
from pymc_laplace.compat import IfElse, building_graphs

__all__ = ["Slot", "Tracer", "evaluate"]

_TRANSPARENT = (DeepCopyOp, ScalarFromTensor, SpecifyShape, TensorFromScalar, TypeCastingOp)


class Tracer(Tape):
    """Records the calls that compute variables from the given inputs and data.

    Random variables are drawn afresh for every batch member, from the generators in `data`.
    """

    def __init__(
        self,
        examples: Mapping[Any, np.ndarray],
        data: Mapping[Any, Any],
        batch_ndim: int,
        sketching: bool = False,
    ) -> None:
        super().__init__(batch_ndim, sketching)
        self.inputs = [Slot(v, v.shape[: v.ndim - batch_ndim], True) for v in examples.values()]
        self.slots = {variable: constant(value) for variable, value in data.items()}
        self.slots.update(zip(examples, self.inputs, strict=True))

    @cached_property
    def members(self) -> Slot:
        """A scalar that has the whole batch's axes, for calls whose arguments may not."""
        ndim = self.batch_ndim
        if not self.inputs:
            return constant(False)
        return self.call(
            Kernel(lambda *x: np.zeros(batch_shape(x, ndim), bool), cost=0), self.inputs
        )

    def trace(self, outputs: Sequence[Any], slots: dict | None = None) -> list[Slot]:
        """Record whatever the outputs need that is not yet recorded."""
        results = self._walk(outputs, self.slots if slots is None else slots)
        for slot in results:
            if slot.error:
                raise slot.error
        return [
            fallback.stack(self, slot, variable) if slot.ragged else slot
            for slot, variable in zip(results, outputs, strict=True)
        ]

    def _walk(self, outputs: Sequence[Any], known: dict) -> list[Slot]:
        def slot_of(variable: Any) -> Slot:
            if variable not in known:
                known[variable] = self._leaf(variable)
            return known[variable]

        with np.errstate(all="ignore"):
            for node in toposort(outputs, blockers=list(known)):
                arguments = [slot_of(variable) for variable in node.inputs]
                key = (node.op, *arguments)
                if (results := self._seen.get(key)) is None:
                    try:
                        results = self._lower(node, arguments)
                    except Exception as error:  # it may be in a branch that is never taken
                        results = [Slot(None, (), False, error=error)] * node.nout
                    self._seen[key] = results
                for variable, slot in zip(node.outputs, results, strict=True):
                    known.setdefault(variable, slot)
        return [slot_of(variable) for variable in outputs]

    def _leaf(self, variable: Any) -> Slot:
        if isinstance(variable, SharedVariable):
            value = variable.get_value(borrow=True)
        elif isinstance(variable, Constant):
            value = variable.data
        else:
            error = ValueError(f"The model's graph needs a value for '{variable}'.")
            return Slot(None, (), False, error=error)
        slot = constant(deepcopy(value) if isinstance(value, np.random.Generator) else value)
        if not isinstance(slot.value, np.ndarray) or slot.size > 4:
            return slot
        # Equal constants share a slot, so that equal calls do.
        return self._seen.setdefault((slot.shape, slot.value.dtype, slot.value.tobytes()), slot)

    def _lower(self, node: Any, arguments: list[Slot]) -> list[Slot]:
        op = node.op
        irregular = any(slot.error or slot.ragged for slot in arguments)
        if type(op) is Elemwise and not irregular:  # most nodes
            return self._elementwise(node, arguments) or fallback.lower(self, node, arguments)
        if isinstance(op, Shape | Shape_i) and (shape := _shape(node, arguments[0])) is not None:
            return [constant(shape[op.i] if isinstance(op, Shape_i) else shape)]
        if isinstance(op, IfElse) and not (arguments[0].varies or arguments[0].error):
            return arguments[1 : 1 + node.nout] if arguments[0].value else arguments[-node.nout :]
        if isinstance(op, OpFromGraph):
            return self._walk(op.inner_outputs, dict(zip(op.inner_inputs, arguments, strict=True)))
        if type(op) is Blockwise and isinstance(op.core_op, OpFromGraph):
            inputs, core = [variable.type() for variable in node.inputs], op.core_op
            mapped = _mapped(core, inputs)
            results = self._walk(mapped, dict(zip(inputs, arguments, strict=True)))
            if all(v.ndim == out.ndim for v, out in zip(mapped, node.outputs, strict=True)):
                return results
        if failed := next((slot for slot in arguments if slot.error), None):
            return [failed] * node.nout
        if isinstance(op, _TRANSPARENT):
            return arguments[:1]
        lowered = None if irregular or _is_complex(node) else self._batched(node, arguments)
        return lowered or fallback.lower(self, node, arguments)

    def _batched(self, node: Any, arguments: list[Slot]) -> list[Slot] | None:
        """Lower a node to calls on whole batches, if there is a way."""
        op = node.op
        if isinstance(op, Elemwise | ps.ScalarOp):
            return self._elementwise(node, arguments)
        if isinstance(op, CheckAndRaise):
            return self._check(op, *arguments)
        if isinstance(op, IfElse):
            pairs = list(zip(arguments[1 : 1 + node.nout], arguments[-node.nout :], strict=True))
            alike = all(a.shape == b.shape for a, b in pairs)
            return [self.select(arguments[0], a, b) for a, b in pairs] if alike else None
        if isinstance(op, Alloc) and not any(slot.varies for slot in arguments[1:]):
            return [self.broadcast(arguments[0], tuple(int(s.value) for s in arguments[1:]))]
        if type(op) is DimShuffle and op.is_left_expand_dims:
            return [self.broadcast(arguments[0], (1,) * node.outputs[0].type.ndim)]
        if isinstance(op, Scan):
            return loops.lower_scan(self, node, arguments)
        if isinstance(op, RandomVariable):
            return random.lower(self, node, arguments)

        varies = [slot.varies for slot in arguments]
        constants = [None if slot.varies else slot.value for slot in arguments]
        dtypes = [getattr(variable.type, "dtype", "") for variable in node.inputs]
        site = Site([slot.shape for slot in arguments], constants, varies, dtypes, self.batch_ndim)
        kernel = kernels.kernel(op, site)
        if kernel is None:
            return None
        operands = [self._in_double(slot) for slot in arguments[: kernel.operands]]
        results = self.parts(self.call(kernel, operands, op))
        return [self.cast(s, v.type.dtype) for s, v in zip(results, node.outputs, strict=True)]

    def _in_double(self, slot: Slot) -> Slot:
        is_float = isinstance(slot.value, np.ndarray) and slot.value.dtype.kind == "f"
        return self.cast(slot, "float64") if is_float else slot

    def _check(self, op: Any, value: Slot, *conditions: Slot) -> list[Slot] | None:
        """Give -inf for an invalid parameter, and NaN where an assertion fails at some points."""
        rejects = isinstance(op, CheckParameterValue) and op.can_be_replaced_by_ninf
        for condition in conditions:
            if number(condition):
                continue
            if not (rejects or condition.varies):
                raise op.exc_type(op.msg)
            if value.value.dtype.kind != "f" and not rejects:
                return None
            value = self.select(condition, value, constant(-np.inf if rejects else np.nan))
        return [value]

    def _elementwise(self, node: Any, arguments: list[Slot]) -> list[Slot] | None:
        op, dtype = getattr(node.op, "scalar_op", node.op), node.outputs[0].type.dtype
        shapes, kind = [slot.shape for slot in arguments], type(op)
        if _is_complex(node):
            return None
        if kind is ps.Composite:
            results = self._walk(op.outputs, dict(zip(op.inputs, arguments, strict=True)))
            return [slot if slot.error else self.broadcast(slot, *shapes) for slot in results]
        if kind is ps.Second:
            return [self.broadcast(arguments[1], *shapes)]
        if kind in (ps.Cast, ps.Identity):
            return [self.cast(arguments[0], dtype)]
        if kind is ps.Switch:
            return [self.select(arguments[0], *(self.cast(slot, dtype) for slot in arguments[1:]))]
        if (function := array_function(op)) is None:
            return None
        if dtype != "bool":
            arguments = [self.cast(slot, dtype) for slot in arguments]
        if kind in (ps.Add, ps.Mul) or getattr(function, "nin", len(shapes)) != len(shapes):
            return [self.cast(self.combine(function, arguments), dtype)]
        return [self.cast(self.map(function, *arguments), dtype)]


@building_graphs()
def _mapped(op: Any, inputs: list[Any]) -> list[Any]:
    """Return an op's inner graph on inputs that have more leading axes."""
    cores = [variable.type() for variable in op.inner_inputs]
    copies = dict(zip(op.inner_inputs, cores, strict=True))
    for node in toposort(op.inner_outputs):  # an inner graph is frozen, and cannot be rewritten
        fresh = node.op.make_node(*(copies.get(v, v) for v in node.inputs))
        copies.update(zip(node.outputs, fresh.outputs, strict=True))
    return vectorize_graph(
        [copies.get(v, v) for v in op.inner_outputs], dict(zip(cores, inputs, strict=True))
    )


def _is_complex(node: Any) -> bool:
    return any(getattr(v.type, "dtype", "").startswith("complex") for v in node.inputs)


def _shape(node: Any, slot: Slot) -> np.ndarray | None:
    shape = (
        getattr(node.inputs[0].type, "shape", (None,)) if slot.error or slot.ragged else slot.shape
    )
    return None if None in shape else np.array(shape, dtype="int64")


def evaluate(outputs: Sequence[Any], data: Mapping[Any, Any]) -> list[Any]:
    """Compute variables that depend on data alone."""
    return [slot.value for slot in Tracer({}, data, batch_ndim=1).trace(outputs)]
